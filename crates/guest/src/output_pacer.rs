//! Gathers a trickle of small writes into fewer frames. Waking for each one would slow the writer.

use std::time::{Duration, Instant};

use shutfast_protocol::CHUNK;

/// How long output is left to gather after a read.
pub(crate) const READ_PAUSE: Duration = Duration::from_millis(1);
/// How long to read without pauses after a writer has nearly filled its pipe during one.
const BURST_DURATION: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct OutputPacer {
    last_read: Option<Instant>,
    last_burst: Option<Instant>,
}

impl OutputPacer {
    pub fn note_read(&mut self, bytes: usize) {
        self.last_read = Some(Instant::now());
        if bytes > CHUNK * 3 / 4 {
            self.last_burst = self.last_read;
        }
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        let within = |time: Option<Instant>, span| time.is_some_and(|time| now - time < span);
        within(self.last_read, READ_PAUSE) && !within(self.last_burst, BURST_DURATION)
    }
}
