//! One file or process call. The host only passes bytes: the guest's child does the work, inside.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Signal;
use shutfast_api::text::{quoted, visible};
use shutfast_api::{Code, Error, Size};
use shutfast_protocol::{ExitStatus, FileOp, Start, Stream, Streams, Task};

use crate::instance::Instance;
use crate::job::{Job, lost};
use crate::link::{Finish, Stop};

const MAX_COMPLAINT_BYTES: usize = 1024;
const MAX_STAGING_PATH_BYTES: usize = 8192;
const TIMEOUT: Duration = Duration::from_secs(3600);

/// A call's input.
pub enum Source<'a> {
    Nothing,
    Bytes(Vec<u8>),
    /// `None` at the end. An error abandons the call.
    Chunks(&'a mut dyn FnMut() -> Result<Option<Vec<u8>>, Error>),
}

pub type Sink<'a> = &'a mut dyn FnMut(Vec<u8>) -> Result<(), Error>;

pub fn perform(
    sandbox: &Arc<Instance>,
    call: FileOp,
    source: Source,
    sink: Sink,
) -> Result<(), Error> {
    match call {
        FileOp::Unpack(_) => unpack(sandbox, call, source),
        _ => perform_within(TIMEOUT, sandbox, call, source, sink),
    }
}

/// A call that is killed cannot remove its staging folder, which would go on using the sandbox's disk.
fn unpack(sandbox: &Arc<Instance>, call: FileOp, source: Source) -> Result<(), Error> {
    let mut staging = Vec::new();
    let unpacked = perform_within(TIMEOUT, sandbox, call, source, &mut |bytes| {
        staging.extend(bytes);
        staging.truncate(MAX_STAGING_PATH_BYTES);
        Ok(())
    });
    if unpacked.is_err() && !staging.is_empty() {
        let delete = FileOp::Delete {
            path: OsString::from_vec(staging),
            recursive: true,
        };
        if let Err(refusal) = perform(sandbox, delete, Source::Nothing, &mut |_| Ok(()))
            && refusal.code != Code::NotFound
        {
            tracing::warn!(code = %refusal.code, "a failed upload's staging folder could not be removed");
        }
    }
    unpacked
}

pub fn perform_within(
    timeout: Duration,
    sandbox: &Arc<Instance>,
    call: FileOp,
    source: Source,
    sink: Sink,
) -> Result<(), Error> {
    let subject = subject(&call);
    let writes = call.stores_content();
    // Counted here, so that an upload that cannot fit fails alone and ends no run.
    let used = sandbox.disk_used().filter(|_| writes);
    let mut room = used.map_or(u64::MAX, |used| sandbox.disk_limit.0.saturating_sub(used));
    if room == 0 {
        return Err(no_room(&subject, sandbox.disk_limit));
    }
    let task = Task::FileOp {
        folder: sandbox.layout.workspace.clone().into(),
        call,
    };
    let start = Start {
        task,
        streams: Streams::Separate,
        sole: false,
    };
    let mut job = Job::start(sandbox.clone(), sandbox.next_job(), start, timeout)?;
    let mut write = |chunk: &[u8]| {
        room = room
            .checked_sub(chunk.len() as u64)
            .ok_or_else(|| no_room(&subject, sandbox.disk_limit))?;
        Ok::<_, Error>(job.control.write_input(chunk))
    };
    let fed = feed(source, &mut write);
    match fed {
        Ok(()) => job.control.close_input(),
        // Its input stays open, so that it cannot take a part for the whole.
        Err(_) => job.control.kill(),
    }
    let mut complaint = Vec::new();
    while let Some((stream, bytes)) = job.next_output() {
        match stream {
            Stream::Stdout => sink(bytes)?,
            _ => complaint.extend(
                bytes
                    .into_iter()
                    .take(MAX_COMPLAINT_BYTES - complaint.len()),
            ),
        }
    }
    fed?;
    let mut finish = job.take_finish()?;
    // It only happened to be there when something else filled the disk.
    finish
        .stop
        .take_if(|stop| *stop == Stop::OutOfDisk && !writes);
    judge(
        &finish,
        &subject,
        &visible(&String::from_utf8_lossy(&complaint)),
        sandbox.disk_limit,
    )
}

/// `write` returns false once the call has ended.
fn feed(source: Source, write: &mut dyn FnMut(&[u8]) -> Result<bool, Error>) -> Result<(), Error> {
    match source {
        Source::Nothing => {}
        Source::Bytes(bytes) => {
            write(&bytes)?;
        }
        Source::Chunks(next) => {
            while let Some(chunk) = next()? {
                let is_reading = write(&chunk)?;
                if !is_reading {
                    break;
                }
            }
        }
    }
    Ok(())
}

fn subject(call: &FileOp) -> String {
    match call {
        FileOp::Read(path)
        | FileOp::Stat(path)
        | FileOp::List(path)
        | FileOp::MakeFolder(path)
        | FileOp::Pack(path)
        | FileOp::Unpack(path)
        | FileOp::Write { path, .. }
        | FileOp::Delete { path, .. }
        | FileOp::Move { from: path, .. } => quoted(&path.to_string_lossy()),
        FileOp::Processes => "the list of processes".into(),
        FileOp::Kill { pid } => format!("process {pid}"),
    }
}

fn no_room(subject: &str, limit: Size) -> Error {
    let message = format!("{subject} does not fit in the disk limit of {limit}");
    Error::new(
        Code::TooLarge,
        message,
        "delete files, or folders nested over 128 deep, or use a higher `limits.disk`",
    )
}

fn judge(finish: &Finish, subject: &str, complaint: &str, disk_limit: Size) -> Result<(), Error> {
    let errno = match (
        finish.ending.as_ref().map(|ending| ending.status),
        finish.stop,
    ) {
        (_, Some(Stop::OutOfDisk)) => Errno::NOSPC,
        (Ok(ExitStatus::Exited(0)), _) => return Ok(()),
        (Ok(ExitStatus::Exited(errno)), _) => Errno::from_raw_os_error(errno.into()),
        (_, Some(Stop::OutOfMemory)) => Errno::NOMEM,
        (Ok(ExitStatus::Signaled(signal)), _) if i32::from(signal) == Signal::XFSZ.as_raw() => {
            Errno::NOSPC
        }
        (Ok(ExitStatus::NotStarted { .. }), _) => Errno::AGAIN,
        (Ok(_), _) => Errno::INTR,
        (Err(cause), _) => return Err(lost(cause)),
    };
    let (code, remedy) = match errno {
        Errno::NOSPC | Errno::FBIG | Errno::DQUOT => return Err(no_room(subject, disk_limit)),
        Errno::NOENT | Errno::SRCH => (Code::NotFound, "check it against a listing"),
        Errno::ACCESS | Errno::PERM | Errno::ROFS => (
            Code::Denied,
            "use a path that the sandbox's own code may use",
        ),
        Errno::NOTEMPTY => (
            Code::Conflict,
            "empty the folder first, or delete it with recursive=true",
        ),
        Errno::EXIST | Errno::BUSY | Errno::XDEV => (Code::Conflict, "choose another path"),
        Errno::INTR => (
            Code::Conflict,
            "the call was killed inside the sandbox: try again",
        ),
        Errno::AGAIN | Errno::NOMEM => (
            Code::QuotaExceeded,
            "the sandbox is at its process or memory limit: cancel a run",
        ),
        Errno::ISDIR => (
            Code::InvalidRequest,
            "name a file, or use the list or archive route for a folder",
        ),
        _ => (Code::InvalidRequest, "check the path and what was sent"),
    };
    let cause = if complaint.is_empty() {
        std::io::Error::from(errno).to_string()
    } else {
        complaint.into()
    };
    Err(Error::new(code, format!("{subject}: {cause}"), remedy))
}
