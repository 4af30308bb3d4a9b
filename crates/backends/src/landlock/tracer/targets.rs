//! Calls that name a process. The kernel asks only for the same uid, which the workload may share with
//! the guest, the tracer and the caller's own programs.

use libc::*;
use rustix::io::Errno;
use rustix::process::Pid;
use shutfast_sys::ptrace;
use shutfast_sys::ptrace::TracedCall;

use super::tasks::{Tasks, is_our_zombie, relative};
use super::tracee::Answer;

/// `None` if the call is of another kind.
#[allow(non_upper_case_globals)]
pub(super) fn answer(call: &TracedCall, tasks: &Tasks) -> Option<Answer> {
    let task = |index| Pid::from_raw(call.int(index).max(0));
    // These ids cannot come to mean another process while the caller lives.
    let is_caller = |index| {
        task(index)
            .is_some_and(|named| named == call.caller || ptrace::is_thread_of(named, call.caller))
    };
    let is_workload = |index| task(index).is_some_and(|named| tasks.holds(named));
    let only_if = |allowed| {
        if allowed {
            Answer::Proceed
        } else {
            Answer::Return(Err(Errno::PERM))
        }
    };
    let sent = |result: Result<(), Errno>| Answer::Return(result.map(|()| 0));
    Some(match call.number {
        SYS_kill | SYS_tkill | SYS_tgkill if is_caller(0) => Answer::Proceed,
        // Any other id could be reused before the call went on, so the tracer sends the signal itself.
        SYS_kill if call.int(0) < 0 => sent(signal_many(call, tasks)),
        SYS_kill => sent(signal(tasks, task(0), None, call.int(1))),
        SYS_tkill => {
            let process = task(0)
                .filter(|_| is_workload(0))
                .and_then(|thread| relative(thread, "Tgid:"));
            sent(signal(tasks, process, task(0), call.int(1)))
        }
        SYS_tgkill => sent(signal(tasks, task(1).and(task(0)), task(1), call.int(2))),
        SYS_rt_sigqueueinfo | SYS_rt_tgsigqueueinfo => only_if(is_caller(0)),
        // F_SETOWN, which chooses who gets SIGIO.
        SYS_fcntl => only_if(is_caller(2)),
        // The guest names only its own child.
        SYS_prlimit64 => only_if(is_caller(0) || (call.caller == tasks.guest && is_workload(0))),
        SYS_sched_setaffinity | SYS_sched_setattr | SYS_sched_setparam | SYS_sched_setscheduler => {
            only_if(is_workload(0))
        }
        SYS_setpriority | SYS_ioprio_set => only_if(is_workload(1)),
        _ => return None,
    })
}

fn signal(
    tasks: &Tasks,
    process: Option<Pid>,
    thread: Option<Pid>,
    number: i32,
) -> Result<(), Errno> {
    match process {
        Some(process) if tasks.roster.has(process) => ptrace::signal(process, thread, number),
        Some(process) if is_our_zombie(process) => Ok(()),
        _ => Err(Errno::SRCH),
    }
}

/// A process group or, for -1, all but the caller: in either case only what is in the sandbox.
fn signal_many(call: &TracedCall, tasks: &Tasks) -> Result<(), Errno> {
    let is_meant = |process: &Pid| match call.int(0) {
        -1 => !ptrace::is_thread_of(*process, call.caller),
        group => {
            rustix::process::getpgid(Some(*process)).is_ok_and(|found| -found.as_raw_pid() == group)
        }
    };
    let sent = tasks
        .roster
        .ids()
        .filter(is_meant)
        .map(|process| ptrace::signal(process, None, call.int(1)));
    sent.reduce(Result::or).unwrap_or(Err(Errno::SRCH))
}
