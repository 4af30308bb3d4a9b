//! A run whose caller stays connected until it has ended, even if a person must approve it first.

use std::io::BufReader;
use std::sync::Arc;
use std::time::Duration;

use shutfast_api::{Code, Error, HumanDuration, RunResult};
use shutfast_runtime::Observer;
use shutfast_service::{
    Ended, Executed, Lookup, PendingRun, Permit, ReaderOptions, RunHandle, RunReader, RunRequest,
};
use shutfast_store::{StoredAnswer, Token};
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::app::App;
use crate::error::internal_error;
use crate::runs::CancelOnDrop;

/// An approved run may outlast the wait for approval, and is then awaited in steps of this length.
const RUN_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// This is longer than the store waits for a busy database.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum FirstOutcome {
    Ended(Box<Ended>),
    NeedsApproval(Box<HeldApproval>),
}

/// A run that waits for a person. Dropping this withdraws the approval, or ends the run if it has started.
pub(crate) struct HeldApproval {
    pub pending: PendingRun,
    run: ApprovalRun,
    withdraw: Option<WithdrawOnDrop>,
}

#[derive(Clone)]
struct ApprovalRun {
    app: Arc<App>,
    who: Token,
    id: String,
}

impl App {
    /// Runs a request until it has ended or needs approval. Dropping the future cancels the run.
    pub(crate) async fn hold_run(
        self: &Arc<Self>,
        run: Arc<RunHandle>,
        request: RunRequest,
        permit: Option<Permit>,
    ) -> Result<FirstOutcome, Error> {
        self.hold_observed_run(run, request, permit, ()).await
    }

    /// The same, with an observer. It hears nothing of a run that needs approval.
    pub(crate) async fn hold_observed_run(
        self: &Arc<Self>,
        run: Arc<RunHandle>,
        request: RunRequest,
        permit: Option<Permit>,
        mut observer: impl Observer + 'static,
    ) -> Result<FirstOutcome, Error> {
        let _cancel = CancelOnDrop(run.clone());
        let app = self.clone();
        let outcome = self.run_tasks.spawn_on_thread(run.clone(), async move {
            let executed = app.run(&run, request, permit, &mut observer).await?;
            Ok(FirstOutcome::of(executed, app, run.caller()))
        });
        outcome.await
    }

    /// Starts a background run for a caller who will only follow it, and waits for any approval. Dropping the
    /// future withdraws that, but leaves a run that has started. The handle is absent if the run has already ended.
    pub(crate) async fn spawn_followed_run(
        self: &Arc<Self>,
        run: Arc<RunHandle>,
        request: RunRequest,
        options: ReaderOptions,
    ) -> Result<(RunReader, Option<Arc<RunHandle>>), Error> {
        let reader = run.follow(options);
        let app = self.clone();
        let handle = run.clone();
        let outcome = self.run_tasks.spawn(async move {
            let executed = app.run(&handle, request, None, &mut ()).await;
            // No one will fetch the stored answer, so it may give up its room.
            if let Err(error) = app.service.store().mark_read(handle.id()) {
                tracing::warn!(
                    run = handle.id(),
                    "a result could not be marked as read: {error}"
                );
            }
            Ok(FirstOutcome::of(executed?, app, handle.caller()))
        });
        if run.started().await.is_none()
            && let FirstOutcome::NeedsApproval(mut approval) = outcome.await?
        {
            let reader = self.follow_run(run.caller(), run.id(), options).await?;
            if let Some(WithdrawOnDrop(Some(withdrawal))) = &mut approval.withdraw {
                withdrawal.0 = None;
            }
            return Ok((reader, self.service.runs().running(run.caller(), run.id())));
        }
        Ok((reader, Some(run)))
    }
}

impl FirstOutcome {
    /// This is called in the same step that asks for approval, so that no hang-up falls between them.
    fn of(executed: Executed, app: Arc<App>, who: &Token) -> Self {
        let approval = match executed {
            Executed::Ended(ended) => return Self::Ended(ended),
            Executed::Waiting(approval) => approval,
        };
        tracing::info!(approval = approval.id, "a run is waiting for a person");
        let run = ApprovalRun {
            app,
            who: who.clone(),
            id: approval.run.clone(),
        };
        let withdraw = WithdrawOnDrop(Some(BlockingWithdrawal(Some(run.clone()))));
        Self::NeedsApproval(Box::new(HeldApproval {
            pending: PendingRun::waiting_for(&approval),
            run,
            withdraw: Some(withdraw),
        }))
    }

    /// The run's result. If no one decides within `approval_timeout`, the approval is withdrawn.
    pub async fn result(self, approval_timeout: HumanDuration) -> Result<RunResult, Error> {
        match self {
            Self::Ended(ended) => Ok(ended.result),
            Self::NeedsApproval(approval) => {
                let app = approval.run.app.clone();
                let answer = approval.answer(approval_timeout).await?;
                app.blocking(|_| parse_answer(answer)).await
            }
        }
    }
}

impl HeldApproval {
    /// Waits for the decision, and then for the end of the run.
    pub async fn answer(mut self, approval_timeout: HumanDuration) -> Result<StoredAnswer, Error> {
        let ApprovalRun { app, who, id } = &self.run;
        let mut deadline = Instant::now() + approval_timeout.0;
        loop {
            let has_given_up = self.withdraw.is_none();
            match app.await_run(who, id, deadline).await {
                Ok(Lookup::Ended(answer)) => return Ok(answer),
                Ok(Lookup::Running(_)) => {}
                Ok(Lookup::Waiting(_)) if has_given_up => return Err(internal_error()),
                // A person may be approving it at this moment, so the next round asks how it ended.
                Ok(Lookup::Waiting(_)) => drop(self.withdraw.take()),
                Err(error) if error.code == Code::Denied && has_given_up => {
                    let message = format!(
                        "nothing ran: it needs a person's approval, and none came in {approval_timeout}"
                    );
                    return Err(Error::new(
                        Code::Denied,
                        message,
                        "send it again when someone can decide",
                    ));
                }
                Err(error) => return Err(error),
            }
            let wait = if self.withdraw.is_some() {
                RUN_POLL_INTERVAL
            } else {
                WITHDRAWAL_TIMEOUT
            };
            deadline = Instant::now() + wait;
        }
    }
}

pub(crate) fn parse_answer(answer: StoredAnswer) -> Result<RunResult, Error> {
    match answer {
        StoredAnswer::Text(text) => serde_json::from_str(&text),
        StoredAnswer::File(file, _) => serde_json::from_reader(BufReader::new(file)),
    }
    .inspect_err(|error| tracing::error!(%error, "a stored result cannot be read"))
    .map_err(|_| internal_error())
}

/// Dropping this withdraws the approval, or ends the run if it has started. The drop blocks.
struct BlockingWithdrawal(Option<ApprovalRun>);

impl Drop for BlockingWithdrawal {
    fn drop(&mut self) {
        let Some(ApprovalRun { app, who, id }) = &self.0 else {
            return;
        };
        if let Err(error) = app.service.runs().cancel(who, id) {
            tracing::error!(run = id, "an approval could not be withdrawn: {error}");
        }
        app.approvals_changed.notify_waiters();
    }
}

/// Dropping this moves the withdrawal to a thread that may block. A runtime that is stopping drops that
/// task without running it, which withdraws too.
struct WithdrawOnDrop(Option<BlockingWithdrawal>);

impl Drop for WithdrawOnDrop {
    fn drop(&mut self) {
        let withdrawal = self.0.take();
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn_blocking(|| drop(withdrawal));
        }
    }
}
