//! The one sequence of a run, for the command line and the server alike.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shutfast_api::{Code, Enforcement, Error, RunResult};
use shutfast_policy::Policy;
use shutfast_protocol::{CHUNK, ExitStatus, FileOp, Stream};

use crate::call::{FileCall, Source};
use crate::capture::Capture;
use crate::control::RunControl;
use crate::denials::{OutputTail, explain_file_error, paths_of};
use crate::exit::StopReason;
use crate::instance::Instance;
use crate::plan::{RunPlan, StartedStep};
use crate::process::ProcessControl;
use crate::progress::RunProgress;
use crate::request::RunData;

/// What an observer has a run wait for, with no thread, before more output is passed on.
pub type OutputPause<'a> = Pin<Box<dyn Future<Output = ()> + Send + 'a>>;

/// Hears of a run as it goes. It may block, which slows the run but does not delay its deadline.
pub trait Observer: Send {
    /// Called if the run must wait for room on a server, before it starts.
    fn queued(&mut self) {}

    /// Called once, before any output, for every run that gives a result.
    fn started(&mut self, _: &Enforcement) {}

    fn output(&mut self, _: Stream, _: &[u8]) {}

    /// Called after each piece of output. Like blocking, a pause slows the run but does not delay its deadline.
    fn pause(&mut self) -> Option<OutputPause<'_>> {
        None
    }

    /// False if the observer delivers the output itself, so that the result need not hold it.
    fn wants_output_in_result(&self) -> bool {
        true
    }
}

impl Observer for () {}

/// Carries out a plan in an instance: writes the files, runs each step in turn, and makes the result.
///
/// The future holds no thread while it waits for a process. Its other work blocks (the observer, the files, the
/// checks of granted folders), so it must be polled on a thread that may block. Dropping it kills the run.
pub async fn run(
    id: &str,
    mut plan: RunPlan,
    instance: Arc<Instance>,
    input: RunData,
    control: &RunControl,
    observer: &mut dyn Observer,
) -> Result<RunResult, Error> {
    let mut progress = RunProgress::begin(id, &plan, &instance);
    let mut budget = RunBudget {
        control,
        started: progress.started,
        timeout: plan.limits.timeout.0,
        instance: &instance,
        paused_before: instance.paused_time(),
    };
    *control.capture() = Capture::new(plan.limits.output);

    let first_step = write_files(&instance, &plan.policy, input.files, &budget)
        .and_then(|()| plan.start_next_step(&instance, || budget.check()));
    let mut step = match (first_step, budget.exhausted()) {
        (Ok(step), _) => step,
        (Err(error), None) => return Err(error),
        (Err(_), Some(reason)) => {
            // A stream still begins with `started`, and a background run is still answered with 202.
            observer.started(&progress.report);
            return Ok(progress.finish_unstarted(reason, &plan));
        }
    };
    control.attach(step.process.control(), input.open_stdin);
    let first_process = step.process.control().clone();
    let mut feeding = pin!(feed_stdin(&first_process, input.stdin, input.open_stdin));
    let mut feeding = Some(feeding.as_mut());
    // Input that fits the window is sent at the first poll, and so before anyone hears of the start.
    let named = async {
        if plan.learns_pids() {
            first_process.wait_for_pid().await;
        }
    };
    alongside(&mut feeding, named).await;
    observer.started(&progress.report);

    let exit = loop {
        // The program may not read the rest of its input until its output has been taken.
        let relayed = relay_output(&mut step, &mut progress, control, observer);
        alongside(&mut feeding, relayed).await;
        let mut exit = step.process.wait().await?;
        progress.add_step(step.block.take(), &exit);
        plan.charge_cpu_time(&exit);
        budget.started = progress.started;
        if !plan.has_more_steps() || exit.status() != Ok(ExitStatus::Exited(0)) {
            break exit;
        }
        exit.stop = exit.stop.or(budget.cancellation());
        if exit.stop.is_some() {
            break exit;
        }
        step = plan.start_next_step(&instance, || Ok(budget.time_left()))?;
        step.process.control().close_input();
        control.attach(step.process.control(), false);
    };
    progress.started += budget.paused_time();
    let shell_notes = plan.shell.take().map(|shell| shell.finish(&instance));
    let mut result = progress.finish(&exit, &step, control, plan, &instance)?;
    result.notes.extend(shell_notes.unwrap_or_default());
    Ok(result)
}

/// What ends a run early: its time limit, which covers the set-up and all steps together, and a cancel.
struct RunBudget<'a> {
    control: &'a RunControl,
    started: Instant,
    timeout: Duration,
    instance: &'a Instance,
    /// How long the instance had been paused when the run began.
    paused_before: Duration,
}

impl RunBudget<'_> {
    fn time_left(&self) -> Duration {
        let used = self.started.elapsed().saturating_sub(self.paused_time());
        self.timeout.saturating_sub(used)
    }

    fn paused_time(&self) -> Duration {
        let total = self.instance.paused_time();
        total.saturating_sub(self.paused_before)
    }

    fn cancellation(&self) -> Option<StopReason> {
        let signal = self.control.cancelled_by()?;
        Some(StopReason::Cancelled { signal })
    }

    fn exhausted(&self) -> Option<StopReason> {
        let is_late = self.time_left().is_zero();
        self.cancellation()
            .or(is_late.then_some(StopReason::Timeout))
    }

    /// Returns the time that is left, or an error that stops the set-up. [`run`] turns that into a result.
    fn check(&self) -> Result<Duration, Error> {
        match self.exhausted() {
            None => Ok(self.time_left()),
            Some(_) => Err(Error::new(
                Code::Conflict,
                "nothing ran: the run was stopped while it was being set up",
                "send it again",
            )),
        }
    }
}

fn write_files(
    instance: &Arc<Instance>,
    policy: &Policy,
    files: Vec<(FileOp, Vec<u8>)>,
    budget: &RunBudget,
) -> Result<(), Error> {
    budget.check()?;
    for (write, content) in files {
        let mut chunks = content.chunks(CHUNK);
        let mut next_chunk = || {
            budget.check()?;
            Ok(chunks.next().map(Vec::from))
        };
        let paths = paths_of(&write);
        FileCall::new(write)
            .within(budget.time_left())
            .send(instance, Source::Chunks(&mut next_chunk))
            .map_err(|error| explain_file_error(error, &paths, instance, policy))?;
    }
    Ok(())
}

async fn feed_stdin(process: &ProcessControl, stdin: Vec<u8>, keep_open: bool) {
    // A program may end without reading all of its input.
    process.send_input(&stdin).await;
    if !keep_open {
        process.close_input();
    }
}

/// Waits for `main`, and advances `side` meanwhile. `side` becomes `None` when it has completed.
async fn alongside(
    side: &mut Option<Pin<&mut impl Future<Output = ()>>>,
    main: impl Future<Output = ()>,
) {
    let mut main = pin!(main);
    poll_fn(|context| {
        side.take_if(|side| side.as_mut().poll(context).is_ready());
        main.as_mut().poll(context)
    })
    .await
}

/// Passes on a step's output until its process has ended.
async fn relay_output(
    step: &mut StartedStep,
    progress: &mut RunProgress,
    control: &RunControl,
    observer: &mut dyn Observer,
) {
    progress.output = OutputTail::default();
    while let Some(chunk) = step.output.read().await {
        progress.output.push(&chunk);
        if observer.wants_output_in_result() {
            control.capture().push(chunk.stream, &chunk.bytes);
        }
        observer.output(chunk.stream, &chunk.bytes);
        if let Some(pause) = observer.pause() {
            pause.await;
        }
    }
}
