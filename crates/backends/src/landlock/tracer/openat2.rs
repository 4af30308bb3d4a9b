//! `openat2`, whose flags and mode a filter cannot read. The tracer copies them into the caller's registers and
//! turns the call into `openat`, which the filter and Landlock then judge as any other.

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use shutfast_guest::calls::{CallingThread, OpenHow};
use shutfast_sys::ptrace::TracedCall;

use super::tracee::Tracee;

pub(super) fn as_openat(tracee: &Tracee) -> Result<TracedCall> {
    let caller = tracee.thread().or(Err(Errno::NOSYS))?;
    let mut call = tracee.call;
    let how = OpenHow::read(caller, call.arguments)?;
    if !how.rules.is_empty() {
        call.arguments[1] += check_path(&call, caller, how)?;
    }
    call.number = libc::SYS_openat;
    call.arguments[2] = how.flags.bits().into();
    call.arguments[3] = how.mode.bits().into();
    Ok(call)
}

/// Fails if the path breaks the caller's own rules for it. Returns how many of its first bytes `openat` must skip.
fn check_path(call: &TracedCall, caller: &CallingThread, how: OpenHow) -> Result<u64> {
    let path = caller.read_path(call.arguments[1])?;
    let slashes = path.iter().take_while(|byte| **byte == b'/').count();
    let is_rooted = how.rules.contains(ResolveFlags::IN_ROOT);
    let folder = match slashes > 0 && !is_rooted {
        true => caller.descriptor(libc::AT_FDCWD)?,
        false => caller.descriptor(call.int(0))?,
    };
    let mut flags = OFlags::PATH | OFlags::CLOEXEC;
    flags.set(OFlags::NOFOLLOW, !how.follows());
    let probe = |path: &[u8], rules| {
        match rustix::fs::openat2(&folder, path, flags, Mode::empty(), rules) {
            // The caller may be about to create it.
            Ok(_) | Err(Errno::NOENT) => Ok(()),
            Err(errno) => Err(errno),
        }
    };
    probe(&path, how.rules)?;
    if !is_rooted {
        return Ok(0);
    }
    // `openat` finds the same file only if the path never leans on its root, apart from its first slashes.
    let beneath = (how.rules - ResolveFlags::IN_ROOT) | ResolveFlags::BENEATH;
    if (slashes > 0 && slashes == path.len()) || probe(&path[slashes..], beneath).is_err() {
        return Err(Errno::NOSYS);
    }
    Ok(slashes as u64)
}
