//! Starting a run and waiting for one, for every protocol.

use std::sync::Arc;
use std::time::Duration;

use shutfast_api::Error;
use shutfast_runtime::Observer;
use shutfast_service::{DueRun, Executed, Lookup, Permit, RunHandle, RunRequest};
use shutfast_store::Token;
use tokio::time::{Instant, timeout_at};

use crate::app::App;

/// How long a cancel waits for the result. It is longer than a sandbox is given to end a run.
pub(crate) const CANCEL_TIMEOUT: Duration = Duration::from_secs(6);

/// Cancels a run whose caller has hung up.
pub(crate) struct CancelOnDrop(pub Arc<RunHandle>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl App {
    /// Starts [`Self::run`] as a task, which holds no thread while the program runs.
    pub(crate) fn spawn_run<O: Observer + 'static>(
        self: &Arc<Self>,
        run: Arc<RunHandle>,
        request: RunRequest,
        mut observer: O,
    ) -> impl Future<Output = Result<Executed, Error>> + use<O> {
        let app = self.clone();
        self.run_tasks
            .spawn(async move { app.run(&run, request, None, &mut observer).await })
    }

    /// Starts an approved run as a task, which holds no thread while the program runs.
    pub(crate) fn spawn_approved_run(self: &Arc<Self>, due: DueRun) {
        let app = self.clone();
        let task = self.run_tasks.spawn(async move {
            if let Some(ended) = app.service.runs().run_approved(due).await {
                app.metrics.count_run(ended.result.outcome);
            }
            app.run_ended.notify_waiters();
            app.approvals_changed.notify_waiters();
            Ok(())
        });
        // The run goes on by itself, and the service records a failure for its caller.
        drop(task);
    }

    /// Gates and runs a request, then wakes those who wait for it. Polling this may block.
    pub(crate) async fn run(
        &self,
        run: &Arc<RunHandle>,
        request: RunRequest,
        permit: Option<Permit>,
        observer: &mut dyn Observer,
    ) -> Result<Executed, Error> {
        let executed = self
            .service
            .runs()
            .run(run, request, permit, observer)
            .await;
        self.run_ended.notify_waiters();
        match &executed {
            Ok(Executed::Ended(ended)) => self.metrics.count_run(ended.result.outcome),
            Ok(Executed::Waiting(approval)) => {
                self.approvals_changed.notify_waiters();
                if let Some(webhook) = &self.transport.read().webhook {
                    webhook.clone().announce(approval);
                }
            }
            Err(_) => {}
        }
        executed
    }

    /// Cancels a run of any tenant that the token oversees, and waits a short time for it to end.
    pub(crate) async fn cancel_overseen_run(
        self: &Arc<Self>,
        who: &Token,
        id: &str,
    ) -> Result<(), Error> {
        let token = who.clone();
        let run_id = id.to_owned();
        let owner = self
            .blocking(move |app| app.service.oversight(&token).cancel_run(&run_id))
            .await?;
        self.approvals_changed.notify_waiters();
        let deadline = Instant::now() + CANCEL_TIMEOUT;
        loop {
            let any_ended = self.run_ended.notified();
            if self.service.runs().running(&owner, id).is_none()
                || timeout_at(deadline, any_ended).await.is_err()
            {
                return Ok(());
            }
        }
    }

    /// Returns the run as it stands when it has ended, or at the deadline.
    pub(crate) async fn await_run(
        self: &Arc<Self>,
        who: &Token,
        id: &str,
        deadline: Instant,
    ) -> Result<Lookup, Error> {
        let token = who.clone();
        let run_id = id.to_owned();
        let find = move |app: &Self| app.service.runs().collect(&token, &run_id);
        loop {
            let any_ended = self.run_ended.notified();
            if self.service.runs().running(who, id).is_some()
                && timeout_at(deadline, any_ended).await.is_ok()
            {
                continue;
            }
            let is_decided = |found: &Lookup| !matches!(found, Lookup::Waiting(_));
            match self
                .watch_approvals(deadline, find.clone(), is_decided)
                .await?
            {
                Lookup::Running(_) if Instant::now() < deadline => {}
                found => return Ok(found),
            }
        }
    }
}
