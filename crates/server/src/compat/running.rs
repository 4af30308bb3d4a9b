//! A run for a client that knows nothing of approvals, and so is kept waiting for the person.

use std::io::BufReader;
use std::time::Duration;

use shutfast_api::{Code, Error, HumanDuration, RunResult};
use shutfast_policy::LimitChanges;
use shutfast_service::{Executed, Lookup, RunHandle, RunRequest};
use shutfast_store::StoredAnswer;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::session::Session;
use crate::error::internal;
use crate::files::Files;
use crate::runs::CancelOnDrop;

/// For the clients that wait five minutes, or set no limit.
pub(super) const LONG_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(240));
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// Longer than the database is waited for.
const WITHDRAWN_WITHIN: Duration = Duration::from_secs(10);

impl Session {
    /// `timeout` is clamped to the sandbox's. After `approval_wait` with no decision, the approval is withdrawn.
    pub async fn run(
        &self,
        mut request: RunRequest,
        timeout: Option<HumanDuration>,
        approval_wait: HumanDuration,
    ) -> Result<RunResult, Error> {
        let Files { app, who, sandbox } = &self.files;
        let timeout = timeout
            .zip(self.info.limits)
            .map(|(asked, most)| asked.min(most.timeout));
        request.limits = Some(LimitChanges {
            timeout,
            ..LimitChanges::default()
        });
        let run = RunHandle::new(who.clone(), Some(sandbox.clone()), false)?;
        let (id, _cancel) = (run.id().to_owned(), CancelOnDrop(run.clone()));
        // Made on the same thread as the approval, so that no hang-up falls between them.
        let started =
            self.files.blocking(
                move |files| match files.app.execute(&run, request, &mut ())? {
                    Executed::Ended(ended) => Ok(Ok(ended.result)),
                    Executed::Waiting(approval) => {
                        tracing::info!(approval = approval.id, "a run is waiting for a person");
                        Ok(Err(WithdrawOnDrop(Some(Withdrawal(
                            files.clone(),
                            approval.run,
                        )))))
                    }
                },
            );
        let mut withdraw = match started.await? {
            Ok(result) => return Ok(result),
            Err(withdraw) => Some(withdraw),
        };
        let mut deadline = Instant::now() + approval_wait.0;
        loop {
            match app.await_run(who, &id, deadline).await {
                Ok(Lookup::Ended(answer)) => return app.blocking(|_| parse(answer)).await,
                Ok(Lookup::Running(_)) => {}
                // The person may be deciding at this moment, so the record is asked how it ended.
                Ok(Lookup::Waiting(_)) if withdraw.take().is_some() => {}
                Ok(Lookup::Waiting(_)) => return Err(internal()),
                Err(refusal) if refusal.code == Code::Denied && withdraw.is_none() => {
                    let message = format!(
                        "nothing ran: it needs a person's approval, and none came in {approval_wait}"
                    );
                    return Err(Error::new(
                        Code::Denied,
                        message,
                        "send it again when someone can decide",
                    ));
                }
                Err(refusal) => return Err(refusal),
            }
            deadline = Instant::now()
                + if withdraw.is_some() {
                    LOOK_AGAIN
                } else {
                    WITHDRAWN_WITHIN
                };
        }
    }
}

fn parse(answer: StoredAnswer) -> Result<RunResult, Error> {
    match answer {
        StoredAnswer::Text(text) => serde_json::from_str(&text),
        StoredAnswer::File(file, _) => serde_json::from_reader(BufReader::new(file)),
    }
    .inspect_err(|error| tracing::error!(%error, "a stored result cannot be read"))
    .map_err(|_| internal())
}

/// Dropping it blocks, and ends the run or withdraws it, unless it is over.
struct Withdrawal(Files, String);

impl Drop for Withdrawal {
    fn drop(&mut self) {
        let Self(Files { app, who, .. }, run) = self;
        if let Err(refusal) = app.service.cancel(who, run) {
            tracing::error!(run, "an approval could not be withdrawn: {refusal}");
        }
        app.approvals_changed.notify_waiters();
    }
}

/// Does that on a thread that may block. A runtime that is stopping drops the task, which does it too.
struct WithdrawOnDrop(Option<Withdrawal>);

impl Drop for WithdrawOnDrop {
    fn drop(&mut self) {
        let withdrawal = self.0.take();
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn_blocking(|| drop(withdrawal));
        }
    }
}

/// What the code complained of, and then what shutfast has to say, such as the limit that ended it.
pub(super) fn complaints(result: &RunResult) -> String {
    result
        .notes
        .iter()
        .fold(result.stderr.clone(), |text, note| {
            and_line(text, &format!("shutfast: {note}\n"))
        })
}

pub(super) fn and_line(mut text: String, line: &str) -> String {
    if !text.is_empty() && !text.ends_with('\n') {
        text.push('\n');
    }
    text + line
}

/// Keeps the start and the end, which is where errors are.
pub(super) fn clipped(text: &str, most_bytes: usize) -> String {
    if text.len() <= most_bytes {
        return text.into();
    }
    let boundary = |near: usize| {
        (near..=text.len())
            .find(|at| text.is_char_boundary(*at))
            .unwrap_or(near)
    };
    let (start, end) = (
        boundary(most_bytes / 2),
        boundary(text.len() - most_bytes / 2),
    );
    format!(
        "{}\n[{} bytes are left out]\n{}",
        &text[..start],
        end - start,
        &text[end..]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipping_never_splits_a_character() {
        assert_eq!(clipped("€€€€", 12), "€€€€");
        assert_eq!(clipped("€€€€", 8), "€€\n[3 bytes are left out]\n€");
    }
}
