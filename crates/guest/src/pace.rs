//! Gathers a trickle of small writes into fewer frames. Waking for each one would slow the writer.

use std::time::{Duration, Instant};

use shutfast_protocol::CHUNK;

pub(crate) const REST: Duration = Duration::from_millis(1);
/// How long not to rest after a writer came near to filling its pipe during one.
const FLOOD: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Pace {
    last_read: Option<Instant>,
    last_flood: Option<Instant>,
}

impl Pace {
    pub fn note_read(&mut self, bytes: usize) {
        self.last_read = Some(Instant::now());
        if bytes > CHUNK * 3 / 4 {
            self.last_flood = self.last_read;
        }
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        let within = |time: Option<Instant>, span| time.is_some_and(|time| now - time < span);
        within(self.last_read, REST) && !within(self.last_flood, FLOOD)
    }
}
