//! The label that says which process made a container, so that a later server can remove orphans.

use std::{fs, io};

pub(super) const LABEL: &str = "shutfast.owner";
/// The place of a process's start time in its `stat`, counted from the end of its name.
const START_TIME_FIELD: usize = 20;

/// A name that no other process has had on any machine: its boot, PID namespace, id and start time.
fn identity(pid: &str) -> io::Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let namespace = fs::read_link("/proc/self/ns/pid")?;
    let namespace: String = namespace
        .to_string_lossy()
        .matches(char::is_numeric)
        .collect();
    // A process that has ended has no `stat`, and so gets a name that no living one has.
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let started = after_name
        .split(' ')
        .nth(START_TIME_FIELD)
        .unwrap_or("never");
    Ok(format!("{}_{namespace}_{pid}_{started}", boot.trim()))
}

pub(super) fn owner_label() -> String {
    // With an empty label, the container is only never taken for an orphan.
    let own = identity(&std::process::id().to_string()).unwrap_or_default();
    format!("{LABEL}={own}")
}

/// Whether a label's process has ended. It is false for another boot or PID namespace, which cannot be seen.
pub(super) fn has_ended(owner: &str) -> bool {
    let Some((process, _started)) = owner.rsplit_once('_') else {
        return false;
    };
    let pid = process.rsplit('_').next().unwrap_or_default();
    if pid.parse::<u32>().is_err() {
        return false;
    }
    identity(pid).is_ok_and(|now| now.starts_with(process) && now != owner)
}
