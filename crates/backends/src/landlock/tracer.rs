//! The tracer's loop. It runs none of the workload's code, and when it ends, so does every task.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::Pid;
use shutfast_guest::calls::{self, CallingThread};
use shutfast_sys::ptrace;
use shutfast_sys::ptrace::{CallAnswer, TraceEvent, TracedCall};
use shutfast_sys::signals::Signals;

use super::filter::FORKS;
use super::tasks::Tasks;
use super::{metadata, openat2, targets};

/// Without this bound, a busy workload could keep the tracer from noticing that the host process has gone.
const MAX_EVENTS_BETWEEN_POLLS: usize = 64;

pub(super) struct Tracer {
    pub tasks: Tasks,
    pub writable: Vec<OwnedFd>,
    /// The bytes of memory that `sysinfo` reports, if not the host's.
    pub memory: Option<u64>,
    /// The CPU limit is the affinity mask, which the tracer shares.
    pub is_pinned: bool,
    /// The call that each task made, while another runs in its place.
    pub replaced: HashMap<Pid, TracedCall>,
    /// The guest asks here for terminals.
    pub guest_socket: UnixStream,
    pub children: Signals,
}

impl Tracer {
    /// Returns when the guest has ended, or the launcher has hung up or died.
    pub fn watch(&mut self, channel: &UnixStream) -> io::Result<()> {
        let mut busy = false;
        loop {
            let mut watched = [
                PollFd::new(channel, PollFlags::RDHUP),
                PollFd::new(&self.guest_socket, PollFlags::IN),
                PollFd::new(&self.children, PollFlags::IN),
            ];
            let timeout = busy.then(Timespec::default);
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout.as_ref()))?;
            let [hung_up, asked, signalled] = watched.map(|each| !each.revents().is_empty());
            if hung_up || (asked && !shutfast_guest::supply_terminal(&self.guest_socket)?) {
                return Ok(());
            }
            if signalled {
                self.children.wait()?;
            }
            for _ in 0..MAX_EVENTS_BETWEEN_POLLS {
                let event = ptrace::next_event(false)?;
                busy = event.is_some();
                let Some((task, event)) = event else { break };
                match self.handle(task, event) {
                    // It was killed meanwhile, and its end will be reported.
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    handled => handled?,
                }
            }
        }
    }

    fn handle(&mut self, task: Pid, event: TraceEvent) -> io::Result<()> {
        if let TraceEvent::Ended = event {
            self.replaced.remove(&task);
            return self.tasks.note_end(task);
        }
        self.tasks.note(task)?;
        match event {
            TraceEvent::Asked => {
                let call = TracedCall::read(task)?;
                let answer = self.answer(&call);
                let is_replaced = matches!(answer, CallAnswer::Replace(..));
                call.finish(answer)?;
                if is_replaced {
                    self.replaced.insert(task, call);
                }
                return Ok(());
            }
            TraceEvent::Returned => {
                if let Some(call) = self.replaced.remove(&task) {
                    call.restore()?;
                }
            }
            TraceEvent::Stopped => return ptrace::leave_stopped(task),
            TraceEvent::Paused(signal) => return ptrace::resume(task, signal),
            TraceEvent::Forked => {
                if let Some(child) = ptrace::other_id(task)? {
                    self.tasks.note(child)?;
                }
            }
            TraceEvent::Executed => {
                if let Some(former) = ptrace::other_id(task)?
                    && former != task
                {
                    self.tasks.forget(former);
                }
            }
            TraceEvent::Ended => {}
        }
        ptrace::resume(task, 0)
    }

    fn answer(&mut self, call: &TracedCall) -> CallAnswer {
        if FORKS.contains(&call.number) {
            let admitted = self.tasks.admit_fork(call.caller);
            return if admitted {
                CallAnswer::Proceed
            } else {
                CallAnswer::Return(Err(Errno::AGAIN))
            };
        }
        self.answer_from_memory(call)
            .or_else(|| targets::answer(call, &self.tasks))
            .or_else(|| metadata::perform(call, &self.writable).map(CallAnswer::Return))
            // A workload's own filter can send any call here.
            .unwrap_or(CallAnswer::Return(Err(Errno::NOSYS)))
    }

    /// Answers the calls that the guest answers under `native`. Returns `None` for any other.
    fn answer_from_memory(&self, call: &TracedCall) -> Option<CallAnswer> {
        let arguments = call.arguments;
        let caller = || CallingThread::reach(call.caller, None);
        let result = match call.number {
            libc::SYS_openat2 => {
                let caller = caller().ok_or(Errno::NOSYS);
                match caller.and_then(|caller| openat2::answer(call, &caller)) {
                    Ok(replacement) => return Some(replacement),
                    Err(errno) => Err(errno),
                }
            }
            libc::SYS_sysinfo => match caller().zip(self.memory) {
                Some((caller, memory)) => calls::fill_sysinfo(&caller, arguments[0], memory),
                None => return Some(CallAnswer::Proceed),
            },
            libc::SYS_setsockopt => {
                caller().map_or(Ok(()), |caller| calls::set_buffer_size(&caller, arguments))
            }
            libc::SYS_sched_setaffinity if self.is_pinned => {
                let named = Pid::from_raw(call.int(0).max(0));
                let is_workload = named.is_none_or(|task| self.tasks.holds(task));
                match caller().filter(|_| is_workload) {
                    Some(caller) => calls::set_affinity(&caller, arguments),
                    None => Err(Errno::PERM),
                }
            }
            _ => return None,
        };
        Some(CallAnswer::Return(result))
    }

    /// Kills every task and waits until none is left. One that is being born stops before it can run.
    pub fn end_everything(&self) -> io::Result<()> {
        let kill = |task| match ptrace::signal(task, None, libc::SIGKILL) {
            Err(Errno::SRCH) => Ok(()),
            sent => sent,
        };
        self.tasks
            .roster
            .ids()
            .chain([self.tasks.guest])
            .try_for_each(kill)?;
        while let Some((task, event)) = ptrace::next_event(true)? {
            if !matches!(event, TraceEvent::Ended) {
                kill(task)?;
            }
        }
        Ok(())
    }
}
