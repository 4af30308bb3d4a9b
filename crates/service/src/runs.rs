//! A tenant's run: gate, record, verify, run, record.

use std::sync::Arc;

use shutfast_api::{Error, RunResult};
use shutfast_policy::Verdict;
use shutfast_runtime::{Observer, RunData, RunPlan, lost};
use shutfast_store::{Approval, StoredAnswer, Token};

use crate::handle::{PendingRun, RunHandle, RunSummary};
use crate::planning::Placement;
use crate::quota::Permit;
use crate::request::RunRequest;
use crate::service::Service;
use crate::{not_found, report};

pub struct Ended {
    pub result: RunResult,
    /// The result as JSON, as it was stored.
    pub answer: StoredAnswer,
}

pub enum Executed {
    Ended(Box<Ended>),
    /// Nothing has run. It runs once a person has approved.
    Waiting(Box<Approval>),
}

pub enum Lookup {
    /// It is waiting for a person, or was approved a moment ago.
    Waiting(PendingRun),
    Running(PendingRun),
    Ended(StoredAnswer),
}

impl Service {
    /// Does [`Self::run`], and blocks until that has ended.
    pub fn execute(
        &self,
        handle: &Arc<RunHandle>,
        request: RunRequest,
        observer: &mut dyn Observer,
    ) -> Result<Executed, Error> {
        pollster::block_on(self.run(handle, request, observer))
    }

    /// Takes a request through the gate, and runs and records it unless a person must decide first.
    ///
    /// The future holds no thread while the program runs. Its other work blocks, so it must be polled on a
    /// thread that may block. It must be polled to its end, which [`RunHandle::cancel`] brings forward.
    pub async fn run(
        &self,
        handle: &Arc<RunHandle>,
        request: RunRequest,
        observer: &mut dyn Observer,
    ) -> Result<Executed, Error> {
        let who = &handle.who;
        // The quota is taken first, since the gate's work can be long.
        let permit = self.begin_work(who)?;
        let (mut placement, judged) = self.place(handle, &request)?;
        match judged.decision.verdict {
            Verdict::Ask => {
                let approval = self.request_approval(handle, &request, &placement, judged)?;
                return Ok(Executed::Waiting(approval.into()));
            }
            Verdict::Deny if self.quotas.denial_is_due(&who.tenant) => {
                placement.details["reason"] = judged.decision.reason.clone().into();
                let details = &placement.details;
                report(self.store.record("run_denied", who.actor(), details));
            }
            Verdict::Deny | Verdict::Allow => {}
        }
        // The request may be large, and the placement has its own copy of what is needed.
        drop(request);
        let admitted = judged.admit(|_| Err(lost("no one was asked")))?;
        let plan = placement.plan(admitted)?;
        self.record_run_start(handle, &placement)?;
        let ended = self.run_and_record(handle, placement, plan, permit, observer);
        Ok(Executed::Ended(ended.await?.into()))
    }

    fn record_run_start(
        &self,
        handle: &Arc<RunHandle>,
        placement: &Placement,
    ) -> Result<(), Error> {
        self.store.start_run(
            handle.id(),
            handle.summary.sandbox.as_deref(),
            handle.who.actor(),
            &placement.details,
            self.settings().config.server.flush_audit,
        )?;
        self.runs.lock().insert(handle.id().into(), handle.clone());
        Ok(())
    }

    /// Does [`Self::run_and_record`], and blocks until that has ended.
    pub(crate) fn complete(
        &self,
        handle: &RunHandle,
        placement: Placement,
        plan: RunPlan,
        permit: Permit,
        observer: &mut dyn Observer,
    ) -> Result<Ended, Error> {
        pollster::block_on(self.run_and_record(handle, placement, plan, permit, observer))
    }

    /// Runs a plan whose start has been recorded, and records its end.
    pub(crate) async fn run_and_record(
        &self,
        handle: &RunHandle,
        placement: Placement,
        plan: RunPlan,
        permit: Permit,
        observer: &mut dyn Observer,
    ) -> Result<Ended, Error> {
        let input = RunData {
            open_stdin: placement.open_stdin,
            ..placement.input
        };
        let ran = match placement.lasting {
            Some(sandbox) => {
                self.run_in_sandbox(handle, &sandbox, plan, input, observer)
                    .await
            }
            None => {
                let profile = placement.profile;
                self.run_one_shot(handle, &profile, plan, input, observer)
                    .await
            }
        };
        let ended = self.record_end(handle, ran);
        drop(permit);
        self.runs.lock().remove(handle.id());
        ended
    }

    fn record_end(
        &self,
        handle: &RunHandle,
        ran: Result<RunResult, Error>,
    ) -> Result<Ended, Error> {
        let actor = handle.who.actor();
        let mut result = match ran {
            Ok(result) => result,
            Err(error) => {
                report(self.store.fail_run(handle.id(), &error, actor));
                return Err(error);
            }
        };
        let answer = match self.store.finish_run(&result, actor) {
            Ok(answer) => answer,
            Err(error) => {
                // The code has run, so the caller is owed its result.
                let note = format!("the end of this run was not recorded: {}", error.message);
                result.notes.push(note);
                report(Err(error));
                StoredAnswer::text_of(&result)
            }
        };
        Ok(Ended { result, answer })
    }

    /// Looks a run up. For a run that ended with an error, that error is returned.
    pub fn find_run(&self, who: &Token, id: &str) -> Result<Lookup, Error> {
        // The places are searched in the order that a run passes through them, so that it cannot be missed.
        if let Some(approval) = self.store.unsettled_approval(id, &who.tenant)? {
            return Ok(Lookup::Waiting(PendingRun::waiting_for(&approval)));
        }
        if let Some(run) = self.running(who, id) {
            return Ok(Lookup::Running(run.pending()));
        }
        self.store
            .run_answer(id, &who.tenant)?
            .map(Lookup::Ended)
            .ok_or_else(|| not_found("run"))
    }

    /// The tenant's run, if it is in progress. This is quick enough for any thread.
    pub fn running(&self, who: &Token, id: &str) -> Option<Arc<RunHandle>> {
        self.runs
            .lock()
            .get(id)
            .filter(|run| run.who.tenant == who.tenant)
            .cloned()
    }

    pub fn runs_in_progress(
        &self,
        who: &Token,
        sandbox: Option<&str>,
    ) -> Result<Vec<RunSummary>, Error> {
        if let Some(id) = sandbox {
            self.find(who, id)?;
        }
        let wanted = |run: &&Arc<RunHandle>| {
            run.who.tenant == who.tenant
                && sandbox.is_none_or(|id| run.summary.sandbox.as_deref() == Some(id))
        };
        let mut runs: Vec<_> = self
            .runs
            .lock()
            .values()
            .filter(wanted)
            .map(|run| run.summary.clone())
            .collect();
        runs.sort_by_key(|run| run.started_at);
        Ok(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This fails to compile if a lock is held across an `await`, which would tie a run to one thread.
    const _: fn(&Service, &Arc<RunHandle>) = |service, handle| {
        fn require_send(_: impl Send) {}
        require_send(service.run(handle, RunRequest::default(), &mut ()));
    };
}
