//! Puts the API, the compatibility protocols and the console together behind their guards.

use std::sync::Arc;

use axum::{Router, middleware};
use shutfast_api::{Cause, Code, Error};

use crate::app::App;
use crate::error::ApiError;
use crate::guard::{RequestGuard, guard};
use crate::{compat, console, routes};

pub(crate) fn router(app: &Arc<App>) -> Router {
    let api = routes::api();
    let request_guard = Arc::new(RequestGuard {
        app: app.clone(),
        query_parameters: api.query_parameters,
    });
    let guarded = api
        .router
        .merge(compat::routes())
        .fallback(no_such_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(request_guard, guard))
        .with_state(app.clone());
    console::router(app).fallback_service(guarded)
}

async fn no_such_route() -> ApiError {
    routing_error(Code::NotFound, "there is no such route")
}

async fn wrong_method() -> ApiError {
    routing_error(
        Code::MethodNotAllowed,
        "this route does not take that method",
    )
}

fn routing_error(code: Code, message: &str) -> ApiError {
    let error = Error::new(code, message, "/openapi.json lists the routes");
    error.caused_by(Cause::SchemaMismatch).into()
}
