//! Reads and writes the kernel's small text files, in /proc and in cgroups.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags};

/// A path that leads this process to the very file that it has open, even if that is a symbolic link.
pub fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Reads a small kernel file from its start, whatever was read before.
pub fn reread(file: BorrowedFd) -> io::Result<String> {
    let mut text = Vec::new();
    let mut block = [0; 4096];
    loop {
        match rustix::io::pread(file, &mut block, text.len() as u64)? {
            0 => return Ok(String::from_utf8_lossy(&text).into_owned()),
            count => text.extend_from_slice(&block[..count]),
        }
    }
}

/// Opens a file in `folder`, to be closed on exec.
pub fn open_at(folder: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(
        folder,
        path.as_ref(),
        flags,
        Mode::empty(),
    )?)
}

/// Opens a file, to be closed on exec.
pub fn open(path: impl AsRef<Path>, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(
        path.as_ref(),
        flags | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Reads the whole of a small kernel file.
pub fn read_at(folder: BorrowedFd, path: impl AsRef<Path>) -> io::Result<String> {
    reread(open_at(folder, path, OFlags::RDONLY)?.as_fd())
}

/// Writes a kernel control file, which takes its value in one call.
pub fn write_at(folder: BorrowedFd, path: impl AsRef<Path>, value: &str) -> io::Result<()> {
    let file = open_at(folder, path, OFlags::WRONLY)?;
    rustix::io::write(file, value.as_bytes())?;
    Ok(())
}

/// Turns the error for a process that has just ended into an empty value.
pub fn gone_is_empty<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
            Ok(T::default())
        }
        result => result,
    }
}

/// The value after `key` in a kernel file of `key value` lines.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let value = |line: &'a str| {
        line.strip_prefix(key)
            .filter(|rest| rest.starts_with([' ', '\t']))
    };
    text.lines().find_map(value).map(str::trim)
}

/// The number that the value after `key` begins with.
pub fn number(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.split_whitespace().next()?.parse().ok()
}

/// Lists the names in a folder of /proc that are numbers: processes, threads or descriptors.
pub fn ids_in(base: BorrowedFd, folder: &str) -> io::Result<Vec<i32>> {
    let mut ids = Vec::new();
    for entry in Dir::new(open_at(base, folder, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
        if let Ok(id) = entry?.file_name().to_string_lossy().parse() {
            ids.push(id);
        }
    }
    Ok(ids)
}

/// Opens the tables of System V segments, message queues and semaphores, in that order. They show the IPC
/// namespace in which they were opened. Returns `None` on a kernel without System V IPC.
pub fn open_ipc_tables() -> io::Result<Option<[OwnedFd; 3]>> {
    let tables = [
        "/proc/sysvipc/shm",
        "/proc/sysvipc/msg",
        "/proc/sysvipc/sem",
    ];
    let open = |path| rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    match tables.map(open) {
        [Err(rustix::io::Errno::NOENT), ..] => Ok(None),
        [segments, queues, semaphores] => Ok(Some([segments?, queues?, semaphores?])),
    }
}
