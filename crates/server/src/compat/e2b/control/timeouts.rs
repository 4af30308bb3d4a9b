//! How long a sandbox lives.

use std::time::Duration;

use shutfast_api::HumanDuration;
use shutfast_service::Service;

const DEFAULT_SECONDS: u64 = 300;

/// The life that a request's `timeout` gets. If that is less than it asked for, `notes` says so.
pub(super) fn granted_ttl(
    service: &Service,
    seconds: Option<u64>,
    notes: &mut Vec<String>,
) -> HumanDuration {
    let asked = HumanDuration(Duration::from_secs(seconds.unwrap_or(DEFAULT_SECONDS)));
    let max = service.sandboxes().max_ttl();
    if asked > max {
        notes.push(format!(
            "the timeout was lowered to {max}, which is the server's `sandbox_ttl`"
        ));
    }
    asked.min(max)
}
