//! Deciding approvals and waiting for them to change, for the API and the console.

use std::sync::Arc;
use std::time::Duration;

use shutfast_api::Error;
use shutfast_store::{Approval, Token};
use tokio::time::{Instant, timeout_at};

use crate::app::App;

/// How soon the server notices an expiry, or a decision that `shutfast approvals` wrote to the database.
pub(crate) const APPROVAL_POLL_INTERVAL: Duration = Duration::from_millis(250);

impl App {
    /// Approves or denies a run, and wakes whoever waits for it. This blocks.
    pub(crate) fn decide(
        &self,
        who: &Token,
        id: &str,
        approve: bool,
        note: Option<&str>,
    ) -> Result<Approval, Error> {
        let decided = self.service.approvals().decide(who, id, approve, note);
        self.approvals_changed.notify_waiters();
        decided
    }

    /// Calls `read` whenever an approval may have changed. Returns the first value that `is_enough`,
    /// or the latest one at the deadline.
    pub(crate) async fn watch_approvals<T: Send + 'static>(
        self: &Arc<Self>,
        deadline: Instant,
        read: impl Fn(&Self) -> Result<T, Error> + Clone + Send + 'static,
        is_enough: impl Fn(&T) -> bool,
    ) -> Result<T, Error> {
        loop {
            let changed = self.approvals_changed.notified();
            let seen = self.blocking(read.clone()).await?;
            if is_enough(&seen) || Instant::now() >= deadline {
                return Ok(seen);
            }
            let next_poll = deadline.min(Instant::now() + APPROVAL_POLL_INTERVAL);
            // A change and a timeout both start the next round.
            drop(timeout_at(next_poll, changed).await);
        }
    }
}
