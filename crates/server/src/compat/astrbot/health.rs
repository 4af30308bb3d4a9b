//! The health check of both protocols. AstrBot sends no token with it.

use serde_json::{Value, json};

use crate::json::Json;

pub(super) async fn health() -> Json<Value> {
    Json(json!({ "status": "ok" }))
}
