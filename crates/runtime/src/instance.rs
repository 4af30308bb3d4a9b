//! A proven box with its monitor running.

use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use shutfast_api::{Enforcement, Error, SetAside, Size};
use shutfast_backends::Layout;
use shutfast_egress::Proxy;
use shutfast_protect::Guard;
use shutfast_protocol::{HostMessage, ProcessId};

use crate::link::Link;

/// Long, because the guest shares its CPU limit with the workload and a wrong verdict loses state.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping it ends everything inside, and waits until nothing is left.
pub struct Instance {
    pub link: Arc<Link>,
    pub enforcement: Enforcement,
    pub layout: Layout,
    /// Present if the policy has an allow-list.
    pub proxy: Option<Arc<Proxy>>,
    jobs_started: AtomicU32,
    hung_up: AtomicBool,
    pub disk_limit: Size,
    monitor: Mutex<Option<JoinHandle<()>>>,
    /// Present if it has host grants.
    guard: OnceLock<Mutex<Guard>>,
}

impl Instance {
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
            guard: OnceLock::new(),
        }
    }

    pub fn set_guard(&self, guard: Guard) {
        self.guard.get_or_init(|| Mutex::new(guard));
    }

    pub fn guard(&self) -> Option<MutexGuard<'_, Guard>> {
        self.guard.get().map(Mutex::lock)
    }

    /// False if its grants now hold a secret that it would see, so that it must be built again.
    pub fn hides_every_secret(&self) -> bool {
        // If the grants cannot be searched, building it again is what reports that.
        self.guard()
            .is_none_or(|mut guard| guard.hides_every_secret() == Ok(true))
    }

    /// Does nothing while a job's own check is under way.
    pub fn recheck_grants(&self) -> Result<(), Error> {
        match self.guard.get().and_then(Mutex::try_lock) {
            Some(mut guard) if !self.was_hung_up() => guard.recheck(),
            _ => Ok(()),
        }
    }

    pub fn next_job(&self) -> ProcessId {
        self.jobs_started.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn is_alive(&self) -> bool {
        self.link.jobs.lock().is_some()
    }

    /// Whether nothing is left of it, so that dropping it takes no time.
    pub fn is_gone(&self) -> bool {
        self.monitor
            .lock()
            .as_ref()
            .is_none_or(JoinHandle::is_finished)
    }

    /// The health check: the guest answers in good time.
    pub fn answers(&self) -> bool {
        let (before, deadline) = (
            self.link.pongs.load(Ordering::Relaxed),
            Instant::now() + ANSWER_TIMEOUT,
        );
        self.link.send(0, &HostMessage::Ping);
        let mut jobs = self.link.jobs.lock();
        let unanswered = || self.link.pongs.load(Ordering::Relaxed) == before;
        self.link.changed.wait_while_until(
            &mut jobs,
            |jobs| jobs.is_some() && unanswered(),
            deadline,
        );
        jobs.is_some() && !unanswered()
    }

    /// As last measured, where the disk limit is supervised.
    pub fn disk_used(&self) -> Option<u64> {
        *self.link.disk_used.lock()
    }

    /// Starts to end everything inside.
    pub fn hang_up(&self) {
        if !self.hung_up.swap(true, Ordering::SeqCst)
            && let Some(Err(refusal)) = self.guard().map(|mut guard| guard.prepare_to_close())
        {
            tracing::error!("{refusal}");
        }
        self.link.close(Shutdown::Both);
    }

    /// Whether it was the host that ended it.
    pub fn was_hung_up(&self) -> bool {
        self.hung_up.load(Ordering::SeqCst)
    }

    /// Ends everything inside, and waits until nothing is left.
    pub fn close(&self) {
        if let Err(refusal) = self.close_and_undo() {
            tracing::error!("{refusal}");
        }
    }

    /// The same, for a caller who can report that the granted folders were not put right.
    pub fn close_and_undo(&self) -> Result<(), Error> {
        self.hang_up();
        let mut monitor = self.monitor.lock();
        // A monitor that panicked has printed why, and has dropped the box as it unwound.
        drop(monitor.take().map(JoinHandle::join));
        drop(monitor);
        self.guard().map_or(Ok(()), |mut guard| guard.close())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.close();
        match self
            .guard()
            .map_or(Ok(Vec::new()), |mut guard| guard.hand_on())
        {
            Ok(undone) => {
                for SetAside { path, moved_to } in undone {
                    tracing::warn!(path, moved_to, "a change to a protected file was undone");
                }
            }
            Err(error) => {
                tracing::error!("could not record what was undone in a granted folder: {error}")
            }
        }
    }
}
