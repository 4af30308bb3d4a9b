//! Reads a container's limits from inside. One that cannot be read is not held.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, Rlimit, WaitOptions};
use shutfast_api::{Error, Mechanism};
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::resource_limits::ResourceLimits;
use shutfast_meter::MemoryKills;
use shutfast_sys::{process, procfs};

use crate::container::messages::Limit;

/// The first process's own cgroup for one controller.
struct ContainerCgroup {
    folder: PathBuf,
    is_v2: bool,
}

impl ContainerCgroup {
    fn of(controller: &str) -> Option<Self> {
        let top = Path::new("/sys/fs/cgroup");
        let own = read_or_empty(Path::new("/proc/self/cgroup"));
        let v2_path = own
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .unwrap_or_default();
        let candidates = [
            (top.join(controller), false),
            (top.join(v2_path), true),
            (top.into(), true),
        ];
        candidates
            .into_iter()
            .map(|(folder, is_v2)| Self { folder, is_v2 })
            .find(Self::has_first_process)
    }

    fn has_first_process(&self) -> bool {
        let members = read_or_empty(&self.folder.join("cgroup.procs"));
        members.lines().any(|member| member == "1")
    }

    /// The path of a file that has one name in each version of cgroups.
    fn file(&self, v1: &str, v2: &str) -> PathBuf {
        self.folder.join(if self.is_v2 { v2 } else { v1 })
    }

    /// The numbers that a file starts with. A word such as `max` means no limit, and ends them.
    fn numbers(&self, v1: &str, v2: &str) -> Vec<u64> {
        read_or_empty(&self.file(v1, v2))
            .split_whitespace()
            .map_while(|word| word.parse().ok())
            .collect()
    }

    fn limit(&self, max: u64) -> Limit {
        let by = if self.is_v2 {
            Mechanism::CgroupV2
        } else {
            Mechanism::CgroupV1
        };
        Limit { max, by }
    }

    fn read_limit(&self, v1: &str, v2: &str) -> Option<Limit> {
        let max = *self.numbers(v1, v2).first()?;
        Some(self.limit(max))
    }
}

/// A file that cannot be read shows no limit, so the report does not claim one.
fn read_or_empty(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// Returns the lowest limit on memory, and the cgroup's count of the processes that it has killed.
pub(super) fn memory(caveats: &mut Vec<String>) -> (Option<Limit>, Option<MemoryKills>) {
    let meminfo = read_or_empty(Path::new("/proc/meminfo"));
    let machine_bytes = |key| procfs::number(&meminfo, key).map(|kilobytes| kilobytes << 10);
    // gVisor and virtual machines are given just the memory that they may use.
    let mut limit = machine_bytes("MemTotal:").map(|max| Limit {
        max,
        by: Mechanism::KernelMemory,
    });
    let Some(group) = ContainerCgroup::of("memory") else {
        return (limit, None);
    };
    if let Some(own) = group.read_limit("memory.limit_in_bytes", "memory.max")
        && limit.as_ref().is_none_or(|whole| own.max <= whole.max)
    {
        limit = Some(own);
    }
    let swap = group.numbers("memory.memsw.limit_in_bytes", "memory.swap.max");
    // Version 2 limits swap alone, and version 1 limits memory and swap together.
    let no_swap = if group.is_v2 {
        Some(0)
    } else {
        limit.as_ref().map(|limit| limit.max)
    };
    if machine_bytes("SwapTotal:") > Some(0) && swap.first().copied() != no_swap {
        caveats.push("the memory limit does not count swap".into());
    }
    // Without the count, the limit still holds. Only the reason for a kill is unknown.
    let counts = File::open(group.file("memory.oom_control", "memory.events")).ok();
    (limit, counts.map(|counts| MemoryKills::new(counts.into())))
}

/// Returns the limit in thousandths of a CPU.
pub(super) fn cpu() -> Option<Limit> {
    let group = ContainerCgroup::of("cpu")?;
    let mut numbers = group.numbers("cpu.cfs_quota_us", "cpu.max");
    if !group.is_v2 {
        numbers.extend(group.numbers("cpu.cfs_period_us", "cpu.max"));
    }
    let [quota, period] = numbers[..] else {
        return None;
    };
    Some(group.limit(quota.saturating_mul(1000).checked_div(period)?))
}

/// Returns the engine's limit if that is low enough, or else one that the guest sets and tests.
pub(super) fn pids(max: u64) -> Result<Option<Limit>, Error> {
    if let Some(group) = ContainerCgroup::of("pids")
        && let Some(own) = group.read_limit("pids.max", "pids.max")
        && own.max <= max
    {
        return Ok(Some(own));
    }
    let rlimits = ResourceLimits {
        max_tasks: Some(max),
        ..ResourceLimits::default()
    };
    rlimits.apply().context("limit processes")?;
    rlimits.verify()?;
    if !rlimit_is_enforced().context("try the process limit")? {
        return Ok(None);
    }
    Ok(Some(Limit {
        max,
        by: Mechanism::RlimitNproc,
    }))
}

fn rlimit_is_enforced() -> io::Result<bool> {
    let usual = rustix::process::getrlimit(Resource::Nproc);
    rustix::process::setrlimit(
        Resource::Nproc,
        Rlimit {
            current: Some(1),
            ..usual
        },
    )?;
    let refused = match process::fork(0, None) {
        Ok(None) => process::exit(0),
        Ok(Some(child)) => {
            rustix::process::waitpid(Some(child), WaitOptions::empty())?;
            false
        }
        Err(error) => error.raw_os_error() == Some(libc::EAGAIN),
    };
    rustix::process::setrlimit(Resource::Nproc, usual)?;
    Ok(refused)
}
