//! Notes about a denied system call, and about work that needs root.

use shutfast_api::{Guarantee, PolicyOption, policy_advice};

use super::failure::{FailedRun, has_any};
use super::view::SandboxView;

#[rustfmt::skip]
const CHROMIUM: [&str; 5] = [
    "No usable sandbox", "Failed to move to new namespace", "SUID sandbox helper", "setuid sandbox",
    "without --no-sandbox",
];
#[rustfmt::skip]
const NEEDS_ROOT: [&str; 13] = [
    "are you root?", "Could not open lock file /var/", "List directory /var/lib/apt", "Unable to lock directory /var/",
    "requires superuser privilege", "has to be run with superuser privileges", "unless you are root",
    "sudo: not found", "sudo: command not found", "\"no new privileges\" flag", "sudo: effective uid is not 0",
    "must be owned by uid 0", "sudo: /etc/sudo",
];
const NOT_PERMITTED: [&str; 3] = [
    "Operation not permitted",
    "operation not permitted",
    "EPERM",
];
/// Calls that waiving `syscalls` allows, as programs name them.
#[rustfmt::skip]
const WAIVABLE: [&str; 9] = [
    "ptrace", "PTRACE_", "address space randomization", "personality", "process_vm_", "perf_event_open",
    "userfaultfd", "vmsplice", "klogctl",
];
#[rustfmt::skip]
const NAMESPACES_AND_MOUNTS: [&str; 8] = [
    "unshare", "mount", "chroot", "setns", "nsenter", "namespace", "cannot clone", "pivot_root",
];
/// These complaints do not give the error's own words.
const NO_NAMESPACES: [&str; 3] = [
    "must be superuser to use mount",
    "No permissions to creat",
    "must be superuser to unmount",
];
/// Complaints about what only a namespace can give.
const NEEDS_NAMESPACE: [(&str, &str); 4] = [
    ("_socket.socket.__init__", "UDP or datagram sockets"),
    ("bind EACCES", "UDP or datagram sockets"),
    ("shmget", "System V IPC"),
    ("semget", "System V IPC"),
];
const NEVER_ALLOWED: [&str; 3] = ["io_uring", "keyctl", "add_key"];

pub(super) fn explain(run: &FailedRun, line: &str) -> Option<String> {
    if has_any(line, &CHROMIUM) {
        return Some(
            "Chromium cannot build its own sandbox inside this one; start it with its flag `--no-sandbox`".into(),
        );
    }
    if has_any(line, &NEEDS_ROOT) || run.request.starts_with(" sudo ") && line.starts_with("sudo: ")
    {
        return Some(read_only_system(run.view, line));
    }
    let lacking = NEEDS_NAMESPACE
        .iter()
        .find(|(phrase, _)| line.contains(phrase));
    if let Some((_, feature)) = lacking.filter(|_| run.view.is_traced()) {
        let native = PolicyOption::Backend.set_to("native");
        let advice = policy_advice(format_args!(
            "get that with {native}, for which `shutfast doctor` says what this host needs"
        ));
        return Some(format!(
            "the `{}` back end has no {feature}; {advice}",
            run.view.report.backend
        ));
    }
    let is_refusal = has_any(line, &NOT_PERMITTED);
    if has_any(line, &NO_NAMESPACES) || is_refusal && names(line, &NAMESPACES_AND_MOUNTS) {
        return Some(
            "namespaces and mounts are denied in every sandbox; run the program without them, as it is confined already".into(),
        );
    }
    // Chromium's crash reporter tries to trace whatever has crashed, for any cause.
    if !is_refusal || line.contains("crashpad") {
        return None;
    }
    if let Some(call) = NEVER_ALLOWED.iter().find(|call| line.contains(*call)) {
        return Some(format!(
            "`{call}` is denied in every sandbox; switch off the program's use of it"
        ));
    }
    names(line, &WAIVABLE).then(|| debugging(run))?
}

/// Whether the line has one of the names, outside a path and at the start of a word.
fn names(line: &str, calls: &[&str]) -> bool {
    let is_named = |at: usize| {
        let word_start = line[..at].rsplit(' ').next().unwrap_or_default();
        !word_start.contains('/') && !word_start.ends_with(char::is_alphanumeric)
    };
    calls
        .iter()
        .any(|call| line.match_indices(call).any(|(at, _)| is_named(at)))
}

pub(crate) fn read_only_system(view: &SandboxView, complaint: &str) -> String {
    let place = match view.capabilities.uses_host_programs() {
        true => "on the host, whose programs the sandbox sees",
        false => "in the image",
    };
    let advice = policy_advice(format_args!("install system packages {place}"));
    let without_sudo = if complaint.contains("sudo") {
        "do without `sudo`, or "
    } else {
        ""
    };
    format!("the system is read-only, and nothing runs as root; {without_sudo}{advice}")
}

fn debugging(run: &FailedRun) -> Option<String> {
    let mut options = vec![PolicyOption::Waive.set_to(Guarantee::Syscalls)];
    // A task can have only one tracer.
    if run.view.is_traced() {
        options.insert(0, PolicyOption::Backend.set_to("native"));
    } else if !run.view.holds(Guarantee::Syscalls) {
        return None;
    }
    let advice = policy_advice(format_args!(
        "allow them with {}",
        PolicyOption::together(&options)
    ));
    Some(format!(
        "the system calls of debuggers and profilers are denied; {advice}, which exposes more of the kernel"
    ))
}
