//! The bounded buffer between a process and the reader of its output.
//!
//! The guest sends only one window of output ahead of what the host has acknowledged, and output is
//! acknowledged once it has been read. So the reader misses no byte, a slow reader holds up only its own
//! process, and the buffer holds no more than that window.

use std::collections::VecDeque;
use std::sync::Arc;

use shutfast_protocol::{CHUNK, MAX_PIPE_BYTES, Stream, WINDOW};

/// The window, and what the guest may send beyond it from each of three streams when a program ends.
const MAX_UNACKNOWLEDGED_BYTES: u64 = (WINDOW + 3 * (MAX_PIPE_BYTES + 2 * CHUNK)) as u64;
/// Less than this is not worth a message to the guest.
const MIN_ACKNOWLEDGED_BYTES: u64 = WINDOW as u64 / 4;

/// A piece of one stream, as the guest sent it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutputChunk {
    pub stream: Stream,
    pub bytes: Arc<Vec<u8>>,
}

/// The guest sent an empty chunk, or more than its window.
#[derive(Debug, PartialEq, Eq)]
pub struct FlowViolation;

#[derive(Default)]
pub struct OutputBuffer {
    chunks: VecDeque<OutputChunk>,
    /// The bytes in `chunks`, and those that have left it but are yet to be acknowledged.
    unread_bytes: u64,
    due_bytes: u64,
    is_abandoned: bool,
}

impl OutputBuffer {
    pub fn push(&mut self, stream: Stream, bytes: Vec<u8>) -> Result<(), FlowViolation> {
        let length = bytes.len() as u64;
        if length == 0 || self.unread_bytes + self.due_bytes + length > MAX_UNACKNOWLEDGED_BYTES {
            return Err(FlowViolation);
        }
        if self.is_abandoned {
            self.due_bytes += length;
        } else {
            self.unread_bytes += length;
            let bytes = Arc::new(bytes);
            self.chunks.push_back(OutputChunk { stream, bytes });
        }
        Ok(())
    }

    /// The next chunk, or `None` if the reader has had all that has come.
    pub fn read(&mut self) -> Option<OutputChunk> {
        let chunk = self.chunks.pop_front()?;
        self.unread_bytes -= chunk.bytes.len() as u64;
        self.due_bytes += chunk.bytes.len() as u64;
        Some(chunk)
    }

    /// The reader has gone. From now on output counts as read when it comes, so the process is not held up.
    pub fn abandon(&mut self) {
        self.is_abandoned = true;
        self.chunks.clear();
        self.due_bytes += std::mem::take(&mut self.unread_bytes);
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned
    }

    /// How many bytes the caller must now acknowledge to the guest, if enough have been read.
    pub fn take_acknowledgement(&mut self) -> Option<usize> {
        let is_due = self.due_bytes >= MIN_ACKNOWLEDGED_BYTES;
        is_due.then(|| std::mem::take(&mut self.due_bytes) as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_has_been_read_or_abandoned_is_acknowledged() {
        let mut buffer = OutputBuffer::default();
        for _ in 0..WINDOW / CHUNK {
            buffer.push(Stream::Stdout, vec![0; CHUNK]).unwrap();
        }
        assert_eq!(buffer.take_acknowledgement(), None);
        buffer.read();
        buffer.read();
        assert_eq!(buffer.take_acknowledgement(), Some(2 * CHUNK));
        buffer.abandon();
        buffer.push(Stream::Stdout, vec![0; CHUNK]).unwrap();
        assert_eq!(buffer.take_acknowledgement(), Some(WINDOW - CHUNK));
        assert_eq!(buffer.take_acknowledgement(), None);
        assert_eq!(buffer.read(), None);
    }

    #[test]
    fn a_guest_that_ignores_its_window_is_caught() {
        let mut buffer = OutputBuffer::default();
        assert_eq!(buffer.push(Stream::Stdout, Vec::new()), Err(FlowViolation));
        let whole_window = vec![0; MAX_UNACKNOWLEDGED_BYTES as usize];
        buffer.push(Stream::Stdout, whole_window).unwrap();
        assert_eq!(buffer.push(Stream::Stdout, vec![0]), Err(FlowViolation));
    }
}
