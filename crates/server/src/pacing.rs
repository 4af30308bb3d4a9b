//! Runs that wait for room instead of being refused, and whose verdicts load must not change.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use shutfast_api::{Code, Enforcement, Error, Isolation, Outcome, RunResult, TimeoutCause};
use shutfast_service::{Pace, Permit, RunHandle, RunRequest};
use shutfast_store::Token;
use tokio::time::{Instant, timeout_at};

use crate::app::App;
use crate::held_runs::FirstOutcome;

/// After a run as short as this, so much of a run's time is spent waiting that two can share a CPU.
const MAX_SHORT_RUN: Duration = Duration::from_millis(100);
const MAX_REPEATS: usize = 2;

/// Starts one caller's runs at a pace that follows from how its earlier ones went.
pub(crate) struct Pacer {
    app: Arc<App>,
    who: Token,
    /// The caller must be told by this time to send its request again, or else it gives up.
    answer_by: Option<Instant>,
    last_was_short: AtomicBool,
    /// The starved runs that did not time out again with a CPU of their own.
    false_timeouts: AtomicUsize,
}

impl Pacer {
    pub fn new(app: Arc<App>, who: Token, answer_by: Option<Instant>) -> Self {
        Self {
            app,
            who,
            answer_by,
            last_was_short: AtomicBool::new(false),
            false_timeouts: AtomicUsize::new(0),
        }
    }

    /// Waits for a place among the tenant's concurrent runs, for at most the server's `queue_timeout`.
    pub async fn wait_for_quota(&self) -> Result<Permit, Error> {
        let service = &self.app.service;
        if let Ok(permit) = service.quotas().begin_work(&self.who) {
            return Ok(permit);
        }
        let longest = Instant::now() + service.server_settings().queue_timeout.0;
        let deadline = self.answer_by.map_or(longest, |by| by.min(longest));
        match timeout_at(deadline, service.quotas().wait_for_work(&self.who)).await {
            Ok(begun) => begun,
            Err(_) => service.quotas().begin_work(&self.who),
        }
    }

    /// Runs in a fresh sandbox. A run that timed out for want of a CPU is repeated with one of its own, if
    /// the first try can have had no effect.
    pub async fn run(
        &self,
        mut request: RunRequest,
        permit: Permit,
    ) -> Result<FirstOutcome, Error> {
        request.pace = self.pace();
        let mut outcome = self.run_in(None, request.clone(), permit).await?;
        let FirstOutcome::Ended(first) = &outcome else {
            return Ok(outcome);
        };
        let can_repeat = has_no_effects(&first.result.enforcement);
        let is_short = first.result.duration_ms <= MAX_SHORT_RUN.as_millis() as u64;
        self.last_was_short
            .store(can_repeat && is_short, Ordering::Relaxed);
        if !is_starved(&first.result) {
            return Ok(outcome);
        }
        self.false_timeouts.fetch_add(1, Ordering::Relaxed);
        if !can_repeat {
            return Ok(outcome);
        }
        request.pace = Pace::Reserved;
        let try_time = Duration::from_millis(first.result.duration_ms);
        for repeats in 0..MAX_REPEATS {
            let would_be_late = |answer_by| Instant::now() + try_time > answer_by;
            if repeats > 0 && self.answer_by.is_some_and(would_be_late) {
                break;
            }
            let permit = self.wait_for_quota().await?;
            outcome = self.run_in(None, request.clone(), permit).await?;
            match &outcome {
                FirstOutcome::Ended(ended) if is_starved(&ended.result) => continue,
                FirstOutcome::Ended(ended) if ended.result.outcome == Outcome::Timeout => {
                    self.false_timeouts.fetch_sub(1, Ordering::Relaxed);
                }
                _ => {}
            }
            break;
        }
        Ok(outcome)
    }

    /// Runs once, when a CPU is free.
    pub async fn run_in(
        &self,
        sandbox: Option<String>,
        mut request: RunRequest,
        permit: Permit,
    ) -> Result<FirstOutcome, Error> {
        request.paced = Some(true);
        let run = RunHandle::new(self.who.clone(), sandbox, false)?;
        let mut outcome = pin!(self.app.hold_run(run.clone(), request, Some(permit)));
        let Some(answer_by) = self.answer_by else {
            return outcome.await;
        };
        match timeout_at(answer_by, &mut outcome).await {
            Ok(outcome) => outcome,
            Err(_) if run.is_queued() => Err(Error::new(
                Code::ServerBusy,
                "nothing ran: the server had no free CPU or memory for it in time",
                "send it again, or send fewer at once",
            )),
            Err(_) if self.default_profile_has_no_effects() => Err(Error::new(
                Code::ServerBusy,
                "the run waited so long for its turn that it could not end in time, so it was cancelled",
                "send it again, or send fewer at once",
            )),
            Err(_) => outcome.await,
        }
    }

    fn default_profile_has_no_effects(&self) -> bool {
        let offered = self.app.service.profiles().runtime_info(&self.who);
        offered.enforcement.as_ref().is_some_and(has_no_effects)
    }

    fn pace(&self) -> Pace {
        if self.false_timeouts.load(Ordering::Relaxed) > 0 {
            Pace::Reserved
        } else if self.last_was_short.load(Ordering::Relaxed) {
            Pace::Shared
        } else {
            Pace::Whole
        }
    }
}

fn is_starved(result: &RunResult) -> bool {
    result.timeout_cause == Some(TimeoutCause::Starved)
}

/// Whether a run in a fresh sandbox under this report can have changed nothing outside it.
fn has_no_effects(report: &Enforcement) -> bool {
    report.isolation == Isolation::Full
        && report.waived.is_empty()
        && report.grants.write.is_empty()
        && report.grants.hosts.is_empty()
}
