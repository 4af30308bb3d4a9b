//! When a sandbox could have changed a file. A change at any other time was made by someone else.

use std::collections::VecDeque;

use shutfast_sys::clock;

/// Beyond this the oldest idle span is forgotten, and what changed in it counts as the sandbox's.
const MAX_IDLE_SPANS: usize = 1 << 16;

/// Nanoseconds since 1970, as in a file's times.
pub(super) type Timestamp = i128;

/// No later change to a file can be stamped earlier than this. File times lag the clock by up to a tick.
pub(super) fn file_clock() -> Timestamp {
    clock::nanoseconds(libc::CLOCK_REALTIME_COARSE)
}

pub(super) struct Timeline {
    created: Timestamp,
    /// In order, and without their end points.
    idle_spans: VecDeque<(Timestamp, Timestamp)>,
    /// The last time at which the sandbox may have been active.
    last_active: Timestamp,
}

impl Timeline {
    pub fn new() -> Self {
        let created = file_clock();
        Self {
            created,
            idle_spans: VecDeque::new(),
            last_active: created - 1,
        }
    }

    pub fn note_active(&mut self) {
        self.last_active = clock::nanoseconds(libc::CLOCK_REALTIME);
    }

    /// The sandbox has done nothing from the last call of [`Self::note_active`] until `end`.
    pub fn note_idle_until(&mut self, end: Timestamp) {
        if self
            .idle_spans
            .back()
            .is_some_and(|(start, _)| *start == self.last_active)
        {
            self.idle_spans.pop_back();
        }
        if self.idle_spans.len() == MAX_IDLE_SPANS {
            self.idle_spans.pop_front();
        }
        self.idle_spans.push_back((self.last_active, end));
    }

    pub fn was_active_at(&self, time: Timestamp) -> bool {
        let earlier_spans = self.idle_spans.partition_point(|(start, _)| *start < time);
        let was_idle = earlier_spans > 0 && time < self.idle_spans[earlier_spans - 1].1;
        time >= self.created && !was_idle
    }
}
