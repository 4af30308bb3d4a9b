//! Reads numbers from the text of files in /proc. A process that has ended has no text, and its numbers are 0.

use shutfast_sys::procfs;

/// The bytes in a field that is given in kilobytes.
pub(crate) fn kilobytes(text: &str, key: &str) -> u64 {
    procfs::number(text, key).unwrap_or(0) * 1024
}

pub(crate) fn context_switches(status: &str) -> u64 {
    let keys = ["voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"];
    keys.into_iter()
        .filter_map(|key| procfs::number(status, key))
        .sum()
}

/// A number in /proc/PID/stat, by its position in proc_pid_stat(5). It is 0 if the process has ended.
pub(crate) fn stat_field(stat: &str, position: usize) -> u64 {
    // The second field is the program's name, which can hold spaces and brackets.
    let after_name = stat.rsplit_once(')').map_or("", |(_, rest)| rest);
    after_name
        .split_whitespace()
        .nth(position - 3)
        .and_then(|word| word.parse().ok())
        .unwrap_or(0)
}
