//! A proven box with its monitor running.

use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_backends::{Additions, Backends, Layout, PROXY, Proven};
use shutfast_egress::Proxy;
use shutfast_guest::protocol::{Call, JobId, Order};
use shutfast_policy::{Enforcement, Guarantee, Policy, Refusal, Size};

use crate::call::{self, Source};
use crate::link::Link;
use crate::monitor::Monitor;
use crate::tunnels::Passages;

const AUTHORITIES: &str = "authorities.pem";
/// It walks a workspace to the greatest depth that is allowed. Only what it touches takes memory.
const MONITOR_STACK: usize = 2 << 20;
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
    pub fn open(backends: &Backends, policy: &Policy, additions: Additions) -> Result<Arc<Self>, Refusal> {
        let (hand_over, handed) = mpsc::channel();
        let mut monitor = Err(io::ErrorKind::NotFound.into());
        let proven = backends.open(policy, additions, || {
            let thread = std::thread::Builder::new().stack_size(MONITOR_STACK);
            monitor = thread.spawn(move || handed.recv().into_iter().for_each(Monitor::run));
        })?;
        let Proven { channel, mut enforcement, mut layout, keeper, proxy_door, .. } = proven;
        // Only now, so that no secret is in the memory that the guest was forked from.
        let proxy = (!policy.network.allow.is_empty()).then(|| Proxy::new(&policy.network).map(Arc::new));
        let (proxy, authorities) = (proxy.transpose()?, layout.scripts.join(AUTHORITIES));
        if let Some(proxy) = &proxy {
            layout.env.extend(proxy.environment(PROXY.into(), &authorities));
            enforcement.caveats.extend(proxy.caveats());
            enforcement.grants.hosts = policy.network.allow.iter().map(ToString::to_string).collect();
            enforcement.guarantees.entry(Guarantee::Network).and_modify(|held| held.by.push("proxy".into()));
        }
        let watch = || {
            let tunnelled = proxy.clone().filter(|_| proxy_door.is_none());
            proxy.iter().zip(proxy_door).try_for_each(|(proxy, door)| proxy.listen(door))?;
            let (monitor, link) = (Mutex::new(Some(monitor?)), Arc::new(Link::new(channel)?));
            let passages = tunnelled.map(|proxy| Passages::new(proxy, link.clone())).transpose()?;
            let watcher = Monitor::new(link.clone(), keeper, passages);
            hand_over.send(watcher).map_err(|_| io::ErrorKind::BrokenPipe)?;
            io::Result::Ok(Arc::new(Self {
                link,
                enforcement,
                layout,
                proxy,
                jobs_started: 0.into(),
                hung_up: false.into(),
                disk_limit: policy.limits.disk,
                monitor,
            }))
        };
        let sandbox = watch().map_err(|error| {
            let cause = format!("could not start the thread that keeps the limits: {error}");
            Refusal::unavailable(cause, "raise the limits on processes and open files (ulimit -u, ulimit -n)")
        })?;
        if let Some(text) = sandbox.proxy.as_ref().and_then(|proxy| proxy.authorities()) {
            let write = Call::Write { path: authorities.into(), mode: None };
            call::perform(&sandbox, write, Source::Bytes(text.into()), &mut |_| Ok(()))?;
        }
        Ok(sandbox)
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
