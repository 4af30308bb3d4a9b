//! What changes in the rules when memory is supervised. Each keeps true an assumption that the meter makes.

use libc::*;

use super::rules::{DENY, PRETEND, is, lacks};
use super::{Test, Verdict};

const DEFAULT_PIPE_BYTES: u32 = 64 << 10;

/// Cases to be tried before the call's other rules.
pub(super) fn cases() -> Vec<(i64, Vec<Test>, Verdict)> {
    let masked = |argument, mask: c_int, value: c_int| Test {
        mask: mask as u32,
        ..is(argument, value as u32)
    };
    let has = |argument, bits: c_int| masked(argument, bits, bits);
    let resizes_pipe = is(1, F_SETPIPE_SZ as u32);
    let sets_option = |option: c_int| vec![is(1, SOL_SOCKET as u32), is(2, option as u32)];
    vec![
        // No pipe is larger than the default. The kernel gives the same error above its own maximum.
        (
            SYS_fcntl,
            vec![resizes_pipe, is(2, DEFAULT_PIPE_BYTES)],
            Verdict::Allow,
        ),
        (
            SYS_fcntl,
            vec![resizes_pipe, lacks(2, !(DEFAULT_PIPE_BYTES as c_int - 1))],
            Verdict::Allow,
        ),
        (SYS_fcntl, vec![resizes_pipe], DENY),
        // Nor is a socket's buffer. The kernel too treats these sizes as hints, and reports no error.
        (SYS_setsockopt, sets_option(SO_SNDBUF), PRETEND),
        (SYS_setsockopt, sets_option(SO_RCVBUF), PRETEND),
        // A process has one table of descriptors, which all its threads share.
        (
            SYS_clone,
            vec![masked(0, CLONE_THREAD | CLONE_FILES, CLONE_THREAD)],
            DENY,
        ),
        (SYS_unshare, vec![has(0, CLONE_FILES)], DENY),
        (
            SYS_close_range,
            vec![has(2, CLOSE_RANGE_UNSHARE as c_int)],
            Verdict::Fail(EINVAL),
        ),
        // A thread that waits in vfork has a child that uses its memory, and not a copy of it.
        (
            SYS_clone,
            vec![masked(0, CLONE_VFORK | CLONE_VM, CLONE_VFORK)],
            DENY,
        ),
    ]
}
