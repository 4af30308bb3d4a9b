//! shutfast's own HTTP API.
//!
//! To add a route, write a handler with a `#[utoipa::path]` attribute, and list it in the `routes` of
//! its file. The attribute gives the path, the OpenAPI entry and the query parameters that the guard
//! accepts. A route under a new prefix needs an admin's token, unless `RouteAccess::of` says otherwise.

mod admin;
mod approvals;
mod batches;
mod changes;
mod events;
mod files;
mod following;
mod interpreters;
mod openapi;
mod operations;
mod output_events;
mod pausing;
mod ports;
mod processes;
mod run_response;
mod runs;
mod sandboxes;
mod watches;

use std::collections::HashMap;
use std::sync::Arc;

use axum::{Extension, Router};

use self::openapi::OpenApiJson;
use crate::app::App;
use crate::extract::ApiRouter;

pub(crate) struct ApiRoutes {
    pub router: Router<Arc<App>>,
    /// The query parameters that each `METHOD /route` declares.
    pub query_parameters: HashMap<String, Vec<String>>,
}

pub(crate) fn api() -> ApiRoutes {
    let (router, mut document) = ApiRouter::with_openapi(openapi::empty_document())
        .merge(runs::routes())
        .merge(processes::routes())
        .merge(batches::routes())
        .merge(sandboxes::routes())
        .merge(pausing::routes())
        .merge(interpreters::routes())
        .merge(files::routes())
        .merge(watches::routes())
        .merge(ports::routes())
        .merge(changes::routes())
        .merge(approvals::routes())
        .merge(admin::routes())
        .merge(operations::routes())
        .split_for_parts();
    let query_parameters = openapi::complete(&mut document);
    let json = document.to_json().expect("the document is plain data");
    ApiRoutes {
        router: router.layer(Extension(OpenApiJson(json.into()))),
        query_parameters,
    }
}
