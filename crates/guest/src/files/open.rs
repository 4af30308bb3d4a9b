//! Opens files for an operation, and keeps it from those that are the guest's own.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;

/// For a step that has nothing to do if its file is gone, as a workload can make it at any time.
pub(super) fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Opens a regular file. A FIFO or device would never end, and this process's own binary and /proc
/// files are the guest's, which code cannot read.
pub(super) fn open_regular(path: &Path) -> io::Result<File> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::options()
        .read(true)
        .custom_flags(flags.bits() as i32)
        .open(path)?;
    refuse_procfs(&file)?;
    let found = file.metadata()?;
    let own = fs::metadata("/proc/self/exe")?;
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

pub(super) fn refuse_procfs(file: &File) -> io::Result<()> {
    if rustix::fs::fstatfs(file)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
        Err(Errno::ACCESS.into())
    } else {
        Ok(())
    }
}
