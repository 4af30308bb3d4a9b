//! The calls that the guest answers under `native`, which concern the machine's size and the sandbox's limits.

use rustix::io::{Errno, Result};
use rustix::process::Pid;
use shutfast_guest::calls;

use super::tasks::Tasks;
use super::tracee::{Answer, Tracee};

pub(crate) struct MachineAnswers {
    /// The bytes of memory that `sysinfo` reports, if not the host's.
    pub memory: Option<u64>,
    /// The CPU limit is the affinity mask, which the tracer shares.
    pub is_pinned: bool,
}

impl MachineAnswers {
    /// `None` if the call is of another kind.
    pub(super) fn answer(&self, tracee: &Tracee, tasks: &Tasks) -> Option<Result<Answer>> {
        let call = &tracee.call;
        let result = match (call.number, tracee.thread()) {
            (libc::SYS_sysinfo, thread) => match thread.ok().zip(self.memory) {
                Some((thread, memory)) => calls::fill_sysinfo(thread, call.arguments[0], memory),
                None => return Some(Ok(Answer::Proceed)),
            },
            (libc::SYS_setsockopt, Ok(thread)) => calls::set_buffer_size(thread, call.arguments),
            (libc::SYS_setsockopt, Err(_)) => Ok(()),
            (libc::SYS_sched_setaffinity, thread) if self.is_pinned => {
                let named = Pid::from_raw(call.int(0).max(0));
                match named.is_none_or(|task| tasks.holds(task)) {
                    true => thread.and_then(|thread| calls::set_affinity(thread, call.arguments)),
                    false => Err(Errno::PERM),
                }
            }
            _ => return None,
        };
        Some(result.map(|()| Answer::Return(Ok(0))))
    }
}
