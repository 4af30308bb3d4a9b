//! `sched_setaffinity`, where pinning holds the CPU limit. A mask is cut down to the sandbox's CPUs, as in a cpuset.

use rustix::io::Result;
use rustix::process::Pid;
use rustix::thread::CpuSet;
use shutfast_sys::{errno_of, keyed};

use super::caller::CallingThread;

/// The process that answers must be pinned to the sandbox's CPUs, and the call must name one of its workloads.
pub fn set_affinity(caller: &CallingThread, arguments: [u64; 6]) -> Result<()> {
    let [task, length, address, ..] = arguments;
    let length = (length as u32 as usize).min(CpuSet::MAX_CPU / 8);
    let mut mask = caller.read(address, length)?;
    let allowed = rustix::thread::sched_getaffinity(None)?;
    for cpu in (0..8 * length).filter(|cpu| !allowed.is_set(*cpu)) {
        mask[cpu / 8] &= !(1 << (cpu % 8));
    }
    let task = match task as i32 {
        0 => caller.id,
        id => Pid::from_raw(id.max(0)).ok_or(rustix::io::Errno::SRCH)?,
    };
    keyed::set_affinity(task, &mask).map_err(|error| errno_of(&error))
}
