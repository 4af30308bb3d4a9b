//! Starting a run and waiting for one, for every protocol.

use std::sync::Arc;

use shutfast_api::Error;
use shutfast_service::{Executed, Lookup, Observer, RunHandle, RunRequest};
use shutfast_store::Token;
use tokio::time::{Instant, timeout_at};

use crate::app::App;

/// Cancels a run whose caller has hung up.
pub(crate) struct CancelOnDrop(pub Arc<RunHandle>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl App {
    /// Gates and runs a request, then wakes those who wait for it. This blocks.
    pub(crate) fn execute(
        &self,
        run: &Arc<RunHandle>,
        request: RunRequest,
        observer: &mut dyn Observer,
    ) -> Result<Executed, Error> {
        let executed = self.service.execute(run, request, observer);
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

    /// Returns the run as it stands when it has ended, or at the deadline.
    pub(crate) async fn await_run(
        self: &Arc<Self>,
        who: &Token,
        id: &str,
        deadline: Instant,
    ) -> Result<Lookup, Error> {
        let token = who.clone();
        let run_id = id.to_owned();
        let find = move |app: &Self| app.service.find_run(&token, &run_id);
        loop {
            let any_ended = self.run_ended.notified();
            if self.service.running(who, id).is_some()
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
