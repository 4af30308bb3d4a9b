//! Holds every workload of an instance still, in a way that no workload can undo.
//!
//! SIGSTOP would not do: a timer can send SIGCONT, and a parent sees the stop. So a frozen cgroup holds the
//! workloads where there is one, and else ptrace does. Neither touches job control, and both let a process be killed.
//! The guest is never held, so that it can still end everything if the server dies.

mod holder;
mod walk;

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::process::Pid;
use shutfast_cgroups::Freezer;
use shutfast_sys::process::Child;

pub(crate) use holder::ENTRY_POINT;
use walk::{ObservedTask, Restraint, hold_descendants};

/// What is needed to pause an instance. It is valid until the instance's handle is dropped.
#[derive(Clone, Copy)]
pub struct PauseTarget {
    pub(crate) guest: Pid,
    /// Present if a tracer already traces every workload. The guest has that hold them.
    pub(crate) tracer: Option<Pid>,
    pub(crate) has_cgroup: bool,
}

/// Dropping it lets the workloads go on, unless the instance's own tracer holds them.
pub enum WorkloadHold {
    Freezer(Freezer),
    Holder(Child, Arc<UnixStream>),
    Tracer,
}

impl PauseTarget {
    /// Returns once the kernel shows that no workload can run. The guest must have paused first. `file_calls` are
    /// its own forks, by their ids inside, which need not be held.
    pub fn hold(self, file_calls: Vec<i32>) -> io::Result<WorkloadHold> {
        let guest = self.guest.as_raw_pid();
        if let Some(tracer) = self.tracer {
            hold_descendants(guest, &[], &InstanceTracer(tracer))?;
            return Ok(WorkloadHold::Tracer);
        }
        if self.has_cgroup
            && let Some(freezer) = Freezer::beneath_cgroup_of(guest)?
        {
            hold_descendants(guest, &file_calls, &freezer)?;
            return Ok(WorkloadHold::Freezer(freezer));
        }
        let (process, channel) = holder::start(guest, file_calls)?;
        Ok(WorkloadHold::Holder(process, channel.into()))
    }
}

impl WorkloadHold {
    pub fn mechanism(&self) -> &'static str {
        match self {
            Self::Freezer(_) => "cgroup freezer",
            Self::Holder(..) | Self::Tracer => "ptrace",
        }
    }

    /// A socket that becomes readable if the hold breaks, where that can happen without ending the instance.
    pub fn alarm(&self) -> Option<Arc<UnixStream>> {
        match self {
            Self::Holder(_, channel) => Some(channel.clone()),
            Self::Freezer(_) | Self::Tracer => None,
        }
    }
}

impl Restraint for Freezer {
    fn apply(&self, task: &ObservedTask) -> io::Result<bool> {
        if self.has(task.id)? {
            // A frozen task is shown as asleep.
            return Ok(task.state() != 'R');
        }
        self.add(task.id)?;
        Ok(false)
    }
}

struct InstanceTracer(Pid);

impl Restraint for InstanceTracer {
    fn apply(&self, task: &ObservedTask) -> io::Result<bool> {
        Ok(task.is_stopped_by(self.0))
    }
}
