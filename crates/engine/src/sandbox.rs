//! A proven box with its monitor running.

use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_backends::Layout;
use shutfast_egress::Proxy;
use shutfast_guest::protocol::{JobId, Order};
use shutfast_policy::{Enforcement, Size};

use crate::link::Link;

/// Long, because the guest shares its CPU limit with the workload and a wrong verdict loses state.
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);

/// Dropping it ends everything inside, and waits until nothing is left.
pub(crate) struct Sandbox {
    pub link: Arc<Link>,
    pub enforcement: Enforcement,
    pub layout: Layout,
    /// Present if the policy has an allow-list.
    pub proxy: Option<Arc<Proxy>>,
    jobs_started: AtomicU32,
    hung_up: AtomicBool,
    pub disk_limit: Size,
    monitor: Mutex<Option<JoinHandle<()>>>,
}

impl Sandbox {
    pub fn new(
        link: Arc<Link>,
        enforcement: Enforcement,
        layout: Layout,
        proxy: Option<Arc<Proxy>>,
        disk_limit: Size,
        monitor: JoinHandle<()>,
    ) -> Self {
        let monitor = Mutex::new(Some(monitor));
        Self {
            link,
            enforcement,
            layout,
            proxy,
            jobs_started: 0.into(),
            hung_up: false.into(),
            disk_limit,
            monitor,
        }
    }

    pub fn next_job(&self) -> JobId {
        self.jobs_started.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn is_alive(&self) -> bool {
        self.link.jobs.lock().is_some()
    }

    /// Whether nothing is left of it, so that dropping it takes no time.
    pub fn is_gone(&self) -> bool {
        self.monitor.lock().as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// The health check: the guest answers in good time.
    pub fn answers(&self) -> bool {
        let (before, deadline) = (self.link.pongs.load(Ordering::Relaxed), Instant::now() + ANSWER_PATIENCE);
        self.link.send(0, &Order::Ping);
        let mut jobs = self.link.jobs.lock();
        let unanswered = || self.link.pongs.load(Ordering::Relaxed) == before;
        self.link.changed.wait_while_until(&mut jobs, |jobs| jobs.is_some() && unanswered(), deadline);
        jobs.is_some() && !unanswered()
    }

    /// As last measured, where the disk limit is supervised.
    pub fn disk_used(&self) -> Option<u64> {
        *self.link.disk_used.lock()
    }

    /// Starts to end everything inside.
    pub fn hang_up(&self) {
        self.hung_up.store(true, Ordering::SeqCst);
        self.link.close(Shutdown::Both);
    }

    /// Whether it was the host that ended it.
    pub fn was_hung_up(&self) -> bool {
        self.hung_up.load(Ordering::SeqCst)
    }

    /// Ends everything inside, and waits until nothing is left.
    pub fn close(&self) {
        self.hang_up();
        // A monitor that panicked has printed why, and has dropped the box as it unwound.
        drop(self.monitor.lock().take().map(JoinHandle::join));
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.close();
    }
}
