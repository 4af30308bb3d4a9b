//! A run in progress: its output as it comes, a handle to steer it, and at last its result.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use shutfast_guest::protocol::{CHUNK, JobId, Order, Stream, TerminalSize, WINDOW};
use shutfast_policy::{Code, Enforcement, Limits, Refusal, RunResult};

use crate::link::{Finish, Job, Link, Stop, Update};
use crate::outcome::{self, Circumstances};
use crate::prepare::Prepared;
use crate::sandbox::Sandbox;
use crate::toolchain::Caller;

pub struct Run {
    id: String,
    control: Control,
    updates: Receiver<Update>,
    /// Output that was handed out, but that the guest has not been told of.
    taken: usize,
    finish: Option<Finish>,
    started: Instant,
    program: OsString,
    limits: Limits,
    caller: Caller,
    sandbox: Sandbox,
}

/// Steers a run from any thread. After the run has ended it does nothing.
#[derive(Clone)]
pub struct Control {
    link: Arc<Link>,
    job: JobId,
}

impl Run {
    pub(crate) fn start(
        sandbox: Sandbox,
        prepared: Prepared,
        policy: &shutfast_policy::Policy,
        caller: &Caller,
    ) -> Result<Self, Refusal> {
        let id = new_id("run")?;
        let control = Control { link: sandbox.link.clone(), job: sandbox.next_job() };
        let start = prepared.into_start(control.job, policy, &sandbox.layout);
        let (sender, updates) = mpsc::channel();
        let (started, limits, program) = (Instant::now(), policy.limits, start.argv[0].clone());
        let job = Job {
            updates: sender,
            alarm: started + limits.timeout.0,
            kill_ordered: false,
            stop: None,
            sole: start.sole,
            untaken_input: 0,
            untaken_output: 0,
        };
        let lost = || Refusal::unavailable("the sandbox ended before the run began", "try again");
        control.link.jobs.lock().as_mut().ok_or_else(lost)?.insert(control.job, job);
        control.link.send(control.job, &Order::Start(Box::new(start)));
        control.link.ring();
        let caller = caller.clone();
        Ok(Self { id, control, updates, taken: 0, finish: None, started, program, limits, caller, sandbox })
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    pub fn enforcement(&self) -> &Enforcement {
        &self.sandbox.enforcement
    }

    /// Waits for more output. `None` when the run has ended.
    pub fn next_output(&mut self) -> Option<(Stream, Vec<u8>)> {
        if self.taken >= WINDOW / 4 {
            let taken = std::mem::take(&mut self.taken);
            self.control.link.with_job(self.control.job, |job| job.untaken_output -= taken);
            self.control.send(&Order::Took(taken));
        }
        match self.updates.recv() {
            Ok(Update::Output(stream, bytes)) => {
                self.taken += bytes.len();
                return Some((stream, bytes));
            }
            Ok(Update::Finished(finish)) => self.finish = Some(finish),
            Err(mpsc::RecvError) => {}
        }
        None
    }

    /// Waits for the end. The result holds the output not yet taken, up to the output limit.
    pub fn result(mut self) -> Result<RunResult, Refusal> {
        let (mut stdout, mut stderr, mut truncated) = (Vec::new(), Vec::new(), false);
        let most = self.limits.output.0 as usize;
        while let Some((stream, bytes)) = self.next_output() {
            let mut room = most - stdout.len() - stderr.len();
            if stream == Stream::Stderr && bytes.len() > room {
                // A flood on standard output must not crowd out the traceback that follows it.
                let share = (most / 2).saturating_sub(stderr.len()).min(bytes.len());
                stdout.truncate(stdout.len() - share.saturating_sub(room));
                (room, truncated) = (room.max(share), true);
            }
            truncated |= bytes.len() > room;
            let kept = if stream == Stream::Stdout { &mut stdout } else { &mut stderr };
            kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
        }
        let finish = self.finish.take().ok_or_else(|| lost("its monitor failed"))?;
        let circumstances =
            Circumstances { program: &self.program, limits: &self.limits, caller: &self.caller, truncated };
        let verdict = outcome::judge(&finish, &circumstances).map_err(lost)?;
        let mut result = RunResult {
            id: std::mem::take(&mut self.id),
            outcome: verdict.outcome,
            exit_code: verdict.exit_code,
            signal: verdict.signal,
            stdout: String::new(),
            stderr: String::new(),
            stdout_base64: None,
            stderr_base64: None,
            truncated,
            duration_ms: (finish.at - self.started).as_millis() as u64,
            usage: verdict.usage,
            results: Vec::new(),
            notes: verdict.notes,
            enforcement: self.sandbox.enforcement.clone(),
        };
        result.set_output(stdout, stderr, truncated);
        Ok(result)
    }
}

fn lost(cause: &str) -> Refusal {
    let remedy = "the code may have run in part: check its effects before you try again";
    Refusal::new(Code::SandboxLost, format!("the sandbox was lost during the run: {cause}"), remedy)
}

fn new_id(kind: &str) -> Result<String, Refusal> {
    let mut random = [0; 12];
    getrandom::fill(&mut random).map_err(|error| {
        Refusal::unavailable(format_args!("no random numbers: {error}"), "allow getrandom")
    })?;
    Ok(format!("{kind}_{}", hex::encode(random)))
}

impl Control {
    fn send(&self, order: &Order) {
        if self.link.with_job(self.job, |_| ()).is_some() {
            self.link.send(self.job, order);
        }
    }

    /// Waits while the program is not reading. Returns false once the run has ended.
    pub fn write_input(&self, bytes: &[u8]) -> bool {
        for chunk in bytes.chunks(CHUNK) {
            let mut jobs = self.link.jobs.lock();
            loop {
                let Some(job) = jobs.as_mut().and_then(|jobs| jobs.get_mut(&self.job)) else { return false };
                if job.untaken_input < WINDOW {
                    job.untaken_input += chunk.len();
                    break;
                }
                self.link.input_taken.wait(&mut jobs);
            }
            drop(jobs);
            self.send(&Order::Input(chunk.to_vec()));
        }
        true
    }

    pub fn close_input(&self) {
        self.send(&Order::CloseInput);
    }

    pub fn resize(&self, size: TerminalSize) {
        self.send(&Order::Resize(size));
    }

    /// Ctrl-C was typed: the run is soon cancelled, unless its program manages the terminal itself.
    pub fn interrupt(&self) {
        self.send(&Order::Interrupt);
    }

    /// Kills every process of the run. Its exit code will be 128 plus `signal`.
    pub fn cancel(&self, signal: i32) {
        if self.link.with_job(self.job, |job| job.stop(Stop::Cancelled { signal }, Instant::now())).is_some()
        {
            self.link.ring();
        }
    }
}
