//! How a run ended, and what to tell the person who must now fix it.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::Signal;
use shutfast_api::text::{quoted, shell_word};
use shutfast_api::{BlockedHost, Outcome};
use shutfast_backends::LimitStatus;
use shutfast_policy::Limits;
use shutfast_protocol::ExitStatus;
use shutfast_toolchain::HostEnvironment;

use crate::exit::{InstanceLoss, ProcessExit, StopReason};

const TIMED_OUT: i32 = 124;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;
const SIGNALED: i32 = 128;
const MAX_BLOCKED_NOTES: usize = 5;

/// What the notes about a run's end may refer to.
pub struct NoteContext<'a> {
    pub program: &'a OsStr,
    pub limits: &'a Limits,
    pub audience: &'a Audience,
    pub truncated: bool,
    pub blocked: &'a [BlockedHost],
}

/// Who reads the notes. A tenant is told nothing of the host's files.
pub enum Audience {
    /// Holds the means to find a missing program on the host, if that could be of use.
    Operator(Option<HostEnvironment>),
    Tenant,
}

/// What a limit is called on the command line and in a request.
struct LimitName {
    flag: &'static str,
    key: &'static str,
}

impl LimitName {
    const TIMEOUT: Self = Self::new("--timeout", "limits.timeout");
    const MEMORY: Self = Self::new("--memory", "limits.memory");
    const DISK: Self = Self::new("--disk", "limits.disk");
    const PIDS: Self = Self::new("--pids", "limits.pids");
    const OUTPUT: Self = Self::new("--output-limit", "limits.output");

    const fn new(flag: &'static str, key: &'static str) -> Self {
        Self { flag, key }
    }

    fn how_to_raise(&self, audience: &Audience) -> String {
        match audience {
            Audience::Operator(_) => format!("raise it with {}", self.flag),
            Audience::Tenant => format!("it is `{}`, in the request or the profile", self.key),
        }
    }
}

/// The end of a run, as its result states it.
pub struct Conclusion {
    pub outcome: Outcome,
    pub exit_code: i32,
    pub signal: Option<i32>,
    pub notes: Vec<String>,
}

impl Conclusion {
    /// The error is the loss of the instance, when no limit or cancel explains it.
    pub fn of<'a>(exit: &'a ProcessExit, run: &NoteContext) -> Result<Self, &'a InstanceLoss> {
        let mut conclusion = match exit.stop {
            Some(reason) => Self::of_stop(reason),
            None => Self::of_status(exit.status()?, run),
        };
        conclusion.notes.extend(limit_notes(exit, run));
        for blocked in run.blocked.iter().take(MAX_BLOCKED_NOTES) {
            conclusion.notes.push(blocked_note(blocked, run.audience));
        }
        Ok(conclusion)
    }

    /// For a run that timed out or was cancelled before its first program started.
    pub fn of_unstarted(reason: StopReason, limits: &Limits, audience: &Audience) -> Self {
        let cause = match reason {
            StopReason::Timeout => format!(
                "setting it up took all of the time limit of {}; {}",
                limits.timeout,
                LimitName::TIMEOUT.how_to_raise(audience)
            ),
            _ => "the run was cancelled while it was being set up".into(),
        };
        Self::of_stop(reason).with_note(format!("the program never started: {cause}"))
    }

    fn of_stop(reason: StopReason) -> Self {
        let killed = Signal::KILL.as_raw();
        match reason {
            StopReason::Timeout => Self::with_code(Outcome::Timeout, TIMED_OUT),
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
            notes: Vec::new(),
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

/// A note for each limit that the run reached.
fn limit_notes(exit: &ProcessExit, run: &NoteContext) -> Vec<String> {
    let limits = run.limits;
    let raise = |limit: LimitName| limit.how_to_raise(run.audience);
    let mut notes = Vec::new();
    if exit.stop == Some(StopReason::Timeout) {
        notes.push(format!(
            "the run reached its time limit of {}; {}",
            limits.timeout,
            raise(LimitName::TIMEOUT)
        ));
    }
    if exit.stop == Some(StopReason::OutOfMemory) {
        notes.push(format!(
            "the run reached its memory limit of {}; {}",
            limits.memory,
            raise(LimitName::MEMORY)
        ));
    }
    if exit.stop == Some(StopReason::OutOfDisk) {
        notes.push(disk_note(exit.disk_shortage, run));
    } else if exit.ending.as_ref().is_ok_and(|ending| ending.disk_full) {
        notes.push(disk_note(LimitStatus::OutOfDisk, run));
    }
    if exit.refused_forks > 0 {
        notes.push(format!(
            "the run reached its limit of {} processes and threads; {}",
            limits.pids,
            raise(LimitName::PIDS)
        ));
    }
    if run.truncated {
        notes.push(format!(
            "output past the limit of {} was dropped; {}",
            limits.output,
            raise(LimitName::OUTPUT)
        ));
    }
    notes
}

fn disk_note(shortage: LimitStatus, run: &NoteContext) -> String {
    let raise = LimitName::DISK.how_to_raise(run.audience);
    match shortage {
        LimitStatus::OutOfGrantAllowance => {
            let allowance = run.limits.disk_in_grants();
            format!(
                "the run reached the default disk limit of {allowance} for granted folders; {raise}"
            )
        }
        LimitStatus::HostDiskLow => {
            "the run was stopped because the host's disk is nearly full; free some space there"
                .into()
        }
        _ => format!(
            "the run filled its disk limit of {}; {raise}",
            run.limits.disk
        ),
    }
}

fn blocked_note(
    BlockedHost {
        host,
        port,
        reason,
        grant,
    }: &BlockedHost,
    audience: &Audience,
) -> String {
    let remedy = grant.as_ref().map(|grant| match audience {
        Audience::Operator(_) => format!("; allow it with --allow-host {}", shell_word(grant)),
        Audience::Tenant => format!("; the operator can add \"{grant}\" to `network.allow`"),
    });
    format!(
        "{} was blocked: {reason}{}",
        quoted(&format!("{host}:{port}")),
        remedy.unwrap_or_default()
    )
}

fn not_found(run: &NoteContext) -> String {
    let program = Path::new(run.program);
    let name = quoted(&run.program.to_string_lossy());
    let on_host = match run.audience {
        Audience::Operator(Some(caller)) => caller.locate(run.program),
        _ => None,
    };
    let Some(on_host) = on_host else {
        let hint = if name.contains(' ') {
            "; no shell splits the command, so use `sh -c` for that"
        } else {
            ""
        };
        return format!("{name} was not found{hint}");
    };
    let folder =
        |path: &Path| shell_word(&path.parent().unwrap_or(path).to_string_lossy()).into_owned();
    if program.is_relative() && program.components().count() > 1 {
        return format!(
            "{name} is on the host but not in the sandbox; work in this folder with --workspace ."
        );
    }
    let mut grants = format!("--read {}", folder(&on_host));
    // A link into another folder needs that folder too. One that cannot be followed gets no such advice.
    if let Ok(real) = on_host.canonicalize()
        && real.parent() != on_host.parent()
    {
        grants += &format!(" --read {}", folder(&real));
    }
    format!("{name} is on the host but not in the sandbox; show it with {grants}")
}

fn not_started(run: &NoteContext, error: io::Error) -> String {
    let name = quoted(&run.program.to_string_lossy());
    match Errno::from_io_error(&error) {
        Some(Errno::NOENT) => format!(
            "{name} needs an interpreter or loader that is not in the sandbox; \
             check its `#!` line (and for CRLF endings), and show that program with --read"
        ),
        Some(Errno::ACCESS) => {
            format!("{name} cannot be run: {error}; make it executable, or give it to --code")
        }
        _ => format!("{name} cannot be run: {error}"),
    }
}
