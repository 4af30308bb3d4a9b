//! The limits that a sandbox's first process puts on itself, and reads back.

use std::io;

use rustix::process::{Resource, Rlimit};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};
use shutfast_policy::{Guarantee, Policy, Refusal};

use crate::cgroup::{Cgroups, Controller};
use crate::step::{Step, confirm};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Bounds {
    pub most_file_bytes: Option<u64>,
    /// The kernel counts these for each user in each user namespace.
    pub most_tasks: Option<u64>,
    /// Where no cgroup shares out CPU time: how many CPUs the sandbox is pinned to.
    pub pinned_cpus: Option<u32>,
}

pub(crate) fn pinned_cpus(policy: &Policy, cgroups: &Cgroups) -> Result<Option<u32>, Refusal> {
    let cpus = policy.limits.cpus.filter(|_| cgroups.lacks(policy, Guarantee::Cpu, Controller::Cpu));
    match cpus.map(|cpus| cpus.0 / 1000) {
        Some(0) => Err(Refusal::unavailable(
            "a cpu limit below 1 needs a cgroup, and none can be made here",
            "give --cpus 1 or more, or start shutfast with `systemd-run --user --scope -p Delegate=yes`",
        )),
        count => Ok(count),
    }
}

impl Bounds {
    pub fn set(&self) -> io::Result<()> {
        let lower = |resource, most: u64| {
            let most = Some(hard_limit(resource).min(most));
            rustix::process::setrlimit(resource, Rlimit { current: most, maximum: most })
        };
        // One byte, unlike none, also keeps a dump from the host's crash handler.
        lower(Resource::Core, 1)?;
        if let Some(most) = self.most_file_bytes {
            lower(Resource::Fsize, most)?;
        }
        if let Some(most) = self.most_tasks {
            lower(Resource::Nproc, most)?;
        }
        if let Some(count) = self.pinned_cpus {
            let (allowed, mut chosen) = (rustix::thread::sched_getaffinity(None)?, CpuSet::new());
            // Starting from the present CPU spreads sandboxes out.
            let here = rustix::thread::sched_getcpu();
            let cpus = (here..CpuSet::MAX_CPU).chain(0..here).filter(|cpu| allowed.is_set(*cpu));
            cpus.take(count as usize).for_each(|cpu| chosen.set(cpu));
            rustix::thread::sched_setaffinity(None, &chosen)?;
        }
        Ok(())
    }

    pub fn confirm(&self) -> Result<(), Refusal> {
        if let Some(most) = self.most_tasks {
            confirm((1..=most).contains(&hard_limit(Resource::Nproc)), "the process limit is set")?;
        }
        if let Some(most) = self.most_file_bytes {
            confirm(hard_limit(Resource::Fsize) <= most, "the limit on a file's size is set")?;
        }
        confirm(hard_limit(Resource::Core) <= 1, "core dumps are off")?;
        if let Some(most) = self.pinned_cpus {
            let cpus = rustix::thread::sched_getaffinity(None).step("read the CPU mask")?;
            confirm((1..=most).contains(&cpus.count()), "the CPU limit is set")?;
        }
        Ok(())
    }
}

fn hard_limit(resource: Resource) -> u64 {
    rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)
}
