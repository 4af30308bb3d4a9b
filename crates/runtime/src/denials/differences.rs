//! Notes about small things that work on the host and not in a sandbox, each with a way to do without.

use shutfast_api::{Feature, Guarantee};

use super::failure::{FailedRun, has_any};

/// The status of a program that SIGSEGV ended.
const SEGFAULT_STATUS: i32 = 139;

pub(super) fn explain(run: &FailedRun, line: &str) -> Option<String> {
    let view = run.view;
    let has_own_root = view.has(Feature::PrivateRoot);
    let is_about_init = line.contains("/proc/1/") && line.contains("Operation not permitted");
    let note = if has_own_root && is_about_init {
        "process 1 is shutfast's own, and is hidden; look at the program's own process instead, as in /proc/self"
    } else if has_own_root
        && has_any(line, &["preserving permissions for", "setfacl: "])
        && line.ends_with("Invalid argument")
    {
        "an access control list cannot name another user or group in the sandbox; \
         copy without the list, as `cp -R` does"
    } else if view.holds(Guarantee::Disk)
        && line.starts_with("fallocate: ")
        && line.ends_with("Operation not supported")
    {
        "space cannot be reserved while a host folder is writable; use `fallocate --posix` or `truncate --size`"
    } else {
        return None;
    };
    Some(note.into())
}

/// Every system call of a 32-bit program fails, so it crashes and prints nothing.
pub(super) fn explain_status(run: &FailedRun) -> Option<String> {
    let is_32_bit = run
        .texts()
        .any(|text| has_any(text, &[" -m32", "elf_i386"]));
    (run.exit_code == SEGFAULT_STATUS && is_32_bit)
        .then(|| "32-bit programs cannot run in any sandbox; build it for 64 bits".into())
}
