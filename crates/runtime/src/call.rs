//! One operation on an instance's files or processes. The host only passes bytes, and a child of the guest does
//! the work inside.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Signal;
use shutfast_api::text::{quoted, visible};
use shutfast_api::{Cause, Code, Error, PolicyOption, Size};
use shutfast_protocol::{ExitStatus, FileOp, Start, Stream, Streams, Task};

use crate::exit::{ProcessExit, StopReason, lost};
use crate::instance::Instance;
use crate::limit_notes;
use crate::process::{Process, Subscriber};

const MAX_COMPLAINT_BYTES: usize = 1024;
const MAX_STAGING_PATH_BYTES: usize = 8192;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

/// A call's input.
pub enum Source<'a> {
    Nothing,
    Bytes(Vec<u8>),
    /// `None` at the end. An error abandons the call.
    Chunks(&'a mut dyn FnMut() -> Result<Option<Vec<u8>>, Error>),
}

/// Takes a call's output, a chunk at a time. An error abandons the call.
pub type Sink<'a> = &'a mut dyn FnMut(Vec<u8>) -> Result<(), Error>;

/// Does the operation, and blocks until it has ended.
pub fn perform(
    instance: &Arc<Instance>,
    operation: FileOp,
    source: Source,
    sink: Sink,
) -> Result<(), Error> {
    match operation {
        FileOp::Unpack(_) => unpack(instance, operation, source),
        _ => FileCall::new(operation).exchange(instance, source, sink),
    }
}

/// An unpacking that is killed cannot remove its staging folder, which would go on using the instance's disk.
fn unpack(instance: &Arc<Instance>, operation: FileOp, source: Source) -> Result<(), Error> {
    let mut staging = Vec::new();
    let unpacked = FileCall::new(operation).exchange(instance, source, &mut |bytes| {
        staging.extend(bytes);
        staging.truncate(MAX_STAGING_PATH_BYTES);
        Ok(())
    });
    if unpacked.is_err() && !staging.is_empty() {
        let delete = FileOp::Delete {
            path: OsString::from_vec(staging),
            recursive: true,
        };
        if let Err(error) = FileCall::new(delete).send(instance, Source::Nothing)
            && error.code != Code::NotFound
        {
            tracing::warn!(code = %error.code, "a failed upload's staging folder could not be removed");
        }
    }
    unpacked
}

/// An operation with its time limit, and the name that an error gives to its subject.
pub(crate) struct FileCall {
    operation: FileOp,
    subject: String,
    timeout: Duration,
}

impl FileCall {
    pub fn new(operation: FileOp) -> Self {
        Self {
            subject: subject(&operation),
            operation,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    pub fn about(self, subject: String) -> Self {
        Self { subject, ..self }
    }

    pub fn within(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Does the operation, for a caller who has no use for its output.
    pub fn send(self, instance: &Arc<Instance>, source: Source) -> Result<(), Error> {
        self.exchange(instance, source, &mut |_| Ok(()))
    }

    pub fn exchange(
        self,
        instance: &Arc<Instance>,
        source: Source,
        sink: Sink,
    ) -> Result<(), Error> {
        let disk_limit = instance.disk_limit;
        let stores_content = self.operation.stores_content();
        // The room is counted here, so that an upload that cannot fit fails alone and ends no run.
        let mut room = match instance.disk_used() {
            Some(used) if stores_content => disk_limit.0.saturating_sub(used),
            _ => u64::MAX,
        };
        if room == 0 {
            return Err(no_room(&self.subject, disk_limit));
        }
        let start = Start {
            task: Task::FileOp {
                folder: instance.layout.workspace.clone().into(),
                call: self.operation,
            },
            streams: Streams::Separate,
            is_one_shot: false,
            cpu_limit: None,
        };
        let id = instance.next_process_id();
        let (mut process, output) = Process::start(instance.clone(), id, start, self.timeout)?;
        let fed = feed(source, &mut |chunk| {
            room = room
                .checked_sub(chunk.len() as u64)
                .ok_or_else(|| no_room(&self.subject, disk_limit))?;
            Ok(process.control().write_input(chunk))
        });
        match fed {
            Ok(()) => process.control().close_input(),
            // The input stays open, so that the guest cannot take a part for the whole.
            Err(_) => process.control().kill(),
        }
        let complaint = drain(output, sink)?;
        fed?;
        let mut exit = pollster::block_on(process.wait())?;
        if exit.stop == Some(StopReason::OutOfDisk) && !stores_content {
            // The operation only happened to be there when something else filled the disk.
            exit.stop = None;
        }
        check_exit(&exit, &self.subject, &complaint, disk_limit)
    }
}

/// Passes standard output to the sink, and returns the start of standard error.
fn drain(mut output: Subscriber, sink: Sink) -> Result<String, Error> {
    let mut complaint = Vec::new();
    while let Some(chunk) = pollster::block_on(output.read()) {
        if chunk.stream == Stream::Stdout {
            sink(Arc::unwrap_or_clone(chunk.bytes))?;
        } else {
            let room = MAX_COMPLAINT_BYTES - complaint.len();
            complaint.extend(chunk.bytes.iter().take(room));
        }
    }
    Ok(visible(&String::from_utf8_lossy(&complaint)).to_string())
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

fn subject(operation: &FileOp) -> String {
    match operation {
        FileOp::Read(path)
        | FileOp::Stat(path)
        | FileOp::List(path)
        | FileOp::MakeFolder(path)
        | FileOp::Pack(path)
        | FileOp::Unpack(path)
        | FileOp::Walk { path, .. }
        | FileOp::SetAttributes { path, .. }
        | FileOp::Write { path, .. }
        | FileOp::Delete { path, .. }
        | FileOp::Move { from: path, .. } => quoted(&path.to_string_lossy()),
        FileOp::PackWorkspace => "the workspace".into(),
        FileOp::Processes => "the list of processes".into(),
        FileOp::Kill { pid } => format!("process {pid}"),
        FileOp::EndInterpreter(name) => format!("the interpreter {}", quoted(name)),
    }
}

fn no_room(subject: &str, limit: Size) -> Error {
    let message = format!("{subject} does not fit in the disk limit of {limit}");
    Error::new(
        Code::TooLarge,
        message,
        format!(
            "delete files, or folders nested over 128 deep; {}",
            limit_notes::how_to_raise(PolicyOption::Disk)
        ),
    )
}

/// Turns a failure into an error for the caller. The guest's child exits with an errno as its status.
fn check_exit(
    exit: &ProcessExit,
    subject: &str,
    complaint: &str,
    disk_limit: Size,
) -> Result<(), Error> {
    let errno = match (exit.status(), exit.stop) {
        (_, Some(StopReason::OutOfDisk)) => Errno::NOSPC,
        (Ok(ExitStatus::Exited(0)), _) => return Ok(()),
        (Ok(ExitStatus::Exited(errno)), _) => Errno::from_raw_os_error(errno.into()),
        (_, Some(StopReason::OutOfMemory)) => Errno::NOMEM,
        (Ok(ExitStatus::Signaled(signal)), _) if i32::from(signal) == Signal::XFSZ.as_raw() => {
            Errno::NOSPC
        }
        (Ok(ExitStatus::NotStarted { .. }), _) => Errno::AGAIN,
        (Ok(_), _) => Errno::INTR,
        (Err(loss), _) => return Err(lost(loss)),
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
            "the sandbox is at its process or memory limit: cancel a run, or list its processes and kill some",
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
    let errno = errno.raw_os_error();
    Err(Error::new(code, format!("{subject}: {cause}"), remedy)
        .caused_by(Cause::FileOperation { errno }))
}
