//! The work that a server repeats in the background for as long as it runs.

use std::sync::Arc;
use std::time::Duration;

use shutfast_service::Service;
use tokio::time::{Instant, sleep, timeout_at};

use crate::app::App;
use crate::approvals::APPROVAL_POLL_INTERVAL;

const HALF_A_SECOND: Duration = Duration::from_millis(500);

/// Each task, and the pause between the end of one round and the start of the next. The tasks run
/// independently, so that a slow one delays no other.
const CHORES: [(ChoreTask, Duration); 7] = [
    (ChoreTask::Call(Service::flush), HALF_A_SECOND),
    (ChoreTask::Call(expire_all_sandboxes), HALF_A_SECOND),
    (ChoreTask::Call(Service::stop_idle_sandboxes), HALF_A_SECOND),
    (ChoreTask::Call(Service::expire_pools), HALF_A_SECOND),
    (ChoreTask::Call(Service::recheck_grants), HALF_A_SECOND),
    (ChoreTask::StartApprovedRuns, APPROVAL_POLL_INTERVAL),
    (
        ChoreTask::Call(Service::expire_results),
        Duration::from_secs(3),
    ),
];

enum ChoreTask {
    /// A blocking call that needs only the service.
    Call(fn(&Service)),
    /// Settles the approvals that were decided or have expired. It also runs as soon as one changes.
    StartApprovedRuns,
}

pub(crate) fn start(app: &Arc<App>) {
    for (task, interval) in CHORES {
        let app = app.clone();
        match task {
            ChoreTask::Call(call) => tokio::spawn(repeat(app, call, interval)),
            ChoreTask::StartApprovedRuns => tokio::spawn(start_approved_runs(app, interval)),
        };
    }
}

fn expire_all_sandboxes(service: &Service) {
    service.expire_sandboxes(None);
}

async fn repeat(app: Arc<App>, call: fn(&Service), interval: Duration) {
    loop {
        sleep(interval).await;
        let round = app.blocking(move |app| {
            call(&app.service);
            Ok(())
        });
        // A round fails only by a panic. That has been logged, and the next round may do better.
        drop(round.await);
    }
}

async fn start_approved_runs(app: Arc<App>, interval: Duration) {
    let mut is_failing = false;
    loop {
        let changed = app.approvals_changed.notified();
        match app.blocking(|app| app.service.due_runs()).await {
            Ok(due_runs) => {
                is_failing = false;
                for due in due_runs {
                    // The run goes on by itself, and the service records a failure for its caller.
                    drop(app.blocking(|app| {
                        if let Some(ended) = app.service.execute_approved(due) {
                            app.metrics.count_run(ended.result.outcome);
                        }
                        app.run_ended.notify_waiters();
                        app.approvals_changed.notify_waiters();
                        Ok(())
                    }));
                }
            }
            // This is tried several times a second, so only the first failure in a row is logged.
            Err(_) if is_failing => {}
            Err(error) => {
                is_failing = true;
                tracing::error!(code = %error.code, "approved runs cannot be started: {error}");
            }
        }
        // A change and a timeout both start the next round.
        drop(timeout_at(Instant::now() + interval, changed).await);
    }
}
