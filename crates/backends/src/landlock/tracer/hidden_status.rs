//! Gives the status of a hidden file's stand-in. Programs such as `cp` refuse a file whose name and descriptor differ.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::Result;
use shutfast_sys::{errno_of, raw_status};

use super::lookup::{FileFinder, GivenPath, kind_of};
use super::path_calls::PathCall;
use super::tracee::Answer;
use super::zones::{ZoneAccess, Zones};

/// `None` if the call is not for the status of a hidden file.
pub(super) fn answer(
    path_call: &PathCall,
    given: &GivenPath,
    lookup: &FileFinder,
    zones: &Zones,
) -> Result<Option<Answer>> {
    let arguments = path_call.call.arguments;
    let (address, statx_mask) = match path_call.call.number {
        libc::SYS_statx => (arguments[4], Some(arguments[3] as u32)),
        libc::SYS_newfstatat => (arguments[2], None),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_stat | libc::SYS_lstat => (arguments[1], None),
        _ => return Ok(None),
    };
    // Most calls are told apart by the name alone, with no look at the file.
    let name = Path::new(OsStr::from_bytes(&given.path)).file_name();
    if !name.is_some_and(|name| zones.has_stand_in_named(name)) {
        return Ok(None);
    }
    // The kernel says what is wrong with a path that leads nowhere.
    let Ok(file) = lookup.file(given, false) else {
        return Ok(None);
    };
    let Some(found) = zones.find(&file)? else {
        return Ok(None);
    };
    let ZoneAccess::StandIn(index) = found.access else {
        return Ok(None);
    };
    if !kind_of(&file)?.is_file() {
        return Ok(None);
    }
    let stand_in = zones.open_stand_in(index, &found.relative)?;
    let status = match statx_mask {
        Some(mask) => raw_status::statx(stand_in.as_fd(), mask),
        None => raw_status::stat(stand_in.as_fd()),
    };
    let status = status.map_err(|error| errno_of(&error))?;
    lookup.thread.write(address, &status)?;
    Ok(Some(Answer::Return(Ok(0))))
}
