//! What changes in the rules when memory is supervised. Each keeps true an assumption that the meter makes.

use libc::*;

use super::table::{ArgumentTest, DENY, FilterAction, PRETEND, RuleTable, is, lacks};

const DEFAULT_PIPE_BYTES: u32 = 64 << 10;

/// Puts each of the cases below ahead of its call's other cases.
pub fn bound_buffers(table: &mut RuleTable) {
    for (call, tests, action) in cases().into_iter().rev() {
        let mut rule = table.rule_for(call);
        rule.cases.insert(0, (tests, action));
        table.set(&[call], rule);
    }
}

fn cases() -> Vec<(i64, Vec<ArgumentTest>, FilterAction)> {
    let masked = |argument, mask: c_int, value: c_int| ArgumentTest {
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
            FilterAction::Allow,
        ),
        (
            SYS_fcntl,
            vec![resizes_pipe, lacks(2, !(DEFAULT_PIPE_BYTES as c_int - 1))],
            FilterAction::Allow,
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
            FilterAction::Fail(EINVAL),
        ),
        // A thread that waits in vfork has a child that uses its memory, and not a copy of it.
        (
            SYS_clone,
            vec![masked(0, CLONE_VFORK | CLONE_VM, CLONE_VFORK)],
            DENY,
        ),
    ]
}
