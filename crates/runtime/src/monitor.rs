//! One thread for each instance, which reads the guest's messages and keeps the deadlines and limits.
//!
//! The monitor never waits for a subscriber, and it takes nothing that the guest says on trust.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;
use shutfast_api::Error;
use shutfast_backends::{CheckReason, InstanceHandle, LimitStatus};
use shutfast_protocol::{
    Decoder, EVERY_PROCESS, Ending, Exceeded, GuestMessage, HostMessage, Lifetime,
    MAX_GUEST_MESSAGE_BYTES, ProcessId, Stream,
};

use crate::clock::ProcessClock;
use crate::demand::InstanceActivity;
use crate::exit::InstanceLossCause::{self, ProtocolViolation};
use crate::exit::{InstanceLoss, ProcessExit, StopReason};
use crate::link::{GuestLink, ProcessEntry, ProcessEvents};
use crate::outbox::Outbox;
use crate::output::FlowViolation;
use crate::pause_state::PausePhase;
use crate::port_tunnels::PortTunnels;
use crate::tunnels::ProxyTunnels;

/// How long the guest has to end a process before the whole instance is killed instead.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an instance may stay over a limit while its processes are being killed.
const OVER_LIMIT_TIMEOUT: Duration = Duration::from_millis(250);
/// How long a program has to tidy up after Ctrl-C.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(1);
/// A program needs at least this long to fill even the smallest memory limit.
const FIRST_CHECK_DELAY: Duration = Duration::from_millis(4);
/// The longest between two checks during a run, so that a run ends soon after the kernel has killed for it.
const BUSY_CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub struct Monitor {
    link: Arc<GuestLink>,
    handle: Box<dyn InstanceHandle>,
    tunnels: Option<ProxyTunnels>,
    /// Present once the host has connected to a port inside.
    ports: Option<PortTunnels>,
    /// Present once the channel carries connections, in either direction.
    outbox: Option<Outbox>,
    next_check: Option<Instant>,
    over_limit_since: Option<Instant>,
    /// Whether something else was still running when the instance last had no process of the host's.
    has_leftovers: bool,
    refused_forks: u64,
    disk_shortage: LimitStatus,
    /// Whether the instance is one-shot and its run has ended.
    is_spent: bool,
}

impl Monitor {
    pub fn new(
        link: Arc<GuestLink>,
        handle: Box<dyn InstanceHandle>,
        tunnels: Option<ProxyTunnels>,
    ) -> Self {
        *link.disk_used.lock() = handle.disk_used();
        link.pause.set_target(handle.pause_target());
        Self {
            link,
            handle,
            outbox: tunnels.as_ref().map(|tunnels| tunnels.outbox.clone()),
            tunnels,
            ports: None,
            next_check: None,
            over_limit_since: None,
            has_leftovers: false,
            refused_forks: 0,
            disk_shortage: LimitStatus::OutOfDisk,
            is_spent: false,
        }
    }

    /// Returns when the instance has ended and nothing of it is left.
    pub fn run(mut self) {
        let cause = match self.watch() {
            Ok(()) => InstanceLossCause::Closed,
            Err(cause) => cause,
        };
        let cleanup_failure = self.kill_instance().err();
        self.announce_loss(&InstanceLoss {
            cause,
            cleanup_failure: cleanup_failure.map(|failure| failure.to_string()),
        });
    }

    fn watch(&mut self) -> Result<(), InstanceLossCause> {
        let mut messages = Decoder::new(MAX_GUEST_MESSAGE_BYTES);
        // A port's last answer may outlast the run, and then the instance's owner hangs up.
        while !self.is_spent || self.ports.is_some() {
            self.end_idle_period()?;
            let next_deadline = self.keep_clocks()?;
            if next_deadline.is_some() {
                self.check_within(match self.next_check {
                    None if self.handle.needs_early_check() => FIRST_CHECK_DELAY,
                    _ => BUSY_CHECK_INTERVAL,
                });
            }
            let next_check = self.next_check.filter(|_| !self.link.pause.is_paused());
            let next_look = earliest(next_check, self.follow_demand()?);
            let has_messages = self.wait(earliest(next_deadline, next_look))?;
            if has_messages {
                let is_open = messages.fill(self.link.channel.as_fd())?;
                if !is_open {
                    return Err(InstanceLossCause::GuestEnded);
                }
                while let Some((id, message)) = messages.next_frame()? {
                    self.receive(id, message)?;
                }
            }
            self.link.usage.measure_if_wanted(&mut *self.handle);
            self.advance_ports()?;
            if let Some(tunnels) = &mut self.tunnels {
                tunnels.advance();
            }
            let is_due = self.next_check.is_some_and(|due| due <= Instant::now());
            if is_due && !self.is_spent && !self.link.pause.is_paused() {
                self.check_periodically()?;
            }
        }
        Ok(())
    }

    /// Returns the next deadline. There is none while the guest would not act on it.
    fn keep_clocks(&mut self) -> Result<Option<Instant>, InstanceLossCause> {
        match self.link.pause.phase() {
            PausePhase::Running => {}
            PausePhase::Resuming { since } => self.restart_clocks(since)?,
            PausePhase::Pausing | PausePhase::Paused { .. } | PausePhase::Ended => return Ok(None),
        }
        self.sample_cpu_demand()?;
        self.enforce_deadlines()
    }

    fn restart_clocks(&mut self, paused_since: Option<Instant>) -> io::Result<()> {
        if paused_since.is_some() {
            // What the host wrote during the pause is not charged to the workloads.
            self.handle.check_limits(CheckReason::Resuming)?;
        }
        if let Some(processes) = self.link.processes.lock().as_mut() {
            for entry in processes.values_mut() {
                if entry.kill_ordered {
                    entry.deadline = Instant::now() + KILL_TIMEOUT;
                } else if let Some(since) = paused_since {
                    entry.adjust_clock(|clock| clock.skip_pause(since));
                }
            }
        }
        self.link.demand.lock().hasten();
        let paused_for = paused_since.map_or(Duration::ZERO, |since| since.elapsed());
        self.link.pause.note_clocks_restarted(paused_for);
        Ok(())
    }

    /// Takes a sample for the server's queue if one is due, and says when the next is.
    fn follow_demand(&self) -> Result<Option<Instant>, InstanceLossCause> {
        let began = Instant::now();
        let history = self.link.demand.lock();
        if history.is_evicted {
            return Err(InstanceLossCause::Evicted);
        }
        if history.next_sample().is_none_or(|due| due > began) {
            return Ok(history.next_sample());
        }
        drop(history);
        let sampled = self
            .activity()
            .and_then(|activity| Ok((self.handle.sample_demand()?, activity)));
        let mut history = self.link.demand.lock();
        match sampled {
            Ok((sample, activity)) => history.record(sample, began, activity),
            Err(error) => {
                tracing::warn!(%error, "a sandbox's use of the machine could not be measured");
                history.postpone();
            }
        }
        Ok(history.next_sample())
    }

    fn advance_ports(&mut self) -> io::Result<()> {
        let orders = self.link.port_orders.take();
        if self.ports.is_none() && !orders.is_empty() {
            let outbox = match self.outbox.take() {
                Some(outbox) => outbox,
                None => Outbox::start(self.link.clone())?,
            };
            self.ports = Some(PortTunnels::new(outbox.clone()));
            self.outbox = Some(outbox);
        }
        if let Some(ports) = &mut self.ports {
            for (id, order) in orders {
                ports.carry_out(id, order);
            }
            ports.advance();
        }
        Ok(())
    }

    fn activity(&self) -> io::Result<InstanceActivity> {
        Ok(if self.link.pause.is_paused() {
            InstanceActivity::Paused
        } else if self.link.has_processes() {
            InstanceActivity::Running
        } else if self.handle.needs_watching()? {
            InstanceActivity::Leftovers
        } else {
            InstanceActivity::Empty
        })
    }

    fn kill_instance(&mut self) -> Result<(), InstanceLossCause> {
        let was_busy = self.link.has_processes();
        self.handle.kill()?;
        if was_busy {
            // A limit may explain the loss, since the kernel may have chosen the guest itself to kill.
            self.check_limits(CheckReason::RunEnded)?;
        }
        Ok(())
    }

    /// Wakes everyone who waits on the instance, and ends the processes that were still in it.
    fn announce_loss(&self, loss: &InstanceLoss) {
        self.link.close(Shutdown::Both);
        self.link.watches.lock().close();
        let processes = self.link.processes.lock().take();
        self.link.changed.notify_all();
        self.link.port_orders.close();
        *self.link.idle_since.lock() = None;
        self.link.idle_ended.notify_all();
        for entry in processes.unwrap_or_default().into_values() {
            let exit = self.exit_of(&entry, Err(loss.clone()), 0);
            self.announce_end(&entry, Ok(exit));
        }
        self.link.pause.end();
    }

    /// Tells the back end that a process is about to start after an idle period, and lets that process start.
    fn end_idle_period(&mut self) -> io::Result<()> {
        let mut idle_since = self.link.idle_since.lock();
        if idle_since.is_some() && self.link.has_processes() {
            self.handle.check_limits(CheckReason::Resuming)?;
            *idle_since = None;
            self.link.idle_ended.notify_all();
        }
        Ok(())
    }

    fn begin_idle_period_if_empty(&self) {
        let mut idle_since = self.link.idle_since.lock();
        if !self.link.has_processes() {
            *idle_since = Some(Instant::now());
        }
    }

    fn check_periodically(&mut self) -> Result<(), InstanceLossCause> {
        let link = self.link.clone();
        let idle_since = link.idle_since.lock();
        if idle_since.is_some() {
            // The lock stays held, so that no process starts during this check.
            self.has_leftovers = self.has_leftovers && self.may_have_leftovers()?;
            return self.check_limits(CheckReason::Idle);
        }
        drop(idle_since);
        self.check_limits(CheckReason::Timer)
    }

    fn check_within(&mut self, delay: Duration) {
        self.next_check = earliest(self.next_check, Some(Instant::now() + delay));
    }

    /// Sleeps until something happens, and says whether the channel can be read.
    fn wait(&mut self, until: Option<Instant>) -> Result<bool, InstanceLossCause> {
        let alarm = self.link.pause.alarm();
        let timeout = until
            .map(|until| Timespec::try_from(until.saturating_duration_since(Instant::now())))
            .transpose()
            .map_err(io::Error::other)?;
        let mut watched = vec![
            PollFd::new(&self.link.channel, PollFlags::IN),
            PollFd::new(&self.link.monitor_wakeup, PollFlags::IN),
        ];
        let guest_requests = self.handle.guest_requests();
        watched.extend(guest_requests.map(|line| PollFd::from_borrowed_fd(line, PollFlags::IN)));
        let to_proxy = self.tunnels.iter().flat_map(ProxyTunnels::interests);
        let to_ports = self.ports.iter().flat_map(PortTunnels::interests);
        for (socket, flags) in to_proxy.chain(to_ports) {
            watched.push(PollFd::from_borrowed_fd(socket, flags));
        }
        watched.extend(alarm.iter().map(|alarm| PollFd::new(alarm, PollFlags::IN)));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout.as_ref()))
            .map_err(io::Error::from)?;
        // A resume waits for this thread before it ends the hold, so it cannot be the cause.
        if alarm.is_some() && watched.last().is_some_and(|it| !it.revents().is_empty()) {
            return Err(InstanceLossCause::PauseBroken);
        }
        if !watched[1].revents().is_empty() {
            rustix::io::read(&self.link.monitor_wakeup, &mut [0; 8]).map_err(io::Error::from)?;
        }
        let has_messages = !watched[0].revents().is_empty();
        if guest_requests.is_some() && !watched[2].revents().is_empty() {
            self.handle.serve_guest()?;
        }
        Ok(has_messages)
    }

    fn send(&self, id: ProcessId, message: HostMessage) {
        match &self.outbox {
            Some(outbox) => outbox.send(id, message),
            None => self.link.send(id, &message),
        }
    }

    /// Samples for the runs that are due a sample or about to time out, whose notes may need it.
    fn sample_cpu_demand(&mut self) -> io::Result<()> {
        let now = Instant::now();
        let is_due = |entry: &ProcessEntry| {
            let due = entry.clock.next_sample.min(entry.deadline);
            !entry.is_file_op && entry.stop.is_none() && due <= now
        };
        let processes = self.link.processes.lock();
        let is_any_due = processes
            .as_ref()
            .is_some_and(|all| all.values().any(is_due));
        drop(processes);
        if !is_any_due {
            return Ok(());
        }
        let totals = self.handle.sample_cpu_demand()?;
        if let Some(processes) = self.link.processes.lock().as_mut() {
            for entry in processes.values_mut().filter(|entry| is_due(entry)) {
                entry.clock.add_sample(totals);
            }
        }
        Ok(())
    }

    /// Orders overdue processes killed, and returns the next deadline.
    fn enforce_deadlines(&self) -> Result<Option<Instant>, InstanceLossCause> {
        let now = Instant::now();
        let mut overdue = Vec::new();
        let mut next_deadline = None;
        if let Some(processes) = self.link.processes.lock().as_mut() {
            for (id, entry) in processes {
                if entry.deadline <= now {
                    if entry.kill_ordered {
                        return Err(InstanceLossCause::KillIgnored);
                    }
                    entry.stop.get_or_insert(StopReason::Timeout);
                    entry.kill_ordered = true;
                    entry.deadline = now + KILL_TIMEOUT;
                    overdue.push(*id);
                }
                next_deadline = earliest(next_deadline, Some(entry.deadline));
            }
        }
        for id in overdue {
            self.send(id, HostMessage::Kill);
        }
        Ok(next_deadline)
    }

    fn check_limits(&mut self, check_reason: CheckReason) -> Result<(), InstanceLossCause> {
        let mut check = self.handle.check_limits(check_reason)?;
        // The meter takes a file operation for a workload, yet such an operation is the only way to make room.
        if check.is_disk_shortage() && self.has_only_harmless_file_ops() {
            check = LimitStatus::Within(BUSY_CHECK_INTERVAL);
        }
        *self.link.disk_used.lock() = self.handle.disk_used();
        let now = Instant::now();
        let is_busy = self.link.has_processes();
        let reason = match check {
            LimitStatus::Within(delay) if check_reason.is_periodic() => {
                self.over_limit_since = None;
                self.next_check = if is_busy {
                    Some(now + delay.min(BUSY_CHECK_INTERVAL))
                } else {
                    self.handle.needs_watching()?.then(|| now + delay)
                };
                return Ok(());
            }
            LimitStatus::Within(_) => return Ok(()),
            LimitStatus::OutOfMemory => StopReason::OutOfMemory,
            // With no run to end, it is a detached process that is writing.
            _ if !is_busy && self.handle.needs_watching()? => {
                return Err(InstanceLossCause::DiskLimitPassed);
            }
            shortage => {
                self.disk_shortage = shortage;
                StopReason::OutOfDisk
            }
        };
        self.stop_processes(EVERY_PROCESS, reason);
        let over_limit_since = *self.over_limit_since.get_or_insert(now);
        if now - over_limit_since > OVER_LIMIT_TIMEOUT {
            return Err(InstanceLossCause::StayedOverLimit);
        }
        self.next_check = Some(now + OVER_LIMIT_TIMEOUT / 10);
        Ok(())
    }

    /// `which` is one process's id, or [`EVERY_PROCESS`].
    fn stop_processes(&self, which: ProcessId, reason: StopReason) {
        let mut processes = self.link.processes.lock();
        let Some(processes) = processes.as_mut() else {
            return;
        };
        for (id, entry) in processes {
            if which != EVERY_PROCESS && which != *id {
                continue;
            }
            // A file operation takes little memory, so it is left to finish if it can.
            let at = if entry.is_file_op && reason == StopReason::OutOfMemory {
                entry.deadline
            } else {
                Instant::now()
            };
            entry.stop(reason, at);
        }
    }

    fn may_have_leftovers(&self) -> io::Result<bool> {
        Ok(self.handle.disk_used().is_none() || self.handle.needs_watching()?)
    }

    fn has_only_harmless_file_ops(&self) -> bool {
        let processes = self.link.processes.lock();
        let Some(processes) = processes.as_ref() else {
            return false;
        };
        !self.has_leftovers
            && !processes.is_empty()
            && !processes.values().any(|entry| entry.may_fill_disk)
    }

    fn receive(&mut self, id: ProcessId, message: GuestMessage) -> Result<(), InstanceLossCause> {
        match message {
            GuestMessage::Output(stream, bytes) => self.receive_output(id, stream, bytes)?,
            GuestMessage::Ack(bytes) => {
                let events = self.link.with_process(id, |entry| {
                    entry.unacknowledged_input = entry.unacknowledged_input.saturating_sub(bytes);
                    entry.events.clone()
                });
                if let Some(events) = events {
                    ProcessEvents::publish_input_room(&events);
                }
            }
            GuestMessage::Pid(pid) => {
                let events = self.link.with_process(id, |entry| entry.events.clone());
                ProcessEvents::publish_pid(&*events.ok_or(ProtocolViolation)?, pid);
            }
            GuestMessage::Port(frame) => {
                let ports = self.ports.as_mut().ok_or(ProtocolViolation)?;
                ports.receive(id, frame)?;
            }
            GuestMessage::Tunnel(frame) => {
                let tunnels = self.tunnels.as_mut().ok_or(ProtocolViolation)?;
                tunnels.receive(id, frame)?;
            }
            GuestMessage::Watch(event) => self.link.watches.lock().publish(id, event),
            GuestMessage::Pong => {
                let _waiters = self.link.processes.lock();
                self.link.pongs.fetch_add(1, Ordering::Relaxed);
                self.link.changed.notify_all();
            }
            GuestMessage::Paused(file_calls) => self.link.pause.note_answer(id, file_calls),
            GuestMessage::Interrupted => {
                let signal = Signal::INT.as_raw();
                let at = Instant::now() + INTERRUPT_TIMEOUT;
                self.link
                    .with_process(id, |entry| entry.stop(StopReason::Cancelled { signal }, at));
            }
            GuestMessage::Exceeded(limit) => {
                let reason = match limit {
                    Exceeded::Memory => StopReason::OutOfMemory,
                    Exceeded::Disk => StopReason::OutOfDisk,
                    Exceeded::Time => StopReason::Timeout,
                    Exceeded::CpuTime => StopReason::OutOfCpuTime,
                };
                self.stop_processes(id, reason);
            }
            GuestMessage::InterpreterStarting => {
                let change = ProcessClock::note_interpreter_starting;
                self.link
                    .with_process(id, |entry| entry.adjust_clock(change));
            }
            GuestMessage::InterpreterReady => {
                let change = ProcessClock::note_interpreter_ready;
                self.link
                    .with_process(id, |entry| entry.adjust_clock(change));
            }
            GuestMessage::Refused(error) => {
                let entry = self.link.remove_process(id).ok_or(ProtocolViolation)?;
                self.announce_end(&entry, Err(*error));
            }
            GuestMessage::Ended(ending) => self.receive_ending(id, ending)?,
        }
        Ok(())
    }

    fn receive_output(
        &self,
        id: ProcessId,
        stream: Stream,
        bytes: Vec<u8>,
    ) -> Result<(), InstanceLossCause> {
        let events = self.link.with_process(id, |entry| entry.events.clone());
        let events = events.ok_or(ProtocolViolation)?;
        match ProcessEvents::publish_output(&events, stream, bytes) {
            Ok(None) => {}
            Ok(Some(due)) => self.send(id, HostMessage::Ack(due)),
            Err(FlowViolation) => return Err(ProtocolViolation),
        }
        Ok(())
    }

    /// No kill frees the memory that files hold. Such an instance ends with the run that filled it, so that the
    /// caller's next call gets a new one and is not killed in this one.
    fn check_room_after(&self, id: ProcessId) -> Result<(), InstanceLossCause> {
        let ran_out = self.link.with_process(id, |entry| {
            entry.stop == Some(StopReason::OutOfMemory) && entry.lifetime != Lifetime::OneShot
        });
        if ran_out == Some(true) && self.handle.is_full_of_files()? {
            return Err(InstanceLossCause::StayedOverLimit);
        }
        Ok(())
    }

    fn receive_ending(&mut self, id: ProcessId, ending: Ending) -> Result<(), InstanceLossCause> {
        let is_file_op = self.link.with_process(id, |entry| entry.is_file_op);
        let check_reason = match is_file_op.ok_or(ProtocolViolation)? {
            true => CheckReason::FilesChanged,
            false => CheckReason::RunEnded,
        };
        self.check_limits(check_reason)?;
        self.check_room_after(id)?;
        // However short the process was, it may have left something running.
        self.has_leftovers = self.may_have_leftovers()?;
        self.check_within(BUSY_CHECK_INTERVAL);
        let refused_before = self.refused_forks;
        self.refused_forks = self.handle.refused_forks()?;
        let unsaved_files = match check_reason {
            CheckReason::RunEnded => self.handle.unsaved_files()?,
            _ => Vec::new(),
        };
        let entry = self.link.remove_process(id).ok_or(ProtocolViolation)?;
        self.is_spent |= entry.lifetime == Lifetime::OneShot;
        self.next_check.take_if(|_| self.is_spent);
        self.begin_idle_period_if_empty();
        let mut exit = self.exit_of(&entry, Ok(ending), self.refused_forks - refused_before);
        exit.unsaved_files = unsaved_files;
        self.announce_end(&entry, Ok(exit));
        Ok(())
    }

    fn exit_of(
        &self,
        entry: &ProcessEntry,
        ending: Result<Ending, InstanceLoss>,
        refused_forks: u64,
    ) -> ProcessExit {
        ProcessExit {
            ending,
            stop: entry.stop,
            refused_forks,
            unsaved_files: Vec::new(),
            disk_shortage: self.disk_shortage,
            start_delay: entry.clock.start_delay,
            cpu_demand: entry.clock.demand,
            at: Instant::now(),
        }
    }

    fn announce_end(&self, entry: &ProcessEntry, end: Result<ProcessExit, Error>) {
        ProcessEvents::publish_end(&entry.events, end);
        self.link.changed.notify_all();
    }
}

impl Drop for Monitor {
    /// Without this, whoever waits for a process would wait for ever after a panic.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.announce_loss(&InstanceLoss {
                cause: InstanceLossCause::MonitorPanicked,
                cleanup_failure: None,
            });
        }
    }
}

fn earliest(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}
