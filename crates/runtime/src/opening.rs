//! From a spec to an instance that is ready for work: verified, with its report sealed and its monitor running.

use std::io;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use shutfast_api::{Enforcement, Error, Guarantee, Held, Mechanism, Strength};
use shutfast_backends::{Backends, InstanceHandle, Layout, PROXY, SandboxSpec, Verified};
use shutfast_egress::Proxy;
use shutfast_policy::{Limits, Policy};
use shutfast_protocol::FileOp;

use crate::call::{FileCall, Source};
use crate::instance::{Instance, SealedReport};
use crate::link::GuestLink;
use crate::monitor::Monitor;
use crate::packages;
use crate::protection::{Protection, ReportedPaths};
use crate::review::InstanceReview;
use crate::tunnels::ProxyTunnels;

/// The monitor walks a workspace to the greatest depth that is allowed. Only what it touches takes memory.
const MONITOR_STACK_BYTES: usize = 2 << 20;

impl Instance {
    /// Builds and verifies an instance. There is no other way to get one.
    pub fn open(backends: &Backends, spec: SandboxSpec) -> Result<Arc<Self>, Error> {
        if spec.policy.review {
            shutfast_changes::check_policy(spec.policy)?;
        }
        // Nothing runs in a trial, so it is spared the inventory of the workspace.
        if !spec.policy.review || spec.is_trial {
            return Self::build(backends, spec, None);
        }
        let review = Arc::new(InstanceReview::open(backends, &spec)?);
        let instance = Self::build(
            backends,
            review.added_to(spec),
            Some((&review, spec.policy)),
        )
        .map_err(|error| review.name_originals(error))?;
        instance.review.get_or_init(|| review.clone());
        Ok(instance)
    }

    /// A review comes with the policy that the operator wrote.
    fn build(
        backends: &Backends,
        spec: SandboxSpec,
        review: Option<(&InstanceReview, &Policy)>,
    ) -> Result<Arc<Self>, Error> {
        let policy = spec.policy;
        let implicit_reads = spec.implicit_reads;
        let copies = review.map(|(review, _)| review.copies());
        let mut protection = Protection::plan(&spec, copies.unwrap_or_default())?;
        let (spec, survey) = match &mut protection {
            Some(Protection { survey, extras }) => (extras.added_to(spec), Some(survey)),
            None => (spec, None),
        };
        let starting = backends.start(spec)?;
        // These two start while the instance is still confining itself. The watchdog is cheaper with no thread.
        if let Some(survey) = survey {
            survey.start_watchdog()?;
        }
        let monitor = MonitorThread::spawn();
        let mut verified = starting.verify()?;
        verified.enforcement.grants.ports = spec.published_ports.into();
        if let Some((review, written)) = review {
            let report = &mut verified.enforcement;
            report.policy_digest = written.digest();
            report.caveats.extend(review.caveats.iter().cloned());
        }
        let protected = protection.map(|protection| protection.apply(&mut verified));
        let Verified {
            channel,
            enforcement,
            mut layout,
            handle,
            proxy_listener,
            ..
        } = verified;
        // The proxy is made only now, so that no secret is in the memory that the guest was forked from.
        let proxy = make_proxy(policy, &mut layout)?;
        let (guard, paths) = protected.unzip();
        let report = seal_report(enforcement, paths, proxy.as_deref(), policy);

        let system_view = handle.system_view();
        let (link, thread) = monitor
            .and_then(|monitor| monitor.begin(channel, handle, proxy.as_ref(), proxy_listener))
            .map_err(cannot_monitor)?;
        let disk = policy.limits.disk;
        let instance = Self::new(link, report, layout, proxy, disk, thread, system_view);
        let instance = Arc::new(instance);
        write_authorities(&instance)?;
        write_python_hook(&instance, policy, implicit_reads)?;
        if let Some(guard) = guard {
            instance.set_guard(guard);
        }
        Ok(instance)
    }
}

/// Adds what the runtime enforces to what the back end verified. Nothing changes the report after this.
fn seal_report(
    mut report: Enforcement,
    paths: Option<ReportedPaths>,
    proxy: Option<&Proxy>,
    policy: &Policy,
) -> SealedReport {
    if let Some(paths) = paths {
        report.grants.hidden = paths.hidden;
        report.grants.protected = paths.protected;
        if let Some(caveat) = paths.caveat {
            report.caveats.push(caveat);
        }
    }
    if let Some(proxy) = proxy {
        report.caveats.extend(proxy.caveats());
        let allowed = policy.network.allow.iter();
        report.grants.hosts = allowed.map(ToString::to_string).collect();
        if let Some(network) = report.guarantees.get_mut(&Guarantee::Network) {
            network.by.push(Mechanism::Proxy);
        }
    }
    report.cpu_time = cpu_time_report(&policy.limits);
    SealedReport::new(report)
}

/// The guest holds this limit, under every back end that accepts it.
pub(crate) fn cpu_time_report(limits: &Limits) -> Option<Held> {
    let held = || Held::by(Strength::Supervised, [Mechanism::Supervisor]);
    limits.cpu_time.is_some().then(held)
}

/// Makes the proxy, if the policy has an allow-list, and points the workload's environment at it.
fn make_proxy(policy: &Policy, layout: &mut Layout) -> Result<Option<Arc<Proxy>>, Error> {
    if policy.network.allow.is_empty() {
        return Ok(None);
    }
    let proxy = Proxy::new(&policy.network)?;
    let env = proxy.environment(PROXY.into(), &authorities_path(layout));
    layout.env.extend(env);
    Ok(Some(Arc::new(proxy)))
}

fn authorities_path(layout: &Layout) -> PathBuf {
    layout.scripts.join("authorities.pem")
}

/// Gives the instance the certificates that it needs to trust the proxy, if it needs any.
fn write_authorities(instance: &Arc<Instance>) -> Result<(), Error> {
    let Some(text) = instance
        .proxy
        .as_ref()
        .and_then(|proxy| proxy.authorities())
    else {
        return Ok(());
    };
    let write = FileOp::Write {
        path: authorities_path(&instance.layout).into(),
        mode: None,
    };
    FileCall::new(write).send(instance, Source::Bytes(text.into()))
}

/// Gives an instance the module that tells Python where packages are and where they go.
fn write_python_hook(
    instance: &Arc<Instance>,
    policy: &Policy,
    implicit_reads: &[PathBuf],
) -> Result<(), Error> {
    let Some((path, text)) = packages::python_hook(policy, &instance.layout, implicit_reads) else {
        return Ok(());
    };
    let write = FileOp::Write {
        path: path.into(),
        mode: None,
    };
    FileCall::new(write).send(instance, Source::Bytes(text.into()))
}

/// A thread that waits to be given its monitor, and ends if it is given none.
struct MonitorThread {
    sender: mpsc::Sender<Monitor>,
    thread: JoinHandle<()>,
}

impl MonitorThread {
    fn spawn() -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel::<Monitor>();
        let thread = std::thread::Builder::new()
            .stack_size(MONITOR_STACK_BYTES)
            .spawn(move || {
                if let Ok(monitor) = receiver.recv() {
                    monitor.run();
                }
            })?;
        Ok(Self { sender, thread })
    }

    /// Connects the proxy to the instance, and starts the monitor.
    fn begin(
        self,
        channel: UnixStream,
        handle: Box<dyn InstanceHandle>,
        proxy: Option<&Arc<Proxy>>,
        proxy_listener: Option<TcpListener>,
    ) -> io::Result<(Arc<GuestLink>, JoinHandle<()>)> {
        let link = Arc::new(GuestLink::new(channel)?);
        let mut tunnels = None;
        match (proxy, proxy_listener) {
            (Some(proxy), Some(listener)) => proxy.listen(listener)?,
            (Some(proxy), None) => tunnels = Some(ProxyTunnels::new(proxy.clone(), link.clone())?),
            (None, _) => {}
        }
        let monitor = Monitor::new(link.clone(), handle, tunnels);
        self.sender
            .send(monitor)
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok((link, self.thread))
    }
}

fn cannot_monitor(error: io::Error) -> Error {
    Error::unavailable(
        format!("could not start the thread that keeps the limits: {error}"),
        "raise the limits on processes and open files (ulimit -u, ulimit -n)",
    )
}
