//! The notes about limits that a run reached.

use shutfast_api::{Entrance, PolicyOption, TimeoutCause, policy_advice};
use shutfast_backends::LimitStatus;
use shutfast_policy::Limits;

use crate::exit::{ProcessExit, StopReason};

/// A run that lost this share of its time to other work was starved.
const STARVED_SHARE: f64 = 1.0 / 3.0;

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
        Some(StopReason::Timeout) => notes.push(wall_clock(exit, limits)),
        Some(StopReason::OutOfCpuTime) => notes.push(cpu_time(limits)),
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

pub fn timeout_cause(exit: &ProcessExit, limits: &Limits) -> Option<TimeoutCause> {
    match exit.stop? {
        StopReason::OutOfCpuTime => Some(TimeoutCause::CpuTime),
        StopReason::Timeout if starved_share(exit, limits).is_some() => Some(TimeoutCause::Starved),
        StopReason::Timeout => Some(TimeoutCause::WallClock),
        _ => None,
    }
}

/// The share of its time that the run lost to other work, if that is enough to say that it was starved.
fn starved_share(exit: &ProcessExit, limits: &Limits) -> Option<f64> {
    let quota = limits
        .cpus
        .map(|thousandths| f64::from(thousandths.0) / 1000.0);
    let share = exit.cpu_demand?.share_lost(quota);
    (share >= STARVED_SHARE).then_some(share)
}

fn wall_clock(exit: &ProcessExit, limits: &Limits) -> String {
    let reached = format!("the run reached its time limit of {}", limits.timeout);
    let raise = how_to_raise(PolicyOption::Timeout);
    match starved_share(exit, limits) {
        Some(share) => format!(
            "{reached}, but it was starved of CPU: other work on the host cost it {:.0}% of that time, \
             so it may finish when the host is less busy; {raise}",
            share * 100.0
        ),
        None => format!("{reached}; {raise}"),
    }
}

fn cpu_time(limits: &Limits) -> String {
    match limits.cpu_time {
        Some(max) => format!(
            "the run used up its CPU time limit of {max}; {}",
            how_to_raise(PolicyOption::CpuTime)
        ),
        None => "the run used up the CPU time that the remote server's profile allows".into(),
    }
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
