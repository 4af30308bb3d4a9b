//! Notes about a limit that only the workload saw itself reach.

use shutfast_api::{Guarantee, Mechanism};

use super::failure::{FailedRun, has_any};
use crate::limit_notes;

#[rustfmt::skip]
const NO_MORE_TASKS: [&str; 8] = [
    "Cannot fork", "can't fork", "can't start new thread", "unable to create native thread",
    "failed to create new OS thread", "uv_thread_create", "Thread creation failed", "pthread_create failed",
];
const TRY_AGAIN: [&str; 3] = ["esource temporarily unavailable", "EAGAIN", "WouldBlock"];
/// `EAGAIN` is about the limit only where one of these is near.
const STARTING: [&str; 6] = [
    "fork",
    "spawn",
    "pthread_create",
    "_execute_child",
    "thread",
    "system_error",
];
const NO_ROOM: [&str; 4] = [
    "o space left on device",
    "ENOSPC",
    "File size limit exceeded",
    "or disk is full",
];
const TOO_LARGE: &str = "File too large";

pub(super) fn explain(run: &FailedRun, line: &str) -> Option<String> {
    let view = run.view;
    let limits = &view.policy.limits;
    let is_starting = || run.texts().any(|text| has_any(text, &STARTING));
    if has_any(line, &NO_MORE_TASKS) || has_any(line, &TRY_AGAIN) && is_starting() {
        // A cgroup counts what it refuses, and the run has a note from that count.
        let is_uncounted = [Mechanism::CgroupV1, Mechanism::CgroupV2]
            .iter()
            .all(|cgroup| !view.report.is_held_by(Guarantee::Pids, cgroup));
        let is_cause = view.holds(Guarantee::Pids)
            && (is_uncounted || !view.capabilities.uses_host_programs());
        return is_cause.then(|| limit_notes::pids(limits));
    }
    if has_any(line, &NO_ROOM) || line.contains(TOO_LARGE) {
        let is_other_cause = run
            .texts()
            .any(|text| has_any(text, &["/dev/full", "inotify", "watchers"]));
        return (view.holds(Guarantee::Disk) && !is_other_cause)
            .then(|| limit_notes::full_disk(limits));
    }
    None
}
