//! The notes about limits that a run reached.

use shutfast_api::{Entrance, PolicyOption, policy_advice};
use shutfast_backends::LimitStatus;
use shutfast_policy::Limits;

use crate::exit::{ProcessExit, StopReason};

pub fn how_to_raise(limit: PolicyOption) -> String {
    match Entrance::current() {
        Entrance::Server => {
            format!(
                "a request may set {limit} up to its profile's, and the operator can raise that"
            )
        }
        _ => policy_advice(format_args!("raise it with {limit}")),
    }
}

/// A note for each limit that the host saw the run reach.
pub fn of_exit(exit: &ProcessExit, limits: &Limits) -> Vec<String> {
    let mut notes = Vec::new();
    match exit.stop {
        Some(StopReason::Timeout) => notes.push(format!(
            "the run reached its time limit of {}; {}",
            limits.timeout,
            how_to_raise(PolicyOption::Timeout)
        )),
        Some(StopReason::OutOfMemory) => notes.push(format!(
            "the run reached its memory limit of {}; {}",
            limits.memory,
            how_to_raise(PolicyOption::Memory)
        )),
        _ => {}
    }
    if exit.stop == Some(StopReason::OutOfDisk) {
        notes.push(disk_shortage(exit.disk_shortage, limits));
    } else if exit.ending.as_ref().is_ok_and(|ending| ending.disk_full) {
        notes.push(full_disk(limits));
    }
    if exit.refused_forks > 0 {
        notes.push(pids(limits));
    }
    notes
}

pub fn pids(limits: &Limits) -> String {
    format!(
        "the run reached its limit of {} processes and threads; {}",
        limits.pids,
        how_to_raise(PolicyOption::Pids)
    )
}

pub fn output(limits: &Limits) -> String {
    format!(
        "the output passed its limit of {}, so a part was left out; {}",
        limits.output,
        how_to_raise(PolicyOption::Output)
    )
}

pub fn full_disk(limits: &Limits) -> String {
    let raise = how_to_raise(PolicyOption::Disk);
    format!("the run filled its disk limit of {}; {raise}", limits.disk)
}

fn disk_shortage(shortage: LimitStatus, limits: &Limits) -> String {
    match shortage {
        LimitStatus::OutOfGrantAllowance => format!(
            "the run reached the default disk limit of {} for granted folders; {}",
            limits.disk_in_grants(),
            how_to_raise(PolicyOption::Disk)
        ),
        LimitStatus::HostDiskLow => format!(
            "the run was stopped because the host's disk is nearly full; {}",
            policy_advice("free some space there")
        ),
        _ => full_disk(limits),
    }
}
