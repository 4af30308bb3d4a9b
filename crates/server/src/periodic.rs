//! The timers that repeat the service's periodic tasks, start approved runs and look for a new certificate.

use std::sync::Arc;
use std::time::Duration;

use shutfast_service::{PeriodicTask, PeriodicWork};
use tokio::time::{Instant, sleep, timeout_at};

use crate::app::App;
use crate::approvals::APPROVAL_POLL_INTERVAL;

const CERTIFICATE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn start(app: &Arc<App>) {
    for task in PeriodicWork::TASKS {
        tokio::spawn(repeat(app.clone(), *task));
    }
    tokio::spawn(start_approved_runs(app.clone()));
    tokio::spawn(refresh_certificate(app.clone()));
}

/// Returns at once if there is no TLS, which a reload cannot change.
async fn refresh_certificate(app: Arc<App>) {
    loop {
        let Some(certificate) = app.transport.read().tls.clone() else {
            return;
        };
        // It fails only by a panic, which has been logged.
        drop(tokio::task::spawn_blocking(move || certificate.refresh()).await);
        sleep(CERTIFICATE_INTERVAL).await;
    }
}

async fn repeat(app: Arc<App>, task: PeriodicTask) {
    loop {
        sleep(task.interval).await;
        let round = app.blocking(move |app| {
            app.service.periodic_work().run(task);
            Ok(())
        });
        if !task.overlaps {
            // A round fails only by a panic. That has been logged, and the next round may do better.
            drop(round.await);
        }
    }
}

/// Settles the approvals that were decided or have expired, at intervals and as soon as one changes.
async fn start_approved_runs(app: Arc<App>) {
    let mut is_failing = false;
    loop {
        let changed = app.approvals_changed.notified();
        match app.blocking(|app| app.service.approvals().due_runs()).await {
            Ok(due_runs) => {
                is_failing = false;
                for due in due_runs {
                    app.spawn_approved_run(due);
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
        drop(timeout_at(Instant::now() + APPROVAL_POLL_INTERVAL, changed).await);
    }
}
