//! The bounded buffer between a process and the readers of its output.
//!
//! The guest sends only one window of output ahead of what the host has acknowledged, and output is
//! acknowledged once every reader has had it. So no reader misses a byte, a slow reader holds up only its own
//! process, and the buffer holds no more than that window and some history for readers that come late.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use shutfast_protocol::{CHUNK, MAX_PIPE_BYTES, Stream, WINDOW};

/// The window, and what the guest may send beyond it from each of three streams when a program ends.
const MAX_UNACKNOWLEDGED_BYTES: u64 = (WINDOW + 3 * (MAX_PIPE_BYTES + 2 * CHUNK)) as u64;
/// Less than this is not worth a message to the guest.
const MIN_ACKNOWLEDGED_BYTES: u64 = WINDOW as u64 / 4;
/// About what a chunk costs beyond its bytes. It is counted so that tiny chunks cannot inflate the history.
const CHUNK_OVERHEAD_BYTES: usize = 96;

/// A piece of one stream, as the guest sent it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutputChunk {
    pub stream: Stream,
    pub bytes: Arc<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReaderId(u64);

/// The guest sent an empty chunk, or more than its window.
#[derive(Debug, PartialEq, Eq)]
pub struct FlowViolation;

/// A place in the output, counted from the process's start.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct OutputPosition {
    chunks: u64,
    bytes: u64,
}

impl OutputPosition {
    fn pass(&mut self, chunk: &OutputChunk) {
        self.chunks += 1;
        self.bytes += chunk.bytes.len() as u64;
    }
}

#[derive(Default)]
pub struct OutputBuffer {
    chunks: VecDeque<OutputChunk>,
    /// Where `chunks` begins and ends.
    start: OutputPosition,
    end: OutputPosition,
    readers: BTreeMap<ReaderId, OutputPosition>,
    readers_added: u64,
    acknowledged_bytes: u64,
    max_history_bytes: usize,
}

impl OutputBuffer {
    /// Output that every reader has had is kept for as long as the buffer is within `max_history_bytes`.
    pub fn new(max_history_bytes: usize) -> Self {
        Self {
            max_history_bytes,
            ..Self::default()
        }
    }

    pub fn push(&mut self, stream: Stream, bytes: Vec<u8>) -> Result<(), FlowViolation> {
        let unacknowledged = self.end.bytes - self.acknowledged_bytes + bytes.len() as u64;
        if bytes.is_empty() || unacknowledged > MAX_UNACKNOWLEDGED_BYTES {
            return Err(FlowViolation);
        }
        let chunk = OutputChunk {
            stream,
            bytes: Arc::new(bytes),
        };
        self.end.pass(&chunk);
        self.chunks.push_back(chunk);
        self.trim();
        Ok(())
    }

    /// The new reader begins at the oldest output that is still buffered.
    pub fn add_reader(&mut self) -> ReaderId {
        self.readers_added += 1;
        let reader = ReaderId(self.readers_added);
        self.readers.insert(reader, self.start);
        reader
    }

    pub fn remove_reader(&mut self, reader: ReaderId) {
        self.readers.remove(&reader);
        self.trim();
    }

    /// How much output is no longer buffered, and so is missed by a reader that is added now.
    pub fn discarded_bytes(&self) -> u64 {
        self.start.bytes
    }

    /// The reader's next chunk, or `None` if it has had all that has come.
    pub fn read(&mut self, reader: ReaderId) -> Option<OutputChunk> {
        let position = self.readers.get_mut(&reader)?;
        let index = (position.chunks - self.start.chunks) as usize;
        let chunk = self.chunks.get(index)?.clone();
        position.pass(&chunk);
        self.trim();
        Some(chunk)
    }

    /// How many bytes the caller must now acknowledge to the guest, if enough have been read.
    pub fn take_acknowledgement(&mut self) -> Option<usize> {
        // A late reader may be behind what was acknowledged before it came.
        let due = self.slowest().bytes.saturating_sub(self.acknowledged_bytes);
        if due < MIN_ACKNOWLEDGED_BYTES {
            return None;
        }
        self.acknowledged_bytes += due;
        Some(due as usize)
    }

    pub fn has_readers(&self) -> bool {
        !self.readers.is_empty()
    }

    /// With no reader, output counts as read when it comes, so the process is not held up.
    fn slowest(&self) -> OutputPosition {
        self.readers.values().copied().min().unwrap_or(self.end)
    }

    fn cost(&self) -> usize {
        (self.end.bytes - self.start.bytes) as usize + self.chunks.len() * CHUNK_OVERHEAD_BYTES
    }

    fn trim(&mut self) {
        let slowest = self.slowest();
        while self.start < slowest
            && self.cost() > self.max_history_bytes
            && let Some(oldest) = self.chunks.pop_front()
        {
            self.start.pass(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(buffer: &mut OutputBuffer, bytes: impl Into<Vec<u8>>) {
        buffer.push(Stream::Stdout, bytes.into()).unwrap();
    }

    fn read_all(buffer: &mut OutputBuffer, reader: ReaderId) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let Some(chunk) = buffer.read(reader) {
            bytes.extend_from_slice(&chunk.bytes);
        }
        bytes
    }

    #[test]
    fn every_reader_gets_every_chunk_in_order() {
        let mut buffer = OutputBuffer::new(0);
        let first = buffer.add_reader();
        let second = buffer.add_reader();
        push(&mut buffer, "a");
        buffer.push(Stream::Stderr, "b".into()).unwrap();
        assert_eq!(read_all(&mut buffer, first), b"ab");
        push(&mut buffer, "c");
        assert_eq!(buffer.read(second).unwrap().stream, Stream::Stdout);
        assert_eq!(buffer.read(second).unwrap().stream, Stream::Stderr);
        assert_eq!(read_all(&mut buffer, second), b"c");
        assert_eq!(read_all(&mut buffer, first), b"c");
        assert_eq!(buffer.cost(), 0);
    }

    #[test]
    fn a_late_reader_begins_at_the_oldest_output_that_is_kept() {
        let mut buffer = OutputBuffer::new(2 * (CHUNK_OVERHEAD_BYTES + 3));
        for text in ["one", "two", "six"] {
            push(&mut buffer, text);
        }
        assert_eq!(buffer.discarded_bytes(), 3);
        let late = buffer.add_reader();
        push(&mut buffer, "ten");
        assert_eq!(read_all(&mut buffer, late), b"twosixten");
    }

    #[test]
    fn only_what_the_slowest_reader_has_had_is_acknowledged() {
        let mut buffer = OutputBuffer::new(0);
        let quick = buffer.add_reader();
        let slow = buffer.add_reader();
        for _ in 0..WINDOW / CHUNK {
            push(&mut buffer, [0; CHUNK]);
        }
        read_all(&mut buffer, quick);
        assert_eq!(buffer.take_acknowledgement(), None);
        buffer.read(slow);
        buffer.read(slow);
        assert_eq!(buffer.take_acknowledgement(), Some(2 * CHUNK));
        buffer.remove_reader(slow);
        assert_eq!(buffer.take_acknowledgement(), Some(WINDOW - 2 * CHUNK));
        assert_eq!(buffer.take_acknowledgement(), None);
    }

    #[test]
    fn history_that_is_read_again_is_not_acknowledged_again() {
        let mut buffer = OutputBuffer::new(WINDOW);
        push(&mut buffer, [0; 2 * CHUNK]);
        assert_eq!(buffer.take_acknowledgement(), Some(2 * CHUNK));
        let late = buffer.add_reader();
        assert_eq!(buffer.take_acknowledgement(), None);
        assert_eq!(read_all(&mut buffer, late).len(), 2 * CHUNK);
        assert_eq!(buffer.take_acknowledgement(), None);
    }

    #[test]
    fn tiny_chunks_with_no_reader_stay_within_the_history() {
        let mut buffer = OutputBuffer::new(1000);
        for _ in 0..10_000 {
            push(&mut buffer, "x");
            assert!(buffer.cost() <= 1000);
        }
        assert_eq!(buffer.chunks.len(), 1000 / (CHUNK_OVERHEAD_BYTES + 1));
    }

    #[test]
    fn a_guest_that_ignores_its_window_is_caught() {
        let mut buffer = OutputBuffer::new(0);
        buffer.add_reader();
        assert_eq!(buffer.push(Stream::Stdout, Vec::new()), Err(FlowViolation));
        push(&mut buffer, vec![0; MAX_UNACKNOWLEDGED_BYTES as usize]);
        assert_eq!(buffer.push(Stream::Stdout, vec![0]), Err(FlowViolation));
    }
}
