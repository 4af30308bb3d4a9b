//! The tracer's loop. It runs none of the workload's code, and when it ends, so does every task.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::Pid;
use shutfast_sys::ptrace;
use shutfast_sys::ptrace::{CallAnswer, TraceEvent, TracedCall};
use shutfast_sys::signals::Signals;

use super::filter::FORKS;
use super::tasks::Tasks;
use super::{metadata, targets};

/// Without this bound, a busy workload could keep the tracer from noticing that the host process has gone.
const MAX_EVENTS_BETWEEN_POLLS: usize = 64;

pub(super) struct Tracer {
    pub tasks: Tasks,
    pub writable: Vec<OwnedFd>,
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
            return self.tasks.note_end(task);
        }
        self.tasks.note(task)?;
        match event {
            TraceEvent::Asked => {
                let call = TracedCall::read(task)?;
                let answer = self.answer(&call);
                return call.finish(answer);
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
        targets::answer(call, &self.tasks)
            .or_else(|| metadata::perform(call, &self.writable).map(CallAnswer::Return))
            // A workload's own filter can send any call here.
            .unwrap_or(CallAnswer::Return(Err(Errno::NOSYS)))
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
