//! The start and the end of a stream that may be too long to keep whole.

use std::collections::VecDeque;

/// With less room than this, a marker would crowd out the text, so only the start is kept.
const MIN_BYTES_FOR_BOTH: usize = 128;

#[derive(Default)]
pub struct BothEnds {
    start: Vec<u8>,
    /// What came last. It follows `start` directly until something has been left out.
    end: VecDeque<u8>,
    total: usize,
}

impl BothEnds {
    /// How many bytes have come, whether or not they were kept.
    pub fn total(&self) -> usize {
        self.total
    }

    fn left_out(&self) -> usize {
        self.total - self.start.len() - self.end.len()
    }

    /// Adds `bytes`, and keeps `room` bytes in all. `room` may never grow from one call to the next.
    pub fn push(&mut self, bytes: &[u8], room: usize) {
        let start_room = if room < MIN_BYTES_FOR_BOTH {
            room
        } else {
            room / 2
        };
        if self.start.len() > start_room {
            let is_whole = self.left_out() == 0;
            for byte in self.start.drain(start_room..).rev().filter(|_| is_whole) {
                self.end.push_front(byte);
            }
        }
        let free = match self.total == self.start.len() {
            true => start_room - self.start.len(),
            false => 0,
        };
        let (first, rest) = bytes.split_at(bytes.len().min(free));
        self.start.extend_from_slice(first);
        self.total += bytes.len();

        let end_room = room - self.start.len();
        let rest = &rest[rest.len().saturating_sub(end_room)..];
        let excess = (self.end.len() + rest.len()).saturating_sub(end_room);
        self.end.drain(..excess);
        // A ring touches all of its capacity in time, so that must not double past the room.
        let needed = self.end.len() + rest.len();
        if needed > self.end.capacity() {
            self.end
                .reserve_exact((2 * needed).min(end_room) - self.end.len());
        }
        self.end.extend(rest);
    }

    /// The whole stream, or its ends around a marker. The marker takes its room from the start.
    pub fn joined(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.start.len() + self.end.len());
        let (end_first, end_second) = self.end.as_slices();
        if self.left_out() == 0 || self.start.len() + self.end.len() < MIN_BYTES_FOR_BOTH {
            bytes.extend_from_slice(&self.start);
            if self.left_out() == 0 {
                bytes.extend_from_slice(end_first);
                bytes.extend_from_slice(end_second);
            }
            return bytes;
        }
        let cut_character = self
            .end
            .iter()
            .take(3)
            .take_while(|byte| is_continuation(**byte));
        let skipped = cut_character.count();
        let marker_after = |kept: usize| {
            let left_out = self.total - kept - (self.end.len() - skipped);
            format!("\n[shutfast: {left_out} bytes are left out]\n")
        };
        let mut kept = self.start.len() - marker_after(self.start.len()).len();
        kept = self.start.len() - marker_after(kept).len();
        let cut_character = self.start[..=kept].iter().rev().take(3);
        kept -= cut_character
            .take_while(|byte| is_continuation(**byte))
            .count();

        bytes.extend_from_slice(&self.start[..kept]);
        bytes.extend_from_slice(marker_after(kept).as_bytes());
        let end_at = bytes.len();
        bytes.extend_from_slice(end_first);
        bytes.extend_from_slice(end_second);
        bytes.drain(end_at..end_at + skipped);
        bytes
    }

    /// The last `max_bytes` of what [`Self::joined`] gives, without copying the rest.
    pub fn last(&self, max_bytes: usize) -> Vec<u8> {
        let mut bytes = if self.left_out() > 0 && self.end.len() < max_bytes {
            self.joined()
        } else {
            let from_start = max_bytes
                .saturating_sub(self.end.len())
                .min(self.start.len());
            let mut bytes = self.start[self.start.len() - from_start..].to_vec();
            bytes.extend(self.end.range(self.end.len().saturating_sub(max_bytes)..));
            bytes
        };
        bytes.drain(..bytes.len().saturating_sub(max_bytes));
        bytes
    }
}

/// Whether the byte is inside a UTF-8 character, after its first.
fn is_continuation(byte: u8) -> bool {
    byte & 0xC0 == 0x80
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_and_the_marker_account_for_every_byte() {
        for (count, chunk, room) in [
            (300, 7, 899),
            (1000, 1, 200),
            (1000, 5000, 257),
            (400, 64, 1101),
        ] {
            let text: String = (0..count).map(|at| ['€', '₤', '₭'][at % 3]).collect();
            let mut ends = BothEnds::default();
            for piece in text.as_bytes().chunks(chunk) {
                ends.push(piece, 2 * room);
            }
            ends.push(&[], room);
            let joined = String::from_utf8(ends.joined()).unwrap();
            let (start, rest) = joined.split_once("\n[shutfast: ").unwrap();
            let (left_out, end) = rest.split_once(" bytes are left out]\n").unwrap();
            assert!(joined.len() <= room && text.starts_with(start) && text.ends_with(end));
            assert_eq!(
                start.len() + left_out.parse::<usize>().unwrap() + end.len(),
                text.len()
            );
            assert_eq!(ends.last(6), &text.as_bytes()[text.len() - 6..]);
        }
    }

    #[test]
    fn what_fits_stays_whole_as_the_room_shrinks() {
        let bytes: Vec<u8> = (0..=255).collect();
        let mut ends = BothEnds::default();
        ends.push(&bytes[..200], 1000);
        ends.push(&bytes[200..], 256);
        assert_eq!(ends.joined(), bytes);
        assert_eq!(ends.last(200), &bytes[56..]);
    }
}
