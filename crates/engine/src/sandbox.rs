//! A proven box with its monitor running.

use std::io;
use std::net::Shutdown;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use shutfast_backends::{Backends, Layout, Proven};
use shutfast_guest::protocol::JobId;
use shutfast_policy::{Enforcement, Policy, Refusal};

use crate::link::Link;
use crate::monitor::Monitor;

const MONITOR_STACK: usize = 256 << 10;

/// Dropping it ends everything inside, and waits until nothing is left.
pub(crate) struct Sandbox {
    pub link: Arc<Link>,
    pub enforcement: Enforcement,
    pub layout: Layout,
    jobs_started: AtomicU32,
    monitor: Option<JoinHandle<()>>,
}

impl Sandbox {
    pub fn open(backends: &Backends, policy: &Policy, implicit: &[PathBuf]) -> Result<Self, Refusal> {
        let (hand_over, handed) = mpsc::channel();
        let mut monitor = Err(io::ErrorKind::NotFound.into());
        let proven = backends.open(policy, implicit, || {
            let thread = std::thread::Builder::new().stack_size(MONITOR_STACK);
            monitor = thread.spawn(move || handed.recv().into_iter().for_each(Monitor::run));
        })?;
        let Proven { channel, enforcement, layout, keeper, .. } = proven;
        let watch = || {
            let (monitor, link) = (Some(monitor?), Arc::new(Link::new(channel)?));
            hand_over.send(Monitor::new(link.clone(), keeper)).map_err(|_| io::ErrorKind::BrokenPipe)?;
            io::Result::Ok(Self { link, enforcement, layout, jobs_started: 0.into(), monitor })
        };
        watch().map_err(|error| {
            let cause = format!("could not start the thread that keeps the limits: {error}");
            Refusal::unavailable(cause, "raise the limits on processes and open files (ulimit -u, ulimit -n)")
        })
    }

    pub fn next_job(&self) -> JobId {
        self.jobs_started.fetch_add(1, Ordering::Relaxed) + 1
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.link.close(Shutdown::Both);
        // A monitor that panicked has printed why, and has dropped the box as it unwound.
        drop(self.monitor.take().map(JoinHandle::join));
    }
}
