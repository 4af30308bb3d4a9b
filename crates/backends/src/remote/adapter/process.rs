//! One process's streams, between the instance's channel and the threads that make its calls.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_api::Error;
use shutfast_protocol::{
    CHUNK, Ending, GuestMessage, HostMessage, ProcessId, Stream, WINDOW, encode,
};

use crate::remote::lease::RemoteLease;

/// The writing side of the channel, which all of an instance's processes share.
#[derive(Clone)]
pub(super) struct ChannelWriter(Arc<Mutex<UnixStream>>);

impl ChannelWriter {
    pub fn new(channel: UnixStream) -> Self {
        Self(Arc::new(Mutex::new(channel)))
    }

    pub fn send(&self, id: ProcessId, message: GuestMessage) {
        let mut frame = Vec::new();
        encode(&(id, message), &mut frame);
        // A write fails only if the channel is closed, and then the loop that reads it kills every process.
        drop(self.0.lock().write_all(&frame));
    }
}

pub(super) fn shut_down(channel: &UnixStream) {
    // This fails only if the channel is closed already.
    drop(channel.shutdown(Shutdown::Both));
}

/// What the host sees as a process: a run or a file operation on the other server.
pub(super) struct RelayedProcess {
    pub lease: Arc<RemoteLease>,
    id: ProcessId,
    writer: ChannelWriter,
    state: Mutex<RelayState>,
    changed: Condvar,
}

#[derive(Default)]
struct RelayState {
    input: Vec<u8>,
    input_closed: bool,
    /// The bytes of output that the host has not yet acknowledged.
    unacknowledged: usize,
    killed: bool,
    ended: bool,
}

impl RelayState {
    fn is_over(&self) -> bool {
        self.killed || self.ended
    }
}

impl RelayedProcess {
    pub fn new(lease: Arc<RemoteLease>, id: ProcessId, writer: ChannelWriter) -> Self {
        Self {
            lease,
            id,
            writer,
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn handle(&self, message: HostMessage) {
        self.update(|state| match message {
            HostMessage::Input(bytes) => state.input.extend(bytes),
            HostMessage::CloseInput => state.input_closed = true,
            HostMessage::Ack(count) => state.unacknowledged -= count,
            HostMessage::Kill => state.killed = true,
            // The API has no terminals, signals or tunnels.
            _ => {}
        });
    }

    pub fn send(&self, message: GuestMessage) {
        self.writer.send(self.id, message);
    }

    /// Sends the process's last message.
    pub fn end(&self, ending: Result<Ending, Error>) {
        self.update(|state| state.ended = true);
        self.send(match ending {
            Ok(ending) => GuestMessage::Ended(ending),
            Err(error) => GuestMessage::Refused(error.into()),
        });
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().ended
    }

    /// Ends the instance, and so every process in it. Returns the error for this one.
    pub fn abort_instance(&self, cause: &str) -> Error {
        self.lease.record_fault(cause);
        shut_down(&self.writer.0.lock());
        self.lease.client.unreachable(cause)
    }

    /// Sends output, waiting for room in the window. Once the process is killed it no longer waits: it drops what
    /// does not fit, and returns false.
    pub fn send_output(&self, stream: Stream, bytes: &[u8]) -> bool {
        for chunk in bytes.chunks(CHUNK) {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| {
                state.unacknowledged >= WINDOW && !state.killed
            });
            if state.unacknowledged >= WINDOW {
                return false;
            }
            state.unacknowledged += chunk.len();
            drop(state);
            self.send(GuestMessage::Output(stream, chunk.into()));
        }
        true
    }

    /// Waits until the host kills the process. Returns false if it ends first.
    pub fn wait_for_kill(&self) -> bool {
        let mut state = self.state.lock();
        self.changed
            .wait_while(&mut state, |state| !state.is_over());
        !state.ended
    }

    /// Takes all of the input, if the host closes it within `timeout`.
    pub fn whole_input(&self, timeout: Duration) -> Option<Vec<u8>> {
        let deadline = Instant::now() + timeout;
        let mut state = self.state.lock();
        self.changed
            .wait_while_until(&mut state, |state| !state.input_closed, deadline);
        state.input_closed.then(|| std::mem::take(&mut state.input))
    }

    /// Waits for up to `max_bytes` of input. Returns no bytes at the input's end, and `None` if the process is over.
    pub fn next_input(&self, max_bytes: usize) -> Option<Vec<u8>> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| {
            state.input.is_empty() && !state.input_closed && !state.is_over()
        });
        if state.is_over() {
            return None;
        }
        let count = state.input.len().min(max_bytes);
        let bytes = state.input.drain(..count).collect();
        drop(state);
        self.send(GuestMessage::Ack(count));
        Some(bytes)
    }

    fn update(&self, change: impl FnOnce(&mut RelayState)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }
}

/// Reads the process's input. A kill is an error, so that a part is never taken for the whole.
impl Read for &RelayedProcess {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self
            .next_input(buffer.len())
            .ok_or(io::ErrorKind::ConnectionAborted)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}
