//! The work that a server repeats for as long as it runs.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use shutfast_api::Error;
use shutfast_store::Store;

use crate::errors::{log_error, log_if_failed};
use crate::one_shot::OneShotInstances;
use crate::outdated_runs::cancel_outdated_runs;
use crate::sandboxes::Sandboxes;
use crate::settings::CurrentSettings;
use crate::sweep::sweep;
use crate::uploads::Uploads;
use crate::usage::SAMPLE_INTERVAL;

const SHORT_INTERVAL: Duration = Duration::from_millis(500);
const LONG_INTERVAL: Duration = Duration::from_secs(3);

/// The periodic tasks, and the parts that they work on. It has no timer: its owner repeats each task.
pub struct PeriodicWork {
    pub(crate) store: Arc<Store>,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) one_shot: Arc<OneShotInstances>,
    pub(crate) uploads: Arc<Uploads>,
    /// Why the last trim of the audit log failed, so that a lasting cause is logged once.
    pub(crate) trim_failure: Mutex<Option<Error>>,
}

/// One of [`PeriodicWork::TASKS`].
#[derive(Clone, Copy)]
pub struct PeriodicTask {
    /// The pause before each round.
    pub interval: Duration,
    /// Whether the next round is due even if this one has not ended. Such a task may wait for one sandbox,
    /// and its later rounds pass that sandbox by.
    pub overlaps: bool,
    work: fn(&PeriodicWork),
}

impl PeriodicTask {
    const fn every(interval: Duration, work: fn(&PeriodicWork)) -> Self {
        Self {
            interval,
            overlaps: false,
            work,
        }
    }

    const fn for_sandboxes(work: fn(&PeriodicWork)) -> Self {
        Self {
            overlaps: true,
            ..Self::every(SHORT_INTERVAL, work)
        }
    }
}

impl PeriodicWork {
    /// Repeat each task independently, so that a slow one delays no other.
    pub const TASKS: &[PeriodicTask] = &[
        PeriodicTask::every(SHORT_INTERVAL, Self::flush_store),
        PeriodicTask::for_sandboxes(|work| work.sandboxes.expire()),
        PeriodicTask::for_sandboxes(|work| work.sandboxes.pause_expired()),
        PeriodicTask::for_sandboxes(|work| work.sandboxes.stop_idle()),
        PeriodicTask::every(SAMPLE_INTERVAL, |work| work.sandboxes.sample_usage()),
        PeriodicTask::every(SHORT_INTERVAL, |work| work.one_shot.expire()),
        PeriodicTask::every(SHORT_INTERVAL, |work| {
            cancel_outdated_runs(&work.sandboxes.runs, &work.settings);
        }),
        PeriodicTask::for_sandboxes(Self::recheck_grants),
        PeriodicTask::for_sandboxes(|work| log_if_failed(work.sandboxes.parts.collect())),
        PeriodicTask::every(LONG_INTERVAL, Self::expire_results),
        PeriodicTask::every(LONG_INTERVAL, |work| log_if_failed(work.uploads.expire())),
        PeriodicTask::every(LONG_INTERVAL, Self::trim_audit),
    ];

    /// Does one round of a task. This blocks.
    pub fn run(&self, task: PeriodicTask) {
        (task.work)(self);
    }

    /// Puts the store's writes on the disk, which bounds what a power cut can lose.
    fn flush_store(&self) {
        log_if_failed(self.store.checkpoint());
    }

    fn expire_results(&self) {
        let server = self.settings.get().config.server.clone();
        log_if_failed(
            self.store
                .expire_runs(server.result_retention, server.result_storage.0),
        );
        if !server.keep_code {
            log_if_failed(self.store.forget_code());
        }
    }

    fn trim_audit(&self) {
        let retention = self.settings.get().config.server.audit_retention;
        let failure = self.store.trim_audit(retention).err();
        let mut last_failure = self.trim_failure.lock();
        if let Some(error) = &failure
            && failure != *last_failure
        {
            log_error(error);
        }
        *last_failure = failure;
    }

    /// Undoes what detached processes have planted in granted folders.
    fn recheck_grants(&self) {
        sweep(self.sandboxes.all(), |sandbox| {
            // Building and closing an instance each make their own check.
            if let Some(current) = sandbox.state.instance() {
                log_if_failed(current.instance.recheck_grants());
            }
        });
    }
}
