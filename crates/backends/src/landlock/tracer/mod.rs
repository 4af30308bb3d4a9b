//! The tracer. It runs none of the workload's code, and when it ends, so does every task.
//!
//! It guards what Landlock does not see: calls that name a process (`targets`), change a file's metadata
//! (`metadata`), watch a file (`watches`) or use a socket's address (`sockets`). It also stands in for the mounts
//! that the sandbox lacks (`paths`). `zones` holds its only decision about files.
//!
//! One rule makes this safe. A call that Landlock does not judge is never let go on after its memory was read,
//! since another thread could change that. The tracer copies the arguments once, and makes the call itself.

mod events;
mod hidden_status;
mod lookup;
mod metadata;
mod native_answers;
mod openat2;
mod own_proc;
pub(super) mod path_calls;
mod paths;
mod pausing;
mod programs;
mod socket_address;
mod socket_names;
mod sockets;
mod split_folders;
mod system_files;
mod targets;
mod tasks;
mod terminals;
mod tracee;
mod view;
mod watches;
mod zones;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::io::Errno;
use rustix::process::Pid;
use shutfast_guest::calls::CallingThread;
use shutfast_sys::ptrace::{self, TraceEvent, TracedCall};

pub(super) use events::Events;
pub(super) use native_answers::MachineAnswers;
use path_calls::PathCall;
pub(super) use paths::Files;
use pausing::HeldTasks;
pub(super) use sockets::Sockets;
pub(super) use tasks::{FORKS, Tasks};
pub(super) use tracee::HAND_OVER_DESCRIPTOR;
use tracee::{Answer, FollowUp, ReplacedCall, Tracee};
pub(super) use view::{SYS, View};
pub(super) use zones::{Zone, ZoneAccess, Zones};

/// Without this bound, a busy workload could keep the tracer from noticing that the host process has gone.
const MAX_EVENTS_BETWEEN_POLLS: usize = 64;

pub(super) struct Tracer {
    events: Events,
    services: Services,
    /// It was opened before the guest became undumpable.
    guest_memory: OwnedFd,
    /// The guest's child that shares its memory, until that starts a program.
    guest_child: Option<Pid>,
    /// A task makes calls by the thousand, so its memory is kept open until another task calls.
    last_reached: Option<Rc<CallingThread<'static>>>,
    replaced: HashMap<Pid, ReplacedCall>,
    held: HeldTasks,
}

/// All that answers calls.
pub(super) struct Services {
    pub tasks: Tasks,
    pub files: Files,
    /// `None` if the sandbox is on the host's network.
    pub sockets: Option<Sockets>,
    pub machine: MachineAnswers,
}

impl Tracer {
    pub fn new(events: Events, services: Services, guest_memory: OwnedFd) -> Self {
        Self {
            events,
            services,
            guest_memory,
            guest_child: None,
            last_reached: None,
            replaced: HashMap::new(),
            held: HeldTasks::default(),
        }
    }

    /// Returns when the guest has ended, or the launcher has hung up or died.
    pub fn watch(&mut self) -> io::Result<()> {
        let mut busy = true;
        loop {
            if !self.events.poll(!busy)? {
                return Ok(());
            }
            for _ in 0..MAX_EVENTS_BETWEEN_POLLS {
                let event = self.events.next_soon()?;
                busy = event.is_some();
                let Some((task, event)) = event else { break };
                if (task, event) == (self.services.tasks.guest, TraceEvent::Ended) {
                    return Ok(());
                }
                match self.handle(task, event) {
                    // It was killed meanwhile, and its end will be reported.
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    handled => handled?,
                }
            }
        }
    }

    fn handle(&mut self, task: Pid, event: TraceEvent) -> io::Result<()> {
        let tasks = &mut self.services.tasks;
        if matches!(event, TraceEvent::Ended | TraceEvent::Executed) {
            self.replaced.remove(&task);
            self.last_reached = None;
            self.guest_child.take_if(|child| *child == task);
        }
        if event == TraceEvent::Ended {
            self.held.forget(task);
            return tasks.note_end(task);
        }
        tasks.note(task)?;
        if task != tasks.guest && self.held.hold(task, event) {
            return Ok(());
        }
        match event {
            TraceEvent::Asked => return self.answer(TracedCall::read(task)?),
            TraceEvent::Returned => {
                if let Some(replaced) = self.replaced.remove(&task) {
                    return self.follow_up(task, replaced);
                }
            }
            TraceEvent::Stopped => return ptrace::leave_stopped(task),
            TraceEvent::Paused(signal) => return ptrace::resume(task, signal),
            TraceEvent::Forked => {
                if let Some(child) = ptrace::other_id(task)? {
                    tasks.note(child)?;
                }
            }
            TraceEvent::Executed => {
                if let Some(former) = ptrace::other_id(task)?
                    && former != task
                {
                    tasks.forget(former);
                    self.replaced.remove(&former);
                }
            }
            TraceEvent::Ended => {}
        }
        ptrace::resume(task, 0)
    }

    fn answer(&mut self, call: TracedCall) -> io::Result<()> {
        let task = call.caller;
        if FORKS.contains(&call.number) && self.services.tasks.admit_fork(task) {
            return self.let_fork(call);
        }
        let tasks = &self.services.tasks;
        let was_about_pausing = self.held.obey(&call, tasks, &mut self.events)?;
        let thread = self.reach(task);
        let mut tracee = Tracee::at_start(call, thread, &mut self.events);
        let answer = match was_about_pausing {
            true => Ok(Answer::Return(Ok(0))),
            false => self.services.answer(&mut tracee),
        };
        finish(tracee, answer, &mut self.replaced)
    }

    fn let_fork(&mut self, call: TracedCall) -> io::Result<()> {
        let guest = self.services.tasks.guest;
        if call.caller != guest
            || call.number != libc::SYS_clone
            || call.int(0) & libc::CLONE_VM == 0
        {
            return ptrace::resume(call.caller, 0);
        }
        // The child must be known before its first call is answered.
        ptrace::resume_until_return(guest)?;
        let event = self.events.wait_for(guest)?;
        self.events.keep(guest, event);
        if event == TraceEvent::Forked {
            self.guest_child = ptrace::other_id(guest)?;
        }
        Ok(())
    }

    fn follow_up(&mut self, task: Pid, replaced: ReplacedCall) -> io::Result<()> {
        let result = ptrace::call_result(task)?;
        let is_denied = [libc::EACCES, libc::EXDEV].contains(&(-result as i32));
        let follow_up = match replaced.follow_up {
            FollowUp::MakeIfDenied(_) if !is_denied => FollowUp::Nothing,
            FollowUp::GivePeerAddress if result < 0 => FollowUp::Nothing,
            follow_up => follow_up,
        };
        let thread = match follow_up {
            FollowUp::Nothing => None,
            _ => self.reach(task),
        };
        let mut tracee = Tracee::at_return(replaced, thread, &mut self.events);
        let answer = match follow_up {
            FollowUp::Nothing => return tracee.finish_with(result).map(drop),
            FollowUp::MakeIfDenied(path_call) => {
                self.services.files.make_denied(&mut tracee, path_call)
            }
            FollowUp::GivePeerAddress => {
                socket_names::give_peer_address(&mut tracee, result as i32)
            }
        };
        finish(tracee, answer, &mut self.replaced)
    }

    /// `None` if the task is undumpable.
    fn reach(&mut self, task: Pid) -> Option<Rc<CallingThread<'static>>> {
        if self
            .last_reached
            .as_ref()
            .is_none_or(|thread| thread.id != task)
        {
            let thread = if task == self.services.tasks.guest || Some(task) == self.guest_child {
                CallingThread::with_memory(task, self.guest_memory.try_clone().ok()?)
            } else {
                CallingThread::reach(task, None)
            };
            self.last_reached = thread.map(Rc::new);
        }
        self.last_reached.clone()
    }

    /// Kills every task and waits until none is left. One that is being born stops before it can run.
    pub fn end_everything(&mut self) -> io::Result<()> {
        let kill = |task| match ptrace::signal(task, None, libc::SIGKILL) {
            Err(Errno::SRCH) => Ok(()),
            sent => sent,
        };
        let tasks = &self.services.tasks;
        tasks.roster.ids().chain([tasks.guest]).try_for_each(kill)?;
        loop {
            let next = match self.events.next()? {
                None => ptrace::next_event(true)?,
                kept => kept,
            };
            match next {
                None => return Ok(()),
                Some((_, TraceEvent::Ended)) => {}
                Some((task, _)) => kill(task)?,
            }
        }
    }
}

/// Lets the task go on, and notes any call that now runs in place of its own.
fn finish(
    tracee: Tracee,
    answer: Result<Answer, Errno>,
    replaced: &mut HashMap<Pid, ReplacedCall>,
) -> io::Result<()> {
    let task = tracee.call.caller;
    let answer = answer.unwrap_or_else(|errno| Answer::Return(Err(errno)));
    if let Some(call) = tracee.finish(answer)? {
        replaced.insert(task, call);
    }
    Ok(())
}

impl Services {
    fn answer(&mut self, tracee: &mut Tracee) -> Result<Answer, Errno> {
        let Files { view, zones, .. } = &self.files;
        let mut call = tracee.call;
        match call.number {
            number if FORKS.contains(&number) => return Err(Errno::AGAIN),
            libc::SYS_inotify_add_watch => return watches::add(tracee, view, zones),
            libc::SYS_ioctl if call.int(1) as u32 == libc::TIOCGPTPEER as u32 => {
                return terminals::open_peer(tracee);
            }
            libc::SYS_openat2 => call = openat2::as_openat(tracee)?,
            _ => {}
        }
        if let Some(path_call) = PathCall::of(call) {
            return self.files.answer(tracee, path_call, &self.tasks);
        }
        self.machine
            .answer(tracee, &self.tasks)
            .or_else(|| targets::answer(&call, &self.tasks).map(Ok))
            .or_else(|| metadata::perform(tracee, view, zones))
            .or_else(|| self.sockets.as_mut()?.answer(tracee, view, zones))
            // A workload's own filter can send any call here.
            .unwrap_or(Err(Errno::NOSYS))
    }
}
