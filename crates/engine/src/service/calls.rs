//! File and process calls. The host only passes bytes: the guest's child does the work, inside.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use shutfast_backends::disk_ceiling;
use shutfast_guest::protocol::{Call, Decoder, MOST_EVENT_BYTES, Start, Status, Stream, Streams, Task};
use shutfast_policy::text::{quoted, visible};
use shutfast_policy::{Code, Refusal, Size};
use shutfast_store::Token;

use super::Service;
use crate::job::{Job, lost};
use crate::link::{Finish, Stop};
use crate::sandbox::Sandbox;

const MOST_PATH_BYTES: usize = 4096;
const MOST_ANSWER_BYTES: usize = 16 << 20;
const MOST_COMPLAINT_BYTES: usize = 1024;
const TIMEOUT: Duration = Duration::from_secs(3600);

/// A call's input.
pub enum Source<'a> {
    Nothing,
    Bytes(Vec<u8>),
    /// `None` at the end. An error abandons the call.
    Chunks(&'a mut dyn FnMut() -> Result<Option<Vec<u8>>, Refusal>),
}

type Sink<'a> = &'a mut dyn FnMut(Vec<u8>) -> Result<(), Refusal>;

impl Service {
    pub fn call(
        &self,
        who: &Token,
        sandbox: &str,
        call: Call,
        source: Source,
        sink: Sink,
    ) -> Result<(), Refusal> {
        let lasting = self.find(who, sandbox)?;
        let (_permit, _in_use) = (self.begin_work(who)?, lasting.mark_in_use());
        perform(&self.ready(&lasting, who)?, call, source, sink)
    }

    /// For a call that answers with descriptions.
    pub fn ask<T: DeserializeOwned>(
        &self,
        who: &Token,
        sandbox: &str,
        call: Call,
        source: Source,
    ) -> Result<Vec<T>, Refusal> {
        let (mut frames, mut answers, mut bytes) = (Decoder::new(MOST_EVENT_BYTES), Vec::new(), 0);
        self.call(who, sandbox, call, source, &mut |chunk| {
            bytes += chunk.len();
            if bytes > MOST_ANSWER_BYTES {
                return Err(Refusal::new(
                    Code::TooLarge,
                    "the folder has too many names to list",
                    "search it with a run",
                ));
            }
            frames.push(&chunk);
            while let Some(answer) = frames.next_frame().map_err(|error| lost(&error.to_string()))? {
                answers.push(answer);
            }
            Ok(())
        })?;
        Ok(answers)
    }
}

pub fn check_path(path: Vec<u8>) -> Result<OsString, Refusal> {
    if path.is_empty() || path.contains(&0) || path.len() > MOST_PATH_BYTES {
        let remedy = format!("give 1 to {MOST_PATH_BYTES} bytes, with no NUL");
        return Err(Refusal::invalid(
            format!("{} is not a path", quoted(&String::from_utf8_lossy(&path))),
            remedy,
        ));
    }
    Ok(OsString::from_vec(path))
}

pub fn parse_mode(text: &str) -> Result<u32, Refusal> {
    let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8).into_iter().find(|mode| *mode <= 0o777);
    mode.ok_or_else(|| {
        Refusal::invalid(
            format!("{} is not a file's mode", quoted(text)),
            "give up to 777 in octal, such as 644",
        )
    })
}

pub(super) fn check_room_to_run(sandbox: &Sandbox) -> Result<(), Refusal> {
    if sandbox.disk_used().is_some_and(|used| used >= disk_ceiling(sandbox.disk_limit.0)) {
        let message = format!(
            "nothing ran: the workspace is far over its disk limit of {}, or too deep",
            sandbox.disk_limit
        );
        return Err(Refusal::new(Code::QuotaExceeded, message, "delete files through the file routes"));
    }
    Ok(())
}

pub(super) fn perform(sandbox: &Arc<Sandbox>, call: Call, source: Source, sink: Sink) -> Result<(), Refusal> {
    let subject = subject(&call);
    // Counted here, so that an upload that cannot fit fails alone and ends no run.
    let mut room = match &call {
        Call::Write { .. } | Call::Unpack(_) => {
            sandbox.disk_used().map_or(u64::MAX, |used| sandbox.disk_limit.0.saturating_sub(used))
        }
        _ => u64::MAX,
    };
    if room == 0 {
        return Err(no_room(&subject, sandbox.disk_limit));
    }
    let task = Task::Call { folder: sandbox.layout.workspace.clone().into(), call };
    let start = Start { task, streams: Streams::Separate, sole: false };
    let mut job = Job::start(sandbox.clone(), sandbox.next_job(), start, TIMEOUT)?;
    let mut write = |chunk: &[u8]| {
        room = room.checked_sub(chunk.len() as u64).ok_or_else(|| no_room(&subject, sandbox.disk_limit))?;
        Ok::<_, Refusal>(job.control.write_input(chunk))
    };
    // An early return drops the job, which kills it before it can take the input for whole.
    match source {
        Source::Nothing => {}
        Source::Bytes(bytes) => drop(write(&bytes)?),
        Source::Chunks(next) => while next()?.map(|chunk| write(&chunk)).transpose()? == Some(true) {},
    }
    job.control.close_input();
    let mut complaint = Vec::new();
    while let Some((stream, bytes)) = job.next_output() {
        match stream {
            Stream::Stdout => sink(bytes)?,
            _ => complaint.extend(bytes.into_iter().take(MOST_COMPLAINT_BYTES - complaint.len())),
        }
    }
    judge(&job.take_finish()?, &subject, &visible(&String::from_utf8_lossy(&complaint)), sandbox.disk_limit)
}

fn subject(call: &Call) -> String {
    match call {
        Call::Read(path)
        | Call::Stat(path)
        | Call::List(path)
        | Call::MakeFolder(path)
        | Call::Pack(path)
        | Call::Unpack(path)
        | Call::Write { path, .. }
        | Call::Delete { path, .. }
        | Call::Move { from: path, .. } => quoted(&path.to_string_lossy()),
        Call::Processes => "the list of processes".into(),
        Call::Kill { pid } => format!("process {pid}"),
    }
}

fn no_room(subject: &str, limit: Size) -> Refusal {
    let message = format!("{subject} does not fit in the disk limit of {limit}");
    Refusal::new(Code::TooLarge, message, "delete files, or use a sandbox with a higher `limits.disk`")
}

fn judge(finish: &Finish, subject: &str, complaint: &str, disk_limit: Size) -> Result<(), Refusal> {
    let errno = match (finish.ending.as_ref().map(|ending| ending.status), finish.stop) {
        (_, Some(Stop::OutOfDisk)) => Errno::NOSPC,
        (Ok(Status::Exited(0)), _) => return Ok(()),
        (_, Some(Stop::OutOfMemory)) => Errno::NOMEM,
        (Ok(Status::Exited(errno)), _) => Errno::from_raw_os_error(errno.into()),
        (Ok(Status::Signaled(signal)), _) if i32::from(signal) == Signal::XFSZ.as_raw() => Errno::NOSPC,
        (Ok(Status::NotStarted { .. }), _) => Errno::AGAIN,
        (Ok(_), _) => Errno::INTR,
        (Err(cause), _) => return Err(lost(cause)),
    };
    let (code, remedy) = match errno {
        Errno::NOSPC | Errno::FBIG | Errno::DQUOT => return Err(no_room(subject, disk_limit)),
        Errno::NOENT | Errno::SRCH => (Code::NotFound, "check it against a listing"),
        Errno::ACCESS | Errno::PERM | Errno::ROFS => {
            (Code::Denied, "use a path that the sandbox's own code may use")
        }
        Errno::NOTEMPTY => (Code::Conflict, "empty the folder first, or delete it with recursive=true"),
        Errno::EXIST | Errno::BUSY | Errno::XDEV => (Code::Conflict, "choose another path"),
        Errno::INTR => (Code::Conflict, "the call was killed inside the sandbox: try again"),
        Errno::AGAIN | Errno::NOMEM => {
            (Code::QuotaExceeded, "the sandbox is at its process or memory limit: cancel a run")
        }
        Errno::ISDIR => (Code::InvalidRequest, "name a file, or use the list or archive route for a folder"),
        _ => (Code::InvalidRequest, "check the path and what was sent"),
    };
    let cause = if complaint.is_empty() { std::io::Error::from(errno).to_string() } else { complaint.into() };
    Err(Refusal::new(code, format!("{subject}: {cause}"), remedy))
}
