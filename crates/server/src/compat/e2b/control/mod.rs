//! E2B's API for sandboxes and snapshots.

mod create;
mod fork;
mod lifecycle;
mod list;
mod metrics;
mod network;
mod paging;
mod replies;
mod snapshots;
mod timeouts;

use axum::routing::{any, get, post, put};

use super::errors::{E2bError, Unsupported};
use crate::compat::protocol::CompatRouter;

const SANDBOX: &str = "/e2b/sandboxes/{id}";

const UNSUPPORTED_ROUTES: [(&str, Unsupported); 8] = [
    ("/e2b/volumes", Unsupported::VOLUMES),
    ("/e2b/volumes/{*rest}", Unsupported::VOLUMES),
    ("/e2b/volumecontent/{*rest}", Unsupported::VOLUMES),
    ("/e2b/secrets", Unsupported::SECRETS),
    ("/e2b/secrets/{*rest}", Unsupported::SECRETS),
    ("/e2b/sandboxes/{id}/logs", Unsupported::LOGS),
    ("/e2b/v2/sandboxes/{id}/logs", Unsupported::LOGS),
    (
        "/e2b/sandboxes/{id}/paused-retention",
        Unsupported::RETENTION,
    ),
];

pub(super) fn routes() -> CompatRouter {
    let beneath = |suffix| format!("{SANDBOX}/{suffix}");
    let mut router = CompatRouter::new()
        .route(
            "/e2b/sandboxes",
            post(create::create).get(list::list_running),
        )
        .route("/e2b/v2/sandboxes", post(create::create).get(list::list))
        .route("/e2b/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/e2b/snapshots", get(snapshots::list))
        .route(SANDBOX, get(lifecycle::inspect).delete(lifecycle::kill))
        .route(&beneath("connect"), post(lifecycle::connect))
        .route(&beneath("resume"), post(lifecycle::connect))
        .route(&beneath("pause"), post(lifecycle::pause))
        .route(&beneath("timeout"), post(lifecycle::set_timeout))
        .route(&beneath("fork"), post(fork::fork))
        .route(&beneath("snapshots"), post(snapshots::create))
        .route(&beneath("metrics"), get(metrics::history))
        .route(&beneath("network"), put(network::update));
    for (route, feature) in UNSUPPORTED_ROUTES {
        router = router.route(
            route,
            any(move || async move { E2bError::from(feature.error()) }),
        );
    }
    router
}
