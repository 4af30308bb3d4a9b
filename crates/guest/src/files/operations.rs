//! Performs one file operation, and writes its reply.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;
use shutfast_protocol::{CHUNK, FileKind, FileOp, FileStatus, encode};

use super::delete::delete;
use super::make_folder::make_folder;
use super::open::{ignore_not_found, open_regular, refuse_procfs};
use super::{pack, unpack, write};

/// Returns the child's exit status: 0 or an errno.
pub(crate) fn run(
    folder: &OsStr,
    operation: &FileOp,
    [input, output, mut errors]: [File; 3],
) -> i32 {
    let mut output = io::BufWriter::with_capacity(CHUNK, output);
    let attempt = || {
        std::env::set_current_dir(folder)?;
        perform(operation, input, &mut output)?;
        output.flush()
    };
    let Err(error) = attempt() else {
        return 0;
    };
    // The status says enough if this cannot be written.
    let _ = write!(errors, "{}", with_causes(&error));
    errno(&error).raw_os_error()
}

fn with_causes(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(cause) => format!("{error}: {}", with_causes(cause)),
        None => error.to_string(),
    }
}

/// Archives wrap the system's errors in their own, keeping the kind.
pub(crate) fn errno(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(match error.kind() {
        io::ErrorKind::NotFound => Errno::NOENT,
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => Errno::ACCESS,
        io::ErrorKind::StorageFull | io::ErrorKind::FileTooLarge => Errno::NOSPC,
        _ => Errno::INVAL,
    })
}

fn perform(operation: &FileOp, input: File, output: &mut impl Write) -> io::Result<()> {
    match operation {
        FileOp::Read(path) => {
            let mut file = open_regular(path.as_ref())?;
            io::copy(&mut file, output)?;
            Ok(())
        }
        FileOp::Write { path, mode } => {
            let written = write::replace(path.as_ref(), *mode, input)?;
            describe(&written, output)
        }
        FileOp::Stat(path) => describe(path.as_ref(), output),
        FileOp::List(path) => list(path.as_ref(), output),
        FileOp::MakeFolder(path) => {
            make_folder(path.as_ref())?;
            describe(path.as_ref(), output)
        }
        FileOp::Move { from, to } => {
            // No folder is made for a file that is not there.
            fs::symlink_metadata(from)?;
            write::make_parents(to.as_ref())?;
            write::rename(from.as_ref(), to.as_ref())?;
            describe(to.as_ref(), output)
        }
        FileOp::Delete { path, recursive } => delete(path.as_ref(), *recursive, Path::new(".")),
        FileOp::Pack(path) => pack::pack(path.as_ref(), output),
        FileOp::PackWorkspace => shutfast_layers::stream::write_tree(File::open(".")?, output),
        FileOp::Unpack(path) => unpack::unpack(path.as_ref(), input, output),
        // The guest answers these itself.
        FileOp::Processes | FileOp::Kill { .. } => Err(Errno::INVAL.into()),
    }
}

pub(super) fn open_listing(path: &Path) -> io::Result<fs::ReadDir> {
    let folder = File::options()
        .read(true)
        .custom_flags(OFlags::DIRECTORY.bits() as i32)
        .open(path)?;
    refuse_procfs(&folder)?;
    fs::read_dir(path)
}

fn list(path: &Path, output: &mut impl Write) -> io::Result<()> {
    for entry in open_listing(path)? {
        ignore_not_found(describe(&entry?.path(), output))?;
    }
    Ok(())
}

fn send(value: &impl serde::Serialize, output: &mut impl Write) -> io::Result<()> {
    let mut frame = Vec::new();
    encode(value, &mut frame);
    output.write_all(&frame)
}

pub(super) fn describe(path: &Path, output: &mut impl Write) -> io::Result<()> {
    let found = fs::symlink_metadata(path)?;
    let kind = if found.is_file() {
        FileKind::File
    } else if found.is_dir() {
        FileKind::Directory
    } else if found.is_symlink() {
        FileKind::Symlink
    } else {
        FileKind::Other
    };
    // The links in /proc name the guest's binary and files.
    let in_proc = || fs::metadata("/proc").is_ok_and(|proc| proc.dev() == found.dev());
    let link_target = if found.is_symlink() && !in_proc() {
        Some(fs::read_link(path)?.into())
    } else {
        None
    };
    let entry = FileStatus {
        name: path.file_name().unwrap_or(path.as_os_str()).into(),
        kind,
        size: found.len(),
        mode: found.mode() & 0o7777,
        modified_ms: found
            .mtime()
            .saturating_mul(1000)
            .saturating_add(found.mtime_nsec() / 1_000_000),
        link_target,
    };
    send(&entry, output)
}
