//! Shipyard Neo's errors, and the answers that its routes share.

use axum::Extension;
use axum::http::{StatusCode, response};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shutfast_api::{Code, Error};

use crate::error::ApiError;
use crate::json::Json;

pub(super) type NeoResult<T = Json<Value>> = Result<T, NeoError>;

/// An error, with the protocol's own code where that is more specific than ours.
pub(super) struct NeoError {
    error: Error,
    code: Option<NeoErrorCode>,
}

/// This reaches `error_body` in the response's extensions.
#[derive(Clone, Copy)]
struct NeoErrorCode(&'static str);

impl NeoError {
    pub fn with_code(error: Error, code: &'static str) -> Self {
        Self {
            error,
            code: Some(NeoErrorCode(code)),
        }
    }
}

impl From<Error> for NeoError {
    fn from(error: Error) -> Self {
        Self { error, code: None }
    }
}

impl IntoResponse for NeoError {
    fn into_response(self) -> Response {
        (self.code.map(Extension), ApiError::from(self.error)).into_response()
    }
}

pub(super) fn error_body(error: &Error, head: &mut response::Parts) -> Value {
    if error.code == Code::SandboxLost {
        head.status = StatusCode::BAD_GATEWAY;
    }
    let code = match head.extensions.get::<NeoErrorCode>() {
        Some(NeoErrorCode(specific)) => specific,
        None => general_code(error.code),
    };
    json!({ "error": { "code": code, "message": error.to_string(), "details": error } })
}

fn general_code(code: Code) -> &'static str {
    match code {
        Code::InvalidRequest | Code::MethodNotAllowed | Code::RequestTimeout | Code::TooLarge => {
            "validation_error"
        }
        Code::Denied => "forbidden",
        Code::IsolationUnavailable
        | Code::AuditUnavailable
        | Code::ShuttingDown
        | Code::ServerBusy => "session_not_ready",
        Code::SandboxLost => "ship_error",
        Code::Internal => "internal_error",
        Code::Unauthorized | Code::NotFound | Code::Conflict | Code::QuotaExceeded => code.name(),
    }
}

pub(super) fn unsupported() -> NeoError {
    let message = "shutfast has no browser, cargo volumes or skill releases";
    let error = Error::invalid(message, "use the shell, Python and file calls");
    NeoError::with_code(error, "capability_not_supported")
}

pub(super) fn status_ok() -> NeoResult {
    Ok(Json(json!({ "status": "ok" })))
}
