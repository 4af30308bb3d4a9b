//! A verified set of confined processes, with its monitor running.

use std::net::Shutdown;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use shutfast_api::{Enforcement, Error, RunResult, SetAside, Size};
use shutfast_backends::{Layout, SystemView};
use shutfast_egress::Proxy;
use shutfast_policy::Policy;
use shutfast_protect::Guard;
use shutfast_protocol::{HostMessage, ProcessId};

use crate::gauge::DemandGauge;
use crate::link::GuestLink;
use crate::ports::PortConnector;
use crate::publish::Publisher;
use crate::review::InstanceReview;
use crate::usage_probe::UsageProbe;

/// Long, because the guest shares its CPU limit with the workload, and a wrong verdict loses state.
pub(crate) const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// The finished report of what holds an instance. It can be read and copied, but not changed.
#[derive(Serialize)]
#[serde(transparent)]
pub struct SealedReport(Enforcement);

impl SealedReport {
    pub(crate) fn new(enforcement: Enforcement) -> Self {
        Self(enforcement)
    }
}

impl Deref for SealedReport {
    type Target = Enforcement;

    fn deref(&self) -> &Enforcement {
        &self.0
    }
}

/// Dropping an instance ends everything inside it, and waits until nothing is left.
pub struct Instance {
    pub(crate) link: Arc<GuestLink>,
    pub enforcement: SealedReport,
    pub layout: Layout,
    /// Present if the policy has an allow-list.
    pub proxy: Option<Arc<Proxy>>,
    processes_started: AtomicU32,
    hung_up: AtomicBool,
    pub disk_limit: Size,
    monitor: Mutex<Option<JoinHandle<()>>>,
    /// Protects the granted host folders, if there are any.
    guard: OnceLock<Mutex<Guard>>,
    system_view: Option<Arc<SystemView>>,
    /// Present if its workspace is under review.
    pub(crate) review: OnceLock<Arc<InstanceReview>>,
    /// Present while ports of it are published on the host.
    pub(crate) publisher: Mutex<Option<Publisher>>,
}

impl Instance {
    pub(crate) fn new(
        link: Arc<GuestLink>,
        enforcement: SealedReport,
        layout: Layout,
        proxy: Option<Arc<Proxy>>,
        disk_limit: Size,
        monitor: JoinHandle<()>,
        system_view: Option<Arc<SystemView>>,
    ) -> Self {
        Self {
            link,
            enforcement,
            layout,
            proxy,
            processes_started: 0.into(),
            hung_up: false.into(),
            disk_limit,
            monitor: Mutex::new(Some(monitor)),
            guard: OnceLock::new(),
            system_view,
            review: OnceLock::new(),
            publisher: Mutex::new(None),
        }
    }

    pub(crate) fn set_guard(&self, guard: Guard) {
        self.guard.get_or_init(|| Mutex::new(guard));
    }

    pub(crate) fn guard(&self) -> Option<MutexGuard<'_, Guard>> {
        self.guard.get().map(Mutex::lock)
    }

    /// False if the grants now hold a secret that the instance would see, so that it must be built again.
    pub fn hides_every_secret(&self) -> bool {
        // If the grants cannot be searched, the attempt to build a new instance reports that.
        self.guard()
            .is_none_or(|mut guard| guard.hides_every_secret() == Ok(true))
    }

    /// False if the host's system has changed, so that a new instance would be shown something else of it.
    pub fn shows_current_system(&self) -> bool {
        self.system_view.as_ref().is_none_or(|it| it.is_current())
    }

    /// Undoes what detached processes have planted in the granted folders. It does nothing while the check
    /// after a process is under way.
    pub fn recheck_grants(&self) -> Result<(), Error> {
        match self.guard.get().and_then(Mutex::try_lock) {
            Some(mut guard) if !self.was_hung_up() => guard.recheck(),
            _ => Ok(()),
        }
    }

    pub fn gauge(&self) -> DemandGauge {
        DemandGauge::new(&self.link)
    }

    pub fn next_process_id(&self) -> ProcessId {
        self.processes_started.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn is_alive(&self) -> bool {
        self.link.processes.lock().is_some()
    }

    /// Whether nothing is left of the instance, so that dropping it takes no time.
    pub fn is_gone(&self) -> bool {
        let monitor = self.monitor.lock();
        monitor.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// The health check: whether the guest answers a ping in good time.
    pub fn answers(&self) -> bool {
        let pongs_before = self.link.pongs.load(Ordering::Relaxed);
        let has_answered = || self.link.pongs.load(Ordering::Relaxed) != pongs_before;
        let deadline = Instant::now() + PING_TIMEOUT;
        self.link.send(0, &HostMessage::Ping);
        let mut processes = self.link.processes.lock();
        self.link.changed.wait_while_until(
            &mut processes,
            |processes| processes.is_some() && !has_answered(),
            deadline,
        );
        processes.is_some() && has_answered()
    }

    /// Waits until no process of a run is left, or for `timeout`. File operations are not waited for.
    pub fn wait_for_runs(&self, timeout: Duration) {
        if self.is_paused() {
            return;
        }
        let mut processes = self.link.processes.lock();
        self.link.changed.wait_while_for(
            &mut processes,
            |processes| {
                processes
                    .as_ref()
                    .is_some_and(|all| all.values().any(|entry| !entry.is_file_op))
            },
            timeout,
        );
    }

    /// The disk space in use when it was last measured, where the disk limit is supervised.
    pub fn disk_used(&self) -> Option<u64> {
        *self.link.disk_used.lock()
    }

    /// `policy` is the one that it was opened with.
    pub fn port(&self, policy: &Policy, port: u16) -> Result<PortConnector, Error> {
        PortConnector::new(self.link.clone(), policy, port)
    }

    pub fn usage_probe(&self) -> UsageProbe {
        UsageProbe(self.link.clone())
    }

    /// Starts to end everything inside.
    pub fn hang_up(&self) {
        let was_hung_up = self.hung_up.swap(true, Ordering::SeqCst);
        if !was_hung_up
            && let Some(mut guard) = self.guard()
            && let Err(error) = guard.prepare_to_close()
        {
            tracing::error!("{error}");
        }
        self.link.close(Shutdown::Both);
    }

    /// Whether it was the host that ended the instance.
    pub fn was_hung_up(&self) -> bool {
        self.hung_up.load(Ordering::SeqCst)
    }

    /// Ends everything inside, and waits until nothing is left.
    pub fn close(&self) {
        if let Err(error) = self.close_and_undo() {
            tracing::error!("{error}");
        }
        // The sandbox's next instance may need the changes before this one is dropped, which logs any failure.
        if let Some(review) = self.review.get() {
            drop(review.finish());
        }
    }

    /// For a one-shot instance. If its workspace is under review, this ends it, and adds its changes to `ran`.
    pub fn with_changes(&self, ran: Result<RunResult, Error>) -> Result<RunResult, Error> {
        let Some(review) = self.review.get() else {
            return ran;
        };
        self.close();
        review.report(ran)
    }

    /// Like [`Self::close`], for a caller who can report that the granted folders were not put right.
    pub(crate) fn close_and_undo(&self) -> Result<(), Error> {
        // This waits for the last answers of its published ports.
        drop(self.publisher.lock().take());
        self.hang_up();
        // The lock is held during the join, so that a second caller also waits.
        let mut monitor = self.monitor.lock();
        if let Some(thread) = monitor.take()
            && thread.join().is_err()
        {
            // The monitor dropped the instance's handle as it unwound, so nothing is left running.
            tracing::error!("the monitor of a sandbox panicked");
        }
        drop(monitor);
        self.guard().map_or(Ok(()), |mut guard| guard.close())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.close();
        let Some(mut guard) = self.guard() else {
            return;
        };
        match guard.save_unreported() {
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
