//! Creates a sandbox.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::{Code, Cpus, Error, Size, Time};
use shutfast_policy::LimitChanges;
use shutfast_service::{NewSandbox, Preparation, SandboxInfo, Service};
use shutfast_store::{ExpiryAction, Label, Token, digest, new_id};

use super::network::E2bNetwork;
use super::replies::{connection, cpu_count, is_given, with_notes};
use super::timeouts::granted_ttl;
use crate::compat::e2b::errors::{E2bResult, Unsupported};
use crate::compat::e2b::paths::PROTOCOL_NAME;
use crate::compat::e2b::sandbox::E2bSandbox;
use crate::compat::e2b::templates::resolve_template;
use crate::compat::session::CompatCaller;
use crate::error::internal_error;
use crate::json::Json;

/// What E2B's code interpreter asks for unless told otherwise.
const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";
/// Of the metadata and the variables together, as JSON. The server holds them in memory.
const MAX_DETAILS: Size = Size(256 << 10);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CreateE2bSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    cpu_count: Option<u16>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<E2bNetwork>,
    mcp: Option<Value>,
    iam: Option<Value>,
    volume_mounts: Option<Value>,
    paused_retention_seconds: Option<Value>,
}

#[derive(Deserialize)]
struct AutoResume {
    #[serde(default)]
    enabled: bool,
}

pub(super) async fn create(
    caller: CompatCaller,
    headers: HeaderMap,
    Json(request): Json<CreateE2bSandbox>,
) -> E2bResult<Response> {
    request.check_supported()?;
    // A request that is sent again with its key finds the sandbox that it made.
    let name = match headers.get("idempotency-key") {
        Some(key) => digest(key),
        None => new_id("any")?,
    };
    let asked_at = Time::now();
    let (info, notes) = caller
        .with_service(|service, who| request.open(service, who, name))
        .await?;
    let sandbox = E2bSandbox::of(caller.as_session(info).ok_or_else(internal_error)?)?;
    let is_new = sandbox.session.info.created_at >= asked_at;
    if let Some(start) = sandbox.details.start.as_ref().filter(|_| is_new)
        && let Err(error) = start.run(&sandbox.session, &sandbox.details.env).await
    {
        sandbox.session.delete().await?;
        return Err(error.into());
    }
    let reply = connection(&sandbox, &headers)?;
    Ok(with_notes(StatusCode::CREATED, Some(reply), &notes))
}

impl CreateE2bSandbox {
    fn check_supported(&self) -> Result<(), Error> {
        if self.mcp.is_some() {
            let message = "Failed to start MCP gateway: shutfast does not have one";
            return Err(Error::invalid(
                message,
                "start each MCP server as a command",
            ));
        }
        for (field, feature) in [
            (&self.iam, Unsupported::IDENTITY),
            (&self.volume_mounts, Unsupported::VOLUMES),
            (&self.paused_retention_seconds, Unsupported::RETENTION),
        ] {
            if is_given(field) {
                return Err(feature.error());
            }
        }
        Ok(())
    }

    /// Returns the sandbox, and what it has less of than was asked for.
    fn open(
        self,
        service: &Service,
        who: &Token,
        name: String,
    ) -> Result<(SandboxInfo, Vec<String>), Error> {
        // With no key, the sandbox would be made and its id could not be returned.
        service.callers().signing_key().load()?;
        let template = resolve_template(service, who, &self.template)?;
        let mut notes = Vec::new();
        let mut network = self.network.unwrap_or_default();
        network.allow_internet_access = self.allow_internet_access;

        let mut details = template.details;
        details.metadata = self.metadata.unwrap_or_default();
        details.env.extend(self.env_vars.unwrap_or_default());
        details.public_for = network
            .allows_public_traffic(service, &mut notes)
            .then(|| who.id.clone());
        let details = json!(details);
        if details.to_string().len() as u64 > MAX_DETAILS.0 {
            let message = format!("`metadata` and `envVars` are over {MAX_DETAILS} together");
            return Err(Error::new(
                Code::TooLarge,
                message,
                "write large data to a file",
            ));
        }

        let mut limits = template.settings.limits.unwrap_or_default();
        limits.memory = self
            .memory_mb
            .map(|mb| Size(u64::from(mb) << 20))
            .or(limits.memory);
        limits.cpus = self
            .cpu_count
            .map(|count| Cpus(u32::from(count) * 1000))
            .or(limits.cpus);
        let on_expiry = match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) => ExpiryAction::PauseFiles,
            (Some(true), _) => ExpiryAction::Pause,
            _ => ExpiryAction::Remove,
        };
        let preparation = match self.template.as_str() {
            INTERPRETER_TEMPLATE => Preparation::Interpreter,
            _ => Preparation::Instance,
        };
        let settings = NewSandbox {
            ttl: Some(granted_ttl(service, self.timeout, &mut notes)),
            limits: Some(limits),
            on_expiry: Some(on_expiry),
            resume_on_use: self.auto_resume.map(|resume| resume.enabled),
            network: Some(network.narrowing(&mut notes)?),
            preparation,
            ..template.settings
        };
        let label = Label {
            protocol: PROTOCOL_NAME.into(),
            name,
            details,
        };
        let info = service.sandboxes().open_session(who, label, settings)?;
        note_other_limits(limits, &info, &mut notes);
        Ok((info, notes))
    }
}

fn note_other_limits(asked: LimitChanges, info: &SandboxInfo, notes: &mut Vec<String>) {
    let Some(limits) = info.limits else { return };
    if asked.memory.is_some_and(|asked| asked != limits.memory) {
        notes.push(format!(
            "the memory was lowered to {}, which is the profile's",
            limits.memory
        ));
    }
    if asked.cpus.is_some() && asked.cpus != limits.cpus {
        notes.push(format!(
            "the sandbox has its profile's share of the CPUs, which is {}",
            cpu_count(info)
        ));
    }
}
