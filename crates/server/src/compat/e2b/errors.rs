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

/// A feature of E2B's that shutfast does not have, and what to do without it.
#[derive(Clone, Copy)]
pub(super) struct Unsupported(&'static str, &'static str);

impl Unsupported {
    pub const VOLUMES: Self = Self(
        "volumes",
        "use a snapshot, or have the operator grant a folder in a profile",
    );
    pub const SECRETS: Self = Self("E2B's secrets", Self::USE_PROFILE_SECRETS);
    pub const IDENTITY: Self = Self("workload identity", Self::USE_PROFILE_SECRETS);
    pub const TRANSFORMS: Self = Self("`rules` that change requests", Self::USE_PROFILE_SECRETS);
    pub const OWN_ROUTES_OUT: Self = Self(
        "`dnsServers` or `egressProxy`",
        "leave them out; the server's own proxy looks names up and connects",
    );
    pub const PORT_OPTIONS: Self = Self(
        "`maskRequestHost`, `httpsPorts` or turning off `exposeLocalhostPorts`",
        "leave them out, and serve plain HTTP on any address",
    );
    pub const MEMORY_SNAPSHOTS: Self = Self(
        "snapshots of memory",
        "take one of the files, or pause the sandbox to keep its processes",
    );
    pub const RESIZING: Self = Self(
        "changing a sandbox's memory or CPUs",
        "create a sandbox of the new size from a snapshot",
    );
    pub const RETENTION: Self = Self(
        "a sandbox's own time to stay paused",
        "kill the sandbox when it is no longer needed, or have the operator set server.paused_ttl",
    );
    pub const LOGS: Self = Self("a sandbox's logs", "look at its runs in the console");
    const USE_PROFILE_SECRETS: &str =
        "have the operator add the credential to a profile's network.secrets";

    pub fn error(self) -> Error {
        unsupported(self.0, self.1)
    }
}

pub(super) fn error_body(error: &Error, head: &mut response::Parts) -> Value {
    adjust_head(error, head);
    // Clients compare the whole of this one.
    if *error == expired_signature() {
        return json!({ "code": head.status.as_u16(), "message": error.message });
    }
    json!({ "code": head.status.as_u16(), "error_code": error.code, "message": error.to_string() })
}

pub(super) fn expired_signature() -> Error {
    Error::new(
        Code::Unauthorized,
        "signature is already expired",
        "ask the client for a new URL",
    )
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
