//! `ptrace`, as far as the tracer and a pause use it.
//!
//! A seccomp listener would do for single calls, but a signal makes a call that waits on one fail with
//! EINTR, which shells do not expect of `fork`. And only a tracer's death takes every tracee with it.

use std::ffi::{c_int, c_long};
use std::io;

use rustix::io::Errno;
use rustix::process::Pid;

use crate::registers::ptrace;
use crate::result::{check, errno_of};

const CONTINUE: c_long = 7;
const CONTINUE_TO_RETURN: c_long = 24;
const GET_EVENT_MESSAGE: c_long = 0x4201;
const SEIZE: c_long = 0x4206;
const INTERRUPT: c_long = 0x4207;
const LISTEN: c_long = 0x4208;
const GET_SIGNAL_MASK: c_long = 0x420A;
const SET_SIGNAL_MASK: c_long = 0x420B;
const GET_SYSCALL_INFO: c_long = 0x420E;
const AT_RETURN: u64 = 2;
const AT_SECCOMP_STOP: u64 = 3;

/// A system call that waits for the tracer's answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TracedCall {
    pub caller: Pid,
    pub number: i64,
    pub arguments: [u64; 6],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TraceEvent {
    Ended,
    /// The filter has passed a call of the task to the tracer.
    Asked,
    /// A call has ended, after [`resume_until_return`].
    Returned,
    Forked,
    Executed,
    /// The task was stopped by job control.
    Stopped,
    /// The task is to be resumed with this signal, or with none if it is 0.
    Paused(c_int),
}

/// Traces `task` and all that descend from it, and has the kernel kill them when this process ends.
pub fn seize(task: Pid) -> io::Result<()> {
    // A thread that calls exec takes over its leader's id. It must stop there, or an answer meant for
    // the dead leader could release a later call that was never read.
    let options = libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_EXITKILL
        | libc::PTRACE_O_TRACESYSGOOD
        | libc::PTRACE_O_TRACESECCOMP
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACECLONE;
    // SAFETY: the request takes a number.
    unsafe { ptrace(SEIZE, task, 0, options as usize) }.map(drop)
}

/// Traces `task` and makes it stop before it next leaves the kernel, with any child that it is making. It goes on
/// when this process ends, which must not wait for it.
pub fn seize_and_stop(task: Pid) -> io::Result<()> {
    let options = libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACECLONE;
    // SAFETY: the request takes a number.
    unsafe { ptrace(SEIZE, task, 0, options as usize) }?;
    interrupt(task)
}

/// What has happened to a task. `None` if nothing has and `wait` is false, or if no task is left.
pub fn next_event(wait: bool) -> io::Result<Option<(Pid, TraceEvent)>> {
    let flags = libc::__WALL | if wait { 0 } else { libc::WNOHANG };
    let mut status = 0;
    // SAFETY: the call only fills `status`.
    let task = match check(unsafe { libc::waitpid(-1, &mut status, flags) }) {
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(None),
        task => Pid::from_raw(task? as i32),
    };
    let event = match (status >> 16, libc::WSTOPSIG(status)) {
        _ if !libc::WIFSTOPPED(status) => TraceEvent::Ended,
        (libc::PTRACE_EVENT_SECCOMP, _) => TraceEvent::Asked,
        (libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE, _) => {
            TraceEvent::Forked
        }
        (libc::PTRACE_EVENT_EXEC, _) => TraceEvent::Executed,
        (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => TraceEvent::Stopped,
        (0, signal) if signal == libc::SIGTRAP | 0x80 => TraceEvent::Returned,
        (0, signal) => TraceEvent::Paused(signal),
        _ => TraceEvent::Paused(0),
    };
    Ok(task.map(|task| (task, event)))
}

/// Whether we trace `task` or are its parent. If so, its id stays its own until we wait for it.
pub fn is_ours(task: Pid) -> bool {
    let peek = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: all zeroes is a valid `siginfo_t`, which the call only fills.
    unsafe {
        libc::waitid(
            libc::P_PID,
            task.as_raw_pid() as u32,
            &mut std::mem::zeroed(),
            peek,
        ) == 0
    }
}

/// Whether `task` is a thread of `process`.
pub fn is_thread_of(process: Pid, task: Pid) -> bool {
    // SAFETY: the call takes numbers, and signal 0 is not sent.
    unsafe { libc::syscall(libc::SYS_tgkill, process.as_raw_pid(), task.as_raw_pid(), 0) == 0 }
}

/// Sends a signal, but only to a process of which [`is_ours`] holds.
pub fn signal(process: Pid, thread: Option<Pid>, signal: c_int) -> Result<(), Errno> {
    if !is_ours(process) {
        return Err(Errno::SRCH);
    }
    // SAFETY: both calls take numbers.
    let sent = check(unsafe {
        match thread {
            Some(thread) => libc::syscall(
                libc::SYS_tgkill,
                process.as_raw_pid(),
                thread.as_raw_pid(),
                signal,
            ),
            None => libc::syscall(libc::SYS_kill, process.as_raw_pid(), signal),
        }
    });
    sent.map(drop).map_err(|error| errno_of(&error))
}

/// Lets a stopped task go on, with `signal` unless that is 0.
pub fn resume(task: Pid, signal: c_int) -> io::Result<()> {
    // SAFETY: the request takes a number.
    unsafe { ptrace(CONTINUE, task, 0, signal as usize) }.map(drop)
}

/// Makes a task stop again soon. The event is [`TraceEvent::Stopped`] if job control has stopped its process.
pub fn interrupt(task: Pid) -> io::Result<()> {
    // SAFETY: the request takes nothing.
    unsafe { ptrace(INTERRUPT, task, 0, 0) }.map(drop)
}

/// Leaves it stopped until it is sent SIGCONT, as if it were not traced.
pub fn leave_stopped(task: Pid) -> io::Result<()> {
    // SAFETY: the request takes nothing.
    unsafe { ptrace(LISTEN, task, 0, 0) }.map(drop)
}

/// The new task after [`TraceEvent::Forked`], and the former id after [`TraceEvent::Executed`].
pub fn other_id(task: Pid) -> io::Result<Option<Pid>> {
    let mut id = 0u64;
    // SAFETY: the request fills one word.
    unsafe { ptrace(GET_EVENT_MESSAGE, task, 0, &raw mut id as usize) }?;
    Ok(Pid::from_raw((id as i32).max(0)))
}

/// Lets a task that is stopped at the start of a call go on, as far as [`TraceEvent::Returned`].
pub fn resume_until_return(task: Pid) -> io::Result<()> {
    // SAFETY: the request takes a number.
    unsafe { ptrace(CONTINUE_TO_RETURN, task, 0, 0) }.map(drop)
}

/// Sets which signals a stopped task blocks, and returns those that it blocked before.
pub fn swap_signal_mask(task: Pid, mask: u64) -> io::Result<u64> {
    let mut former = 0u64;
    // SAFETY: the first request fills one word, and the second reads one.
    unsafe {
        ptrace(
            GET_SIGNAL_MASK,
            task,
            size_of::<u64>(),
            &raw mut former as usize,
        )?;
        ptrace(
            SET_SIGNAL_MASK,
            task,
            size_of::<u64>(),
            &raw const mask as usize,
        )?;
    }
    Ok(former)
}

/// The words of `struct ptrace_syscall_info` that depend on the kind of stop. Gives ESRCH for another kind,
/// which means that the task has been killed since.
fn call_details(task: Pid, expected_kind: u64) -> io::Result<[u64; 8]> {
    let mut info = [0u64; 11];
    // SAFETY: the request fills no more than the size that it is given.
    unsafe {
        ptrace(
            GET_SYSCALL_INFO,
            task,
            size_of_val(&info),
            info.as_mut_ptr() as usize,
        )
    }?;
    let [kind, _, _, details @ ..] = info;
    if kind & 0xFF != expected_kind {
        return Err(Errno::SRCH.into());
    }
    Ok(details)
}

/// What a call gave, after [`TraceEvent::Returned`]. An error is its number, negated.
pub fn call_result(task: Pid) -> io::Result<i64> {
    Ok(call_details(task, AT_RETURN)?[0] as i64)
}

impl TracedCall {
    /// Reads the call after [`TraceEvent::Asked`].
    pub fn read(caller: Pid) -> io::Result<Self> {
        let [number, arguments @ .., _] = call_details(caller, AT_SECCOMP_STOP)?;
        Ok(Self {
            caller,
            number: number as i64,
            arguments,
        })
    }

    /// An argument that the kernel takes as an `int`.
    pub fn int(&self, index: usize) -> i32 {
        self.arguments[index] as i32
    }
}
