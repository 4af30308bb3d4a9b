//! Starts runs once they are approved, and waits for approvals to change.

use std::sync::Arc;
use std::time::Duration;

use shutfast_api::Error;
use shutfast_store::{Approval, Token};
use tokio::time::{Instant, timeout_at};

use crate::App;

/// How soon a decision is noticed that the operator's command wrote to the database, or an expiry.
const LOOK_EVERY: Duration = Duration::from_millis(250);

pub(crate) async fn start_approved_runs(app: Arc<App>) {
    let mut is_failing = false;
    loop {
        let changed = app.approvals_changed.notified();
        let due_runs = app.blocking(|app| app.service.due_runs()).await;
        // It is tried again several times a second, so only the first failure in a row is logged.
        if !is_failing && let Err(refusal) = &due_runs {
            tracing::error!(code = %refusal.code, "approved runs cannot be started: {refusal}");
        }
        is_failing = due_runs.is_err();
        for due in due_runs.unwrap_or_default() {
            // A run's own failure is recorded for its caller.
            drop(app.blocking(|app| {
                app.service
                    .execute_approved(due)
                    .inspect(|ended| app.metrics.count_run(ended.result.outcome));
                app.run_ended.notify_waiters();
                app.approvals_changed.notify_waiters();
                Ok(())
            }));
        }
        drop(timeout_at(Instant::now() + LOOK_EVERY, changed).await);
    }
}

impl App {
    /// Blocks.
    pub(crate) fn decide(
        &self,
        who: &Token,
        id: &str,
        approve: bool,
        note: Option<&str>,
    ) -> Result<Approval, Error> {
        let decided = self.service.decide(who, id, approve, note);
        self.approvals_changed.notify_waiters();
        decided
    }

    /// Looks whenever an approval may have changed, until `is_enough` or the deadline.
    pub(crate) async fn watch_approvals<T: Send + 'static>(
        self: &Arc<Self>,
        deadline: Instant,
        look: impl Fn(&Self) -> Result<T, Error> + Clone + Send + 'static,
        is_enough: impl Fn(&T) -> bool,
    ) -> Result<T, Error> {
        loop {
            let changed = self.approvals_changed.notified();
            let seen = self.blocking(look.clone()).await?;
            if is_enough(&seen) || Instant::now() >= deadline {
                return Ok(seen);
            }
            drop(timeout_at(deadline.min(Instant::now() + LOOK_EVERY), changed).await);
        }
    }
}
