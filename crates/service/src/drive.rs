//! Takes a run through its sandbox: its files, its program, its input and its output.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use shutfast_api::{Code, Enforcement, Error, HumanDuration, Outcome, RunResult, Usage};
use shutfast_protocol::{CHUNK, FileOp, Stream, WINDOW};
use shutfast_runtime::call;
use shutfast_runtime::call::Source;
use shutfast_runtime::capture::Capture;
use shutfast_runtime::instance::Instance;
use shutfast_runtime::job::lost;
use shutfast_runtime::run::Plan;

use crate::handle::RunHandle;
use crate::planning::Placement;

const TIMED_OUT: i32 = 124;
const SIGNALED: i32 = 128;

/// Hears of a run as it goes. It may block, which slows the run but not its deadline.
pub trait Observer {
    fn started(&mut self, _: &Enforcement) {}
    fn output(&mut self, _: Stream, _: &[u8]) {}
}

impl Observer for () {}

pub(crate) fn drive(
    handle: &RunHandle,
    sandbox: Arc<Instance>,
    Placement {
        stdin,
        open_stdin,
        files,
        ..
    }: Placement,
    plan: Plan,
    observer: &mut dyn Observer,
) -> Result<RunResult, Error> {
    let setup = RunSetup {
        handle,
        started: Instant::now(),
        timeout: plan.limits.timeout,
    };
    let enforcement = sandbox.enforcement.clone();
    *handle.capture.lock() = Capture::new(plan.limits.output);
    let started = setup.write_files(&sandbox, files).and_then(|()| {
        plan.start_after_setup(handle.id().into(), sandbox, setup.started, &|| {
            setup.check()
        })
    });
    let mut run = match (started, setup.interruption()) {
        (Ok(run), _) => run,
        (Err(_), Some(outcome)) => {
            // A stream still begins with `started`, and a background run is still answered with 202.
            observer.started(&enforcement);
            return Ok(setup.unstarted_result(outcome, enforcement));
        }
        (Err(refusal), None) => return Err(refusal),
    };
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
        std::thread::Builder::new()
            .spawn(feed)
            .map_err(|error| lost(&error.to_string()))?;
    }
    observer.started(&enforcement);
    while let Some((stream, bytes)) = run.next_output() {
        handle.capture.lock().push(stream, &bytes);
        observer.output(stream, &bytes);
    }
    let capture = handle.capture.lock().clone();
    run.result_with(capture)
}

/// What a run does in its sandbox before its program starts. The timeout and a cancel both apply to it.
struct RunSetup<'a> {
    handle: &'a RunHandle,
    started: Instant,
    timeout: HumanDuration,
}

impl RunSetup<'_> {
    fn time_left(&self) -> Duration {
        self.timeout.0.saturating_sub(self.started.elapsed())
    }

    fn interruption(&self) -> Option<Outcome> {
        if self.handle.is_cancelled() {
            return Some(Outcome::Cancelled);
        }
        self.time_left().is_zero().then_some(Outcome::Timeout)
    }

    fn check(&self) -> Result<(), Error> {
        match self.interruption() {
            Some(outcome) => Err(Error::new(
                Code::Conflict,
                format!("nothing ran: {outcome}"),
                "send it again",
            )),
            None => Ok(()),
        }
    }

    fn write_files(
        &self,
        sandbox: &Arc<Instance>,
        files: Vec<(FileOp, Vec<u8>)>,
    ) -> Result<(), Error> {
        self.check()?;
        for (call, content) in files {
            let mut chunks = content.chunks(CHUNK);
            let mut next = || self.check().map(|()| chunks.next().map(Vec::from));
            call::perform_within(
                self.time_left(),
                sandbox,
                call,
                Source::Chunks(&mut next),
                &mut |_| Ok(()),
            )?;
        }
        Ok(())
    }

    fn unstarted_result(&self, outcome: Outcome, enforcement: Enforcement) -> RunResult {
        let killed = Signal::KILL.as_raw();
        let (exit_code, signal, cause) = match outcome {
            Outcome::Timeout => {
                let cause = format!(
                    "setting it up took all of the time limit of {}; it is `limits.timeout`, in the request or the profile",
                    self.timeout
                );
                (TIMED_OUT, None, cause)
            }
            _ => (
                SIGNALED + killed,
                Some(killed),
                "the run was cancelled while it was being set up".into(),
            ),
        };
        RunResult {
            id: self.handle.id().into(),
            outcome,
            exit_code,
            signal,
            stdout: String::new(),
            stderr: String::new(),
            stdout_base64: None,
            stderr_base64: None,
            truncated: false,
            duration_ms: self.started.elapsed().as_millis() as u64,
            usage: Usage::default(),
            results: Vec::new(),
            state_lost: false,
            pooled: false,
            notes: vec![format!("the program never started: {cause}")],
            blocked_hosts: Vec::new(),
            set_aside: Vec::new(),
            blocks: None,
            skipped: None,
            enforcement,
        }
    }
}
