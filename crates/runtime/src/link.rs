//! What the threads that use one sandbox share: its channel, and the state of its jobs.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::EventfdFlags;
use shutfast_api::Error;
use shutfast_backends::Check;
use shutfast_protocol::{self, Ending, HostMessage, ProcessId, Stream};

/// The guest never blocks, so one that takes nothing for this long is dead or starved.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// A rest that is shorter than this is not worth a wait for the monitor.
const MIN_NOTED_REST: Duration = Duration::from_millis(2);

pub struct Link {
    pub channel: UnixStream,
    /// Held for the whole of a frame.
    sending: Mutex<()>,
    /// `None` once the sandbox has ended.
    pub jobs: Mutex<Option<HashMap<ProcessId, Tracked>>>,
    /// Signalled when a job's input window opens, a job or the sandbox ends, or a ping is answered.
    pub changed: Condvar,
    /// Changed only while `jobs` is held.
    pub pongs: AtomicU64,
    pub disk_used: Mutex<Option<u64>>,
    /// Since when no job has been in progress. No job starts while this is held.
    pub resting_since: Mutex<Option<Instant>>,
    pub rest_ended: Condvar,
    /// Tells the monitor that an alarm has changed.
    pub bell: OwnedFd,
}

/// Why the host ended a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Timeout,
    OutOfMemory,
    OutOfDisk,
    Cancelled { signal: i32 },
}

pub struct Tracked {
    pub updates: Sender<Update>,
    /// When the job is killed or, if that has been ordered, when the whole sandbox is.
    pub alarm: Instant,
    pub kill_ordered: bool,
    pub stop: Option<Stop>,
    pub sole: bool,
    pub is_call: bool,
    /// False only for a call that stores no content.
    pub may_fill_disk: bool,
    pub untaken_input: usize,
    pub untaken_output: usize,
}

pub enum Update {
    Output(Stream, Vec<u8>),
    Finished(Finish),
}

pub struct Finish {
    /// The guest's account, or why there is none.
    pub ending: Result<Ending, String>,
    pub stop: Option<Stop>,
    /// Another server's, in place of an ending.
    pub refusal: Option<Box<Error>>,
    pub refused_forks: u64,
    /// Explains a stop for want of disk space.
    pub disk_shortage: Check,
    pub at: Instant,
}

impl Link {
    pub fn new(channel: UnixStream) -> io::Result<Self> {
        channel.set_write_timeout(Some(SEND_TIMEOUT))?;
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let jobs = Mutex::new(Some(HashMap::new()));
        Ok(Self {
            channel,
            sending: Mutex::new(()),
            jobs,
            changed: Condvar::new(),
            pongs: 0.into(),
            disk_used: Mutex::new(None),
            resting_since: Mutex::new(Some(Instant::now())),
            rest_ended: Condvar::new(),
            bell,
        })
    }

    /// A failure ends the sandbox, which is how every job hears of it.
    pub fn send(&self, job: ProcessId, order: &HostMessage) {
        if let HostMessage::Start(_) = order {
            self.end_rest();
        }
        let mut frame = Vec::new();
        shutfast_protocol::encode(&(job, order), &mut frame);
        let _whole_frame = self.sending.lock();
        if (&self.channel).write_all(&frame).is_err() {
            // Only our half: what the guest has already said is still read.
            self.close(Shutdown::Write);
        }
    }

    /// Lets the monitor take note first, so that the job is not charged for what the host wrote during the rest.
    fn end_rest(&self) {
        let mut resting_since = self.resting_since.lock();
        if resting_since.is_some_and(|since| since.elapsed() >= MIN_NOTED_REST) {
            self.ring();
            self.rest_ended.wait_while_for(
                &mut resting_since,
                |since| since.is_some(),
                SEND_TIMEOUT,
            );
        }
        *resting_since = None;
    }

    pub fn close(&self, half: Shutdown) {
        self.channel
            .shutdown(half)
            .expect("a Unix socket can always be shut down");
    }

    pub fn ring(&self) {
        rustix::io::write(&self.bell, &1u64.to_ne_bytes()).expect("the monitor empties the bell");
    }

    pub fn with_job<T>(&self, id: ProcessId, change: impl FnOnce(&mut Tracked) -> T) -> Option<T> {
        self.jobs.lock().as_mut()?.get_mut(&id).map(change)
    }
}

impl Tracked {
    /// The first reason stands, and the earliest time.
    pub fn stop(&mut self, reason: Stop, at: Instant) {
        self.stop.get_or_insert(reason);
        if !self.kill_ordered {
            self.alarm = self.alarm.min(at);
        }
    }
}
