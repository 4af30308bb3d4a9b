//! How a run ended, and what to tell the person who must now fix it.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::Signal;
use shutfast_api::text::{quoted, shell_word};
use shutfast_api::{BlockedHost, Outcome};
use shutfast_backends::Check;
use shutfast_policy::Limits;
use shutfast_protocol::ExitStatus;
use shutfast_toolchain::Caller;

use crate::link::{Finish, Stop};

const TIMED_OUT: i32 = 124;
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;
const SIGNALED: i32 = 128;
const MAX_BLOCKED_NOTES: usize = 5;

pub struct Circumstances<'a> {
    pub program: &'a OsStr,
    pub limits: &'a Limits,
    pub audience: &'a Audience,
    pub truncated: bool,
    pub blocked: &'a [BlockedHost],
}

/// Who reads the notes. A tenant is told nothing of the host's files.
pub enum Audience {
    /// With the means to find a missing program on the host, if that could be of use.
    Operator(Option<Caller>),
    Tenant,
}

impl Circumstances<'_> {
    fn raise(&self, flag: &str) -> String {
        match self.audience {
            Audience::Operator(_) => format!("raise it with --{flag}"),
            Audience::Tenant => {
                format!(
                    "it is `limits.{}`, in the request or the profile",
                    flag.trim_end_matches("-limit")
                )
            }
        }
    }
}

pub struct Verdict {
    pub outcome: Outcome,
    pub exit_code: i32,
    pub signal: Option<i32>,
    pub notes: Vec<String>,
}

/// The error is why the sandbox was lost, when no limit explains it.
pub fn judge<'a>(finish: &'a Finish, run: &Circumstances) -> Result<Verdict, &'a str> {
    let limits = run.limits;
    let killed = Signal::KILL.as_raw();
    let status = finish.ending.as_ref().map(|ending| ending.status);
    let (outcome, exit_code, signal, note) = match (finish.stop, status) {
        (Some(Stop::Timeout), _) => {
            let note = format!(
                "the run reached its time limit of {}; {}",
                limits.timeout,
                run.raise("timeout")
            );
            (Outcome::Timeout, TIMED_OUT, None, Some(note))
        }
        (Some(Stop::OutOfMemory), _) => {
            let note = format!(
                "the run reached its memory limit of {}; {}",
                limits.memory,
                run.raise("memory")
            );
            (
                Outcome::OutOfMemory,
                SIGNALED + killed,
                Some(killed),
                Some(note),
            )
        }
        (Some(Stop::OutOfDisk), _) => (Outcome::OutOfDisk, SIGNALED + killed, Some(killed), None),
        (Some(Stop::Cancelled { signal }), _) => {
            (Outcome::Cancelled, SIGNALED + signal, Some(signal), None)
        }
        (None, Err(cause)) => return Err(cause),
        (None, Ok(ExitStatus::Exited(code))) => (Outcome::Exited, code.into(), None, None),
        (None, Ok(ExitStatus::Signaled(signal))) => (
            Outcome::Signaled,
            SIGNALED + i32::from(signal),
            Some(signal.into()),
            None,
        ),
        (None, Ok(ExitStatus::NotFound)) => {
            (Outcome::Exited, NOT_FOUND, None, Some(not_found(run)))
        }
        (None, Ok(ExitStatus::NotStarted { errno })) => {
            let code = if errno == Errno::NOENT.raw_os_error() {
                NOT_FOUND
            } else {
                CANNOT_RUN
            };
            (
                Outcome::Exited,
                code,
                None,
                Some(not_started(run, io::Error::from_raw_os_error(errno))),
            )
        }
    };
    let mut notes = Vec::from_iter(note);
    if outcome == Outcome::OutOfDisk {
        notes.push(disk_note(finish.disk_shortage, run));
    } else if finish.ending.as_ref().is_ok_and(|ending| ending.disk_full) {
        notes.push(disk_note(Check::OutOfDisk, run));
    }
    if finish.refused_forks > 0 {
        notes.push(format!(
            "the run reached its limit of {} processes and threads; {}",
            limits.pids,
            run.raise("pids")
        ));
    }
    if run.truncated {
        notes.push(format!(
            "output past the limit of {} was dropped; {}",
            limits.output,
            run.raise("output-limit")
        ));
    }
    notes.extend(
        run.blocked
            .iter()
            .take(MAX_BLOCKED_NOTES)
            .map(|blocked| blocked_note(blocked, run.audience)),
    );
    Ok(Verdict {
        outcome,
        exit_code,
        signal,
        notes,
    })
}

fn disk_note(shortage: Check, run: &Circumstances) -> String {
    let raise = run.raise("disk");
    match shortage {
        Check::OutOfGrantAllowance => {
            let allowance = run.limits.disk_in_grants();
            format!(
                "the run reached the default disk limit of {allowance} for granted folders; {raise}"
            )
        }
        Check::HostDiskLow => {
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

fn not_found(run: &Circumstances) -> String {
    let (program, name) = (
        Path::new(run.program),
        quoted(&run.program.to_string_lossy()),
    );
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
    if let Some(real) = on_host
        .canonicalize()
        .into_iter()
        .find(|real| real.parent() != on_host.parent())
    {
        grants += &format!(" --read {}", folder(&real));
    }
    format!("{name} is on the host but not in the sandbox; show it with {grants}")
}

fn not_started(run: &Circumstances, error: io::Error) -> String {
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
