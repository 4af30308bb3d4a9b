//! One job's streams, between the host's channel and the thread that makes its calls.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_api::Error;
use shutfast_protocol::{
    CHUNK, Ending, ExitStatus, GuestMessage, HostMessage, ProcessId, Stream, WINDOW, encode,
};

use super::Lease;

pub(super) struct Job {
    pub lease: Arc<Lease>,
    id: ProcessId,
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

pub(super) fn ending(status: ExitStatus) -> Ending {
    Ending {
        status,
        cpu_ms: 0,
        peak_memory_bytes: 0,
        disk_full: false,
        state_lost: false,
        warm: false,
    }
}

pub(super) fn tell(channel: &Mutex<UnixStream>, id: ProcessId, event: GuestMessage) {
    let mut frame = Vec::new();
    encode(&(id, event), &mut frame);
    // If the host has gone, the loop that reads its orders ends every job.
    drop(channel.lock().write_all(&frame));
}

impl Job {
    pub fn new(lease: Arc<Lease>, id: ProcessId, channel: Arc<Mutex<UnixStream>>) -> Self {
        Self {
            lease,
            id,
            channel,
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn obey(&self, order: HostMessage) {
        self.change(|state| match order {
            HostMessage::Input(bytes) => state.input.extend(bytes),
            HostMessage::CloseInput => state.input_closed = true,
            HostMessage::Ack(bytes) => state.untaken_output -= bytes,
            HostMessage::Kill => state.killed = true,
            _ => {}
        });
    }

    pub fn end(&self, ended: Result<Ending, Error>) {
        self.change(|state| state.ended = true);
        self.tell(ended.map_or_else(
            |refusal| GuestMessage::Refused(refusal.into()),
            GuestMessage::Ended,
        ));
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().ended
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    pub fn tell(&self, event: GuestMessage) {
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
            self.changed.wait_while(&mut state, |state| {
                state.untaken_output >= WINDOW && !state.killed
            });
            let has_room = state.untaken_output < WINDOW;
            state.untaken_output += chunk.len() * usize::from(has_room);
            drop(state);
            has_room
                .then(|| self.tell(GuestMessage::Output(stream, chunk.into())))
                .is_some()
        })
    }

    /// False if it ended first.
    pub fn await_kill(&self) -> bool {
        let mut state = self.state.lock();
        self.changed
            .wait_while(&mut state, |state| !state.killed && !state.ended);
        !state.ended
    }

    /// All of its input, if that ends within `timeout`.
    pub fn whole_input(&self, timeout: Duration) -> Option<Vec<u8>> {
        let mut state = self.state.lock();
        self.changed.wait_while_until(
            &mut state,
            |state| !state.input_closed,
            Instant::now() + timeout,
        );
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
        (!is_over)
            .then(|| self.tell(GuestMessage::Ack(count)))
            .map(|()| bytes)
    }
}

impl Read for &Job {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self
            .next_input(buffer.len())
            .ok_or(io::ErrorKind::ConnectionAborted)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}
