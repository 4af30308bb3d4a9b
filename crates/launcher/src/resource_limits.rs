//! The limits that a sandbox's first process puts on itself, and reads back.

use std::io;

use rustix::process::{Resource, Rlimit};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_policy::Policy;

use crate::cgroup::{Controller, HostCgroups};
use crate::error::{SetupContext, confirm};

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
    /// Where no cgroup shares out CPU time: how many CPUs the sandbox is pinned to.
    pub pinned_cpus: Option<u32>,
    /// Where memory is supervised: its limit, from which follow bounds on what the meter cannot see.
    pub supervised_memory: Option<u64>,
}

pub fn pinned_cpus(policy: &Policy, cgroups: &HostCgroups) -> Result<Option<u32>, Error> {
    let cpus = policy
        .limits
        .cpus
        .filter(|_| cgroups.lacks(policy, Controller::Cpu));
    match cpus.map(|cpus| cpus.0 / 1000) {
        Some(0) => Err(Error::unavailable(
            "a cpu limit below 1 needs a cgroup, and none can be made here",
            "give --cpus 1 or more, or start shutfast with `systemd-run --user --scope -p Delegate=yes`",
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

    pub fn apply(&self) -> io::Result<()> {
        let lower = |resource, most: u64| {
            let most = Some(hard_limit(resource).min(most));
            rustix::process::setrlimit(
                resource,
                Rlimit {
                    current: most,
                    maximum: most,
                },
            )
        };
        // One byte, unlike none, also keeps a dump from the host's crash handler.
        lower(Resource::Core, 1)?;
        if let Some(most) = self.max_file_bytes {
            lower(Resource::Fsize, most)?;
        }
        if let Some(most) = self.max_tasks {
            lower(Resource::Nproc, most)?;
        }
        for (resource, most) in self.kernel_memory_limits() {
            let current = rustix::process::getrlimit(resource)
                .current
                .unwrap_or(u64::MAX)
                .min(most);
            let maximum = hard_limit(resource).min(most);
            rustix::process::setrlimit(
                resource,
                Rlimit {
                    current: Some(current),
                    maximum: Some(maximum),
                },
            )?;
        }
        if let Some(count) = self.pinned_cpus {
            let (allowed, mut chosen) = (rustix::thread::sched_getaffinity(None)?, CpuSet::new());
            // Starting from the present CPU spreads sandboxes out.
            let here = rustix::thread::sched_getcpu();
            let cpus = (here..CpuSet::MAX_CPU)
                .chain(0..here)
                .filter(|cpu| allowed.is_set(*cpu));
            cpus.take(count as usize).for_each(|cpu| chosen.set(cpu));
            rustix::thread::sched_setaffinity(None, &chosen)?;
        }
        Ok(())
    }

    pub fn verify(&self) -> Result<(), Error> {
        if let Some(most) = self.max_tasks {
            confirm(
                (1..=most).contains(&hard_limit(Resource::Nproc)),
                "the process limit is set",
            )?;
        }
        if let Some(most) = self.max_file_bytes {
            confirm(
                hard_limit(Resource::Fsize) <= most,
                "the limit on a file's size is set",
            )?;
        }
        for (resource, most) in self.kernel_memory_limits() {
            confirm(
                hard_limit(resource) <= most,
                "the limits on open files and message queues are set",
            )?;
        }
        confirm(hard_limit(Resource::Core) <= 1, "core dumps are off")?;
        if let Some(most) = self.pinned_cpus {
            let cpus = rustix::thread::sched_getaffinity(None).context("read the CPU mask")?;
            confirm((1..=most).contains(&cpus.count()), "the CPU limit is set")?;
        }
        Ok(())
    }
}

fn hard_limit(resource: Resource) -> u64 {
    rustix::process::getrlimit(resource)
        .maximum
        .unwrap_or(u64::MAX)
}
