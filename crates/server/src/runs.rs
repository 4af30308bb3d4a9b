//! Starting a run and waiting for one, for every protocol.

use std::sync::Arc;

use shutfast_api::Error;
use shutfast_service::{Executed, Lookup, Observer, RunHandle, RunRequest};
use shutfast_store::Token;
use tokio::time::{Instant, timeout_at};

use crate::App;

/// Cancels a run whose caller has hung up.
pub(crate) struct CancelOnDrop(pub Arc<RunHandle>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl App {
    /// Blocks.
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
                self.transport
                    .read()
                    .webhook
                    .iter()
                    .for_each(|webhook| webhook.clone().announce(approval));
            }
            Err(_) => {}
        }
        executed
    }

    /// The run as it stands when it has ended, or at the deadline.
    pub(crate) async fn await_run(
        self: &Arc<Self>,
        who: &Token,
        id: &str,
        deadline: Instant,
    ) -> Result<Lookup, Error> {
        let (asker, run) = (who.clone(), id.to_owned());
        let look = move |app: &Self| app.service.find_run(&asker, &run);
        loop {
            let any_ended = self.run_ended.notified();
            if self.service.running(who, id).is_some()
                && timeout_at(deadline, any_ended).await.is_ok()
            {
                continue;
            }
            let is_decided = |found: &Lookup| !matches!(found, Lookup::Waiting(_));
            match self
                .watch_approvals(deadline, look.clone(), is_decided)
                .await?
            {
                Lookup::Running(_) if Instant::now() < deadline => {}
                found => return Ok(found),
            }
        }
    }
}
