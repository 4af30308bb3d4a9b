//! Tells a change of policy that only allows more from one that withdraws something.
//!
//! A setting that is not named here counts as withdrawn whenever it changes.

use std::path::{Path, PathBuf};

use shutfast_backends::{ProgramSource, capabilities_for};
use shutfast_policy::{GateSettings, Limits, Policy, Verdict};

/// Whether `new` allows all that `old` does, so that what was started under `old` may go on.
pub(crate) fn allows_all_of(new: &Policy, old: &Policy) -> bool {
    if new == old {
        return true;
    }
    let mut widened = old.clone();
    widened.limits = raised_limits(old, new.limits);
    widened.network.transfer = old.network.transfer.max(new.network.transfer);
    if includes(&new.network.allow, &old.network.allow) {
        widened.network.allow = new.network.allow.clone();
    }
    // These only choose `image`, which is compared like any other setting.
    widened.images = new.images.clone();
    if new.waive.is_superset(&old.waive) {
        widened.waive = new.waive.clone();
    }
    if grants_all_of(new, old) {
        widened.read = new.read.clone();
        widened.write = new.write.clone();
    }
    if admits_all_of(&new.gate, &old.gate, capabilities_for(old).confines) {
        widened.gate = new.gate.clone();
    }
    widened == *new
}

/// The policy of an instance that was `built` earlier, with what `current` says of each run. The rest was fixed
/// when the instance was verified.
pub(crate) fn with_run_rules(built: &Policy, current: &Policy) -> Policy {
    let mut policy = built.clone();
    policy.gate = current.gate.clone();
    policy.images = current.images.clone();
    // Another server holds these limits itself, and was told them at the start.
    if capabilities_for(built).programs != ProgramSource::Server {
        policy.limits.timeout = current.limits.timeout;
        policy.limits.output = current.limits.output;
        policy.limits.cpu_time = current.limits.cpu_time;
    }
    policy
}

fn includes<T: PartialEq>(all: &[T], some: &[T]) -> bool {
    some.iter().all(|item| all.contains(item))
}

/// The higher of each limit.
fn raised_limits(policy: &Policy, new: Limits) -> Limits {
    let old = policy.limits;
    let mut raised = old;
    raised.timeout = old.timeout.max(new.timeout);
    raised.memory = old.memory.max(new.memory);
    raised.pids = old.pids.max(new.pids);
    raised.disk = old.disk.max(new.disk);
    raised.output = old.output.max(new.output);
    raised.cpus = old.cpus.zip(new.cpus).map(|(old, new)| old.max(new));
    raised.cpu_time = old
        .cpu_time
        .zip(new.cpu_time)
        .map(|(old, new)| old.max(new));
    // Setting `disk` also applies it to granted folders, whose default is far higher.
    if policy.writable_paths().is_empty() || new.disk_in_grants() >= old.disk_in_grants() {
        raised.is_disk_set = new.is_disk_set;
    }
    raised
}

fn grants_all_of(new: &Policy, old: &Policy) -> bool {
    let is_still_readable = |path| new.read.contains(path) || new.write.contains(path);
    if !includes(&new.write, &old.write) || !old.read.iter().all(is_still_readable) {
        return false;
    }
    let writable = old.writable_paths();
    let granted = [writable.as_slice(), &old.read].concat();
    let mut added_reads = new.read.iter().filter(|path| !old.read.contains(path));
    let mut added = new
        .read
        .iter()
        .chain(&new.write)
        .filter(|path| !granted.contains(path));
    // A read grant makes its part of a writable folder read-only, and `hide` applies afresh beneath each grant.
    let makes_read_only = added_reads.any(|path| may_be_within(path, &writable));
    let hides_more = !new.hide.is_empty() && added.any(|path| may_be_within(path, &granted));
    !makes_read_only && !hides_more
}

fn may_be_within(path: &Path, folders: &[PathBuf]) -> bool {
    folders.iter().any(
        |folder| match (path.canonicalize(), folder.canonicalize()) {
            (Ok(path), Ok(folder)) => path.starts_with(folder),
            _ => true,
        },
    )
}

/// Whether the gate `new` is nowhere stricter than `old`.
fn admits_all_of(new: &GateSettings, old: &GateSettings, confines: bool) -> bool {
    fn listed<T>(list: &Option<Vec<T>>) -> &[T] {
        list.as_deref().unwrap_or_default()
    }
    let unset = if confines {
        Verdict::Allow
    } else {
        Verdict::Ask
    };
    let was_held_back = [listed(&old.ask), listed(&old.deny)].concat();
    let keeps_languages = match (&new.languages, &old.languages) {
        (None, _) => true,
        (Some(_), None) => false,
        (Some(new), Some(old)) => includes(new, old),
    };
    new.default.unwrap_or(unset) <= old.default.unwrap_or(unset)
        && new.shell.unwrap_or(true) >= old.shell.unwrap_or(true)
        && keeps_languages
        && includes(listed(&new.sources), listed(&old.sources))
        && includes(listed(&new.allow), listed(&old.allow))
        && includes(&was_held_back, listed(&new.ask))
        && includes(listed(&old.deny), listed(&new.deny))
        && includes(listed(&old.presets), listed(&new.presets))
}
