//! `sysinfo`, from which the C library, and so the JVM and `sort`, learn how much memory there is.

use std::mem::offset_of;

use libc::sysinfo;
use rustix::io::Result;
use shutfast_sys::{errno_of, keyed};

use super::caller::CallingThread;

/// Gives the host's figures, but for `memory` bytes that are all free, and no swap. /proc/meminfo says the same.
pub fn fill_sysinfo(caller: &CallingThread, address: u64, memory: u64) -> Result<()> {
    let mut bytes = keyed::sysinfo().map_err(|error| errno_of(&error))?;
    // The unit is one byte on every 64-bit kernel.
    for (offset, value) in [
        (offset_of!(sysinfo, totalram), memory),
        (offset_of!(sysinfo, freeram), memory),
        (offset_of!(sysinfo, sharedram), 0),
        (offset_of!(sysinfo, bufferram), 0),
        (offset_of!(sysinfo, totalswap), 0),
        (offset_of!(sysinfo, freeswap), 0),
    ] {
        bytes[offset..offset + 8].copy_from_slice(&value.to_ne_bytes());
    }
    caller.write(address, &bytes)
}
