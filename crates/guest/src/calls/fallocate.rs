//! `fallocate`, where a host folder is measured. It could fill a disk between two measurements, so only a file on
//! the sandbox's own root, whose size the kernel limits, may use it.

use std::os::fd::AsFd;

use rustix::io::{Errno, Result};
use shutfast_sys::{errno_of, keyed};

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
    if Some(rustix::fs::fstat(&file)?.st_dev) != private_device {
        return Err(Errno::OPNOTSUPP);
    }
    // Past this limit the kernel would send SIGXFSZ to the guest.
    let max_bytes = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if max_bytes.is_some_and(|max| offset.saturating_add(length) > max) {
        return Err(Errno::FBIG);
    }
    keyed::fallocate(file.as_fd(), mode as i32, offset, length).map_err(|error| errno_of(&error))
}
