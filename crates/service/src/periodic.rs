//! The work that a server repeats for as long as it runs.

use std::sync::Arc;
use std::time::Duration;

use shutfast_store::Store;

use crate::errors::log_if_failed;
use crate::one_shot::OneShotInstances;
use crate::sandboxes::Sandboxes;
use crate::settings::CurrentSettings;

const SHORT_INTERVAL: Duration = Duration::from_millis(500);
const LONG_INTERVAL: Duration = Duration::from_secs(3);

/// The periodic tasks, and the parts that they work on. It has no timer: its owner repeats each task.
pub struct PeriodicWork {
    pub(crate) store: Arc<Store>,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) one_shot: Arc<OneShotInstances>,
}

/// One of [`PeriodicWork::TASKS`].
#[derive(Clone, Copy)]
pub struct PeriodicTask {
    /// The pause between the end of one round and the start of the next.
    pub interval: Duration,
    work: fn(&PeriodicWork),
}

impl PeriodicTask {
    const fn every(interval: Duration, work: fn(&PeriodicWork)) -> Self {
        Self { interval, work }
    }
}

impl PeriodicWork {
    /// Repeat each task independently, so that a slow one delays no other.
    pub const TASKS: &[PeriodicTask] = &[
        PeriodicTask::every(SHORT_INTERVAL, Self::flush_store),
        PeriodicTask::every(SHORT_INTERVAL, |work| work.sandboxes.expire(None)),
        PeriodicTask::every(SHORT_INTERVAL, |work| work.sandboxes.stop_idle()),
        PeriodicTask::every(SHORT_INTERVAL, |work| work.one_shot.expire()),
        PeriodicTask::every(SHORT_INTERVAL, Self::recheck_grants),
        PeriodicTask::every(LONG_INTERVAL, Self::expire_results),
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
    }

    /// Undoes what detached processes have planted in granted folders.
    fn recheck_grants(&self) {
        for sandbox in self.sandboxes.all() {
            // Building and closing an instance each make their own check.
            if let Some(current) = sandbox.state.instance() {
                log_if_failed(current.instance.recheck_grants());
            }
        }
    }
}
