//! File watches. Landlock lets any folder be watched, which tells the names in it, so the tracer adds each watch.

use rustix::fs::inotify::{self, WatchFlags};
use rustix::io::{Errno, Result};
use shutfast_sys::procfs;

use super::lookup::{FileFinder, GivenPath};
use super::tracee::{Answer, Tracee};
use super::view::View;
use super::zones::Zones;

/// Answers `inotify_add_watch`.
pub(super) fn add(tracee: &mut Tracee, view: &View, zones: &Zones) -> Result<Answer> {
    let thread = tracee.thread()?;
    let given = GivenPath {
        folder: libc::AT_FDCWD,
        path: thread.read_path(tracee.call.arguments[1])?,
    };
    let flags = WatchFlags::from_bits_retain(tracee.call.arguments[2] as u32);
    let file =
        FileFinder { thread, view }.file(&given, !flags.contains(WatchFlags::DONT_FOLLOW))?;
    if !zones.is_readable(&file)? {
        return Err(Errno::ACCESS);
    }
    let queue = tracee.take_file(tracee.call.int(0))?;
    let watch = inotify::add_watch(
        queue,
        procfs::path_of(&file),
        flags - WatchFlags::DONT_FOLLOW,
    )?;
    Ok(Answer::Return(Ok(watch as u64)))
}
