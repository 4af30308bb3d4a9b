//! The guest's end of the channel to the host.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use shutfast_protocol::{
    Decoder, GuestMessage, HostMessage, MAX_HOST_MESSAGE_BYTES, ProcessId, encode,
};

pub(crate) struct HostChannel {
    input: OwnedFd,
    /// This is `None` if `input` is a socket that carries both directions.
    output: Option<OwnedFd>,
    decoder: Decoder,
    unsent: Vec<u8>,
}

impl HostChannel {
    pub fn new(input: OwnedFd, output: Option<OwnedFd>) -> Self {
        Self {
            input,
            output,
            decoder: Decoder::new(MAX_HOST_MESSAGE_BYTES),
            unsent: Vec::new(),
        }
    }

    pub fn set_nonblocking(&self) -> io::Result<()> {
        if let Some(output) = &self.output {
            rustix::io::ioctl_fionbio(output, true)?;
        }
        Ok(rustix::io::ioctl_fionbio(&self.input, true)?)
    }

    pub fn input(&self) -> BorrowedFd<'_> {
        self.input.as_fd()
    }

    pub fn output(&self) -> BorrowedFd<'_> {
        self.output.as_ref().unwrap_or(&self.input).as_fd()
    }

    pub fn has_separate_output(&self) -> bool {
        self.output.is_some()
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len()
    }

    /// Reads once. Returns false if the host has closed the channel.
    pub fn read(&mut self) -> io::Result<bool> {
        self.decoder.fill(self.input.as_fd())
    }

    /// The next whole message among the bytes that have been read.
    pub fn next_message(&mut self) -> io::Result<Option<(ProcessId, HostMessage)>> {
        self.decoder.next_frame()
    }

    /// Queues a message for [`Self::flush`].
    pub fn send(&mut self, id: ProcessId, message: GuestMessage) {
        encode(&(id, message), &mut self.unsent);
    }

    /// Writes as much of the queue as it can without waiting.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        let count = match rustix::io::write(self.output(), &self.unsent) {
            Err(Errno::AGAIN | Errno::INTR) => 0,
            written => written?,
        };
        self.unsent.drain(..count);
        Ok(())
    }
}
