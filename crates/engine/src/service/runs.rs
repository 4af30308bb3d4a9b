//! A tenant's run: gate, record, prove, run, record.

use std::sync::Arc;

use shutfast_guest::protocol::{Stream, WINDOW};
use shutfast_policy::{Code, Enforcement, Outcome, Refusal, RunResult, Verdict};
use shutfast_store::{Approval, StoredAnswer, Token};

use super::handle::{PendingRun, RunHandle, RunSummary};
use super::planning::Placement;
use super::request::RunRequest;
use super::{Permit, Service, calls, not_found, report};
use crate::call::{self, Source};
use crate::capture::Capture;
use crate::job::lost;
use crate::prepare::Manner;
use crate::run::Plan;
use crate::sandbox::Sandbox;

/// Hears of a run as it goes. It may block, which slows the run but not its deadline.
pub trait Observer {
    fn started(&mut self, _: &Enforcement) {}
    fn output(&mut self, _: Stream, _: &[u8]) {}
}

impl Observer for () {}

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
    ) -> Result<Executed, Refusal> {
        let (who, id) = (&handle.who, handle.id());
        // First, since the gate's work can be long.
        let permit = self.begin_work(who)?;
        let (mut placement, judged) = self.place(handle, &request)?;
        match judged.decision.verdict {
            Verdict::Ask => {
                return Ok(Executed::Waiting(
                    self.request_approval(handle, &request, &placement, judged)?.into(),
                ));
            }
            Verdict::Deny if self.quotas.denial_is_due(&who.tenant) => {
                placement.details["reason"] = judged.decision.reason.clone().into();
                report(self.store.record("run_denied", who.actor(), &placement.details));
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
        Ok(Executed::Ended(self.complete(handle, placement, plan, permit, observer)?.into()))
    }

    /// For a run whose start has been recorded.
    pub(super) fn complete(
        &self,
        handle: &RunHandle,
        placement: Placement,
        plan: Plan,
        permit: Permit,
        observer: &mut dyn Observer,
    ) -> Result<Ended, Refusal> {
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
    ) -> Result<RunResult, Refusal> {
        let Some(lasting) = placement.lasting.clone() else {
            return self.perform_alone(handle, placement, plan, observer);
        };
        let _in_use = lasting.mark_in_use();
        let turn = || lasting.interpreter.wait(plan.limits.timeout, || handle.is_cancelled());
        let _turn = (plan.manner == Manner::Cell).then(turn).transpose()?;
        let sandbox = self.ready(&lasting, &handle.who, &plan.policy)?;
        calls::check_room_to_run(&sandbox)?;
        let kept = if plan.policy.keeps_workspaces() {
            "the workspace is kept, but not"
        } else {
            "so were the workspace,"
        };
        let mut result = drive(handle, sandbox.clone(), placement, plan, observer).map_err(|error| {
            lasting
                .loss()
                .filter(|_| error.code == Code::SandboxLost && sandbox.was_hung_up())
                .map_or(error, lost)
        })?;
        result.state_lost |= !sandbox.is_alive();
        if let Some(cause) = lasting.take_loss() {
            result.state_lost = true;
            result
                .notes
                .push(format!("state was lost, because {cause}: {kept} processes, variables and /tmp"));
        } else if result.state_lost {
            let note = "state was lost, because the interpreter or the sandbox ended: files are kept, but not variables";
            result.notes.push(note.into());
        }
        Ok(result)
    }

    fn perform_alone(
        &self,
        handle: &RunHandle,
        placement: Placement,
        plan: Plan,
        observer: &mut dyn Observer,
    ) -> Result<RunResult, Refusal> {
        let (profile, tenant) = (placement.profile.clone(), &handle.who.tenant);
        let fresh = self.fresh_box(&profile, tenant, &plan)?;
        self.check_tenancy(&fresh.sandbox.enforcement)?;
        self.record_network(&fresh.sandbox, tenant, "run", handle.id());
        let result = drive(handle, fresh.sandbox.clone(), placement, plan, observer)?;
        let pooled = fresh.was_pooled;
        self.retire(&profile, tenant, fresh, result.outcome == Outcome::Exited);
        Ok(RunResult { pooled, ..result })
    }

    fn record_end(&self, handle: &RunHandle, ran: Result<RunResult, Refusal>) -> Result<Ended, Refusal> {
        let actor = handle.who.actor();
        let mut result = ran.inspect_err(|error| report(self.store.fail_run(handle.id(), error, actor)))?;
        let answer = self.store.finish_run(&result, actor).unwrap_or_else(|refusal| {
            // It has run, so the caller is owed its result.
            result.notes.push(format!("the end of this run was not recorded: {}", refusal.message));
            report(Err(refusal));
            StoredAnswer::text_of(&result)
        });
        Ok(Ended { result, answer })
    }

    /// The error is also how a run that gave no result ended.
    pub fn find_run(&self, who: &Token, id: &str) -> Result<Lookup, Refusal> {
        // In the order that a run passes through them, so that it cannot be missed.
        if let Some(approval) = self.store.unsettled_approval(id, &who.tenant)? {
            return Ok(Lookup::Waiting(PendingRun::waiting_for(&approval)));
        }
        if let Some(run) = self.running(who, id) {
            return Ok(Lookup::Running(run.pending()));
        }
        self.store.run_answer(id, &who.tenant)?.map(Lookup::Ended).ok_or_else(|| not_found("run"))
    }

    /// Quick enough for any thread.
    pub fn running(&self, who: &Token, id: &str) -> Option<Arc<RunHandle>> {
        self.runs.lock().get(id).filter(|run| run.who.tenant == who.tenant).cloned()
    }

    pub fn runs_in_progress(&self, who: &Token, sandbox: Option<&str>) -> Result<Vec<RunSummary>, Refusal> {
        sandbox.map(|id| self.find(who, id)).transpose()?;
        let wanted = |run: &&Arc<RunHandle>| {
            run.who.tenant == who.tenant
                && sandbox.is_none_or(|id| run.summary.sandbox.as_deref() == Some(id))
        };
        let mut runs: Vec<_> =
            self.runs.lock().values().filter(wanted).map(|run| run.summary.clone()).collect();
        runs.sort_by_key(|run| run.started_at);
        Ok(runs)
    }
}

fn drive(
    handle: &RunHandle,
    sandbox: Arc<Sandbox>,
    Placement { stdin, open_stdin, files, .. }: Placement,
    plan: Plan,
    observer: &mut dyn Observer,
) -> Result<RunResult, Refusal> {
    for (call, content) in files {
        call::perform(&sandbox, call, Source::Bytes(content), &mut |_| Ok(()))?;
    }
    *handle.capture.lock() = Capture::new(plan.limits.output);
    let enforcement = sandbox.enforcement.clone();
    let mut run = plan.start(handle.id().into(), sandbox)?;
    let control = run.control();
    handle.attach(control.clone(), open_stdin);
    let fits_the_window = stdin.len() <= WINDOW;
    let feed = move || {
        control.write_input(&stdin);
        if !open_stdin {
            control.close_input();
        }
    };
    if fits_the_window {
        feed();
    } else {
        std::thread::Builder::new().spawn(feed).map_err(|error| lost(&error.to_string()))?;
    }
    observer.started(&enforcement);
    while let Some((stream, bytes)) = run.next_output() {
        handle.capture.lock().push(stream, &bytes);
        observer.output(stream, &bytes);
    }
    let capture = handle.capture.lock().clone();
    run.result_with(capture)
}
