//! The extractors and the router type that handlers share. `Json` and `Query` have files of their own.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{FromRequestParts, RawPathParams, State};
use axum::http::request::Parts;
use shutfast_api::{Code, Error};
use shutfast_store::Token;
use utoipa_axum::router::OpenApiRouter;

use crate::app::App;
use crate::error::{ApiError, ApiResult};

/// Routes that are described in `/openapi.json`.
pub(crate) type ApiRouter = OpenApiRouter<Arc<App>>;
pub(crate) type AppState = State<Arc<App>>;
/// The token that the guard has checked.
pub(crate) type CallerToken = Extension<Token>;

/// A route's first path parameter.
pub(crate) struct PathId(pub String);

/// A route's second path parameter, which names something within what the first names.
pub(crate) struct InnerPathId(pub String);

impl<S: Sync> FromRequestParts<S> for PathId {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, _: &S) -> ApiResult<Self> {
        Ok(Self(path_parameter(request, 0).await?))
    }
}

impl<S: Sync> FromRequestParts<S> for InnerPathId {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, _: &S) -> ApiResult<Self> {
        Ok(Self(path_parameter(request, 1).await?))
    }
}

async fn path_parameter(request: &mut Parts, index: usize) -> Result<String, Error> {
    let malformed = || Error::new(Code::NotFound, "the id is not text", "check the URL");
    let parameters = RawPathParams::from_request_parts(request, &())
        .await
        .map_err(|_| malformed())?;
    let (_, value) = parameters.iter().nth(index).ok_or_else(malformed)?;
    Ok(value.to_owned())
}
