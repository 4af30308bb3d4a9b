//! Capabilities and ids.

use std::io;

use rustix::fs::{Gid, Uid};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::result::check;

/// Leaves only `kept` in the bounding set, whichever capabilities this kernel knows.
pub fn drop_bounding_set(kept: CapabilitySet) -> io::Result<()> {
    for capability in (0..64 as libc::c_ulong).filter(|bit| kept.bits() >> bit & 1 == 0) {
        // SAFETY: this prctl takes only numbers.
        match check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && capability > 0 => break,
            result => result?,
        };
    }
    Ok(())
}

/// Leaves only `kept` in the capability sets, and keeps `execve` from giving any privilege back.
pub fn drop_capabilities(kept: CapabilitySet) -> io::Result<()> {
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    rustix::thread::set_capabilities(None, sets)?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

/// Sets the ids with which this thread opens files, and returns those that it had.
pub fn swap_file_ids((uid, gid): (Uid, Gid)) -> io::Result<(Uid, Gid)> {
    let set = || {
        // SAFETY: the call takes a number.
        let former_uid = unsafe { libc::setfsuid(uid.as_raw()) };
        // SAFETY: the call takes a number.
        let former_gid = unsafe { libc::setfsgid(gid.as_raw()) };
        (former_uid as u32, former_gid as u32)
    };
    let (former_uid, former_gid) = set();
    // The calls never report an error, so they are made again to see whether the ids were taken.
    if set() != (uid.as_raw(), gid.as_raw()) {
        return Err(Errno::PERM.into());
    }
    Ok((Uid::from_raw(former_uid), Gid::from_raw(former_gid)))
}
