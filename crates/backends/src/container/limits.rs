//! Reads a container's limits from inside. One that cannot be read is not held.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, Rlimit, WaitOptions};
use shutfast_api::Error;
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::resource_limits::ResourceLimits;
use shutfast_meter::MemoryKills;
use shutfast_sys::{process, procfs};

use super::messages::Limit;

/// The first process's own cgroup for one controller.
struct ContainerCgroup {
    folder: PathBuf,
    is_v2: bool,
}

impl ContainerCgroup {
    fn of(controller: &str) -> Option<Self> {
        let (top, own) = (
            Path::new("/sys/fs/cgroup"),
            fs::read_to_string("/proc/self/cgroup").unwrap_or_default(),
        );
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
            .find(|group| {
                group
                    .text("cgroup.procs")
                    .lines()
                    .any(|member| member == "1")
            })
    }

    fn text(&self, file: &str) -> String {
        fs::read_to_string(self.folder.join(file)).unwrap_or_default()
    }

    fn numbers(&self, v1: &str, v2: &str) -> Vec<u64> {
        self.text(if self.is_v2 { v2 } else { v1 })
            .split_whitespace()
            .map_while(|word| word.parse().into_iter().next())
            .collect()
    }

    fn limit(&self, most: u64) -> Limit {
        Limit {
            most,
            by: format!("cgroup v{}", 1 + u8::from(self.is_v2)),
        }
    }
}

pub(super) fn memory(caveats: &mut Vec<String>) -> (Option<Limit>, Option<MemoryKills>) {
    let (group, machine) = (
        ContainerCgroup::of("memory"),
        fs::read_to_string("/proc/meminfo").unwrap_or_default(),
    );
    let of_machine = |key| procfs::number(&machine, key).map(|kilobytes| kilobytes << 10);
    // gVisor and virtual machines are given just the memory that they may use.
    let whole = of_machine("MemTotal:").map(|most| Limit {
        most,
        by: "its kernel's whole memory".into(),
    });
    let own = group.as_ref().and_then(|group| {
        Some(
            group.limit(
                *group
                    .numbers("memory.limit_in_bytes", "memory.max")
                    .first()?,
            ),
        )
    });
    let limit = own.into_iter().chain(whole).min_by_key(|limit| limit.most);
    let Some(group) = group else {
        return (limit, None);
    };
    let with_swap = group
        .numbers("memory.memsw.limit_in_bytes", "memory.swap.max")
        .first()
        .copied();
    let no_swap = if group.is_v2 {
        Some(0)
    } else {
        limit.as_ref().map(|limit| limit.most)
    };
    if of_machine("SwapTotal:") > Some(0) && with_swap != no_swap {
        caveats.push("the memory limit does not count swap".into());
    }
    let counts = File::open(group.folder.join(if group.is_v2 {
        "memory.events"
    } else {
        "memory.oom_control"
    }));
    (
        limit,
        counts
            .into_iter()
            .next()
            .map(|counts| MemoryKills::new(counts.into())),
    )
}

pub(super) fn cpu() -> Option<Limit> {
    let group = ContainerCgroup::of("cpu")?;
    let numbers = [
        group.numbers("cpu.cfs_quota_us", "cpu.max"),
        group.numbers("cpu.cfs_period_us", ""),
    ]
    .concat();
    let [quota, period] = numbers[..] else {
        return None;
    };
    Some(group.limit(quota.saturating_mul(1000).checked_div(period)?))
}

/// The engine's limit if that is low enough, or else one that the guest sets and tries.
pub(super) fn pids(most: u64) -> Result<Option<Limit>, Error> {
    let own = ContainerCgroup::of("pids")
        .and_then(|group| Some(group.limit(*group.numbers("pids.max", "pids.max").first()?)));
    if let Some(own) = own.filter(|own| own.most <= most) {
        return Ok(Some(own));
    }
    let bounds = ResourceLimits {
        max_tasks: Some(most),
        ..ResourceLimits::default()
    };
    bounds.apply().context("limit processes")?;
    bounds.verify()?;
    Ok(rlimit_is_enforced()
        .context("try the process limit")?
        .then(|| Limit {
            most,
            by: "RLIMIT_NPROC".into(),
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
            rustix::process::waitpid(Some(child), WaitOptions::empty()).map(|_| false)?
        }
        Err(error) => error.raw_os_error() == Some(libc::EAGAIN),
    };
    Ok(rustix::process::setrlimit(Resource::Nproc, usual).map(|()| refused)?)
}
