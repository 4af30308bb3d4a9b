//! Goes over an instance's tasks until the kernel shows every one of them held.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use rustix::fs::CWD;
use rustix::process::Pid;
use shutfast_sys::procfs::{self, gone_is_empty};

pub(super) const HOLD_TIMEOUT: Duration = Duration::from_secs(5);
const ROUND_INTERVAL: Duration = Duration::from_millis(1);

pub(super) trait Restraint {
    /// Returns whether the task is held already. If not, it sees to it that the task soon will be.
    fn apply(&self, task: &ObservedTask) -> io::Result<bool>;
}

/// A thread, as /proc showed it at one moment.
pub(super) struct ObservedTask {
    pub id: i32,
    status: String,
}

impl ObservedTask {
    pub fn read(id: i32) -> io::Result<Self> {
        let status = gone_is_empty(procfs::read_at(CWD, format!("/proc/{id}/status")))?;
        Ok(Self { id, status })
    }

    pub fn state(&self) -> char {
        let state = procfs::field(&self.status, "State:");
        state.and_then(|text| text.chars().next()).unwrap_or('X')
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state(), 'Z' | 'X')
    }

    pub fn tracer(&self) -> Option<Pid> {
        Pid::from_raw(procfs::number(&self.status, "TracerPid:")? as i32)
    }

    /// For a tracer that has interrupted all of its tasks. One in a wait that only SIGKILL can end, as the parent
    /// of a `vfork` is, stops before it leaves the kernel.
    pub fn is_stopped_by(&self, tracer: Pid) -> bool {
        self.tracer() == Some(tracer) && matches!(self.state(), 't' | 'D')
    }

    /// The id of its process in the instance's PID namespace.
    fn process_inside(&self) -> Option<i32> {
        let ids = procfs::field(&self.status, "NStgid:")?;
        ids.rsplit('\t').next()?.parse().ok()
    }
}

/// Holds all that descends from the guest, which adopts every orphan, apart from the processes in `spared`.
///
/// It ends after two rounds in a row that found the same tasks, all held. Children are looked at before their
/// parents, so a process cannot slip by as it passes to a new parent.
pub(super) fn hold_descendants(
    guest: i32,
    spared: &[i32],
    restraint: &dyn Restraint,
) -> io::Result<()> {
    let deadline = Instant::now() + HOLD_TIMEOUT;
    // A kernel that lacks this file would seem to have nothing to hold.
    procfs::read_at(CWD, format!("/proc/{guest}/task/{guest}/children"))?;
    let mut walk = DescendantWalk {
        guest,
        spared,
        restraint,
        processes: vec![guest],
    };
    let mut earlier = None;
    while Instant::now() < deadline {
        let settled = walk.round()?;
        if settled.is_some() && settled == earlier {
            return Ok(());
        }
        if settled.is_none() {
            std::thread::sleep(ROUND_INTERVAL);
        }
        earlier = settled;
    }
    Err(io::Error::other(format!(
        "its processes did not all stop within {} s",
        HOLD_TIMEOUT.as_secs()
    )))
}

struct DescendantWalk<'a> {
    guest: i32,
    spared: &'a [i32],
    restraint: &'a dyn Restraint,
    /// Each comes after its ancestors.
    processes: Vec<i32>,
}

impl DescendantWalk<'_> {
    /// The ids that it came across, if it found no new process and every task held.
    fn round(&mut self) -> io::Result<Option<Vec<i32>>> {
        let mut known: HashSet<_> = self.processes.iter().copied().collect();
        let mut unvisited = self.processes.clone();
        let mut seen = Vec::new();
        let mut is_settled = true;
        while let Some(process) = unvisited.pop() {
            let threads = gone_is_empty(procfs::ids_in(CWD, &format!("/proc/{process}/task")))?;
            if threads.is_empty() {
                // Its id may pass to a process of the host's.
                self.processes.retain(|other| *other != process);
                is_settled = false;
            }
            for thread in threads {
                seen.push(thread);
                is_settled &= process == self.guest || self.hold(thread)?;
                let path = format!("/proc/{process}/task/{thread}/children");
                for child in gone_is_empty(procfs::read_at(CWD, path))?.split_whitespace() {
                    let child = child.parse().map_err(io::Error::other)?;
                    seen.push(child);
                    if known.insert(child) {
                        self.processes.push(child);
                        unvisited.push(child);
                        is_settled = false;
                    }
                }
            }
        }
        Ok(is_settled.then_some(seen))
    }

    fn hold(&self, thread: i32) -> io::Result<bool> {
        let task = ObservedTask::read(thread)?;
        let is_spared = |inside| self.spared.contains(&inside);
        if task.has_ended() || task.process_inside().is_some_and(is_spared) {
            return Ok(true);
        }
        gone_is_empty(self.restraint.apply(&task))
    }
}
