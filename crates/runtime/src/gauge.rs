//! The handle with which a server's queue watches an instance.

use std::sync::{Arc, Weak};

use crate::demand::Demand;
use crate::link::GuestLink;

/// It does not keep its instance alive, and none of its calls waits for the guest.
pub struct DemandGauge(Weak<GuestLink>);

impl DemandGauge {
    pub(crate) fn new(link: &Arc<GuestLink>) -> Self {
        let was_watched = std::mem::replace(&mut link.demand.lock().is_watched, true);
        if !was_watched {
            link.wake_monitor();
        }
        Self(Arc::downgrade(link))
    }

    /// The latest figures, or `None` once the instance has ended or been evicted.
    pub fn read(&self) -> Option<Demand> {
        let link = self.0.upgrade()?;
        let is_alive = link.processes.lock().is_some();
        let history = link.demand.lock();
        (is_alive && !history.is_evicted).then_some(history.demand)
    }

    /// Asks for new figures, and does not wait for them.
    pub fn refresh(&self) {
        if let Some(link) = self.0.upgrade() {
            link.demand.lock().hasten();
            link.wake_monitor();
        }
    }

    /// Starts to end the instance, to get its memory back. Its runs are told why.
    pub fn evict(&self) {
        if let Some(link) = self.0.upgrade() {
            link.demand.lock().is_evicted = true;
            link.wake_monitor();
        }
    }
}
