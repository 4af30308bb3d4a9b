//! A run for a client that knows nothing of approvals, and so is kept waiting for the person.

use std::io::BufReader;
use std::sync::Arc;
use std::time::Duration;

use shutfast_api::{Code, Error, HumanDuration, RunResult};
use shutfast_policy::LimitChanges;
use shutfast_service::{Executed, Lookup, RunHandle, RunRequest};
use shutfast_store::{StoredAnswer, Token};
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::session::CompatSession;
use crate::app::App;
use crate::error::internal_error;
use crate::files::SandboxFiles;
use crate::runs::CancelOnDrop;

/// How long to wait for a person, when the client waits five minutes or sets no limit.
pub(super) const DEFAULT_APPROVAL_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(240));
/// An approved run may outlast the wait for approval, and is then awaited in steps of this length.
const RUN_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// This is longer than the store waits for a busy database.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(10);

enum FirstOutcome {
    Ended(Box<RunResult>),
    NeedsApproval(WithdrawOnDrop),
}

impl CompatSession {
    /// Runs a request to its end. `timeout` is lowered to the sandbox's own. If no one decides within
    /// `approval_timeout`, or the caller hangs up, the approval is withdrawn.
    pub async fn run(
        &self,
        mut request: RunRequest,
        timeout: Option<HumanDuration>,
        approval_timeout: HumanDuration,
    ) -> Result<RunResult, Error> {
        let timeout = match (timeout, self.info.limits) {
            (Some(asked), Some(limits)) => Some(asked.min(limits.timeout)),
            _ => None,
        };
        request.limits = Some(LimitChanges {
            timeout,
            ..LimitChanges::default()
        });
        let run = RunHandle::new(
            self.files.who.clone(),
            Some(self.files.sandbox.clone()),
            false,
        )?;
        let run_id = run.id().to_owned();
        let _cancel = CancelOnDrop(run.clone());
        let outcome = self.files.blocking(move |files| {
            match files.app.execute(&run, request, &mut ())? {
                Executed::Ended(ended) => Ok(FirstOutcome::Ended(Box::new(ended.result))),
                Executed::Waiting(approval) => {
                    tracing::info!(approval = approval.id, "a run is waiting for a person");
                    // This is made on the same thread as the approval, so that no hang-up falls between them.
                    let withdraw = WithdrawOnDrop::new(files, approval.run);
                    Ok(FirstOutcome::NeedsApproval(withdraw))
                }
            }
        });
        match outcome.await? {
            FirstOutcome::Ended(result) => Ok(*result),
            FirstOutcome::NeedsApproval(withdraw) => {
                self.await_approved_run(&run_id, withdraw, approval_timeout)
                    .await
            }
        }
    }

    async fn await_approved_run(
        &self,
        run_id: &str,
        withdraw: WithdrawOnDrop,
        approval_timeout: HumanDuration,
    ) -> Result<RunResult, Error> {
        let SandboxFiles { app, who, .. } = &self.files;
        let mut withdraw = Some(withdraw);
        let mut deadline = Instant::now() + approval_timeout.0;
        loop {
            let has_given_up = withdraw.is_none();
            match app.await_run(who, run_id, deadline).await {
                Ok(Lookup::Ended(answer)) => return app.blocking(|_| parse(answer)).await,
                Ok(Lookup::Running(_)) => {}
                Ok(Lookup::Waiting(_)) if has_given_up => return Err(internal_error()),
                // A person may be approving it at this moment, so the next round asks how it ended.
                Ok(Lookup::Waiting(_)) => drop(withdraw.take()),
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
            let wait = if withdraw.is_some() {
                RUN_POLL_INTERVAL
            } else {
                WITHDRAWAL_TIMEOUT
            };
            deadline = Instant::now() + wait;
        }
    }
}

fn parse(answer: StoredAnswer) -> Result<RunResult, Error> {
    match answer {
        StoredAnswer::Text(text) => serde_json::from_str(&text),
        StoredAnswer::File(file, _) => serde_json::from_reader(BufReader::new(file)),
    }
    .inspect_err(|error| tracing::error!(%error, "a stored result cannot be read"))
    .map_err(|_| internal_error())
}

/// Dropping this withdraws the approval, or ends the run if it has started. The drop blocks.
struct BlockingWithdrawal {
    app: Arc<App>,
    who: Token,
    run: String,
}

impl Drop for BlockingWithdrawal {
    fn drop(&mut self) {
        if let Err(error) = self.app.service.runs().cancel(&self.who, &self.run) {
            tracing::error!(
                run = self.run,
                "an approval could not be withdrawn: {error}"
            );
        }
        self.app.approvals_changed.notify_waiters();
    }
}

/// Dropping this moves the withdrawal to a thread that may block. A runtime that is stopping drops that
/// task without running it, which withdraws too.
struct WithdrawOnDrop(Option<BlockingWithdrawal>);

impl WithdrawOnDrop {
    fn new(files: &SandboxFiles, run: String) -> Self {
        Self(Some(BlockingWithdrawal {
            app: files.app.clone(),
            who: files.who.clone(),
            run,
        }))
    }
}

impl Drop for WithdrawOnDrop {
    fn drop(&mut self) {
        let withdrawal = self.0.take();
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn_blocking(|| drop(withdrawal));
        }
    }
}
