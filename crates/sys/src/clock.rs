//! Clocks that the standard library does not offer.

use std::io;
use std::time::Duration;

use rustix::process::Pid;

use crate::result::check;

/// The CPU time of all of a process's threads, ended ones included. Any process may read any other's.
pub fn cpu_time_of(process: Pid) -> io::Result<Duration> {
    // This is the id that `clock_getcpuclockid` makes, without the call by which it checks the process.
    const SCHEDULER_CLOCK: libc::clockid_t = 2;
    let clock = (!process.as_raw_pid() << 3) | SCHEDULER_CLOCK;
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call only fills `time`.
    check(unsafe { libc::clock_gettime(clock, &mut time) })?;
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The CPU time of the calling thread.
pub fn thread_cpu_time() -> Duration {
    Duration::from_nanos(nanoseconds(libc::CLOCK_THREAD_CPUTIME_ID) as u64)
}

/// Reads a clock, such as `CLOCK_REALTIME_COARSE`.
pub fn nanoseconds(clock: libc::clockid_t) -> i128 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call only fills `time`. It fails only for a clock that does not exist.
    unsafe { libc::clock_gettime(clock, &mut time) };
    i128::from(time.tv_sec) * 1_000_000_000 + i128::from(time.tv_nsec)
}
