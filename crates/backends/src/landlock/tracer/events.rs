//! What happens to the traced tasks, in order. The tracer can wait for one task and keep the others' events.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::Pid;
use shutfast_sys::ptrace::{self, TraceEvent};
use shutfast_sys::seccomp::NotifiedCall;
use shutfast_sys::signals::Signals;

/// A task that makes one call mostly makes the next within this time, and to wake the tracer would take half as long.
const SPIN_TIME: Duration = Duration::from_micros(60);
/// After this many spins in vain, the tasks probably need the tracer's CPU, or have stopped making calls.
const MAX_FAILED_SPINS: u32 = 6;
/// It then spins only once in this many waits, to learn whether that has changed.
const WAITS_BETWEEN_TRIALS: u32 = 16;

pub(crate) struct Events {
    /// Readable when a task may have an event.
    children: Signals,
    /// The filter's listener. It is the only way to put a descriptor in another process.
    listener: Rc<OwnedFd>,
    /// The host hangs up here to end the sandbox. No wait may outlast that.
    channel: UnixStream,
    kept: VecDeque<(Pid, TraceEvent)>,
    /// The waits since a spin last found an event.
    waits_in_vain: u32,
}

impl Events {
    pub fn new(children: Signals, listener: OwnedFd, channel: UnixStream) -> Self {
        Self {
            children,
            channel,
            listener: Rc::new(listener),
            kept: VecDeque::new(),
            waits_in_vain: 0,
        }
    }

    /// The next event of any task, without waiting.
    pub fn next(&mut self) -> io::Result<Option<(Pid, TraceEvent)>> {
        match self.kept.pop_front() {
            None => ptrace::next_event(false),
            kept => Ok(kept),
        }
    }

    /// The next event of any task, if there is one now or in a moment.
    pub fn next_soon(&mut self) -> io::Result<Option<(Pid, TraceEvent)>> {
        if let Some(event) = self.next()? {
            return Ok(Some(event));
        }
        self.waits_in_vain = self.waits_in_vain.wrapping_add(1);
        if self.waits_in_vain > MAX_FAILED_SPINS
            && !self.waits_in_vain.is_multiple_of(WAITS_BETWEEN_TRIALS)
        {
            return Ok(None);
        }
        let started = Instant::now();
        while started.elapsed() < SPIN_TIME {
            if let Some(event) = self.next()? {
                self.waits_in_vain = 0;
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    /// Waits until a task may have an event, or else only looks. Returns false if the host has hung up.
    pub fn poll(&mut self, wait: bool) -> io::Result<bool> {
        Ok(self.poll_with_listener(wait, false)?.is_some())
    }

    /// `None` if the host has hung up, and otherwise whether the listener has a call.
    fn poll_with_listener(&mut self, wait: bool, listens: bool) -> io::Result<Option<bool>> {
        let mut watched = [
            PollFd::new(&self.channel, PollFlags::RDHUP),
            PollFd::new(&self.children, PollFlags::IN),
            PollFd::new(&self.listener, PollFlags::IN),
        ];
        let count = 2 + usize::from(listens);
        let timeout = (!wait).then(Timespec::default);
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched[..count], timeout.as_ref()))?;
        let [channel, children, listener] = watched.map(|each| each.revents());
        if !channel.is_empty() {
            return Ok(None);
        }
        if !children.is_empty() {
            self.children.wait()?;
        }
        Ok(Some(listener.contains(PollFlags::IN)))
    }

    /// Keeps the events that have happened, and returns whether one is this task's.
    fn collect(&mut self, task: Pid) -> io::Result<bool> {
        while !self.kept.iter().any(|(other, _)| *other == task) {
            let Some((other, event)) = ptrace::next_event(false)? else {
                return Ok(false);
            };
            self.keep(other, event);
        }
        Ok(true)
    }

    /// Keeps an event for [`Self::next`].
    pub fn keep(&mut self, task: Pid, event: TraceEvent) {
        // The task's earlier stop is over. To resume it for that one would release a call that was never read.
        self.kept
            .retain(|(other, earlier)| *other != task || *earlier == TraceEvent::Ended);
        // An id is free once its task has ended, so that is learnt first.
        match event {
            TraceEvent::Ended => self.kept.push_front((task, event)),
            _ => self.kept.push_back((task, event)),
        }
    }

    /// Keeps an event from long ago, unless a later one of the task is kept already.
    pub fn keep_unless_outdated(&mut self, task: Pid, event: TraceEvent) {
        if !self.kept.iter().any(|(other, _)| *other == task) {
            self.keep(task, event);
        }
    }

    /// Waits for a task that has just been resumed. A thread group's leader reports its end only after the
    /// other threads have been waited for, so this waits for all tasks.
    pub fn wait_for(&mut self, task: Pid) -> io::Result<TraceEvent> {
        while !self.collect(task)? {
            if !self.poll(true)? {
                return Err(Errno::SRCH.into());
            }
        }
        let at = self.kept.iter().position(|(other, _)| *other == task);
        let (_, event) = at.and_then(|at| self.kept.remove(at)).ok_or(Errno::SRCH)?;
        Ok(event)
    }

    /// Answers the call that a task has been made to send to the listener, with a copy of `file`.
    /// It returns early if the task has an event instead.
    pub fn hand_over(
        &mut self,
        task: Pid,
        file: BorrowedFd,
        close_on_exec: bool,
    ) -> io::Result<()> {
        while !self.collect(task)? {
            let is_asked = self.poll_with_listener(true, true)?.ok_or(Errno::SRCH)?;
            if !is_asked {
                continue;
            }
            match self.answer_listener(task, file, close_on_exec) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                // The caller was stopped or killed.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns whether the caller was `task`. Any workload can make the same call by itself.
    fn answer_listener(
        &self,
        task: Pid,
        file: BorrowedFd,
        close_on_exec: bool,
    ) -> io::Result<bool> {
        let call = NotifiedCall::receive(&self.listener)?;
        if call.caller != task {
            call.return_error(libc::EBADF)?;
            return Ok(false);
        }
        if let Err(error) = call.return_file(file, close_on_exec) {
            call.return_error(error.raw_os_error().unwrap_or(libc::EMFILE))?;
        }
        Ok(true)
    }
}
