//! How much memory this process and its children can have: the machine's, or less inside a cgroup with a limit.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use shutfast_sys::mounts::{self, MountEntry};
use shutfast_sys::procfs;

use crate::proc_text::kilobytes;

/// The names that one version of cgroups uses.
struct MemoryFiles {
    limit: &'static str,
    /// The lines of `memory.stat` that count what the kernel cannot take back.
    held: &'static [&'static str],
}

const V1_FILES: MemoryFiles = MemoryFiles {
    limit: "memory.limit_in_bytes",
    held: &["total_rss", "total_shmem"],
};
const V2_FILES: MemoryFiles = MemoryFiles {
    limit: "memory.max",
    held: &[
        "anon",
        "shmem",
        "kernel_stack",
        "pagetables",
        "slab_unreclaimable",
        "sock",
    ],
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemorySupply {
    pub total: u64,
    /// What could still be had without swapping. It includes the caches that the kernel can drop.
    pub available: u64,
    /// It is 0 inside a cgroup with a limit, which may not be allowed to swap.
    pub free_swap: u64,
}

pub struct MachineMemory {
    /// Those of this process's cgroup and the ones above it that had a limit at the start.
    limited: Vec<(PathBuf, &'static MemoryFiles)>,
}

impl MachineMemory {
    pub fn find() -> io::Result<Self> {
        let membership = procfs::gone_is_empty(procfs::read_at(CWD, "/proc/self/cgroup"))?;
        let mounts = mounts::table(mounts::open()?)?;
        let total = of_host()?.total;
        let mut limited = Vec::new();
        for mount in &mounts {
            let Some((own, files)) = own_memory_cgroup(mount, &membership) else {
                continue;
            };
            let visible = own.ancestors().take_while(|up| up.starts_with(&mount.path));
            for folder in visible {
                if limit_of(folder, files)? < total {
                    limited.push((folder.into(), files));
                }
            }
        }
        Ok(Self { limited })
    }

    pub fn read(&self) -> io::Result<MemorySupply> {
        let mut supply = of_host()?;
        for (folder, files) in &self.limited {
            let limit = limit_of(folder, files)?;
            let counters = procfs::read_at(CWD, folder.join("memory.stat"))?;
            // An older kernel lacks some of these lines.
            let value = |key: &&str| procfs::number(&counters, key).unwrap_or(0);
            let held: u64 = files.held.iter().map(value).sum();
            supply.total = supply.total.min(limit);
            supply.available = supply.available.min(limit.saturating_sub(held));
            supply.free_swap = 0;
        }
        Ok(supply)
    }
}

fn of_host() -> io::Result<MemorySupply> {
    let text = procfs::read_at(CWD, "/proc/meminfo")?;
    Ok(MemorySupply {
        total: kilobytes(&text, "MemTotal:"),
        available: kilobytes(&text, "MemAvailable:"),
        free_swap: kilobytes(&text, "SwapFree:"),
    })
}

/// This process's cgroup beneath `mount`, if that is a hierarchy that can limit memory.
fn own_memory_cgroup(
    mount: &MountEntry,
    membership: &str,
) -> Option<(PathBuf, &'static MemoryFiles)> {
    let (controller, files) = match mount.kind.as_str() {
        "cgroup" if mount.kind_has("memory") => ("memory", &V1_FILES),
        "cgroup2" => ("", &V2_FILES),
        _ => return None,
    };
    // Each line is `id:controllers:path`.
    let path = membership.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_wanted = controllers.split(',').any(|name| name == controller);
        is_wanted.then_some(path)
    })?;
    let beneath = Path::new(path).strip_prefix(&mount.root).ok()?;
    Some((mount.path.join(beneath), files))
}

/// A cgroup with no limit has the word `max`, or no such file.
fn limit_of(folder: &Path, files: &MemoryFiles) -> io::Result<u64> {
    let text = procfs::gone_is_empty(procfs::read_at(CWD, folder.join(files.limit)))?;
    Ok(text.trim().parse().unwrap_or(u64::MAX))
}
