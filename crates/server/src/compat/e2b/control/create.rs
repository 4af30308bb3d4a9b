//! Creates a sandbox.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::HumanDuration;
use shutfast_store::{Label, digest, new_id};

use super::replies::connection;
use crate::compat::e2b::errors::E2bResult;
use crate::compat::e2b::paths::PROTOCOL_NAME;
use crate::compat::e2b::sandbox::E2bSandbox;
use crate::compat::e2b::templates::resolve_template;
use crate::compat::session::CompatCaller;
use crate::error::internal_error;
use crate::json::Json;

pub(super) const INSTEAD_OF_VOLUMES: &str =
    "use a snapshot, or have the operator grant a folder in a profile";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CreateE2bSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
}

pub(super) async fn create(
    caller: CompatCaller,
    headers: HeaderMap,
    Json(request): Json<CreateE2bSandbox>,
) -> E2bResult<(StatusCode, Json<Value>)> {
    // A request that is sent again with its key finds the sandbox that it made.
    let name = match headers.get("idempotency-key") {
        Some(key) => digest(key),
        None => new_id("any")?,
    };
    let info = caller
        .with_service(move |service, who| {
            let mut template = resolve_template(service, who, &request.template)?;
            template.details.metadata = request.metadata.unwrap_or_default();
            template
                .details
                .env
                .extend(request.env_vars.unwrap_or_default());
            let seconds = request.timeout.unwrap_or(300);
            template.settings.ttl = Some(HumanDuration(Duration::from_secs(seconds.into())));
            let label = Label {
                protocol: PROTOCOL_NAME.into(),
                name,
                details: json!(template.details),
            };
            service
                .sandboxes()
                .open_session(who, label, template.settings)
        })
        .await?;
    let sandbox = E2bSandbox::of(caller.as_session(info).ok_or_else(internal_error)?)?;
    Ok((StatusCode::CREATED, Json(connection(&sandbox, &headers)?)))
}
