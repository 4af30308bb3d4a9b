//! Following and steering a run that another request started, for every protocol. Nothing here holds a thread
//! while it waits.
//!
//! To have a run's events from its very start, call [`RunHandle::follow`] before [`App::spawn_run`]. If that run
//! turns out to need approval, its reader ends at once, and [`App::follow_run`] gives one for the approved run.

use std::sync::Arc;
use std::time::Duration;

use shutfast_api::{Code, Error};
use shutfast_service::{Lookup, ReaderOptions, RunHandle, RunReader, RunSignal, Terminal};
use shutfast_store::Token;
use tokio::time::Instant;

use crate::app::App;
use crate::held_runs::parse_answer;
use crate::run_tasks::poll_in_place;

/// An approval is awaited in steps of this length, until it is decided or expires.
const APPROVAL_WAIT: Duration = Duration::from_secs(60);

impl App {
    /// The tenant's run, which must be in progress.
    pub(crate) fn run_in_progress(&self, who: &Token, id: &str) -> Result<Arc<RunHandle>, Error> {
        self.service.runs().running(who, id).ok_or_else(|| {
            Error::new(
                Code::NotFound,
                "there is no such run in progress",
                "check the id, and that the run has not ended",
            )
        })
    }

    /// A reader of the tenant's run, which may have ended. If the run needs approval, this waits for that.
    pub(crate) async fn follow_run(
        self: &Arc<Self>,
        who: &Token,
        id: &str,
        options: ReaderOptions,
    ) -> Result<RunReader, Error> {
        let token = who.clone();
        let run_id = id.to_owned();
        let find = move |app: &Self| app.service.runs().find(&token, &run_id);
        let is_decided = |found: &Lookup| !matches!(found, Lookup::Waiting(_));
        loop {
            let deadline = Instant::now() + APPROVAL_WAIT;
            let found = self.watch_approvals(deadline, find.clone(), is_decided);
            match found.await? {
                Lookup::Waiting(_) => {}
                // If it has ended since, the next round finds its answer.
                Lookup::Running(_) => {
                    if let Some(run) = self.service.runs().running(who, id) {
                        return Ok(run.follow(options));
                    }
                }
                Lookup::Ended(answer) => {
                    let read =
                        move |_: &Self| Ok(RunReader::of_result(&parse_answer(answer)?, options));
                    return self.blocking(read).await;
                }
            }
        }
    }

    /// Waits while the program is not reading.
    pub(crate) async fn write_input(&self, run: &RunHandle, bytes: &[u8]) -> Result<(), Error> {
        self.steer(run, run.write_input(bytes)).await
    }

    pub(crate) async fn close_input(&self, run: &RunHandle) -> Result<(), Error> {
        self.steer(run, run.close_input()).await
    }

    pub(crate) async fn resize_terminal(
        &self,
        run: &RunHandle,
        size: Terminal,
    ) -> Result<(), Error> {
        self.steer(run, run.resize(size)).await
    }

    async fn steer(
        &self,
        run: &RunHandle,
        action: impl Future<Output = Result<(), Error>> + Send,
    ) -> Result<(), Error> {
        poll_in_place(async {
            self.service.runs().wake(run.caller(), run)?;
            action.await
        })
        .await
    }

    pub(crate) async fn signal_run(
        &self,
        who: &Token,
        run: &RunHandle,
        signal: RunSignal,
    ) -> Result<(), Error> {
        poll_in_place(self.service.runs().signal(who, run, signal)).await
    }
}
