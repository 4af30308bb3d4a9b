//! The guest's loop.

use std::collections::BTreeMap;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, Signal};
use shutfast_meter::{MemoryKills, write_counter};
use shutfast_protocol::wire::Decoder;
use shutfast_protocol::{
    EVERY_PROCESS, Ending, Exceeded, ExitStatus, FileOp, GuestMessage, HostMessage,
    MAX_ORDER_BYTES, ProcessId, Program, Start, Stream, Streams, Task, TunnelFrame, TunnelId, wire,
};
use shutfast_sys::exec;
use shutfast_sys::signals::Signals;

use crate::context::GuestContext;
use crate::family::Families;
use crate::interpreter::Interpreter;
use crate::job::{Job, disk_is_full};
use crate::memfd::MemfdRequests;
use crate::pace::REST;
use crate::setting::Setting;
use crate::terminals::Terminals;
use crate::warm::Spare;
use crate::{Tunnels, files, start, streams};

/// How often to look for survivors of a job that is being killed, or for gathered output.
const SOON: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: REST.subsec_nanos() as _,
};
/// How soon a run is ended after the container's memory limit has killed one of its processes.
const MEMORY_PAUSE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

struct Guest {
    channel: OwnedFd,
    /// Where the channel is two pipes.
    way_back: Option<OwnedFd>,
    memory_kills: Option<MemoryKills>,
    orders: Decoder,
    unsent: Vec<u8>,
    jobs: BTreeMap<ProcessId, Job>,
    families: Families,
    terminals: Terminals,
    interpreter: Option<Interpreter>,
    /// It ended between cells, and the next cell is to say so.
    interpreter_lost: bool,
    memfd_requests: Vec<MemfdRequests>,
    spare: Spare,
    proxy_listener: Option<TcpListener>,
    tunnels: Tunnels,
    last_tunnel: TunnelId,
    through_shell: bool,
    /// The job that the sandbox was for has ended.
    spent: bool,
}

/// Obeys the host until it closes the channel, and then ends every workload.
pub fn serve(channel: UnixStream, context: GuestContext) -> i32 {
    serve_on(channel.into(), None, context)
}

pub fn serve_on(channel: OwnedFd, way_back: Option<OwnedFd>, context: GuestContext) -> i32 {
    let mut guest = Guest {
        channel,
        way_back,
        memory_kills: context.memory_kills,
        orders: Decoder::new(MAX_ORDER_BYTES),
        unsent: Vec::new(),
        jobs: BTreeMap::new(),
        families: Families::new(context.processes),
        terminals: context.terminals,
        memfd_requests: context.memfd_requests,
        spare: Spare::new(context.warm_child),
        proxy_listener: context.proxy_listener,
        tunnels: Tunnels::default(),
        last_tunnel: 0,
        through_shell: context.own_binary_exposed,
        spent: false,
        interpreter: None,
        interpreter_lost: false,
    };
    let served = guest.run();
    i32::from(guest.end_everything().and(served).is_err())
}

impl Guest {
    fn run(&mut self) -> io::Result<()> {
        let children = Signals::catch(&[Signal::CHILD])?;
        self.way_back
            .iter()
            .chain([&self.channel])
            .try_for_each(|end| rustix::io::ioctl_fionbio(end, true))?;
        self.proxy_listener
            .iter()
            .try_for_each(|door| door.set_nonblocking(true))?;
        loop {
            let mut ready = self.wait(&children)?.into_iter();
            let [ordered, got_sigchld] =
                [(); 2].map(|()| ready.next().is_some_and(|events| !events.is_empty()));
            if ordered && !self.take_orders()? {
                return Ok(());
            }
            if got_sigchld {
                children.wait()?;
                self.reap()?;
            }
            for (requests, events) in std::mem::take(&mut self.memfd_requests)
                .into_iter()
                .zip(ready)
            {
                if events.contains(PollFlags::IN) {
                    requests.answer()?;
                }
                // No process has that filter any more.
                self.memfd_requests
                    .extend((!events.contains(PollFlags::HUP)).then_some(requests));
            }
            // Before any job's end is told, which it may explain.
            if self
                .memory_kills
                .as_mut()
                .map(MemoryKills::any_new)
                .transpose()?
                == Some(true)
            {
                wire::encode(
                    &(EVERY_PROCESS, GuestMessage::Exceeded(Exceeded::Memory)),
                    &mut self.unsent,
                );
            }
            self.advance_tunnels()?;
            self.advance_jobs()?;
            self.send()?;
            if self.spent && self.unsent.is_empty() {
                return Ok(());
            }
        }
    }

    /// What is waiting on the channel, of children's ends, and on each source of memfd requests.
    fn wait(&self, children: &Signals) -> io::Result<Vec<PollFlags>> {
        let mut watched = vec![
            PollFd::new(&self.channel, PollFlags::IN),
            PollFd::new(children, PollFlags::IN),
        ];
        watched.extend(
            self.memfd_requests
                .iter()
                .map(|requests| PollFd::new(requests, PollFlags::IN)),
        );
        let (own, now) = (watched.len(), Instant::now());
        watched
            .extend((!self.unsent.is_empty()).then(|| PollFd::new(self.outlet(), PollFlags::OUT)));
        let interests = self.jobs.values().flat_map(|job| job.interests(now));
        let interests = interests.chain(self.interpreter.as_ref().and_then(Interpreter::interest));
        let door = self
            .proxy_listener
            .iter()
            .filter(|_| self.tunnels.has_room());
        let interests = interests
            .chain(self.tunnels.interests())
            .chain(door.map(|door| (door.as_fd(), PollFlags::IN)));
        watched.extend(interests.map(|(pipe, flags)| PollFd::from_borrowed_fd(pipe, flags)));
        let timeout = self
            .jobs
            .values()
            .any(|job| job.is_impatient(now))
            .then_some(&SOON);
        let timeout = timeout
            .or((self.memory_kills.is_some() && !self.jobs.is_empty()).then_some(&MEMORY_PAUSE));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout))?;
        Ok(watched[..own].iter().map(PollFd::revents).collect())
    }

    fn outlet(&self) -> &OwnedFd {
        self.way_back.as_ref().unwrap_or(&self.channel)
    }

    /// False once the host has gone.
    fn take_orders(&mut self) -> io::Result<bool> {
        if !self.orders.fill(self.channel.as_fd())? {
            return Ok(false);
        }
        while let Some((id, order)) = self.orders.next_frame::<(ProcessId, HostMessage)>()? {
            match (order, self.jobs.get_mut(&id)) {
                (HostMessage::Start(job), _) => self.start(id, &job),
                (HostMessage::Ping, _) => wire::encode(&(id, GuestMessage::Pong), &mut self.unsent),
                (HostMessage::Tunnel(passage), _) => self.tunnels.receive(id, passage)?,
                (HostMessage::Signal(number), Some(_)) => self.families.signal(id, number)?,
                (order, Some(job)) => job.obey(order, &mut |event| {
                    wire::encode(&(id, event), &mut self.unsent)
                })?,
                (_, None) => {}
            }
        }
        Ok(true)
    }

    fn start(&mut self, id: ProcessId, start: &Start) {
        let status = match self.spawn(id, start) {
            Ok(Some(job)) => return drop(self.jobs.insert(id, job)),
            Ok(None) => ExitStatus::NotFound,
            Err(error) => ExitStatus::NotStarted {
                errno: error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error()),
            },
        };
        let ending = Ending {
            status,
            cpu_ms: 0,
            peak_memory_bytes: 0,
            disk_full: disk_is_full(),
            state_lost: false,
            warm: false,
        };
        wire::encode(&(id, GuestMessage::Ended(ending)), &mut self.unsent);
    }

    fn spawn(&mut self, id: ProcessId, start: &Start) -> io::Result<Option<Job>> {
        let (mut ours, theirs) = streams::make(start.streams, &self.terminals)?;
        let (stdio, tag) = (theirs.borrow(), self.families.tag(id)?);
        let terminal = matches!(start.streams, Streams::Terminal { .. });
        let setting = Setting {
            stdio,
            terminal,
            tag,
            through_shell: self.through_shell,
        };
        if !start.sole
            && self
                .spare
                .pid()
                .is_some_and(|pid| self.families.is_dying(pid))
        {
            self.spare.give_up();
        }
        let pid = match &start.task {
            Task::Program(program) => start::start(program, setting, &mut self.spare)?,
            Task::Cell {
                interpreter,
                message,
            } => {
                let results = ours.add(Stream::Results)?;
                self.give_cell(interpreter, setting, |interpreter| {
                    interpreter.give(id, message, setting, results.as_fd())
                })?
            }
            Task::Request(_) => return Err(Errno::INVAL.into()),
            Task::FileOp { folder, call } => {
                let about_processes = matches!(call, FileOp::Processes | FileOp::Kill { .. });
                let mut members = if about_processes {
                    self.families.members()?
                } else {
                    Vec::new()
                };
                members.retain(|pid| Some(*pid) != self.spare.pid());
                Some(exec::fork_helper(stdio, tag, |streams| {
                    // The tracer must read it to set a file's mode. It has closed the guest's files by now.
                    if self.families.is_warded()
                        && let Err(errno) =
                            rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)
                    {
                        return errno.raw_os_error();
                    }
                    files::answer(folder, call, &members, streams)
                })?)
            }
        };
        let mut job = pid.map(|pid| Job::new(start, pid, ours));
        match (&mut job, &start.task) {
            (Some(job), Task::Cell { .. }) => {
                job.state_lost = std::mem::take(&mut self.interpreter_lost);
                job.warm = self
                    .interpreter
                    .as_ref()
                    .is_some_and(|interpreter| interpreter.warm);
            }
            (Some(job), Task::Program(_)) => job.warm = self.spare.was_used,
            _ => {}
        }
        Ok(job)
    }

    fn give_cell(
        &mut self,
        program: &Program,
        setting: Setting,
        give: impl Fn(&mut Interpreter) -> io::Result<()>,
    ) -> io::Result<Option<Pid>> {
        if let Some(interpreter) = &mut self.interpreter {
            if interpreter.cell.is_some() {
                return Err(Errno::BUSY.into());
            }
            if !self.families.is_dying(interpreter.pid) && give(interpreter).is_ok() {
                return Ok(Some(interpreter.pid));
            }
            rustix::process::kill_process(interpreter.pid, Signal::KILL)?;
            (self.interpreter, self.interpreter_lost) = (None, true);
        }
        self.interpreter = Interpreter::start(program, setting, &mut self.spare)?;
        self.interpreter
            .as_mut()
            .map(|interpreter| give(interpreter).map(|()| interpreter.pid))
            .transpose()
    }

    fn reap(&mut self) -> io::Result<()> {
        while let Some(child) = exec::reap()? {
            write_counter::publish(child.written_bytes)?;
            if let Some(interpreter) = self
                .interpreter
                .take_if(|interpreter| interpreter.pid == child.pid)
            {
                match interpreter.cell.and_then(|cell| self.jobs.get_mut(&cell)) {
                    Some(cell) => cell.state_lost = true,
                    None => self.interpreter_lost = true,
                }
            }
            let main = self
                .jobs
                .iter()
                .find(|(_, job)| job.pid == child.pid && job.is_running());
            let id = main.map(|(id, _)| *id).or(self.families.job(child.tag));
            if let Some(job) = id.and_then(|id| self.jobs.get_mut(&id)) {
                job.count(&child);
            }
        }
        Ok(())
    }

    fn advance_tunnels(&mut self) -> io::Result<()> {
        let Some(door) = &self.proxy_listener else {
            return Ok(());
        };
        let mut tell =
            |id, passage| wire::encode(&(id, GuestMessage::Tunnel(passage)), &mut self.unsent);
        while self.tunnels.has_room()
            && let Ok((socket, _)) = door.accept()
        {
            self.last_tunnel = self.last_tunnel.wrapping_add(1);
            socket.set_nodelay(true)?;
            self.tunnels.add(self.last_tunnel, socket.into())?;
            tell(self.last_tunnel, TunnelFrame::Open);
        }
        self.tunnels.advance(tell);
        Ok(())
    }

    fn advance_jobs(&mut self) -> io::Result<()> {
        if let Some(answer) = self.interpreter.as_mut().and_then(Interpreter::advance) {
            self.jobs
                .entry(answer.cell)
                .and_modify(|cell| cell.answered(&answer));
        }
        for (id, job) in &mut self.jobs {
            if job.dying {
                let interpreter = self.interpreter.as_mut();
                let spared = interpreter.as_ref().map(|interpreter| interpreter.pid);
                match interpreter.filter(|interpreter| interpreter.cell == Some(*id)) {
                    Some(interpreter) => interpreter.interrupt()?,
                    // It may have changed its tag, but it is our child, so its id is still its own.
                    None if job.is_running() => {
                        rustix::process::kill_process(job.pid, Signal::KILL)?
                    }
                    None => {}
                }
                let others = if job.sole {
                    self.families.kill_all()?
                } else {
                    self.families.kill(*id, spared)?
                };
                job.dying = others || job.is_running();
            }
            job.warm = job.warm && (job.is_running() || !self.spare.has_gone_cold(job.pid));
            job.advance(&mut |event| wire::encode(&(id, event), &mut self.unsent));
            // A container's end can cut off what is still on its way, so there the host hangs up first.
            self.spent |= job.sole && job.is_over() && self.way_back.is_none();
        }
        self.jobs.retain(|_, job| !job.is_over());
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        if !self.unsent.is_empty() {
            match rustix::io::write(self.outlet(), &self.unsent) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                sent => drop(self.unsent.drain(..sent?)),
            }
        }
        Ok(())
    }

    fn end_everything(&mut self) -> io::Result<()> {
        while self.families.kill_all()? {
            std::thread::sleep(Duration::from_millis(1));
            self.reap()?;
        }
        Ok(())
    }
}
