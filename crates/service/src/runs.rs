//! A tenant's run: gate, record, prove, run, record.

use std::sync::Arc;

use shutfast_api::{Code, Error, Outcome, RunResult};
use shutfast_backends::capabilities_for;
use shutfast_policy::{Policy, Verdict};
use shutfast_runtime::job::lost;
use shutfast_runtime::prepare::Manner;
use shutfast_runtime::run::Plan;
use shutfast_store::{Approval, StoredAnswer, Token};

use crate::drive::{Observer, drive};
use crate::handle::{PendingRun, RunHandle, RunSummary};
use crate::lasting::Halt;
use crate::planning::Placement;
use crate::request::RunRequest;
use crate::{Permit, Service, calls, not_found, report};

pub struct Ended {
    pub result: RunResult,
    /// The same, as JSON.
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
    pub fn execute(
        &self,
        handle: &Arc<RunHandle>,
        request: RunRequest,
        observer: &mut dyn Observer,
    ) -> Result<Executed, Error> {
        let (who, id) = (&handle.who, handle.id());
        // First, since the gate's work can be long.
        let permit = self.begin_work(who)?;
        let (mut placement, judged) = self.place(handle, &request)?;
        match judged.decision.verdict {
            Verdict::Ask => {
                return Ok(Executed::Waiting(
                    self.request_approval(handle, &request, &placement, judged)?
                        .into(),
                ));
            }
            Verdict::Deny if self.quotas.denial_is_due(&who.tenant) => {
                placement.details["reason"] = judged.decision.reason.clone().into();
                report(
                    self.store
                        .record("run_denied", who.actor(), &placement.details),
                );
            }
            _ => {}
        }
        drop(request);
        let plan = placement.plan(judged.admit(|_| Err(lost("no one was asked")))?)?;
        let flush = self.settings().config.server.flush_audit;
        self.store.start_run(
            id,
            handle.summary.sandbox.as_deref(),
            who.actor(),
            &placement.details,
            flush,
        )?;
        self.runs.lock().insert(id.into(), handle.clone());
        Ok(Executed::Ended(
            self.complete(handle, placement, plan, permit, observer)?
                .into(),
        ))
    }

    /// For a run whose start has been recorded.
    pub(crate) fn complete(
        &self,
        handle: &RunHandle,
        placement: Placement,
        plan: Plan,
        permit: Permit,
        observer: &mut dyn Observer,
    ) -> Result<Ended, Error> {
        let ran = self.perform(handle, placement, plan, observer);
        let ended = self.record_end(handle, ran);
        drop(permit);
        self.runs.lock().remove(handle.id());
        ended
    }

    fn perform(
        &self,
        handle: &RunHandle,
        placement: Placement,
        plan: Plan,
        observer: &mut dyn Observer,
    ) -> Result<RunResult, Error> {
        let Some(lasting) = placement.lasting.clone() else {
            return self.perform_alone(handle, placement, plan, observer);
        };
        let _in_use = lasting.mark_in_use();
        let turn = || {
            lasting
                .interpreter
                .wait(plan.limits.timeout, || handle.is_cancelled())
        };
        let _turn = (plan.manner == Manner::Cell)
            .then(turn)
            .transpose()
            .map_err(|refusal| match handle.halted() {
                Some(Halt::Deleted | Halt::Expired) => not_found("sandbox"),
                _ => refusal,
            })?;
        let sandbox = self.ready(&lasting, &handle.who, &plan.policy)?;
        calls::check_room_to_run(&sandbox)?;
        let policy = plan.policy.clone();
        let mut result =
            drive(handle, sandbox.clone(), placement, plan, observer).map_err(|error| {
                lasting
                    .loss()
                    .filter(|_| error.code == Code::SandboxLost && sandbox.was_hung_up())
                    .map_or(error, lost)
            })?;
        let loss = lasting.take_loss();
        let halted = handle.halted();
        let note = if let Some(why @ (Halt::Deleted | Halt::Expired)) = halted {
            removal_note(why, &policy)
        } else if let Some(cause) = halted.map(Halt::reason).or(loss) {
            loss_note(cause, &policy)
        } else if !sandbox.is_alive() {
            loss_note("the sandbox ended", &policy)
        } else if result.state_lost {
            "state was lost, because the interpreter ended: files are kept, but not variables"
                .into()
        } else {
            return Ok(result);
        };
        result.state_lost = true;
        result.notes.push(note);
        if halted.is_some() && result.usage.peak_memory_bytes == 0 {
            result
                .notes
                .push("`usage` is zero because the sandbox reported none before it ended".into());
        }
        Ok(result)
    }

    fn perform_alone(
        &self,
        handle: &RunHandle,
        placement: Placement,
        plan: Plan,
        observer: &mut dyn Observer,
    ) -> Result<RunResult, Error> {
        let (profile, tenant) = (placement.profile.clone(), &handle.who.tenant);
        let fresh = self.fresh_box(&profile, tenant, &plan)?;
        self.check_tenancy(&fresh.sandbox.enforcement)?;
        self.record_network(&fresh.sandbox, tenant, "run", handle.id());
        let result = drive(handle, fresh.sandbox.clone(), placement, plan, observer)?;
        let pooled = fresh.was_pooled;
        self.retire(&profile, tenant, fresh, result.outcome == Outcome::Exited);
        Ok(RunResult { pooled, ..result })
    }

    fn record_end(
        &self,
        handle: &RunHandle,
        ran: Result<RunResult, Error>,
    ) -> Result<Ended, Error> {
        let actor = handle.who.actor();
        let mut result =
            ran.inspect_err(|error| report(self.store.fail_run(handle.id(), error, actor)))?;
        let answer = self
            .store
            .finish_run(&result, actor)
            .unwrap_or_else(|refusal| {
                // It has run, so the caller is owed its result.
                result.notes.push(format!(
                    "the end of this run was not recorded: {}",
                    refusal.message
                ));
                report(Err(refusal));
                StoredAnswer::text_of(&result)
            });
        Ok(Ended { result, answer })
    }

    /// The error is also how a run that gave no result ended.
    pub fn find_run(&self, who: &Token, id: &str) -> Result<Lookup, Error> {
        // In the order that a run passes through them, so that it cannot be missed.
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

    /// Quick enough for any thread.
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
        sandbox.map(|id| self.find(who, id)).transpose()?;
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

fn loss_note(cause: &str, policy: &Policy) -> String {
    let kept = if capabilities_for(policy).is_local {
        "the workspace is kept, but not"
    } else {
        "so were the workspace,"
    };
    format!("state was lost, because {cause}: {kept} processes, variables and /tmp")
}

fn removal_note(why: Halt, policy: &Policy) -> String {
    let files = match policy.workspace {
        Some(_) => "its processes are gone, and the host folder that was its workspace remains",
        None => "its processes and its workspace are gone",
    };
    format!("{} during the run: {files}", why.reason())
}
