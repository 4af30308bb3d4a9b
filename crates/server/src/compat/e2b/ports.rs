//! Requests for a sandbox's own ports, by the host `PORT-ID.DOMAIN` or by E2B's two headers.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_store::Token;

use super::credentials::{SANDBOX_ID_HEADER, SandboxToken, header_text};
use super::ids::{e2b_id, is_same_secret, own_id};
use super::paths::{BASE, ENVD_PORT, INTERPRETER_PORT, PROTOCOL_NAME};
use crate::app::App;
use crate::json::Json;
use crate::ports::{PortVisit, PublicAddress, answer_visit, no_such_url};
use crate::virtual_hosts::{VirtualHost, sandbox_domain};

const SANDBOX_PORT_HEADER: &str = "e2b-sandbox-port";
/// The key in a sandbox's details that holds the id of the token which asked for its ports to be public.
const PUBLIC_KEY: &str = "public_for";

/// A port that is neither envd's nor the interpreter's.
pub(crate) struct E2bPort {
    id: String,
    port: u16,
    is_in_host: bool,
}

impl E2bPort {
    pub fn of(host: &VirtualHost, headers: &HeaderMap) -> Option<Self> {
        let found = match host {
            VirtualHost::SandboxPort { port, name } => Self {
                id: name.clone(),
                port: *port,
                is_in_host: true,
            },
            _ => Self {
                port: header_text(headers, SANDBOX_PORT_HEADER)?.parse().ok()?,
                id: header_text(headers, SANDBOX_ID_HEADER)?.into(),
                is_in_host: false,
            },
        };
        (![ENVD_PORT, INTERPRETER_PORT].contains(&found.port)).then_some(found)
    }

    pub async fn answer(self, app: &Arc<App>, request: Request) -> Response {
        let sandbox = own_id(&self.id).ok_or_else(no_such_url);
        let is_well_formed = sandbox.is_ok();
        let visit = sandbox.and_then(|sandbox| self.authenticate(app, sandbox, &request));
        let mut response = answer_visit(app, visit, request).await;
        // E2B's statuses for a missing token, and for a sandbox that is gone or paused.
        match response.extensions().get::<Code>() {
            Some(Code::Unauthorized) => *response.status_mut() = StatusCode::FORBIDDEN,
            Some(Code::Conflict) => *response.status_mut() = StatusCode::BAD_GATEWAY,
            Some(Code::NotFound) if is_well_formed => {
                let message = "The sandbox was not found";
                let body = json!({ "code": 502, "message": message, "sandboxId": self.id });
                response = (StatusCode::BAD_GATEWAY, Json(body)).into_response();
            }
            _ => {}
        }
        response
    }

    fn authenticate(
        &self,
        app: &App,
        sandbox: String,
        request: &Request,
    ) -> Result<PortVisit, Error> {
        let who = match SandboxToken::Traffic.check(app, request.headers())? {
            Some((who, subject)) => (subject == sandbox).then_some(who),
            None if self.is_in_host => publisher(app, &sandbox, &self.id)?,
            None => None,
        };
        let who = who.ok_or_else(|| {
            Error::new(
                Code::Unauthorized,
                "the port is not public, and the request has no traffic token for its sandbox",
                "send the sandbox's `trafficAccessToken` in the header E2B-Traffic-Access-Token, or have the operator set `public_ports` under [server]",
            )
        })?;
        let whole = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let (origin, prefix) = if self.is_in_host {
            let domain = sandbox_domain(app, request.headers());
            let host = format!("{}-{}.{}", self.port, self.id, domain.authority());
            (Some(format!("{}://{host}", domain.scheme())), "")
        } else {
            let rest = whole.strip_prefix(BASE);
            let has_base = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '?']));
            (None, if has_base { BASE } else { "" })
        };
        let rest = &whole[prefix.len()..];
        Ok(PortVisit {
            who,
            sandbox,
            port: self.port,
            target: format!("/{}", rest.strip_prefix('/').unwrap_or(rest)),
            address: PublicAddress {
                origin,
                prefix: prefix.into(),
            },
        })
    }
}

/// The token that a request with none acts for, if both the operator and the sandbox's creator allow that.
/// Only the id of a sandbox that was public is looked up, so no other id tells whether its sandbox exists.
fn publisher(app: &App, sandbox: &str, id: &str) -> Result<Option<Token>, Error> {
    let operator_allows = app.transport.read().public_ports;
    if !operator_allows || !is_same_secret(&e2b_id(app, sandbox, true)?, id) {
        return Ok(None);
    }
    let label = app.service.sandboxes().label_of(sandbox);
    let label = label.filter(|label| label.protocol == PROTOCOL_NAME);
    let label = label.ok_or_else(no_such_url)?;
    let Some(token_id) = label.details[PUBLIC_KEY].as_str() else {
        return Ok(None);
    };
    Ok(app.service.store().token(token_id)?.filter(Token::is_valid))
}
