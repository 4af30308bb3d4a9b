//! Every task in the sandbox, and the limit on their number where no cgroup holds it.

use std::collections::HashSet;
use std::io;

use rustix::fs::CWD;
use rustix::process::Pid;
use shutfast_meter::Roster;
use shutfast_sys::{procfs, ptrace};

#[cfg(target_arch = "x86_64")]
pub(crate) const FORKS: &[i64] = &[libc::SYS_clone, libc::SYS_fork, libc::SYS_vfork];
#[cfg(target_arch = "aarch64")]
pub(crate) const FORKS: &[i64] = &[libc::SYS_clone];

pub(crate) struct Tasks {
    pub guest: Pid,
    /// The workloads' processes.
    pub roster: Roster,
    /// The workloads' processes and threads.
    living: HashSet<Pid>,
    max: Option<usize>,
    /// Tasks that may still hold an id: one that has ended keeps it until its parent has waited for it.
    counted: HashSet<Pid>,
    /// Tasks that were allowed a fork of which nothing has been heard yet.
    forking: HashSet<Pid>,
}

impl Tasks {
    pub fn new(guest: Pid, roster: Roster, max: Option<usize>) -> Self {
        Self {
            guest,
            roster,
            max,
            living: HashSet::new(),
            counted: HashSet::new(),
            forking: HashSet::new(),
        }
    }

    /// A new task and its parent both report it, in either order, and it may have ended in between.
    pub fn note(&mut self, task: Pid) -> io::Result<()> {
        self.forking.remove(&task);
        if task == self.guest || self.living.contains(&task) || !ptrace::is_ours(task) {
            return Ok(());
        }
        self.living.insert(task);
        if self.max.is_some() {
            self.counted.insert(task);
        }
        if ptrace::is_thread_of(task, task) {
            self.roster.add(task)
        } else {
            Ok(())
        }
    }

    pub fn note_end(&mut self, task: Pid) -> io::Result<()> {
        self.forking.remove(&task);
        self.living.remove(&task);
        if self.max.is_some() && task != self.guest {
            self.counted.insert(task);
        }
        self.roster.remove(task)
    }

    /// A thread that calls exec gives up its own id, and no end is reported for that.
    pub fn forget(&mut self, former: Pid) {
        self.living.remove(&former);
    }

    pub fn admit_fork(&mut self, parent: Pid) -> bool {
        let Some(max) = self.max else { return true };
        if self.counted.len() + self.forking.len() >= max {
            self.counted
                .retain(|task| ptrace::is_ours(*task) || is_our_zombie(*task));
        }
        self.counted.len() + self.forking.len() < max && self.forking.insert(parent)
    }

    pub fn living(&self) -> impl Iterator<Item = Pid> {
        self.living.iter().copied()
    }

    /// Whether this is a living task of a workload.
    pub fn holds(&self, task: Pid) -> bool {
        self.living.contains(&task) && ptrace::is_ours(task)
    }
}

pub(super) fn is_our_zombie(task: Pid) -> bool {
    relative(task, "PPid:").is_some_and(ptrace::is_ours)
}

/// An id from a task's status, unless the task has gone.
pub(super) fn relative(task: Pid, key: &str) -> Option<Pid> {
    let status = procfs::read_at(CWD, format!("/proc/{}/status", task.as_raw_pid())).ok()?;
    Pid::from_raw(procfs::number(&status, key)? as i32)
}
