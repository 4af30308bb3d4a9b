//! What a sandbox's cgroup has counted. Each count is 0 if no cgroup holds that limit.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::CWD;
use shutfast_launcher::cgroup::{Cgroup, CgroupVersion, Controller};
use shutfast_sys::procfs;

/// How many processes the kernel has killed for want of memory.
pub fn memory_kills(cgroup: &Cgroup) -> io::Result<u64> {
    match cgroup.folder_of(Controller::Memory) {
        Some((folder, CgroupVersion::V1)) => counter(folder, "memory.oom_control", "oom_kill"),
        Some((folder, CgroupVersion::V2)) => counter(folder, "memory.events", "oom_kill"),
        None => Ok(0),
    }
}

/// The memory that the cgroup is charged for and cannot give back.
pub fn resident_bytes(cgroup: &Cgroup) -> io::Result<u64> {
    let (folder, anonymous) = match cgroup.folder_of(Controller::Memory) {
        Some((folder, CgroupVersion::V1)) => (folder, "rss"),
        Some((folder, CgroupVersion::V2)) => (folder, "anon"),
        None => return Ok(0),
    };
    Ok(counter(folder, "memory.stat", anonymous)? + counter(folder, "memory.stat", "shmem")?)
}

/// How many forks the kernel has refused.
pub fn refused_forks(cgroup: &Cgroup) -> io::Result<u64> {
    match cgroup.folder_of(Controller::Pids) {
        Some((folder, _)) => counter(folder, "pids.events", "max"),
        None => Ok(0),
    }
}

/// Whether a later sandbox would find the cgroup as good as new. `max_bytes` bounds what it is still charged for:
/// cached pages, and objects that the kernel has yet to free.
pub fn is_untouched(cgroup: &Cgroup, max_bytes: u64) -> io::Result<bool> {
    let charged = match cgroup.folder_of(Controller::Memory) {
        Some((folder, CgroupVersion::V1)) => number_in(folder, "memory.usage_in_bytes")?,
        Some((folder, CgroupVersion::V2)) => number_in(folder, "memory.current")?,
        None => 0,
    };
    let has_met_no_limit = memory_kills(cgroup)? == 0 && refused_forks(cgroup)? == 0;
    Ok(charged <= max_bytes && has_met_no_limit && cgroup.is_empty()?)
}

fn number_in(folder: &Path, file: &str) -> io::Result<u64> {
    let text = procfs::read_at(CWD, folder.join(file))?;
    text.trim().parse().map_err(io::Error::other)
}

fn counter(folder: &Path, file: &str, key: &str) -> io::Result<u64> {
    let text = procfs::read_at(CWD, folder.join(file))?;
    procfs::number(&text, key).ok_or_else(|| io::Error::other(format!("{file} has no {key}")))
}

/// How many processes the container's memory limit has killed.
pub struct MemoryKills {
    counts: OwnedFd,
    seen: u64,
}

impl MemoryKills {
    /// `counts` is the cgroup's file that has an `oom_kill` line.
    pub fn new(counts: OwnedFd) -> Self {
        Self { counts, seen: 0 }
    }

    /// Whether a process has been killed since the last call.
    pub fn any_new(&mut self) -> io::Result<bool> {
        let now = procfs::number(&procfs::reread(self.counts.as_fd())?, "oom_kill").unwrap_or(0);
        let has_risen = now > self.seen;
        self.seen = now;
        Ok(has_risen)
    }
}
