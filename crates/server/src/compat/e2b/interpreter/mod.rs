//! The routes of E2B's code interpreter. A context is one of the sandbox's interpreters, or a named shell.

mod contexts;
mod execute;
mod lines;

use axum::routing::{delete, get, post};

use crate::compat::protocol::CompatRouter;

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/e2b/execute", post(execute::execute))
        .route("/e2b/contexts", get(contexts::list).post(contexts::create))
        .route("/e2b/contexts/{id}", delete(contexts::remove))
        .route("/e2b/contexts/{id}/restart", post(contexts::restart))
}
