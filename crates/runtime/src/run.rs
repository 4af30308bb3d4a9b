//! A run in progress, and at last its result. A message's run is several jobs, one after another.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::process::Signal;
use shutfast_api::{BlockRun, Enforcement, Error, Outcome, RunResult, SkippedBlock, Usage};
use shutfast_policy::{Limits, Policy};
use shutfast_protocol::{ExitStatus, Stream, TerminalSize};

use crate::admission::{Admitted, Step};
use crate::capture::Capture;
use crate::grant_notes;
use crate::instance::Instance;
use crate::job::{Job, JobControl, lost};
use crate::link::{Finish, Stop};
use crate::outcome::{self, Audience, Circumstances};
use crate::prepare::{Manner, Prepared};

/// In one result. The rest are in the same folder.
const MAX_SET_ASIDE: usize = 1000;
const MAX_COMPLAINT_BYTES: usize = 16 << 10;

/// Everything about a run that is settled before it has a sandbox.
pub struct Plan {
    steps: VecDeque<Prepared>,
    skipped: Option<Vec<SkippedBlock>>,
    pub policy: Policy,
    pub limits: Limits,
    pub manner: Manner,
    audience: Audience,
}

pub struct Run {
    id: String,
    plan: Plan,
    job: Job,
    program: OsString,
    control: Control,
    started: Instant,
    /// The proxy's mark when the run began.
    blocked_before: u64,
    /// The blocks begun so far, and what those that have ended used.
    blocks: Vec<BlockRun>,
    usage: Usage,
    /// The first protected path that the program complained of.
    denied_path: Option<String>,
    ended: Option<Result<Finish, Error>>,
}

/// Steers a run from any thread. After the run has ended it does nothing.
#[derive(Clone)]
pub struct Control {
    /// Input is the first job's.
    first: JobControl,
    /// The job in progress, and the signal that the run was cancelled with.
    current: Arc<Mutex<(JobControl, Option<i32>)>>,
}

impl Plan {
    pub fn new(
        Admitted(judged): Admitted,
        prepare: impl Fn(Step) -> Result<Prepared, Error>,
        policy: Policy,
        limits: Limits,
        manner: Manner,
        audience: Audience,
    ) -> Result<Self, Error> {
        let steps = judged
            .steps
            .into_iter()
            .map(prepare)
            .collect::<Result<_, _>>()?;
        Ok(Self {
            steps,
            skipped: judged.skipped,
            policy,
            limits,
            manner,
            audience,
        })
    }

    pub fn implicit_reads(&self) -> Vec<PathBuf> {
        let mut paths: Vec<_> = self
            .steps
            .iter()
            .flat_map(Prepared::implicit_reads)
            .collect();
        paths.sort();
        paths.dedup();
        paths
    }

    /// Whether it is one job, which a fork of the Python template could do.
    pub fn may_fork(&self) -> bool {
        self.steps.len() == 1 && self.steps[0].may_fork(&self.policy)
    }

    pub fn start(self, id: String, sandbox: Arc<Instance>) -> Result<Run, Error> {
        self.start_after_setup(id, sandbox, Instant::now(), &|| Ok(()))
    }

    /// The time limit counts from `started`. `check` is the last chance to keep the program from starting.
    pub fn start_after_setup(
        mut self,
        id: String,
        sandbox: Arc<Instance>,
        started: Instant,
        check: &dyn Fn() -> Result<(), Error>,
    ) -> Result<Run, Error> {
        let mut blocks = Vec::new();
        let blocked_before = sandbox.proxy.as_ref().map_or(0, |proxy| proxy.mark());
        let (job, program) = self.start_next(sandbox, started, &mut blocks, check)?;
        let current = Arc::new(Mutex::new((job.control.clone(), None)));
        let control = Control {
            first: job.control.clone(),
            current,
        };
        Ok(Run {
            id,
            plan: self,
            job,
            program,
            control,
            started,
            blocked_before,
            blocks,
            usage: Usage::default(),
            denied_path: None,
            ended: None,
        })
    }

    /// The time limit is for the steps together.
    fn start_next(
        &mut self,
        sandbox: Arc<Instance>,
        started: Instant,
        blocks: &mut Vec<BlockRun>,
        check: &dyn Fn() -> Result<(), Error>,
    ) -> Result<(Job, OsString), Error> {
        let step = self
            .steps
            .pop_front()
            .expect("the gate admits nothing without a step");
        blocks.extend(step.block());
        let manner = if self.steps.is_empty() {
            self.manner
        } else {
            Manner::Shared
        };
        let time_left =
            || check().map(|()| self.limits.timeout.0.saturating_sub(started.elapsed()));
        step.start(sandbox, &self.policy, time_left, manner)
    }
}

impl Run {
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Waits for more output. `None` when the run has ended.
    pub fn next_output(&mut self) -> Option<(Stream, Vec<u8>)> {
        while self.ended.is_none() {
            match self.job.next_output() {
                None => self.ended = self.go_on().transpose(),
                Some((stream, bytes)) => {
                    self.look_for_denial(&bytes);
                    return Some((stream, bytes));
                }
            }
        }
        None
    }

    /// A complaint comes in a write of its own, so bulk output is not searched.
    fn look_for_denial(&mut self, output: &[u8]) {
        let report = &self.job.sandbox.enforcement;
        if self.denied_path.is_none()
            && !report.grants.protected.is_empty()
            && output.len() <= MAX_COMPLAINT_BYTES
        {
            self.denied_path = grant_notes::denied_path(output, report).map(Into::into);
        }
    }

    /// Starts the next step, or says how the last one finished.
    fn go_on(&mut self) -> Result<Option<Finish>, Error> {
        let mut finish = self.job.take_finish()?;
        let Ok(ending) = finish.ending else {
            return Ok(Some(finish));
        };
        self.usage.cpu_ms += ending.cpu_ms;
        self.usage.peak_memory_bytes = self.usage.peak_memory_bytes.max(ending.peak_memory_bytes);
        if self.plan.steps.is_empty() || ending.status != ExitStatus::Exited(0) {
            return Ok(Some(finish));
        }
        let mut current = self.control.current.lock();
        finish.stop = finish
            .stop
            .or(current.1.map(|signal| Stop::Cancelled { signal }));
        if finish.stop.is_some() {
            return Ok(Some(finish));
        }
        (self.job, self.program) = self.plan.start_next(
            self.job.sandbox.clone(),
            self.started,
            &mut self.blocks,
            &|| Ok(()),
        )?;
        self.job.control.close_input();
        current.0 = self.job.control.clone();
        Ok(None)
    }

    /// Waits for the end. The result holds the output not yet taken, up to the output limit.
    pub fn result(mut self) -> Result<RunResult, Error> {
        let mut capture = Capture::new(self.plan.limits.output);
        while let Some((stream, bytes)) = self.next_output() {
            capture.push(stream, &bytes);
        }
        self.result_with(capture)
    }

    /// Once [`Self::next_output`] has returned `None`.
    pub fn result_with(mut self, mut capture: Capture) -> Result<RunResult, Error> {
        let (finish, results) = (
            self.ended
                .take()
                .ok_or_else(|| lost("it has not ended"))??,
            capture.results(),
        );
        let Capture {
            stdout,
            stderr,
            truncated,
            ..
        } = capture;
        let Plan {
            limits,
            audience,
            mut skipped,
            steps,
            ..
        } = self.plan;
        let proxy = self.job.sandbox.proxy.as_ref();
        let blocked_hosts = proxy
            .map(|proxy| proxy.blocked_since(self.blocked_before))
            .unwrap_or_default();
        let circumstances = Circumstances {
            program: &self.program,
            limits: &limits,
            audience: &audience,
            truncated,
            blocked: &blocked_hosts,
        };
        let findings = self
            .job
            .sandbox
            .guard()
            .map(|mut guard| guard.take_findings())
            .unwrap_or_default();
        let undo_notes = grant_notes::of_findings(&findings, &audience);
        let mut set_aside = findings.undone;
        set_aside.truncate(MAX_SET_ASIDE);
        let mut verdict = outcome::judge(&finish, &circumstances)
            .map_err(|cause| lost(&[&[cause.to_owned()], &undo_notes[..]].concat().join("; ")))?;
        verdict.notes.extend(undo_notes);
        verdict.notes.extend(
            self.denied_path
                .map(|path| grant_notes::denied(&path, &audience)),
        );
        verdict.notes.extend(grant_notes::hidden(
            &self.job.sandbox.enforcement.grants.hidden,
            &audience,
        ));
        if let (Some(last), Some(skipped)) = (self.blocks.last_mut(), &mut skipped) {
            (last.outcome, last.exit_code) = (verdict.outcome, verdict.exit_code);
            let how = if last.outcome == Outcome::Exited {
                "failed"
            } else {
                "was stopped"
            };
            skipped.extend(
                steps
                    .iter()
                    .filter_map(Prepared::block)
                    .map(|block| SkippedBlock {
                        index: block.index,
                        tag: block.language.to_string(),
                        reason: format!("block {} {how}", last.index),
                    }),
            );
            skipped.sort_by_key(|block| block.index);
        }
        let ending = finish.ending.iter().next();
        let mut result = RunResult {
            id: self.id,
            outcome: verdict.outcome,
            exit_code: verdict.exit_code,
            signal: verdict.signal,
            stdout: String::new(),
            stderr: String::new(),
            stdout_base64: None,
            stderr_base64: None,
            truncated,
            duration_ms: finish
                .at
                .saturating_duration_since(self.started)
                .as_millis() as u64,
            usage: self.usage,
            results,
            state_lost: ending.is_some_and(|ending| ending.state_lost),
            pooled: false,
            notes: verdict.notes,
            blocked_hosts,
            set_aside,
            blocks: skipped.is_some().then_some(self.blocks),
            skipped,
            enforcement: Enforcement {
                warm: ending.is_some_and(|ending| ending.warm),
                ..self.job.sandbox.enforcement.clone()
            },
        };
        result.set_output(stdout, stderr, truncated);
        Ok(result)
    }
}

impl Control {
    /// Waits while the program is not reading. Returns false once it has ended.
    pub fn write_input(&self, bytes: &[u8]) -> bool {
        self.first.write_input(bytes)
    }

    pub fn close_input(&self) {
        self.first.close_input();
    }

    pub fn resize(&self, size: TerminalSize) {
        self.first.resize(size);
    }

    /// Ctrl-C was typed: the run is soon cancelled, unless its program manages the terminal itself.
    pub fn interrupt(&self) {
        self.first.interrupt();
    }

    pub fn kill(&self) {
        self.cancel(Signal::KILL.as_raw());
    }

    /// Kills every process of the run. Its exit code will be 128 plus `signal`.
    pub fn cancel(&self, signal: i32) {
        let mut current = self.current.lock();
        current.1.get_or_insert(signal);
        current.0.cancel(signal);
    }
}
