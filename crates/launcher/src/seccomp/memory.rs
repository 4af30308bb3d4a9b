//! What changes in the rules when memory is supervised. Each keeps true an assumption that the meter makes.

use libc::*;

use super::table::FilterAction::{Allow, Fail};
use super::table::{DENY, PRETEND, RuleTable, is, lacks, masked};

const DEFAULT_PIPE_BYTES: u32 = 64 << 10;

/// Each case goes ahead of its call's other cases, so of two that hold, the later one here decides.
pub fn bound_buffers(table: &mut RuleTable) {
    // No pipe is larger than the default. The kernel gives the same error above its own maximum.
    let resizes_pipe = is(1, F_SETPIPE_SZ as u32);
    table.prepend(SYS_fcntl, vec![resizes_pipe], DENY);
    let is_smaller = lacks(2, !(DEFAULT_PIPE_BYTES as c_int - 1));
    for size in [is(2, DEFAULT_PIPE_BYTES), is_smaller] {
        table.prepend(SYS_fcntl, vec![resizes_pipe, size], Allow);
    }
    // Nor is a socket's buffer. The kernel too treats these sizes as hints, and reports no error.
    for option in [SO_SNDBUF, SO_RCVBUF] {
        let sets_it = vec![is(1, SOL_SOCKET as u32), is(2, option as u32)];
        table.prepend(SYS_setsockopt, sets_it, PRETEND);
    }
    // A process has one table of descriptors, which all its threads share.
    let has = |argument, bits: c_int| masked(argument, bits, bits);
    let thread_with_own_table = masked(0, CLONE_THREAD | CLONE_FILES, CLONE_THREAD);
    table.prepend(SYS_clone, vec![thread_with_own_table], DENY);
    table.prepend(SYS_unshare, vec![has(0, CLONE_FILES)], DENY);
    let unshares = has(2, CLOSE_RANGE_UNSHARE as c_int);
    table.prepend(SYS_close_range, vec![unshares], Fail(EINVAL));
    // A thread that waits in vfork has a child that uses its memory, and not a copy of it.
    let vfork_with_copy = masked(0, CLONE_VFORK | CLONE_VM, CLONE_VFORK);
    table.prepend(SYS_clone, vec![vfork_with_copy], DENY);
}
