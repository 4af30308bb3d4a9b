//! The events of an instance's watches, between the monitor and their readers.
//!
//! A workload is never held up for a watch. Changes that find no room are dropped, and the reader is told.

use std::collections::{HashMap, VecDeque};
use std::task::{Poll, Waker};

use shutfast_protocol::{MAX_WATCHES, WatchEvent, WatchId};

/// The most that is kept for one watch.
const MAX_UNREAD_BYTES: usize = 1 << 20;
/// About what an event costs beyond its names.
const EVENT_OVERHEAD_BYTES: usize = 64;

#[derive(Default)]
pub struct WatchTable {
    queues: HashMap<WatchId, WatchQueue>,
    last_id: WatchId,
    is_closed: bool,
}

#[derive(Default)]
struct WatchQueue {
    unread: VecDeque<WatchEvent>,
    unread_bytes: usize,
    has_failed: bool,
    reader: Option<Waker>,
}

impl WatchTable {
    /// `None` if the instance has as many watches as it may.
    pub fn add(&mut self) -> Option<WatchId> {
        if self.queues.len() >= MAX_WATCHES {
            return None;
        }
        self.last_id = self.last_id.wrapping_add(1);
        self.queues.insert(self.last_id, WatchQueue::default());
        Some(self.last_id)
    }

    pub fn remove(&mut self, id: WatchId) {
        self.queues.remove(&id);
    }

    /// An event can cross with the end of its watch.
    pub fn publish(&mut self, id: WatchId, mut event: WatchEvent) {
        let Some(queue) = self.queues.get_mut(&id).filter(|queue| !queue.has_failed) else {
            return;
        };
        queue.has_failed = matches!(event, WatchEvent::Failed { .. });
        if !queue.has_failed && queue.unread_bytes + cost(&event) > MAX_UNREAD_BYTES {
            if matches!(queue.unread.back(), Some(WatchEvent::Overflow)) {
                return;
            }
            event = WatchEvent::Overflow;
        }
        queue.unread_bytes += cost(&event);
        queue.unread.push_back(event);
        queue.wake();
    }

    /// Ends every watch, because the instance has ended.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.queues.values_mut().for_each(WatchQueue::wake);
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// `None` once the instance has ended, and every event has been read.
    pub fn poll_event(&mut self, id: WatchId, waker: &Waker) -> Poll<Option<WatchEvent>> {
        let queue = self.queues.entry(id).or_default();
        let event = queue.unread.pop_front();
        if event.is_none() && !self.is_closed {
            queue.reader = Some(waker.clone());
            return Poll::Pending;
        }
        queue.unread_bytes -= event.as_ref().map_or(0, cost);
        Poll::Ready(event)
    }
}

impl WatchQueue {
    fn wake(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }
}

fn cost(event: &WatchEvent) -> usize {
    let mut bytes = EVENT_OVERHEAD_BYTES;
    let WatchEvent::Changed(change) = event else {
        return bytes;
    };
    bytes += change.path.len();
    if let Some(status) = &change.status {
        bytes += status.name.len() + status.link_target.as_ref().map_or(0, |link| link.len());
        for attribute in status
            .details
            .iter()
            .flat_map(|details| &details.attributes)
        {
            bytes += EVENT_OVERHEAD_BYTES + attribute.name.len() + attribute.value.len();
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_is_behind_gets_one_overflow_and_then_the_failure() {
        let mut table = WatchTable::default();
        let id = table.add().unwrap();
        let room = MAX_UNREAD_BYTES / EVENT_OVERHEAD_BYTES;
        for _ in 0..2 * room {
            table.publish(id, WatchEvent::Started);
        }
        table.publish(id, WatchEvent::Failed { errno: 2 });
        table.publish(id, WatchEvent::Failed { errno: 2 });
        let mut events = Vec::new();
        while let Poll::Ready(event) = table.poll_event(id, Waker::noop()) {
            events.extend(event);
        }
        assert!(matches!(
            events[room..],
            [WatchEvent::Overflow, WatchEvent::Failed { .. }]
        ));
    }
}
