//! The two protocols of AstrBot's sandbox booters, Shipyard Neo and Shipyard v1.

mod execution;
pub(super) mod neo;
mod operations;
mod paths;
pub(super) mod ship;
mod upload;

use axum::routing::get;
use serde_json::{Value, json};

use super::Routes;
use crate::body::Json;

pub(super) fn routes() -> Routes {
    let open = Routes::new()
        .route("/shipyard/health", get(health))
        .route("/shipyard-neo/health", get(health));
    open.merge(neo::routes()).merge(ship::routes())
}

async fn health() -> Json<Value> {
    Json(json!({ "status": "ok" }))
}
