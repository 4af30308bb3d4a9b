//! Clocks that the standard library does not offer.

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
