//! The processes that a profile keeps for each tenant: a resident launcher, or a Python template.
//!
//! Their forks share an address layout, and a template's share a hash seed too. So no two tenants have the same
//! one, and each is replaced once it has served for a while.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::Error;

/// One that was started to verify the profile is kept under this name, until a tenant claims it.
const UNCLAIMED: &str = "";
/// The least time before one that failed to start is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// After a start, the next waits at least this many times as long as that took, so that slow imports take little
/// of the CPU.
const WAIT_PER_START_TIME: u32 = 20;

pub(crate) struct Residents<T> {
    /// What they are, for the log.
    name: &'static str,
    idle_timeout: Duration,
    is_usable: fn(&T) -> bool,
    by_tenant: Mutex<HashMap<String, ResidentSlot<T>>>,
    /// It is read with `by_tenant` locked.
    is_closed: AtomicBool,
}

struct ResidentSlot<T> {
    /// `None` until one has started.
    current: Option<Arc<T>>,
    is_starting: bool,
    /// When the last start ended, and how long it took.
    started: Instant,
    start_time: Duration,
    has_failed: bool,
    /// Whether the log has been told that the current one could not open a sandbox.
    has_warned: bool,
    /// When the current one was first used.
    first_used: Option<Instant>,
    last_used: Instant,
}

impl<T> ResidentSlot<T> {
    fn new(current: Option<Arc<T>>, start_time: Duration) -> Self {
        Self {
            current,
            is_starting: false,
            started: Instant::now(),
            start_time,
            has_failed: false,
            has_warned: false,
            first_used: None,
            last_used: Instant::now(),
        }
    }

    fn may_start(&self) -> bool {
        let delay = RETRY_DELAY.max(self.start_time * WAIT_PER_START_TIME);
        !self.is_starting && (!self.has_failed || self.started.elapsed() >= delay)
    }

    fn has_served_for(&self, lifetime: Duration) -> bool {
        let lifetime = lifetime.max(self.start_time * WAIT_PER_START_TIME);
        self.first_used
            .is_some_and(|first| first.elapsed() >= lifetime)
    }
}

impl<T> Residents<T> {
    pub fn new(name: &'static str, idle_timeout: Duration, is_usable: fn(&T) -> bool) -> Self {
        Self {
            name,
            idle_timeout,
            is_usable,
            by_tenant: Mutex::default(),
            is_closed: false.into(),
        }
    }

    /// Keeps one that has served no tenant, for the first that needs one.
    pub fn offer(&self, unused: Arc<T>, start_time: Duration) {
        let slot = ResidentSlot::new(Some(unused), start_time);
        self.by_tenant.lock().insert(UNCLAIMED.into(), slot);
    }

    /// The tenant's own, which is started if it has none that is usable. `None` means that it must do without.
    pub fn of(&self, tenant: &str, start: impl FnOnce() -> Result<T, Error>) -> Option<Arc<T>> {
        let current = self.take_turn(tenant);
        if current.as_deref().is_some_and(self.is_usable) {
            return current;
        }
        let mut slots = self.by_tenant.lock();
        let slot = slots.get_mut(tenant)?;
        let is_replaced =
            slot.current.as_ref().map(Arc::as_ptr) != current.as_ref().map(Arc::as_ptr);
        // Starting takes long, so the tenant's other runs do without meanwhile.
        if is_replaced || !slot.may_start() {
            return None;
        }
        slot.is_starting = true;
        slot.current = None;
        drop(slots);
        drop(current);
        self.replace(tenant, start);
        self.take_turn(tenant)
    }

    fn take_turn(&self, tenant: &str) -> Option<Arc<T>> {
        let mut slots = self.by_tenant.lock();
        if !slots.contains_key(tenant) && !self.is_closed.load(Ordering::Relaxed) {
            let empty = || ResidentSlot::new(None, Duration::ZERO);
            let slot = slots.remove(UNCLAIMED).unwrap_or_else(empty);
            slots.insert(tenant.into(), slot);
        }
        let slot = slots.get_mut(tenant)?;
        slot.last_used = Instant::now();
        let current = slot.current.clone()?;
        slot.first_used.get_or_insert(slot.last_used);
        Some(current)
    }

    /// Starts one for a tenant whose slot is marked as starting. Its old one serves until then, and no longer.
    pub fn replace(&self, tenant: &str, start: impl FnOnce() -> Result<T, Error>) {
        let began = Instant::now();
        let started = start().map(Arc::new);
        let mut slots = self.by_tenant.lock();
        let Some(before) = slots.get(tenant) else {
            // They were closed meanwhile.
            drop(slots);
            return;
        };
        if let Err(error) = &started
            && !before.has_failed
        {
            self.warn(tenant, error);
        }
        let slot = ResidentSlot {
            has_failed: started.is_err(),
            last_used: before.last_used,
            ..ResidentSlot::new(started.ok(), began.elapsed())
        };
        let old = slots.insert(tenant.into(), slot);
        // Ending a process blocks, so the lock is released first.
        drop(slots);
        drop(old);
    }

    /// Logs that the tenant's own could not open a sandbox. Every run may find that, so it is said once for each.
    pub fn note_failure(&self, tenant: &str, error: &Error) {
        if let Some(slot) = self.by_tenant.lock().get_mut(tenant)
            && !std::mem::replace(&mut slot.has_warned, true)
        {
            self.warn(tenant, error);
        }
    }

    fn warn(&self, tenant: &str, error: &Error) {
        let (name, reason) = (self.name, error.reason());
        tracing::warn!(tenant, "runs start without a {name}: {reason}");
    }

    /// Lets go of them all and starts no more, since none would be renewed. Each ends with its last sandbox.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        let slots = std::mem::take(&mut *self.by_tenant.lock());
        drop(slots);
    }

    /// Ends those that have long gone unused. Returns the tenants for which [`Self::replace`] must now be called.
    pub fn expire(&self, lifetime: Duration) -> Vec<String> {
        let mut slots = self.by_tenant.lock();
        let is_idle = |slot: &ResidentSlot<T>| slot.last_used.elapsed() > self.idle_timeout;
        let idle: Vec<_> = slots
            .extract_if(|_, slot| is_idle(slot) && !slot.is_starting)
            .collect();
        let mut due = Vec::new();
        for (tenant, slot) in slots.iter_mut() {
            if slot.may_start() && slot.has_served_for(lifetime) {
                slot.is_starting = true;
                due.push(tenant.clone());
            }
        }
        drop(slots);
        drop(idle);
        due
    }
}

#[test]
fn test_none_is_kept_or_started_once_they_are_closed() {
    let residents = Residents::new("number", Duration::MAX, |_: &u8| true);
    assert_eq!(residents.of("early", || Ok(1)).as_deref(), Some(&1));
    let start_while_closing = || {
        residents.close();
        Ok(2)
    };
    assert_eq!(residents.of("meanwhile", start_while_closing), None);
    assert_eq!(residents.of("early", || Ok(3)), None);
}

#[test]
fn test_a_slow_failure_is_retried_later_than_a_quick_one() {
    let failed_after = |start_time| ResidentSlot::<u8> {
        has_failed: true,
        started: Instant::now() - RETRY_DELAY,
        ..ResidentSlot::new(None, start_time)
    };
    assert!(failed_after(Duration::ZERO).may_start());
    assert!(!failed_after(Duration::from_secs(120)).may_start());
}
