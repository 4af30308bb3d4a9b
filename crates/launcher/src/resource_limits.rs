//! The rlimits and the CPU affinity that a process puts on itself, and reads back.

use std::io;

use rustix::process::{Resource, Rlimit};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_policy::Policy;

use crate::cgroup::{Controller, HostCgroups};
use shutfast_setup::error::{SetupContext, confirm};

/// The kernel's default for the bytes in all of a user's POSIX message queues.
const MAX_QUEUE_BYTES: u64 = 819_200;
const MIN_DESCRIPTORS: u64 = 2048;
/// A sandbox may have one descriptor for each of these in its memory limit.
const MEMORY_PER_DESCRIPTOR: u64 = 32 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ResourceLimits {
    pub max_file_bytes: Option<u64>,
    /// The kernel counts these for each user in each user namespace.
    pub max_tasks: Option<u64>,
    /// The CPUs to pin the process to, unless there are none.
    pub cpus: Vec<usize>,
    /// Where no cgroup shares out CPU time: the most CPUs that the process may then have.
    pub pinned_cpus: Option<u32>,
    /// Where memory is supervised: its limit, from which follow bounds on what the meter cannot see.
    pub supervised_memory: Option<u64>,
}

/// How many CPUs a sandbox must be pinned to, if the policy limits them and no cgroup can.
pub fn pinned_cpus(policy: &Policy, cgroups: &HostCgroups) -> Result<Option<u32>, Error> {
    if !cgroups.lacks(policy, Controller::Cpu) {
        return Ok(None);
    }
    match policy.limits.cpus.map(|thousandths| thousandths.0 / 1000) {
        Some(0) => Err(Error::unavailable(
            "a cpu limit below 1 needs a cgroup, and none can be made here",
            "give a cpu limit of 1 or more, or start shutfast with `systemd-run --user --scope -p Delegate=yes`",
        )),
        count => Ok(count),
    }
}

impl ResourceLimits {
    /// The limit on open files is also the kernel's limit on descriptors in flight.
    fn kernel_memory_limits(&self) -> Vec<(Resource, u64)> {
        let Some(memory) = self.supervised_memory else {
            return Vec::new();
        };
        let descriptors = (memory / MEMORY_PER_DESCRIPTOR).max(MIN_DESCRIPTORS);
        vec![
            (Resource::Nofile, descriptors),
            (Resource::Msgqueue, MAX_QUEUE_BYTES),
        ]
    }

    /// Lowers this process's limits. None is ever raised above its present hard limit.
    pub fn apply(&self) -> io::Result<()> {
        // A limit of one byte, unlike zero, also keeps a dump from the host's crash handler.
        set_limit(Resource::Core, u64::MAX, 1)?;
        if let Some(max) = self.max_file_bytes {
            set_limit(Resource::Fsize, u64::MAX, max)?;
        }
        if let Some(max) = self.max_tasks {
            set_limit(Resource::Nproc, u64::MAX, max)?;
        }
        for (resource, max) in self.kernel_memory_limits() {
            let soft = rustix::process::getrlimit(resource).current;
            set_limit(resource, soft.unwrap_or(u64::MAX), max)?;
        }
        if !self.cpus.is_empty() {
            pin_to_cpus(&self.cpus)?;
        }
        Ok(())
    }

    /// Reads each limit back.
    pub fn verify(&self) -> Result<(), Error> {
        if let Some(max) = self.max_tasks {
            let is_set = (1..=max).contains(&hard_limit(Resource::Nproc));
            confirm(is_set, "the process limit is set")?;
        }
        if let Some(max) = self.max_file_bytes {
            let is_set = hard_limit(Resource::Fsize) <= max;
            confirm(is_set, "the limit on a file's size is set")?;
        }
        for (resource, max) in self.kernel_memory_limits() {
            let fact = "the limits on open files and message queues are set";
            confirm(hard_limit(resource) <= max, fact)?;
        }
        confirm(hard_limit(Resource::Core) <= 1, "core dumps are off")?;
        if let Some(max) = self.pinned_cpus {
            let cpus = rustix::thread::sched_getaffinity(None).context("read the CPU mask")?;
            confirm((1..=max).contains(&cpus.count()), "the CPU limit is set")?;
        }
        Ok(())
    }
}

fn hard_limit(resource: Resource) -> u64 {
    rustix::process::getrlimit(resource)
        .maximum
        .unwrap_or(u64::MAX)
}

/// Lowers the hard limit to `max`, and sets the soft limit to `soft` or the hard limit, whichever is lower.
fn set_limit(resource: Resource, soft: u64, max: u64) -> io::Result<()> {
    let hard = hard_limit(resource).min(max);
    let limit = Rlimit {
        current: Some(soft.min(hard)),
        maximum: Some(hard),
    };
    Ok(rustix::process::setrlimit(resource, limit)?)
}

fn pin_to_cpus(cpus: &[usize]) -> io::Result<()> {
    let mut mask = CpuSet::new();
    for cpu in cpus {
        mask.set(*cpu);
    }
    Ok(rustix::thread::sched_setaffinity(None, &mask)?)
}
