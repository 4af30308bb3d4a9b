//! `fallocate`, where a host folder is measured. It could fill a disk between two measurements, so only a file on
//! the sandbox's own root, whose size the kernel limits, may use it.

use std::os::fd::AsFd;

use rustix::io::{Errno, Result};
use rustix::process::{Resource, Signal};
use shutfast_sys::{errno_of, exec, keyed};

use super::caller::CallingThread;

pub(super) fn allocate(
    caller: &CallingThread,
    arguments: [u64; 6],
    private_device: Option<u64>,
) -> Result<()> {
    let [file, mode, offset, length, ..] = arguments;
    let file = match caller.copy_descriptor(file as i32) {
        Err(Errno::BADF) => return Err(Errno::BADF),
        file => file.or(Err(Errno::OPNOTSUPP))?,
    };
    let found = rustix::fs::fstat(&file)?;
    if Some(found.st_dev) != private_device {
        return Err(Errno::OPNOTSUPP);
    }
    let end = offset
        .checked_add(length)
        .filter(|end| i64::try_from(*end).is_ok());
    let grows =
        |end: &u64| *end > found.st_size as u64 && mode as i32 & libc::FALLOC_FL_PUNCH_HOLE == 0;
    if let Some(size) = end.filter(grows) {
        check_size_limits(caller, size)?;
    }
    keyed::fallocate(file.as_fd(), mode as i32, offset, length).map_err(|error| errno_of(&error))
}

/// The kernel would apply the guest's `RLIMIT_FSIZE`, and send SIGXFSZ to the guest and not to the caller.
fn check_size_limits(caller: &CallingThread, size: u64) -> Result<()> {
    let callers_limit = exec::soft_limit_of(caller.id, Resource::Fsize);
    if size > callers_limit.map_err(|error| errno_of(&error))? {
        rustix::process::kill_process(caller.process()?, Signal::XFSZ)?;
        return Err(Errno::FBIG);
    }
    let own_limit = rustix::process::getrlimit(Resource::Fsize).current;
    if own_limit.is_some_and(|limit| size > limit) {
        return Err(Errno::FBIG);
    }
    Ok(())
}
