//! How a run ended, and what to tell the person who must now fix it.

use std::ffi::OsStr;
use std::io;

use rustix::io::Errno;
use rustix::process::Signal;
use shutfast_api::text::quoted;
use shutfast_api::{BlockedHost, Guarantee, Outcome, PolicyOption, TimeoutCause, policy_advice};
use shutfast_policy::Limits;
use shutfast_protocol::ExitStatus;

use crate::denials::{self, FailedRun, OutputTail, SandboxView};
use crate::exit::{InstanceLoss, ProcessExit, StopReason};
use crate::{command_forms, limit_notes};

const TIMED_OUT: i32 = 124;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;
const SIGNALED: i32 = 128;
const MAX_BLOCKED_NOTES: usize = 5;

/// What the notes about a run's end may refer to.
pub(crate) struct NoteContext<'a> {
    pub program: &'a OsStr,
    /// The start of the last step's code or command.
    pub request: &'a str,
    pub has_shell_lines: bool,
    pub merges_errors: bool,
    pub output: &'a OutputTail,
    pub view: SandboxView<'a>,
    pub limits: &'a Limits,
    pub truncated: bool,
    pub blocked: &'a [BlockedHost],
}

/// The end of a run, as its result states it.
pub(crate) struct Conclusion {
    pub outcome: Outcome,
    pub exit_code: i32,
    pub signal: Option<i32>,
    pub timeout_cause: Option<TimeoutCause>,
    pub notes: Vec<String>,
}

impl Conclusion {
    /// The error is the loss of the instance, when no limit or cancel explains it.
    pub fn of<'a>(exit: &'a ProcessExit, run: &NoteContext) -> Result<Self, &'a InstanceLoss> {
        let mut conclusion = match exit.stop {
            Some(reason) => Self::of_stop(reason),
            None => Self::of_status(exit.status()?, run),
        };
        conclusion.timeout_cause = limit_notes::timeout_cause(exit, run.limits);
        let mut causes = limit_notes::of_exit(exit, run.limits);
        causes.extend(run.blocked.iter().take(MAX_BLOCKED_NOTES).map(blocked_note));
        // A program may spend all of its time on retries, so a timeout does not rule a wall out.
        let is_unexplained = match conclusion.outcome {
            Outcome::Exited | Outcome::Signaled => {
                let may_have_failed = conclusion.exit_code != 0 || run.has_shell_lines;
                may_have_failed && conclusion.notes.is_empty() && causes.is_empty()
            }
            Outcome::Timeout => causes.len() == 1,
            _ => false,
        };
        conclusion.notes.extend(causes);
        if is_unexplained {
            // A cell succeeds although a shell line fails, and then only its errors are complaints.
            let lines = match conclusion.exit_code {
                0 if !run.merges_errors => run.output.error_lines(),
                _ => run.output.lines(),
            };
            let failed = FailedRun::new(&run.view, lines, run.request, conclusion.exit_code);
            conclusion.notes.extend(denials::explain(&failed));
        }
        if run.truncated {
            conclusion.notes.push(limit_notes::output(run.limits));
        }
        Ok(conclusion)
    }

    /// For a run that timed out or was cancelled before its first program started.
    pub fn of_unstarted(reason: StopReason, limits: &Limits) -> Self {
        let cause = match reason {
            StopReason::Timeout => format!(
                "setting it up took all of the time limit of {}; {}",
                limits.timeout,
                limit_notes::how_to_raise(PolicyOption::Timeout)
            ),
            _ => "the run was cancelled while it was being set up".into(),
        };
        Self::of_stop(reason).with_note(format!("the program never started: {cause}"))
    }

    fn of_stop(reason: StopReason) -> Self {
        let killed = Signal::KILL.as_raw();
        match reason {
            StopReason::Timeout => Self::timed_out(TimeoutCause::WallClock),
            StopReason::OutOfCpuTime => Self::timed_out(TimeoutCause::CpuTime),
            StopReason::OutOfMemory => Self::with_signal(Outcome::OutOfMemory, killed),
            StopReason::OutOfDisk => Self::with_signal(Outcome::OutOfDisk, killed),
            StopReason::Cancelled { signal } => Self::with_signal(Outcome::Cancelled, signal),
        }
    }

    fn of_status(status: ExitStatus, run: &NoteContext) -> Self {
        let exited = |code| Self::with_code(Outcome::Exited, code);
        match status {
            ExitStatus::Exited(code) => exited(code.into()),
            ExitStatus::Signaled(signal) => Self::with_signal(Outcome::Signaled, signal.into()),
            ExitStatus::NotFound => exited(NOT_FOUND).with_note(not_found(run)),
            ExitStatus::NotStarted { errno } => {
                let is_missing = errno == Errno::NOENT.raw_os_error();
                let code = if is_missing { NOT_FOUND } else { CANNOT_RUN };
                exited(code).with_note(not_started(run, io::Error::from_raw_os_error(errno)))
            }
        }
    }

    fn with_code(outcome: Outcome, exit_code: i32) -> Self {
        Self {
            outcome,
            exit_code,
            signal: None,
            timeout_cause: None,
            notes: Vec::new(),
        }
    }

    fn timed_out(cause: TimeoutCause) -> Self {
        Self {
            timeout_cause: Some(cause),
            ..Self::with_code(Outcome::Timeout, TIMED_OUT)
        }
    }

    fn with_signal(outcome: Outcome, signal: i32) -> Self {
        Self {
            signal: Some(signal),
            ..Self::with_code(outcome, SIGNALED + signal)
        }
    }

    fn with_note(mut self, note: String) -> Self {
        self.notes.push(note);
        self
    }
}

fn blocked_note(blocked: &BlockedHost) -> String {
    let name = quoted(&format!("{}:{}", blocked.host, blocked.port));
    let cause = format!("{name} was blocked: {}", blocked.reason);
    match &blocked.grant {
        Some(grant) if !denials::is_metadata_grant(grant) => {
            let option = PolicyOption::AllowHost.set_to(grant);
            format!(
                "{cause}; {}",
                policy_advice(format_args!("allow it with {option}"))
            )
        }
        _ => cause,
    }
}

fn not_found(run: &NoteContext) -> String {
    let program = run.program.to_string_lossy();
    if let Some(note) = denials::explain_missing_program(&run.view, &program) {
        return note;
    }
    let cause = format!("{} was not found", quoted(&program));
    match command_forms::for_missing(&program) {
        Some(advice) => format!("{cause}; {advice}"),
        None if program == "sudo" => denials::read_only_system(&run.view, &program),
        None => cause,
    }
}

fn not_started(run: &NoteContext, error: io::Error) -> String {
    let program = run.program.to_string_lossy();
    let name = quoted(&program);
    let errno = Errno::from_io_error(&error);
    if matches!(errno, Some(Errno::NOENT | Errno::ACCESS))
        && let Some(note) = denials::explain_missing_program(&run.view, &program)
    {
        return note;
    }
    match errno {
        Some(Errno::NOENT) => format!(
            "{name} needs an interpreter or loader that is not in the sandbox; \
             check its `#!` line (and for CRLF endings), or {}",
            policy_advice(format_args!(
                "show that program with {}",
                PolicyOption::Read
            ))
        ),
        Some(Errno::ACCESS) => format!(
            "{name} cannot be run: {error}; make it executable, or {}",
            command_forms::give_file(&program)
        ),
        Some(Errno::AGAIN) if run.view.holds(Guarantee::Pids) => format!(
            "{name} could not start, because the sandbox has no room for another process; \
             its limit is {}, so end some that earlier runs left behind",
            run.limits.pids
        ),
        Some(Errno::NOEXEC) => format!(
            "{name} cannot be run: {error}; give it a `#!` line, or {}",
            command_forms::give_file(&program)
        ),
        _ => match command_forms::for_missing(&program) {
            Some(advice) => format!("{name} cannot be run: {error}; {advice}"),
            None => format!("{name} cannot be run: {error}"),
        },
    }
}
