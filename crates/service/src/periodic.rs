//! The work that a server repeats for as long as it runs. Unless a function says otherwise, call it a few
//! times a second.

use shutfast_api::Error;

use crate::approvals::Due;
use crate::errors::report;
use crate::service::Service;

impl Service {
    /// Puts the store's writes on the disk, which bounds what a power cut can lose.
    pub fn flush(&self) {
        report(self.store.checkpoint());
    }

    /// Call this every few seconds.
    pub fn expire_results(&self) {
        let server = self.server_settings();
        report(
            self.store
                .expire_runs(server.result_retention, server.result_storage.0),
        );
    }

    /// Removes the expired sandboxes of one tenant, or of all.
    pub fn expire_sandboxes(&self, tenant: Option<&str>) {
        self.sandboxes.expire(tenant);
    }

    /// Ends the processes of each idle sandbox, and keeps its files.
    pub fn stop_idle_sandboxes(&self) {
        self.sandboxes.stop_idle();
    }

    /// Undoes what detached processes have planted in granted folders.
    pub fn recheck_grants(&self) {
        for sandbox in self.sandboxes.all() {
            // Building and closing an instance each make their own check.
            if let Some(current) = sandbox.state.instance() {
                report(current.instance.recheck_grants());
            }
        }
    }

    /// The runs to give to [`Self::execute_approved`]. This is polled, because the operator's command
    /// decides through the database alone.
    pub fn due_runs(&self) -> Result<Vec<Due>, Error> {
        self.approvals.due_runs()
    }
}
