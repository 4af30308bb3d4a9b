//! Decides how much memory and which CPUs a sandbox appears to have.

use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::io::Errno;
use rustix::thread::CpuSet;
use shutfast_api::{Error, Guarantee};
use shutfast_launcher::cgroup::HostCgroups;
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::resource_limits;
use shutfast_policy::Policy;

/// A pool has a worker for each CPU, and in each worker this many libraries may start a thread for each CPU.
const POOLS_PER_WORKER: u64 = 4;
/// About what a compiler takes, or one thread of a database engine that spills to the sandbox's own files.
const MEMORY_PER_CPU: u64 = 256 << 20;
/// Only a `cpus` limit takes parallelism away altogether.
const MIN_CPUS: u64 = 2;

/// How many CPUs this process has handed out, so that its next sandbox gets the ones after them.
static HANDED_OUT: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MachineSize {
    /// The bytes of memory, if they are fewer than the host's.
    pub memory: Option<u64>,
    /// The CPUs in ascending order, or none if the sandbox has all of the caller's.
    pub cpus: Vec<usize>,
    /// The `cpus` limit, where nothing but pinning holds it.
    pub pinned_cpus: Option<u32>,
}

impl MachineSize {
    pub fn of(policy: &Policy, cgroups: &HostCgroups) -> Result<Self, Error> {
        let limits = &policy.limits;
        let memory = policy
            .requires(Guarantee::Memory)
            .then_some(limits.memory.0);
        let pids = policy
            .requires(Guarantee::Pids)
            .then_some(u64::from(limits.pids.0));
        let pinned_cpus = resource_limits::pinned_cpus(policy, cgroups)?;
        let quota = limits.cpus.filter(|_| policy.requires(Guarantee::Cpu));
        let count = match (pinned_cpus, quota) {
            (Some(count), _) => u64::from(count),
            (None, Some(thousandths)) => u64::from(thousandths.0).div_ceil(1000),
            (None, None) => cpus_that_fit(pids, memory),
        };
        Ok(Self {
            memory: memory.filter(|bytes| *bytes < host_memory()),
            cpus: choose_cpus(count as usize)?,
            pinned_cpus,
        })
    }
}

fn host_memory() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram * u64::from(host.mem_unit)
}

/// The most CPUs for which programs that size themselves by that number stay within these limits.
pub(crate) fn cpus_that_fit(pids: Option<u64>, memory: Option<u64>) -> u64 {
    let by_pids = pids.map_or(u64::MAX, |pids| (pids / POOLS_PER_WORKER).isqrt());
    let by_memory = memory.map_or(u64::MAX, |bytes| bytes / MEMORY_PER_CPU);
    by_pids.min(by_memory).max(MIN_CPUS)
}

/// Returns none if the caller has no more than `count`.
pub(crate) fn choose_cpus(count: usize) -> Result<Vec<usize>, Error> {
    let mask = match rustix::thread::sched_getaffinity(None) {
        // The host has more CPUs than a mask can name. A limit that needs pinning then fails its read-back.
        Err(Errno::INVAL) => return Ok(Vec::new()),
        mask => mask.context("read the CPU mask")?,
    };
    if mask.count() as usize <= count {
        return Ok(Vec::new());
    }
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|cpu| mask.is_set(*cpu))
        .collect();
    // The scheduler has put this process on an idle CPU, so starting there spreads separate commands out.
    let here = rustix::thread::sched_getcpu();
    let first = allowed.partition_point(|cpu| *cpu < here);
    // This fails for every sandbox but the first, which leaves the count as it is.
    let _ = HANDED_OUT.compare_exchange(0, first, Ordering::Relaxed, Ordering::Relaxed);
    let start = HANDED_OUT.fetch_add(count, Ordering::Relaxed);
    Ok(window(&allowed, start, count))
}

/// `count` of `allowed` from position `start` on, going round at the end.
fn window(allowed: &[usize], start: usize, count: usize) -> Vec<usize> {
    let from_start = allowed.iter().cycle().skip(start % allowed.len());
    let mut chosen: Vec<_> = from_start.take(count).copied().collect();
    chosen.sort_unstable();
    chosen
}

#[cfg(test)]
mod tests {
    use shutfast_policy::Limits;

    use super::*;

    #[test]
    fn the_default_limits_give_four_cpus() {
        let Limits { pids, memory, .. } = Limits::default();
        assert_eq!(cpus_that_fit(Some(pids.0.into()), Some(memory.0)), 4);
    }

    #[test]
    fn the_tighter_limit_decides() {
        assert_eq!(cpus_that_fit(Some(4096), Some(1 << 30)), 4);
        assert_eq!(cpus_that_fit(Some(256), Some(64 << 30)), 8);
        assert_eq!(cpus_that_fit(Some(4096), Some(8 << 30)), 32);
        assert_eq!(cpus_that_fit(None, Some(2 << 30)), 8);
        assert_eq!(cpus_that_fit(Some(1), Some(8 << 20)), 2);
        assert_eq!(cpus_that_fit(None, None), u64::MAX);
    }

    #[test]
    fn workers_that_each_have_three_pools_fit_in_pids() {
        for pids in 16..20_000 {
            let cpus = cpus_that_fit(Some(pids), None);
            assert!(cpus * (1 + 3 * cpus) < pids, "{pids}");
        }
    }

    #[test]
    fn sandboxes_take_the_cpus_in_turn() {
        let allowed = [0, 1, 4, 5, 9];
        assert_eq!(window(&allowed, 0, 2), [0, 1]);
        assert_eq!(window(&allowed, 2, 2), [4, 5]);
        assert_eq!(window(&allowed, 4, 2), [0, 9]);
        assert_eq!(window(&allowed, 6, 2), [1, 4]);
    }
}
