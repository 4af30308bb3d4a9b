//! Errors as HTTP responses.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use shutfast_api::{Code, Error};
use utoipa::ToSchema;

pub(crate) type ApiResult<T = Response> = Result<T, ApiError>;

#[derive(Serialize, ToSchema)]
pub(crate) struct ApiError {
    pub error: Error,
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self { error }
    }
}

pub(crate) fn internal_error() -> Error {
    Error::new(
        Code::Internal,
        "the server failed in the middle of this request",
        "the operator's log has the cause",
    )
}

pub(crate) fn cannot_start(error: impl Into<std::io::Error>) -> Error {
    Error::new(
        Code::Internal,
        format!("the server could not start: {}", error.into()),
        "check ulimit -n and ulimit -u",
    )
}

pub(crate) fn http_status(code: Code) -> StatusCode {
    match code {
        Code::InvalidRequest => StatusCode::BAD_REQUEST,
        Code::Unauthorized => StatusCode::UNAUTHORIZED,
        Code::Denied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        Code::RequestTimeout => StatusCode::REQUEST_TIMEOUT,
        Code::Conflict => StatusCode::CONFLICT,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::QuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
        Code::SandboxLost | Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        Code::IsolationUnavailable
        | Code::AuditUnavailable
        | Code::ShuttingDown
        | Code::ServerBusy => StatusCode::SERVICE_UNAVAILABLE,
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let code = self.error.code;
        let body = serde_json::to_string(&self).expect("an error is plain data");
        let content_type = [(header::CONTENT_TYPE, "application/json")];
        let mut response = (http_status(code), content_type, body).into_response();
        let headers = response.headers_mut();
        match code {
            Code::Unauthorized => {
                headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            Code::QuotaExceeded | Code::ShuttingDown | Code::ServerBusy => {
                headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
            }
            _ => {}
        }
        // The guard reads these, to record the error and to give it a compatibility protocol's shape.
        response.extensions_mut().insert(code);
        response.extensions_mut().insert(self.error);
        response
    }
}
