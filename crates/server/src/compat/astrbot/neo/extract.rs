//! Finding the sandbox that a Shipyard Neo route names.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use crate::app::App;
use crate::compat::session::{CompatCaller, CompatSession};
use crate::error::{ApiError, ApiResult};
use crate::extract::PathId;

/// The route of one sandbox, which most other routes are beneath.
pub(super) const SANDBOX: &str = "/shipyard-neo/v1/sandboxes/{id}";

/// The sandbox that the route names. The protocol's ids start with `sandbox-`, where ours have `sbx_`.
pub(super) struct NeoSandbox(pub CompatSession);

impl FromRequestParts<Arc<App>> for NeoSandbox {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> ApiResult<Self> {
        let caller = CompatCaller::from_request_parts(request, app).await?;
        let PathId(id) = PathId::from_request_parts(request, app).await?;
        let session = caller
            .find_by_id(id.replacen("sandbox-", "sbx_", 1))
            .await?;
        Ok(Self(session))
    }
}
