//! Finds the file that a workload's path names, as the workload would. It is opened with `O_PATH`, which reads
//! nothing and has no effect.

use std::os::fd::OwnedFd;

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use shutfast_guest::calls::CallingThread;
use shutfast_sys::errno_of;

use super::view::View;

/// A path as a call gives it.
pub(super) struct GivenPath {
    /// The descriptor that a relative path starts from.
    pub folder: i32,
    pub path: Vec<u8>,
}

pub(super) struct FileFinder<'a> {
    pub thread: &'a CallingThread<'static>,
    pub view: &'a View,
}

impl FileFinder<'_> {
    pub fn file(&self, given: &GivenPath, follow: bool) -> Result<OwnedFd> {
        if follow && let Some(descriptor) = named_descriptor(&given.path) {
            return self.thread.descriptor(descriptor);
        }
        let mut flags = OFlags::PATH | OFlags::CLOEXEC;
        flags.set(OFlags::NOFOLLOW, !follow);
        // The links in /proc would be the tracer's own, or lead to other processes' mounts.
        let rules = ResolveFlags::NO_MAGICLINKS;
        if !given.path.starts_with(b"/") {
            let folder = self.thread.descriptor(given.folder)?;
            return rustix::fs::openat2(folder, &given.path, flags, Mode::empty(), rules);
        }
        let redirected = self
            .view
            .redirect(&given.path)
            .map_err(|error| errno_of(&error))?;
        let path = redirected.as_ref().unwrap_or(&given.path);
        rustix::fs::openat2(CWD, path, flags, Mode::empty(), rules)
    }

    /// The folder that holds the path's last name, and that name.
    pub fn entry(&self, given: &GivenPath) -> Result<(OwnedFd, Vec<u8>)> {
        let mut path = &given.path[..];
        while let Some(shorter) = path.strip_suffix(b"/") {
            path = shorter;
        }
        let start = path
            .iter()
            .rposition(|byte| *byte == b'/')
            .map_or(0, |slash| slash + 1);
        let (parent, name) = path.split_at(start);
        if matches!(name, b"" | b"." | b"..") {
            return Err(Errno::INVAL);
        }
        let parent = GivenPath {
            folder: given.folder,
            path: [parent, b"."].concat(),
        };
        Ok((self.file(&parent, true)?, name.into()))
    }

    /// Gives the tracer the caller's umask, before it makes a file for the caller.
    pub fn adopt_umask(&self) -> Result<()> {
        let status = self.thread.status()?;
        let text = shutfast_sys::procfs::field(&status, "Umask:").ok_or(Errno::SRCH)?;
        let mask = u32::from_str_radix(text, 8).or(Err(Errno::INVAL))?;
        rustix::process::umask(Mode::from_raw_mode(mask));
        Ok(())
    }
}

/// The descriptor that a path such as `/proc/self/fd/3` names. This is how the C library changes a file
/// without following a link.
fn named_descriptor(path: &[u8]) -> Option<i32> {
    let path = std::str::from_utf8(path).ok()?;
    let streams = ["/dev/stdin", "/dev/stdout", "/dev/stderr"];
    if let Some(number) = streams.iter().position(|stream| *stream == path) {
        return Some(number as i32);
    }
    let number = path
        .strip_prefix("/proc/self/fd/")
        .or(path.strip_prefix("/dev/fd/"))?;
    number.parse().ok().filter(|number| *number >= 0)
}

pub(super) fn kind_of(file: &OwnedFd) -> Result<FileType> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode))
}
