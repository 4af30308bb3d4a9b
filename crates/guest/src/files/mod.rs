//! File calls. Each runs in a child of the guest, inside the sandbox, and so can do just what code can.

mod archive;
mod archive_input;
mod unpack;
mod write;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use shutfast_protocol::{CHUNK, FileKind, FileOp, FileStatus, ListedProcess, encode};

const MAX_COMMAND_BYTES: usize = 4096;

/// Returns 0 or an errno. `members` are the sandbox's processes.
pub(crate) fn answer(
    folder: &OsStr,
    call: &FileOp,
    members: &[Pid],
    [input, output, mut errors]: [File; 3],
) -> i32 {
    let mut output = io::BufWriter::with_capacity(CHUNK, output);
    let done =
        std::env::set_current_dir(folder).and_then(|()| perform(call, members, input, &mut output));
    let Err(error) = done.and_then(|()| output.flush()) else {
        return 0;
    };
    // The status says enough if this cannot be written.
    drop(write!(errors, "{}", causes(&error)));
    errno(&error).raw_os_error()
}

fn causes(error: &dyn std::error::Error) -> String {
    error.source().map_or(error.to_string(), |cause| {
        format!("{error}: {}", causes(cause))
    })
}

/// Archives wrap the system's errors in their own, keeping the kind.
fn errno(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(match error.kind() {
        io::ErrorKind::NotFound => Errno::NOENT,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => Errno::ACCESS,
        io::ErrorKind::StorageFull | io::ErrorKind::FileTooLarge => Errno::NOSPC,
        _ => Errno::INVAL,
    })
}

fn perform(call: &FileOp, members: &[Pid], input: File, output: &mut impl Write) -> io::Result<()> {
    match call {
        FileOp::Read(path) => io::copy(&mut open_plain(path.as_ref())?, output).map(drop),
        FileOp::Write { path, mode } => {
            describe(&write::replace(path.as_ref(), *mode, input)?, output)
        }
        FileOp::Stat(path) => describe(path.as_ref(), output),
        FileOp::List(path) => {
            refuse_procfs(
                &File::options()
                    .read(true)
                    .custom_flags(OFlags::DIRECTORY.bits() as i32)
                    .open(path)?,
            )?;
            fs::read_dir(path)?.try_for_each(|entry| unless_gone(describe(&entry?.path(), output)))
        }
        FileOp::MakeFolder(path) => {
            fs::create_dir_all(path).and_then(|()| describe(path.as_ref(), output))
        }
        FileOp::Move { from, to } => {
            fs::symlink_metadata(from)?;
            write::make_parents(to.as_ref())?;
            write::rename(from.as_ref(), to.as_ref()).and_then(|()| describe(to.as_ref(), output))
        }
        FileOp::Delete { path, recursive } => delete(path.as_ref(), *recursive),
        FileOp::Pack(path) => archive::pack(path.as_ref(), output),
        FileOp::Unpack(path) => unpack::unpack(path.as_ref(), input, output),
        FileOp::Processes => members
            .iter()
            .try_for_each(|pid| send(&process(*pid), output)),
        FileOp::Kill { pid } => {
            let member = members
                .iter()
                .find(|member| member.as_raw_pid() == *pid)
                .ok_or(Errno::SRCH)?;
            Ok(rustix::process::kill_process(*member, Signal::KILL)?)
        }
    }
}

fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| {
        if error.kind() == io::ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// Opens a regular file. A FIFO or device would never end, and this process's own binary and /proc
/// files are the guest's, which code cannot read.
fn open_plain(path: &Path) -> io::Result<File> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::options()
        .read(true)
        .custom_flags(flags.bits() as i32)
        .open(path)?;
    refuse_procfs(&file)?;
    let (found, own) = (file.metadata()?, fs::metadata("/proc/self/exe")?);
    if found.is_dir() {
        Err(Errno::ISDIR.into())
    } else if (found.dev(), found.ino()) == (own.dev(), own.ino()) {
        Err(Errno::ACCESS.into())
    } else if !found.is_file() {
        Err(io::Error::other("it is not a regular file"))
    } else {
        Ok(file)
    }
}

fn refuse_procfs(file: &File) -> io::Result<()> {
    if rustix::fs::fstatfs(file)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
        Err(Errno::ACCESS.into())
    } else {
        Ok(())
    }
}

fn delete(path: &Path, recursive: bool) -> io::Result<()> {
    match fs::symlink_metadata(path)?.is_dir() {
        false => fs::remove_file(path),
        true if !recursive => fs::remove_dir(path),
        // The working folder, a grant or the root would be emptied and then fail to go.
        true if fs::metadata(path.join(".."))?.dev() != fs::metadata(path)?.dev()
            || std::env::current_dir()?.starts_with(fs::canonicalize(path)?) =>
        {
            Err(Errno::BUSY.into())
        }
        true => fs::remove_dir_all(path)
            .or_else(|_| unlock(path).and_then(|()| fs::remove_dir_all(path))),
    }
}

/// Tools such as Go leave folders that their owner must make writable to empty.
fn unlock(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
    fs::read_dir(folder)?.try_for_each(|entry| match entry? {
        entry if entry.file_type()?.is_dir() => unlock(&entry.path()),
        _ => Ok(()),
    })
}

fn send(value: &impl serde::Serialize, output: &mut impl Write) -> io::Result<()> {
    let mut frame = Vec::new();
    encode(value, &mut frame);
    output.write_all(&frame)
}

fn describe(path: &Path, output: &mut impl Write) -> io::Result<()> {
    let found = fs::symlink_metadata(path)?;
    let kinds = [
        (found.is_file(), FileKind::File),
        (found.is_dir(), FileKind::Directory),
        (found.is_symlink(), FileKind::Symlink),
    ];
    // The links in /proc name the guest's binary and files.
    let in_proc = || fs::metadata("/proc").is_ok_and(|proc| proc.dev() == found.dev());
    let entry = FileStatus {
        name: path.file_name().unwrap_or(path.as_os_str()).into(),
        kind: kinds
            .into_iter()
            .find(|(is, _)| *is)
            .map_or(FileKind::Other, |(_, kind)| kind),
        size: found.len(),
        mode: found.mode() & 0o7777,
        modified_ms: found
            .mtime()
            .saturating_mul(1000)
            .saturating_add(found.mtime_nsec() / 1_000_000),
        link_target: (found.is_symlink() && !in_proc())
            .then(|| fs::read_link(path).map(OsString::from))
            .transpose()?,
    };
    send(&entry, output)
}

/// A process that hides from /proc, or has just ended, has no command.
fn process(pid: Pid) -> ListedProcess {
    let mut line = fs::read(format!("/proc/{}/cmdline", pid.as_raw_pid())).unwrap_or_default();
    line.truncate(MAX_COMMAND_BYTES);
    ListedProcess {
        pid: pid.as_raw_pid(),
        command: String::from_utf8_lossy(&line)
            .split_terminator('\0')
            .map(Into::into)
            .collect(),
    }
}
