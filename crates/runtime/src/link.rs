//! What the threads that use one instance share: the channel to its guest, and the state of its processes.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::EventfdFlags;
use shutfast_api::Error;
use shutfast_protocol::{self, HostMessage, Lifetime, ProcessId, Stream};

use crate::clock::ProcessClock;
use crate::demand::DemandHistory;
use crate::exit::{ProcessExit, StopReason};
use crate::output::{FlowViolation, OutputBuffer};
use crate::pause_state::PauseState;
use crate::port_orders::PortOrders;
use crate::usage_gauge::UsageGauge;
use crate::watch_table::WatchTable;

/// The guest never blocks, so one that takes nothing for this long is dead or starved.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// An idle period that is shorter than this is not worth a wait for the monitor.
const MIN_NOTED_IDLE_TIME: Duration = Duration::from_millis(2);

pub struct GuestLink {
    pub(crate) channel: UnixStream,
    /// Held for the whole of a frame.
    sending: Mutex<()>,
    /// The processes that have not ended. `None` once the instance has ended.
    pub processes: Mutex<Option<HashMap<ProcessId, ProcessEntry>>>,
    /// Signalled when a process or the instance ends, or a ping is answered.
    pub changed: Condvar,
    /// Changed only while the table of processes is locked.
    pub(crate) pongs: AtomicU64,
    pub(crate) disk_used: Mutex<Option<u64>>,
    pub(crate) usage: UsageGauge,
    pub(crate) watches: Mutex<WatchTable>,
    pub(crate) pause: PauseState,
    /// Since when no process has been in progress. No process starts while this is locked.
    pub(crate) idle_since: Mutex<Option<Instant>>,
    pub(crate) idle_ended: Condvar,
    pub(crate) demand: Mutex<DemandHistory>,
    pub(crate) port_orders: PortOrders,
    /// An eventfd that tells the monitor that a deadline has changed.
    pub(crate) monitor_wakeup: OwnedFd,
}

/// What the monitor knows of a process that has not ended.
pub struct ProcessEntry {
    pub(crate) events: Arc<Mutex<ProcessEvents>>,
    /// When the process is killed or, once that has been ordered, when the whole instance is.
    pub(crate) deadline: Instant,
    pub(crate) clock: ProcessClock,
    pub(crate) kill_ordered: bool,
    pub(crate) stop: Option<StopReason>,
    pub(crate) lifetime: Lifetime,
    /// Whether it is a file operation, and not part of a run.
    pub is_file_op: bool,
    /// False only for a file operation that stores no content.
    pub(crate) may_fill_disk: bool,
    pub(crate) unacknowledged_input: usize,
}

/// A process's output and its end. The monitor adds to them, and wakes whoever waits.
///
/// No one blocks while holding the lock around this, so the monitor never waits for a subscriber.
#[derive(Default)]
pub struct ProcessEvents {
    pub output: OutputBuffer,
    /// The error is that of another server, which would not start the process.
    pub end: Option<Result<ProcessExit, Error>>,
    /// The guest's word for the process's id in the instance. The host never acts on it.
    pub pid: Option<u32>,
    waiting: Vec<Waker>,
}

impl ProcessEvents {
    pub fn wake_at_next_event(&mut self, waker: &Waker) {
        if !self.waiting.iter().any(|known| known.will_wake(waker)) {
            self.waiting.push(waker.clone());
        }
    }

    /// Returns how many bytes to acknowledge. Some are due here only if the process has no subscriber.
    pub fn publish_output(
        events: &Mutex<Self>,
        stream: Stream,
        bytes: Vec<u8>,
    ) -> Result<Option<usize>, FlowViolation> {
        Self::publish(events, |events| {
            events.output.push(stream, bytes)?;
            // A subscriber sends its own, since sending may block and the monitor must not.
            if !events.output.is_abandoned() {
                return Ok(None);
            }
            Ok(events.output.take_acknowledgement())
        })
    }

    pub fn publish_end(events: &Mutex<Self>, end: Result<ProcessExit, Error>) {
        Self::publish(events, |events| events.end = Some(end));
    }

    pub fn publish_pid(events: &Mutex<Self>, pid: u32) {
        Self::publish(events, |events| events.pid = events.pid.or(Some(pid)));
    }

    /// Wakes the writers that wait for room in the input window.
    pub fn publish_input_room(events: &Mutex<Self>) {
        Self::publish(events, |_| ());
    }

    fn publish<T>(events: &Mutex<Self>, change: impl FnOnce(&mut Self) -> T) -> T {
        let mut events = events.lock();
        let answer = change(&mut events);
        let waiting = std::mem::take(&mut events.waiting);
        drop(events);
        waiting.into_iter().for_each(Waker::wake);
        answer
    }
}

impl GuestLink {
    pub(crate) fn new(channel: UnixStream) -> io::Result<Self> {
        channel.set_write_timeout(Some(SEND_TIMEOUT))?;
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Self {
            channel,
            sending: Mutex::new(()),
            processes: Mutex::new(Some(HashMap::new())),
            changed: Condvar::new(),
            pongs: 0.into(),
            disk_used: Mutex::new(None),
            usage: UsageGauge::default(),
            watches: Mutex::default(),
            pause: PauseState::default(),
            idle_since: Mutex::new(Some(Instant::now())),
            idle_ended: Condvar::new(),
            demand: Mutex::new(DemandHistory::new()),
            port_orders: PortOrders::default(),
            monitor_wakeup: rustix::event::eventfd(0, flags)?,
        })
    }

    /// A failure to send ends the instance, which is how every process hears of it.
    pub(crate) fn send(&self, id: ProcessId, message: &HostMessage) {
        if let HostMessage::Start(_) = message {
            self.end_idle_period();
        }
        let mut frame = Vec::new();
        shutfast_protocol::encode(&(id, message), &mut frame);
        let _whole_frame = self.sending.lock();
        if (&self.channel).write_all(&frame).is_err() {
            // Only our half closes, so that what the guest has already said is still read.
            self.close(Shutdown::Write);
        }
    }

    /// Lets the monitor measure first, so that the new process is not charged for what the host wrote meanwhile.
    fn end_idle_period(&self) {
        let mut idle_since = self.idle_since.lock();
        if idle_since.is_some_and(|since| since.elapsed() >= MIN_NOTED_IDLE_TIME) {
            self.wake_monitor();
            self.idle_ended
                .wait_while_for(&mut idle_since, |since| since.is_some(), SEND_TIMEOUT);
        }
        *idle_since = None;
    }

    pub(crate) fn close(&self, half: Shutdown) {
        self.channel
            .shutdown(half)
            .expect("a Unix socket can always be shut down");
    }

    pub(crate) fn wake_monitor(&self) {
        rustix::io::write(&self.monitor_wakeup, &1u64.to_ne_bytes())
            .expect("the monitor empties the eventfd");
    }

    /// Returns false if the instance has ended.
    pub(crate) fn add_process(&self, id: ProcessId, entry: ProcessEntry) -> bool {
        let mut processes = self.processes.lock();
        let Some(processes) = processes.as_mut() else {
            return false;
        };
        processes.insert(id, entry);
        self.demand.lock().note_process_start();
        true
    }

    pub(crate) fn remove_process(&self, id: ProcessId) -> Option<ProcessEntry> {
        self.processes.lock().as_mut()?.remove(&id)
    }

    /// `None` if the process has ended.
    pub(crate) fn with_process<T>(
        &self,
        id: ProcessId,
        change: impl FnOnce(&mut ProcessEntry) -> T,
    ) -> Option<T> {
        self.processes.lock().as_mut()?.get_mut(&id).map(change)
    }

    pub(crate) fn has_processes(&self) -> bool {
        let processes = self.processes.lock();
        processes.as_ref().is_some_and(|all| !all.is_empty())
    }
}

impl ProcessEntry {
    /// Changes the clock and the deadline with it, unless the process is already being stopped.
    pub(crate) fn adjust_clock(&mut self, change: impl FnOnce(&mut ProcessClock)) {
        if self.stop.is_none() {
            change(&mut self.clock);
            self.deadline = self.clock.deadline();
        }
    }

    /// Asks for the process to be killed at a time. The first reason stands, and the earliest time.
    pub(crate) fn stop(&mut self, reason: StopReason, at: Instant) {
        self.stop.get_or_insert(reason);
        if !self.kill_ordered {
            self.deadline = self.deadline.min(at);
        }
    }
}
