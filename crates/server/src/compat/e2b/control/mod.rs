//! E2B's API for sandboxes and snapshots.

mod create;
mod lifecycle;
mod replies;

use axum::routing::{any, get, post};

use super::errors::{E2bError, unsupported};
use crate::compat::protocol::CompatRouter;

/// The first segments of the routes that shutfast does not have, with the feature and what to do without it.
const UNSUPPORTED_ROUTES: [(&str, &str, &str); 3] = [
    ("volumes", "volumes", create::INSTEAD_OF_VOLUMES),
    ("volumecontent", "volumes", create::INSTEAD_OF_VOLUMES),
    (
        "secrets",
        "E2B's secrets",
        "have the operator put `network.secrets` in a profile",
    ),
];

pub(super) fn routes() -> CompatRouter {
    let mut router = CompatRouter::new()
        .route("/e2b/sandboxes", post(create::create))
        .route("/e2b/v2/sandboxes", post(create::create))
        .route(
            "/e2b/sandboxes/{id}",
            get(lifecycle::inspect).delete(lifecycle::kill),
        );
    for (segment, feature, remedy) in UNSUPPORTED_ROUTES {
        let refuse = any(move || async move { E2bError::from(unsupported(feature, remedy)) });
        router = router
            .route(&format!("/e2b/{segment}"), refuse.clone())
            .route(&format!("/e2b/{segment}/{{*rest}}"), refuse);
    }
    router
}
