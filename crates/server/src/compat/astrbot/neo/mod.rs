//! Shipyard Neo: its errors, and what its routes share.

mod files;
mod history;
mod runs;
mod sandboxes;

use std::sync::Arc;

use axum::Extension;
use axum::extract::FromRequestParts;
use axum::http::{StatusCode, request, response};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use serde_json::{Value, json};
use shutfast_api::{Code, Error};

use crate::App;
use crate::body::Json;
use crate::compat::Routes;
use crate::compat::session::{Caller, Session};
use crate::error::ApiError;
use crate::routes::Ids;

const SANDBOX: &str = "/shipyard-neo/v1/sandboxes/{id}";

pub(super) fn routes() -> Routes {
    let served = sandboxes::routes()
        .merge(runs::routes())
        .merge(files::routes())
        .merge(history::routes());
    [
        "cargos",
        "cargos/{*rest}",
        "skills/{*rest}",
        "sandboxes/{id}/browser/{*rest}",
    ]
    .into_iter()
    .fold(served, |all, path| {
        all.route(
            &format!("/shipyard-neo/v1/{path}"),
            any(|| async { unsupported() }),
        )
    })
}

/// A refusal, with the protocol's code where that is finer than ours.
struct Fault(pub Error, pub Option<FinerCode>);

#[derive(Clone, Copy)]
struct FinerCode(pub &'static str);

type Reply<T = Json<Value>> = Result<T, Fault>;

impl From<Error> for Fault {
    fn from(refusal: Error) -> Self {
        Self(refusal, None)
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        (self.1.map(Extension), ApiError::from(self.0)).into_response()
    }
}

pub(in crate::compat) fn error(refusal: &Error, head: &mut response::Parts) -> Value {
    let usual = match refusal.code {
        Code::InvalidRequest | Code::MethodNotAllowed | Code::RequestTimeout | Code::TooLarge => {
            "validation_error"
        }
        Code::Denied => "forbidden",
        Code::IsolationUnavailable | Code::AuditUnavailable | Code::ShuttingDown => {
            "session_not_ready"
        }
        Code::SandboxLost => {
            head.status = StatusCode::BAD_GATEWAY;
            "ship_error"
        }
        Code::Internal => "internal_error",
        Code::Unauthorized | Code::NotFound | Code::Conflict | Code::QuotaExceeded => {
            refusal.code.name()
        }
    };
    let code = head
        .extensions
        .get::<FinerCode>()
        .map_or(usual, |finer| finer.0);
    json!({ "error": { "code": code, "message": refusal.to_string(), "details": refusal } })
}

fn unsupported() -> Fault {
    let message = "shutfast has no browser, cargo volumes or skill releases";
    let refusal = Error::invalid(message, "use the shell, Python and file calls");
    Fault(refusal, Some(FinerCode("capability_not_supported")))
}

/// The sandbox that the route names.
struct Sandbox(pub Session);

impl FromRequestParts<Arc<App>> for Sandbox {
    type Rejection = ApiError;

    async fn from_request_parts(
        request: &mut request::Parts,
        app: &Arc<App>,
    ) -> Result<Self, ApiError> {
        let caller = Caller::from_request_parts(request, app).await?;
        let Ids(id, _) = Ids::from_request_parts(request, app).await?;
        Ok(Self(
            caller.with_id(id.replacen("sandbox-", "sbx_", 1)).await?,
        ))
    }
}

fn done() -> Reply {
    Ok(Json(json!({ "status": "ok" })))
}
