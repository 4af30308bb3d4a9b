//! E2B's network settings, which here can only narrow the profile's allow-list.

use std::net::Ipv4Addr;

use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use shutfast_api::Error;
use shutfast_policy::{NetworkNarrowing, NetworkTarget};
use shutfast_service::Service;

use super::replies::{is_given, with_notes};
use crate::compat::e2b::errors::{E2bResult, Unsupported};
use crate::compat::e2b::sandbox::SandboxInPath;
use crate::json::Json;

const EVERYTHING: NetworkTarget =
    NetworkTarget::Range(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct E2bNetwork {
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    allow_out: Option<Vec<NetworkTarget>>,
    deny_out: Option<Vec<NetworkTarget>>,
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    rules: Option<Value>,
    dns_servers: Option<Value>,
    egress_proxy: Option<Value>,
    mask_request_host: Option<Value>,
    https_ports: Option<Value>,
}

impl E2bNetwork {
    /// Both the sandbox's creator and the operator must allow it.
    pub fn allows_public_traffic(&self, service: &Service, notes: &mut Vec<String>) -> bool {
        let operator_allows = service.server_settings().public_ports;
        if self.allow_public_traffic == Some(true) && !operator_allows {
            notes.push(
                "the ports need the traffic token, since the server has no `public_ports`".into(),
            );
        }
        operator_allows && self.allow_public_traffic != Some(false)
    }

    /// As in E2B, `allowOut` only makes exceptions to what is denied.
    pub fn narrowing(self, notes: &mut Vec<String>) -> Result<NetworkNarrowing, Error> {
        self.check_supported()?;
        let mut deny = self.deny_out.unwrap_or_default();
        if self.allow_internet_access == Some(false) && !deny.contains(&EVERYTHING) {
            deny.push(EVERYTHING);
        }
        let except = self.allow_out.unwrap_or_default();
        if !deny.contains(&EVERYTHING) || !except.is_empty() {
            notes.push("the sandbox can reach no host that its profile does not allow".into());
        }
        Ok(NetworkNarrowing {
            allow: None,
            deny,
            except,
        })
    }

    fn check_supported(&self) -> Result<(), Error> {
        let feature = if is_given(&self.rules) {
            Unsupported::TRANSFORMS
        } else if is_given(&self.dns_servers) || is_given(&self.egress_proxy) {
            Unsupported::OWN_ROUTES_OUT
        } else if is_given(&self.mask_request_host)
            || is_given(&self.https_ports)
            || self.expose_localhost_ports == Some(false)
        {
            Unsupported::PORT_OPTIONS
        } else {
            return Ok(());
        };
        Err(feature.error())
    }
}

pub(super) async fn update(
    SandboxInPath(sandbox): SandboxInPath,
    Json(network): Json<E2bNetwork>,
) -> E2bResult<Response> {
    let mut notes = Vec::new();
    let narrowing = network.narrowing(&mut notes)?;
    let session = &sandbox.session;
    session
        .with_service(|service, who, id| service.sandboxes().set_network(who, id, narrowing, true))
        .await?;
    Ok(with_notes(StatusCode::NO_CONTENT, None, &notes))
}
