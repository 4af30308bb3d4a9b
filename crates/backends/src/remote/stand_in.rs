//! The guest's end of the channel. Each job gets a thread that makes its calls.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde_json::Value;
use shutfast_guest::protocol::{
    CHUNK, Decoder, Ending, Event, JobId, MOST_ORDER_BYTES, Order, Start, Status, Stream, Task, WINDOW,
    encode,
};
use shutfast_policy::Refusal;

use super::{Lease, calls, runs};

const TEND_EVERY: Duration = Duration::from_secs(30);

pub(super) struct Job {
    pub lease: Arc<Lease>,
    id: JobId,
    channel: Arc<Mutex<UnixStream>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    input: Vec<u8>,
    input_closed: bool,
    untaken_output: usize,
    killed: bool,
    ended: bool,
}

pub(super) fn ending(status: Status) -> Ending {
    Ending { status, cpu_ms: 0, peak_memory_bytes: 0, disk_full: false, state_lost: false, warm: false }
}

fn tell(channel: &Mutex<UnixStream>, id: JobId, event: Event) {
    let mut frame = Vec::new();
    encode(&(id, event), &mut frame);
    // If the host has gone, the loop that reads its orders ends every job.
    drop(channel.lock().write_all(&frame));
}

pub(super) fn serve(lease: &Arc<Lease>, channel: UnixStream) {
    let mut jobs = HashMap::new();
    if let Err(error) = obey(lease, &channel, &mut jobs) {
        lease.fault.lock().get_or_insert(error.to_string());
    }
    drop(channel.shutdown(Shutdown::Both));
    jobs.values().for_each(|job| job.change(|state| state.killed = true));
}

fn obey(lease: &Arc<Lease>, channel: &UnixStream, jobs: &mut HashMap<JobId, Arc<Job>>) -> io::Result<()> {
    let (mut orders, outlet) = (Decoder::new(MOST_ORDER_BYTES), Arc::new(Mutex::new(channel.try_clone()?)));
    let lost = |refusal: Refusal| io::Error::other(refusal.cause().to_owned());
    channel.set_read_timeout(Some(TEND_EVERY))?;
    loop {
        match orders.fill(channel.as_fd()) {
            Ok(false) => return Ok(()),
            // It counts as use, so the sandbox is not removed as idle.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                lease
                    .server
                    .json("GET", &format!("{}/processes", lease.route), &Value::Null)
                    .map_err(lost)?;
            }
            filled => drop(filled?),
        }
        while let Some((id, order)) = orders.next_frame::<(JobId, Order)>()? {
            match (order, jobs.get(&id)) {
                (Order::Start(start), _) => {
                    jobs.retain(|_, job| !job.state.lock().ended);
                    let (lease, channel) = (lease.clone(), outlet.clone());
                    let job = Arc::new(Job {
                        lease,
                        id,
                        channel,
                        state: Mutex::default(),
                        changed: Condvar::new(),
                    });
                    jobs.insert(id, job.clone());
                    std::thread::Builder::new().spawn(move || job.perform(*start))?;
                }
                (Order::Ping, _) => {
                    if lease.server.promptly("GET", &lease.route).map_err(lost)?["enforcement"]
                        != lease.proved
                    {
                        return Err(io::Error::other(
                            "the remote sandbox has stopped, or its report has changed",
                        ));
                    }
                    tell(&outlet, id, Event::Pong);
                }
                (Order::Input(bytes), Some(job)) => job.change(|state| state.input.extend(bytes)),
                (Order::CloseInput, Some(job)) => job.change(|state| state.input_closed = true),
                (Order::Took(bytes), Some(job)) => job.change(|state| state.untaken_output -= bytes),
                (Order::Kill, Some(job)) => job.change(|state| state.killed = true),
                _ => {}
            }
        }
    }
}

impl Job {
    fn perform(self: &Arc<Self>, start: Start) {
        let ended = match start.task {
            Task::Request(body) => runs::perform(self, &body),
            Task::Call { call, .. } => calls::perform(self, call).map(|()| ending(Status::Exited(0))),
            _ => Err(Refusal::unavailable("the `remote` back end cannot do that", "use another")),
        };
        self.change(|state| state.ended = true);
        self.tell(ended.map_or_else(|refusal| Event::Refused(refusal.into()), Event::Ended));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    pub fn tell(&self, event: Event) {
        tell(&self.channel, self.id, event);
    }

    /// Ends the sandbox, and so every job.
    pub fn give_up(&self, cause: &str) {
        self.lease.fault.lock().get_or_insert(cause.into());
        drop(self.channel.lock().shutdown(Shutdown::Both));
    }

    /// Waits for room in the window. False if it was killed, and the rest was dropped.
    pub fn output(&self, stream: Stream, bytes: &[u8]) -> bool {
        bytes.chunks(CHUNK).all(|chunk| {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.untaken_output >= WINDOW && !state.killed);
            let has_room = state.untaken_output < WINDOW;
            state.untaken_output += chunk.len() * usize::from(has_room);
            drop(state);
            has_room.then(|| self.tell(Event::Output(stream, chunk.into()))).is_some()
        })
    }

    /// False if it ended first.
    pub fn await_kill(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| !state.killed && !state.ended);
        !state.ended
    }

    /// All of its input, if that ends within `patience`.
    pub fn whole_input(&self, patience: Duration) -> Option<Vec<u8>> {
        let mut state = self.state.lock();
        self.changed.wait_while_until(&mut state, |state| !state.input_closed, Instant::now() + patience);
        state.input_closed.then(|| std::mem::take(&mut state.input))
    }

    /// Waits for up to `most` bytes. Empty at the end of the input, and `None` if the job is over.
    pub fn next_input(&self, most: usize) -> Option<Vec<u8>> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| {
            state.input.is_empty() && !(state.input_closed || state.killed || state.ended)
        });
        let (count, is_over) = (state.input.len().min(most), state.killed || state.ended);
        let bytes: Vec<u8> = state.input.drain(..count).collect();
        drop(state);
        (!is_over).then(|| self.tell(Event::Took(count))).map(|()| bytes)
    }
}

impl Read for &Job {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.next_input(buffer.len()).ok_or(io::ErrorKind::ConnectionAborted)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}
