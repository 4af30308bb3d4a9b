//! A tenant's run: check, record, prove, run, record.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use shutfast_guest::protocol::{Stream, WINDOW};
use shutfast_policy::{
    Code, Enforcement, Language, LimitChanges, Limits, Outcome, Policy, Refusal, RunResult, Span,
};
use shutfast_store::{Token, digest};

use super::calls::{self, Source};
use super::handle::{RunHandle, RunSummary};
use super::lasting::Lasting;
use super::profiles::Profile;
use super::request::{Checked, RunRequest};
use super::{Service, not_found, report};
use crate::capture::Capture;
use crate::outcome::Audience;
use crate::prepare::{Manner, Prepared};
use crate::run::Run;
use crate::sandbox::Sandbox;
use crate::{Request, Work};

/// Longer than any sandbox lives.
const NO_TIMEOUT: Span = Span(Duration::from_secs(100 * 365 * 86_400));

/// Hears of a run as it goes. It may block, which slows the run but not its deadline.
pub trait Observer {
    fn started(&mut self, _: &Enforcement) {}
    fn output(&mut self, _: Stream, _: &[u8]) {}
}

pub enum Lookup {
    Running(Arc<RunHandle>),
    /// JSON: a result, or an error.
    Ended(String),
}

/// Everything about a run that is settled before it is recorded.
struct Planned {
    lasting: Option<Arc<Lasting>>,
    profile: Arc<Profile>,
    policy: Policy,
    limits: Limits,
    manner: Manner,
    prepared: Prepared,
    stdin: Vec<u8>,
    files: Vec<(shutfast_guest::protocol::Call, Vec<u8>)>,
}

impl Service {
    /// Returns the outcome and the result as JSON.
    pub fn execute(
        &self,
        handle: &Arc<RunHandle>,
        request: RunRequest,
        observer: &mut dyn Observer,
    ) -> Result<(Outcome, String), Refusal> {
        let (who, id) = (&handle.who, handle.id());
        let (planned, details) = self.plan(handle, request)?;
        let permit = self.begin_work(who)?;
        let flush = self.settings().config.server.flush_audit;
        self.store.start_run(id, handle.summary.sandbox.as_deref(), who.actor(), &details, flush)?;
        self.runs.lock().insert(id.into(), handle.clone());
        let ran = self.perform(handle, planned, observer);
        let answer = self.record_end(handle, ran);
        drop(permit);
        self.runs.lock().remove(id);
        answer
    }

    fn plan(&self, handle: &RunHandle, request: RunRequest) -> Result<(Planned, Value), Refusal> {
        let (who, settings, asked) = (&handle.who, self.settings(), request.limits.unwrap_or_default());
        let lasting = handle.summary.sandbox.as_deref().map(|id| self.find(who, id)).transpose()?;
        let (profile, policy, mut limits);
        if let Some(lasting) = &lasting {
            (profile, policy) = lasting.policy(&settings)?;
            limits = policy.limits.narrowed(asked)?;
            let fixed = LimitChanges { timeout: None, output: None, ..asked };
            if policy.limits.clamped(fixed) != policy.limits
                || request.profile.as_ref().is_some_and(|name| *name != profile.name)
            {
                let message =
                    "a run cannot change its sandbox's profile, or its limits other than timeout and output";
                return Err(Refusal::invalid(message, "set them when you create the sandbox"));
            }
            if handle.is_background() && asked.timeout.is_none() {
                limits.timeout = NO_TIMEOUT;
            }
        } else {
            profile = settings.profile(&who.tenant, request.profile.as_deref())?;
            limits = profile.policy.limits.narrowed(asked)?;
            policy = profile.with(limits);
        }
        let Checked { request, stdin, files, source } = request.check(&policy)?;
        let manner = match &request.work {
            _ if lasting.is_none() => Manner::Sole,
            Work::Code { language: Language::Python, arguments, .. }
                if arguments.is_empty() && !handle.is_background() =>
            {
                Manner::Cell
            }
            _ => Manner::Shared,
        };
        let (kind, code_digest) = identify(&request);
        let details = json!({
            "run": handle.id(), "sandbox": handle.summary.sandbox, "source": source, "kind": kind,
            "code_digest": code_digest, "profile": profile.name, "policy_digest": policy.digest(),
        });
        let prepared = Prepared::for_tenant(&profile.tools, &policy, request)?;
        Ok((Planned { lasting, profile, policy, limits, manner, prepared, stdin, files }, details))
    }

    fn perform(
        &self,
        handle: &RunHandle,
        planned: Planned,
        observer: &mut dyn Observer,
    ) -> Result<RunResult, Refusal> {
        let Some(lasting) = planned.lasting.clone() else {
            let sandbox = planned.profile.open(&self.backends, &planned.policy, None)?;
            return drive(handle, sandbox, planned, observer);
        };
        let _in_use = lasting.mark_in_use();
        let cancelled = || {
            Refusal::new(
                Code::Conflict,
                "nothing ran: the run was cancelled while it waited its turn",
                "send it again",
            )
        };
        let turn = (planned.manner == Manner::Cell)
            .then(|| lasting.interpreter_turn(|| handle.is_cancelled()).ok_or_else(cancelled));
        let _turn = turn.transpose()?;
        let sandbox = self.ready(&lasting, &handle.who)?;
        calls::check_room_to_run(&sandbox)?;
        let mut result = drive(handle, sandbox.clone(), planned, observer)?;
        result.state_lost |= !sandbox.is_alive();
        if let Some(cause) = lasting.take_loss() {
            result.state_lost = true;
            result.notes.push(format!(
                "state was lost, because {cause}: the workspace is kept, but not processes, variables or /tmp"
            ));
        } else if result.state_lost {
            result.notes.push("state was lost, because the interpreter or the sandbox ended: files are kept, but not variables".into());
        }
        Ok(result)
    }

    fn record_end(
        &self,
        handle: &RunHandle,
        ran: Result<RunResult, Refusal>,
    ) -> Result<(Outcome, String), Refusal> {
        let (id, actor) = (handle.id(), handle.who.actor());
        let mut result = ran.inspect_err(|error| {
            // Other messages may quote a file's name.
            let message = matches!(error.code, Code::IsolationUnavailable | Code::SandboxLost).then_some(&error.message);
            let details = json!({ "run": id, "code": error.code, "message": message.map_or(error.code.name(), String::as_str) });
            report(self.store.end_run(id, &json!({ "error": error }).to_string(), "run_failed", actor, &details));
        })?;
        let RunResult { outcome, exit_code, duration_ms, usage, enforcement, .. } = &result;
        let details = json!({
            "run": id, "outcome": outcome, "exit_code": exit_code, "duration_ms": duration_ms,
            "usage": usage, "enforcement": enforcement,
        });
        let as_json = |result: &RunResult| serde_json::to_string(result).expect("a result is plain data");
        let mut answer = as_json(&result);
        if let Err(refusal) = self.store.end_run(id, &answer, "run_finished", actor, &details) {
            // It has run, so the caller is owed its result.
            result.notes.push(format!("the end of this run was not recorded: {}", refusal.message));
            answer = as_json(&result);
            report(Err(refusal));
        }
        Ok((result.outcome, answer))
    }

    pub fn find_run(&self, who: &Token, id: &str) -> Result<Lookup, Refusal> {
        if let Some(run) = self.running(who, id) {
            return Ok(Lookup::Running(run));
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

/// SHA-256 of the code, or of the command's words with a NUL after each.
fn identify(request: &Request) -> (&'static str, String) {
    match &request.work {
        Work::Code { language, source, .. } => (language.name(), digest(source)),
        Work::Command(argv) => (
            "command",
            digest(
                argv.iter().flat_map(|word| [word.as_encoded_bytes(), b"\0"]).collect::<Vec<_>>().concat(),
            ),
        ),
    }
}

fn drive(
    handle: &RunHandle,
    sandbox: Arc<Sandbox>,
    planned: Planned,
    observer: &mut dyn Observer,
) -> Result<RunResult, Refusal> {
    let Planned { policy, limits, manner, prepared, stdin, files, .. } = planned;
    for (call, content) in files {
        calls::perform(&sandbox, call, Source::Bytes(content), &mut |_| Ok(()))?;
    }
    *handle.capture.lock() = Capture::new(limits.output);
    let enforcement = sandbox.enforcement.clone();
    let mut run: Run =
        prepared.start(handle.id().into(), sandbox, &policy, limits, manner, Audience::Tenant)?;
    let control = run.control();
    handle.attach(control.clone());
    let fits_the_window = stdin.len() <= WINDOW;
    let feed = move || {
        control.write_input(&stdin);
        control.close_input();
    };
    if fits_the_window {
        feed();
    } else {
        std::thread::Builder::new().spawn(feed).map_err(|error| crate::job::lost(&error.to_string()))?;
    }
    observer.started(&enforcement);
    while let Some((stream, bytes)) = run.next_output() {
        handle.capture.lock().push(stream, &bytes);
        observer.output(stream, &bytes);
    }
    let capture = handle.capture.lock().clone();
    run.result_with(capture)
}
