//! Errors in the two shapes that E2B's clients parse.

use axum::Extension;
use axum::http::{HeaderValue, StatusCode, response};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shutfast_api::{Code, Error};

use crate::error::ApiError;

pub(super) type E2bResult<T = Response> = Result<T, E2bError>;

/// An error, with the status that E2B's clients expect where that is not our own.
pub(super) struct E2bError {
    pub error: Error,
    status: Option<ExpectedStatus>,
}

/// This reaches the functions that build the body in the response's extensions.
#[derive(Clone, Copy)]
struct ExpectedStatus(StatusCode);

impl E2bError {
    pub fn with_status(error: Error, status: StatusCode) -> Self {
        Self {
            error,
            status: Some(ExpectedStatus(status)),
        }
    }

    /// For a request to a sandbox that has ended or is paused. Clients look for the words `was not found`.
    pub fn not_running(remedy: &str) -> Self {
        let error = Error::new(Code::NotFound, "the sandbox was not found running", remedy);
        Self::with_status(error, StatusCode::BAD_GATEWAY)
    }
}

impl From<Error> for E2bError {
    fn from(error: Error) -> Self {
        Self {
            error,
            status: None,
        }
    }
}

impl From<ApiError> for E2bError {
    fn from(ApiError { error }: ApiError) -> Self {
        error.into()
    }
}

impl IntoResponse for E2bError {
    fn into_response(self) -> Response {
        (self.status.map(Extension), ApiError::from(self.error)).into_response()
    }
}

/// For a feature of E2B's that shutfast does not have.
pub(super) fn unsupported(feature: &str, remedy: &str) -> Error {
    Error::invalid(format!("shutfast does not support {feature}"), remedy)
}

pub(super) fn error_body(error: &Error, head: &mut response::Parts) -> Value {
    adjust_head(error, head);
    json!({ "code": head.status.as_u16(), "error_code": error.code, "message": error.to_string() })
}

pub(super) fn rpc_error_body(error: &Error, head: &mut response::Parts) -> Value {
    adjust_head(error, head);
    let code = match head.status {
        StatusCode::BAD_GATEWAY => "unavailable",
        _ => connect_code(error.code),
    };
    json!({ "code": code, "message": error.to_string() })
}

fn adjust_head(error: &Error, head: &mut response::Parts) {
    if let Some(ExpectedStatus(status)) = head.extensions.get() {
        head.status = *status;
    }
    // Clients would try a 502 or 503 three more times.
    if matches!(error.code, Code::NotFound | Code::IsolationUnavailable) {
        head.headers
            .insert("should-retry", HeaderValue::from_static("false"));
    }
}

pub(super) fn connect_code(code: Code) -> &'static str {
    match code {
        Code::InvalidRequest | Code::TooLarge => "invalid_argument",
        Code::Unauthorized => "unauthenticated",
        Code::Denied => "permission_denied",
        Code::NotFound => "not_found",
        Code::MethodNotAllowed => "unimplemented",
        Code::RequestTimeout => "deadline_exceeded",
        Code::Conflict | Code::IsolationUnavailable => "failed_precondition",
        Code::QuotaExceeded | Code::ServerBusy => "resource_exhausted",
        Code::AuditUnavailable | Code::ShuttingDown | Code::SandboxLost => "unavailable",
        Code::Internal => "internal",
    }
}
