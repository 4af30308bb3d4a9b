//! `ptrace`, as far as the tracer uses it.
//!
//! A seccomp listener would do for single calls, but a signal makes a call that waits on one fail with
//! EINTR, which shells do not expect of `fork`. And only a tracer's death takes every tracee with it.

use std::ffi::{c_int, c_long};
use std::io;

use rustix::io::Errno;
use rustix::process::Pid;

use crate::registers::{ptrace, set_arguments, set_number, set_result};
use crate::result::{check, errno_of};

const CONTINUE: c_long = 7;
const CONTINUE_TO_RETURN: c_long = 24;
const GET_EVENT_MESSAGE: c_long = 0x4201;
const SEIZE: c_long = 0x4206;
const LISTEN: c_long = 0x4208;
const GET_SYSCALL_INFO: c_long = 0x420E;
const AT_SECCOMP_STOP: u64 = 3;

/// A system call that waits for the tracer's answer.
pub struct TracedCall {
    pub caller: Pid,
    pub number: i64,
    pub arguments: [u64; 6],
}

pub enum CallAnswer {
    /// The call is made. This is only ever decided from registers, which the caller cannot change while it is stopped.
    Proceed,
    /// The call is not made, and returns this.
    Return(Result<(), Errno>),
    /// This call is made instead, with these as its second to fourth arguments. The filter judges it afresh.
    /// [`TraceEvent::Returned`] follows, and needs [`TracedCall::restore`].
    Replace(i64, [u64; 3]),
}

pub enum TraceEvent {
    Ended,
    /// The filter has passed a call of the task to the tracer.
    Asked,
    /// A call that was replaced has ended.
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

impl TracedCall {
    /// Reads the call after [`TraceEvent::Asked`]. Gives ESRCH if the caller has been killed since.
    pub fn read(caller: Pid) -> io::Result<Self> {
        // `struct ptrace_syscall_info`: the kind of stop in the first byte, the number in the fourth word.
        let mut info = [0u64; 11];
        // SAFETY: the request fills no more than the size that it is given.
        unsafe {
            ptrace(
                GET_SYSCALL_INFO,
                caller,
                size_of_val(&info),
                info.as_mut_ptr() as usize,
            )
        }?;
        let [kind, _, _, number, arguments @ .., _] = info;
        if kind & 0xFF != AT_SECCOMP_STOP {
            return Err(Errno::SRCH.into());
        }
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

    /// Answers the call, and lets its caller go on.
    pub fn finish(&self, answer: CallAnswer) -> io::Result<()> {
        match answer {
            CallAnswer::Proceed => {}
            CallAnswer::Return(result) => {
                let result = result.map_or_else(|errno| -i64::from(errno.raw_os_error()), |()| 0);
                set_number(self.caller, -1)?;
                set_result(self.caller, result)?;
            }
            CallAnswer::Replace(number, arguments) => {
                set_number(self.caller, number)?;
                set_arguments(self.caller, arguments)?;
                // SAFETY: the request takes a number.
                return unsafe { ptrace(CONTINUE_TO_RETURN, self.caller, 0, 0) }.map(drop);
            }
        }
        resume(self.caller, 0)
    }

    /// Puts back the registers that a replacement changed. Programs rely on them, and so does a restart.
    pub fn restore(&self) -> io::Result<()> {
        let [_, second, third, fourth, ..] = self.arguments;
        set_number(self.caller, self.number)?;
        set_arguments(self.caller, [second, third, fourth])
    }
}
