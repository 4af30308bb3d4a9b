//! A run as one JSON response.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use shutfast_service::{Executed, PendingRun};

use crate::json::{Json, stored_json};

/// Answers with the result, or with a 202 if the run is waiting for approval.
pub(super) fn run_response(executed: Executed) -> Response {
    match executed {
        Executed::Ended(ended) => stored_json(ended.answer),
        Executed::Waiting(approval) => {
            let pending = PendingRun::waiting_for(&approval);
            (StatusCode::ACCEPTED, Json(pending)).into_response()
        }
    }
}
