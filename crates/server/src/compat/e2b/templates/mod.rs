//! E2B's templates, which are what a sandbox is made from. A build runs its steps in a sandbox, and ends in a snapshot.

mod build;
mod build_log;
mod build_routes;
mod build_sandbox;
mod copy;
mod names;
mod resolve;
mod steps;
mod tag_routes;
mod unsaved_files;

use axum::routing::{delete, get, post};

pub(super) use self::resolve::resolve_template;
use super::upload_urls::UPLOAD_ROUTE;
use crate::compat::protocol::CompatRouter;

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/e2b/v3/templates", post(build_routes::request))
        .route(
            UPLOAD_ROUTE,
            get(build_routes::offer_upload).put(build_routes::upload),
        )
        .route(
            "/e2b/v2/templates/{template}/builds/{build}",
            post(build_routes::start),
        )
        .route(
            "/e2b/templates/{template}/builds/{build}/status",
            get(build_routes::status),
        )
        .route(
            "/e2b/templates/aliases/{template}",
            get(tag_routes::look_up),
        )
        .route(
            "/e2b/templates/tags",
            post(tag_routes::assign).delete(tag_routes::unassign),
        )
        .route("/e2b/templates/{template}/tags", get(tag_routes::list))
        .route("/e2b/templates/{template}", delete(tag_routes::remove))
}
