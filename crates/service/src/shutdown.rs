//! Stops the service.

use std::time::{Duration, Instant};

use serde_json::json;
use shutfast_api::Error;
use shutfast_store::{Actor, StopReason};

use crate::backups;
use crate::errors::log_if_failed;
use crate::handle::{CancelCause, RunHandle};
use crate::sandbox::Sandbox;
use crate::service::Service;
use crate::stops::PendingStop;

/// How long cancelled runs have to end and be recorded.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(3);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Service {
    /// Refuses new work, and stops every sandbox. `with_grace` gives what is in progress time to end.
    pub fn shut_down(&self, with_grace: bool) {
        self.quotas.start_draining();
        // The runs of a paused sandbox cannot end, and would use up the whole wait.
        for sandbox in self.sandboxes.matching(Sandbox::is_paused) {
            let id = Some(&sandbox.record.id);
            let is_own = |run: &RunHandle| run.summary.sandbox.as_ref() == id;
            for run in self.runs.table.matching(is_own) {
                run.cancel_for(CancelCause::Shutdown);
            }
            if let Some(current) = sandbox.state.instance() {
                current.instance.hang_up();
            }
        }
        if with_grace {
            self.drain(
                self.server_settings().shutdown_grace.0,
                RunHandle::is_background,
            );
        }
        self.drain(CANCEL_TIMEOUT, |_| true);

        // Every instance is told first, so that they end together.
        let sandboxes = self.sandboxes.all();
        let stops: Vec<_> = sandboxes
            .iter()
            .map(|sandbox| PendingStop::begin(sandbox, StopReason::ServerStopped))
            .collect();
        for stop in &stops {
            stop.hang_up();
        }
        self.one_shot.close();
        self.sandboxes.finish_stops(stops);
        log_if_failed(self.record_shutdown());
        // Work that outlasted the wait may still add a layer.
        if !self.sandboxes.parts.is_temporary && !self.quotas.has_work_in_progress() {
            log_if_failed(backups::list_marks(&self.folder));
        }
    }

    /// Waits up to `timeout` for all work to end, and meanwhile cancels the runs that `should_cancel` picks.
    fn drain(&self, timeout: Duration, should_cancel: fn(&RunHandle) -> bool) {
        let deadline = Instant::now() + timeout;
        while self.quotas.has_work_in_progress() && Instant::now() < deadline {
            for run in self.runs.table.matching(should_cancel) {
                run.cancel_for(CancelCause::Shutdown);
            }
            std::thread::sleep(DRAIN_POLL_INTERVAL);
        }
    }

    fn record_shutdown(&self) -> Result<(), Error> {
        self.store
            .record("server_stopped", Actor::default(), &json!({}))?;
        self.store.checkpoint()
    }

    /// Empties a state folder that is about to be thrown away, after [`Self::shut_down`]. A plain
    /// recursive removal could not remove all that workloads can leave.
    pub fn remove_workspaces(&self) -> Result<(), Error> {
        for sandbox in self.sandboxes.all() {
            // A rollback may still be removing earlier folders.
            drop(sandbox.files.removing.lock());
        }
        self.folder.remove_strays(|_, _| false)?;
        self.sandboxes.parts.remove_all()
    }
}
