//! Performs one file operation, and writes its reply.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, XattrFlags};
use rustix::io::Errno;
use shutfast_protocol::{CHUNK, FileKind, FileOp, encode};

use super::delete::delete;
use super::make_folder::make_folder;
use super::open::{ignore_not_found, open_regular, refuse_procfs};
use super::status::status_of;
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
        FileOp::Walk { path, depth } => walk(path.as_ref(), *depth, output),
        FileOp::SetAttributes { path, attributes } => {
            let file = open_regular(path.as_ref())?;
            for attribute in attributes {
                rustix::fs::fsetxattr(
                    &file,
                    &attribute.name,
                    &attribute.value,
                    XattrFlags::empty(),
                )?;
            }
            describe(path.as_ref(), output)
        }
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
        FileOp::Processes | FileOp::Kill { .. } | FileOp::EndInterpreter(_) => {
            Err(Errno::INVAL.into())
        }
    }
}

pub(crate) fn open_listing(path: &Path) -> io::Result<fs::ReadDir> {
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

/// No link is followed but `top`. A folder that cannot be read is listed without its contents.
fn walk(top: &Path, depth: u32, output: &mut impl Write) -> io::Result<()> {
    let mut unlisted = vec![(PathBuf::new(), 1)];
    while let Some((folder, level)) = unlisted.pop() {
        let listing = match open_listing(&top.join(&folder)) {
            Err(error) if level > 1 && is_out_of_reach(&error) => continue,
            listing => listing?,
        };
        for entry in listing {
            let relative = folder.join(entry?.file_name());
            let mut status = match status_of(&top.join(&relative)) {
                Err(error) if is_out_of_reach(&error) => continue,
                status => status?,
            };
            status.name = relative.clone().into();
            send(&status, output)?;
            if status.kind == FileKind::Directory && level < depth {
                unlisted.push((relative, level + 1));
            }
        }
    }
    Ok(())
}

/// Whether a file that was listed has since gone, or is closed to the workload.
pub(crate) fn is_out_of_reach(error: &io::Error) -> bool {
    matches!(
        errno(error),
        Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP
    )
}

fn send(value: &impl serde::Serialize, output: &mut impl Write) -> io::Result<()> {
    let mut frame = Vec::new();
    encode(value, &mut frame);
    output.write_all(&frame)
}

pub(super) fn describe(path: &Path, output: &mut impl Write) -> io::Result<()> {
    send(&status_of(path)?, output)
}
