//! From a policy to a sandbox that is ready for work: the proved box, its monitor and its proxy.

use std::io;
use std::sync::{Arc, mpsc};

use shutfast_api::{Error, Guarantee};
use shutfast_backends::{Backends, PROXY, SandboxSpec, Verified};
use shutfast_egress::Proxy;
use shutfast_protocol::FileOp;

use crate::call::{self, Source};
use crate::instance::Instance;
use crate::link::Link;
use crate::monitor::Monitor;
use crate::protection::Protection;
use crate::tunnels::ProxyTunnels;

const AUTHORITIES: &str = "authorities.pem";
/// It walks a workspace to the greatest depth that is allowed. Only what it touches takes memory.
const MONITOR_STACK: usize = 2 << 20;

impl Instance {
    pub fn open(backends: &Backends, spec: SandboxSpec) -> Result<Arc<Self>, Error> {
        let policy = spec.policy;
        let mut protection = Protection::plan(&spec)?;
        let (spec, survey) = match &mut protection {
            Some(Protection { survey, extras }) => (extras.added_to(spec), Some(survey)),
            None => (spec, None),
        };
        let starting = backends.start(spec)?;
        // The thread and the watchdog start while the sandbox is still confining itself.
        let (hand_over, handed) = mpsc::channel::<Monitor>();
        let thread = std::thread::Builder::new().stack_size(MONITOR_STACK);
        let monitor = thread.spawn(move || {
            if let Ok(monitor) = handed.recv() {
                monitor.run();
            }
        });
        if let Some(survey) = survey {
            survey.start_watchdog()?;
        }
        let mut verified = starting.verify()?;
        let guard = protection.map(|protection| protection.into_guard(&mut verified));
        let Verified {
            channel,
            mut enforcement,
            mut layout,
            handle,
            proxy_listener,
            ..
        } = verified;
        // Only now, so that no secret is in the memory that the guest was forked from.
        let proxy =
            (!policy.network.allow.is_empty()).then(|| Proxy::new(&policy.network).map(Arc::new));
        let (proxy, authorities) = (proxy.transpose()?, layout.scripts.join(AUTHORITIES));
        if let Some(proxy) = &proxy {
            layout
                .env
                .extend(proxy.environment(PROXY.into(), &authorities));
            enforcement.caveats.extend(proxy.caveats());
            enforcement.grants.hosts = policy
                .network
                .allow
                .iter()
                .map(ToString::to_string)
                .collect();
            enforcement
                .guarantees
                .entry(Guarantee::Network)
                .and_modify(|held| held.by.push("proxy".into()));
        }
        let watch = || {
            let tunnelled = proxy.clone().filter(|_| proxy_listener.is_none());
            proxy
                .iter()
                .zip(proxy_listener)
                .try_for_each(|(proxy, door)| proxy.listen(door))?;
            let (monitor, link) = (monitor?, Arc::new(Link::new(channel)?));
            let passages = tunnelled
                .map(|proxy| ProxyTunnels::new(proxy, link.clone()))
                .transpose()?;
            let watcher = Monitor::new(link.clone(), handle, passages);
            hand_over
                .send(watcher)
                .map_err(|_| io::ErrorKind::BrokenPipe)?;
            io::Result::Ok(Arc::new(Self::new(
                link,
                enforcement,
                layout,
                proxy,
                policy.limits.disk,
                monitor,
            )))
        };
        let sandbox = watch().map_err(|error| {
            let cause = format!("could not start the thread that keeps the limits: {error}");
            Error::unavailable(
                cause,
                "raise the limits on processes and open files (ulimit -u, ulimit -n)",
            )
        })?;
        if let Some(text) = sandbox.proxy.as_ref().and_then(|proxy| proxy.authorities()) {
            let write = FileOp::Write {
                path: authorities.into(),
                mode: None,
            };
            call::perform(&sandbox, write, Source::Bytes(text.into()), &mut |_| Ok(()))?;
        }
        if let Some(guard) = guard {
            sandbox.set_guard(guard);
        }
        Ok(sandbox)
    }
}
