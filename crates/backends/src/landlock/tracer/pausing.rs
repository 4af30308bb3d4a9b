//! Holds the workloads of a paused sandbox. Each task is interrupted, and its event is left unanswered.

use std::collections::HashMap;
use std::io;

use rustix::process::Pid;
use shutfast_guest::ALL_TRACED_WORKLOADS;
use shutfast_sys::procfs::gone_is_empty;
use shutfast_sys::ptrace::{self, TraceEvent, TracedCall};

use super::events::Events;
use super::tasks::Tasks;

#[derive(Default)]
pub(super) struct HeldTasks {
    /// The stop at which each task waits. `None` unless the sandbox is paused.
    stops: Option<HashMap<Pid, TraceEvent>>,
}

impl HeldTasks {
    /// Returns whether the call was the guest's request to pause or to resume.
    pub fn obey(
        &mut self,
        call: &TracedCall,
        tasks: &Tasks,
        events: &mut Events,
    ) -> io::Result<bool> {
        let is_request = call.caller == tasks.guest
            && call.number == libc::SYS_kill
            && call.int(0) == ALL_TRACED_WORKLOADS;
        if !is_request {
            return Ok(false);
        }
        if call.int(1) == libc::SIGSTOP {
            self.stops.get_or_insert_default();
            for task in tasks.living() {
                gone_is_empty(ptrace::interrupt(task))?;
            }
        } else {
            for (task, event) in self.stops.take().unwrap_or_default() {
                events.keep_unless_outdated(task, event);
            }
        }
        Ok(true)
    }

    /// Returns whether the task is to stay at this stop. The task must not be the guest.
    pub fn hold(&mut self, task: Pid, event: TraceEvent) -> bool {
        let Some(stops) = &mut self.stops else {
            return false;
        };
        stops.insert(task, event);
        true
    }

    pub fn forget(&mut self, task: Pid) {
        if let Some(stops) = &mut self.stops {
            stops.remove(&task);
        }
    }
}
