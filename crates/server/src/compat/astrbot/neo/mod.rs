//! Shipyard Neo.

mod extract;
mod files;
mod history;
mod reply;
mod runs;
mod sandboxes;

use axum::routing::{any, get};

use self::reply::{error_body, unsupported};
use crate::compat::astrbot::health::health;
use crate::compat::protocol::{CompatProtocol, CompatRouter, Credentials};

pub(crate) const SHIPYARD_NEO: CompatProtocol = CompatProtocol {
    name: "shipyard-neo",
    docs_page: "docs/adapters/astrbot.md",
    routes,
    open_routes: &["/shipyard-neo/health"],
    credentials: Credentials::Bearer,
    is_patient: false,
    error_body,
};

/// The routes, beneath `/shipyard-neo/v1`, of features that shutfast does not have.
const UNSUPPORTED_ROUTES: [&str; 4] = [
    "cargos",
    "cargos/{*rest}",
    "skills/{*rest}",
    "sandboxes/{id}/browser/{*rest}",
];

fn routes() -> CompatRouter {
    let mut router = CompatRouter::new()
        .route("/shipyard-neo/health", get(health))
        .merge(sandboxes::routes())
        .merge(runs::routes())
        .merge(files::routes())
        .merge(history::routes());
    for path in UNSUPPORTED_ROUTES {
        router = router.route(
            &format!("/shipyard-neo/v1/{path}"),
            any(|| async { unsupported() }),
        );
    }
    router
}
