//! The warden's loop. It runs none of the workload's code, and when it ends, so does every task.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::Pid;

use super::tasks::Tasks;
use super::tracee::{self, Answer, Call, Event};
use super::{metadata, targets};
use crate::signals::Signals;
use crate::terminals;

/// So that a busy workload cannot keep the warden from noticing that the launcher has gone.
const EVENTS_BETWEEN_LOOKS: usize = 64;

pub(super) struct Warden {
    pub tasks: Tasks,
    pub writable: Vec<OwnedFd>,
    /// The guest asks here for terminals.
    pub guest_line: UnixStream,
    pub children: Signals,
}

impl Warden {
    /// Returns when the guest has ended, or the launcher has hung up or died.
    pub fn watch(&mut self, channel: &UnixStream) -> io::Result<()> {
        let mut busy = false;
        loop {
            let mut watched = [
                PollFd::new(channel, PollFlags::RDHUP),
                PollFd::new(&self.guest_line, PollFlags::IN),
                PollFd::new(&self.children, PollFlags::IN),
            ];
            let timeout = busy.then(Timespec::default);
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout.as_ref()))?;
            let [hung_up, asked, signalled] = watched.map(|each| !each.revents().is_empty());
            if hung_up || (asked && !terminals::supply(&self.guest_line)?) {
                return Ok(());
            }
            if signalled {
                self.children.wait()?;
            }
            for _ in 0..EVENTS_BETWEEN_LOOKS {
                let event = tracee::next_event(false)?;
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

    fn handle(&mut self, task: Pid, event: Event) -> io::Result<()> {
        if let Event::Ended = event {
            return self.tasks.note_end(task);
        }
        self.tasks.note(task)?;
        match event {
            Event::Asked => {
                let call = Call::read(task)?;
                let answer = self.answer(&call);
                return call.finish(answer);
            }
            Event::Stopped => return tracee::leave_stopped(task),
            Event::Paused(signal) => return tracee::resume(task, signal),
            Event::Forked => {
                tracee::other_id(task)?.map_or(Ok(()), |child| self.tasks.note(child))?
            }
            Event::Executed => {
                tracee::other_id(task)?
                    .filter(|id| *id != task)
                    .inspect(|id| self.tasks.forget(*id));
            }
            Event::Ended => {}
        }
        tracee::resume(task, 0)
    }

    fn answer(&mut self, call: &Call) -> Answer {
        if crate::seccomp::FORKS.contains(&call.number) {
            let admitted = self.tasks.admit_fork(call.caller);
            return if admitted {
                Answer::Proceed
            } else {
                Answer::Return(Err(Errno::AGAIN))
            };
        }
        targets::answer(call, &self.tasks)
            .or_else(|| metadata::perform(call, &self.writable).map(Answer::Return))
            // A workload's own filter can send any call here.
            .unwrap_or(Answer::Return(Err(Errno::NOSYS)))
    }

    /// Kills every task and waits until none is left. One that is being born stops before it can run.
    pub fn end_everything(&self) -> io::Result<()> {
        let kill = |task| match tracee::signal(task, None, libc::SIGKILL) {
            Err(Errno::SRCH) => Ok(()),
            sent => sent,
        };
        self.tasks
            .roster
            .ids()
            .chain([self.tasks.guest])
            .try_for_each(kill)?;
        while let Some((task, event)) = tracee::next_event(true)? {
            if !matches!(event, Event::Ended) {
                kill(task)?;
            }
        }
        Ok(())
    }
}
