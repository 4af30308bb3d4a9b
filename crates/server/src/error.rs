//! Refusals as HTTP responses.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use shutfast_api::{Code, Error};
use utoipa::ToSchema;

pub(crate) type Answer<T = Response> = Result<T, ApiError>;

#[derive(Serialize, ToSchema)]
pub(crate) struct ApiError {
    pub error: Error,
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self { error }
    }
}

pub(crate) fn internal() -> Error {
    Error::new(
        Code::Internal,
        "the server failed in the middle of this request",
        "the operator's log has the cause",
    )
}

pub(crate) fn status(code: Code) -> StatusCode {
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
        Code::IsolationUnavailable | Code::AuditUnavailable | Code::ShuttingDown => {
            StatusCode::SERVICE_UNAVAILABLE
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let code = self.error.code;
        let body = serde_json::to_string(&self).expect("a refusal is plain data");
        let mut response = (
            status(code),
            [(header::CONTENT_TYPE, "application/json")],
            body,
        )
            .into_response();
        let (headers, value) = (response.headers_mut(), HeaderValue::from_static);
        match code {
            Code::Unauthorized => headers.insert(header::WWW_AUTHENTICATE, value("Bearer")),
            Code::QuotaExceeded | Code::ShuttingDown => {
                headers.insert(header::RETRY_AFTER, value("1"))
            }
            _ => None,
        };
        // For the guard, which records every refusal and gives it a borrowed protocol's shape.
        response.extensions_mut().insert(code);
        response.extensions_mut().insert(self.error);
        response
    }
}
