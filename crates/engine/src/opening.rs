//! From a policy to a sandbox that is ready for work: the proved box, its monitor and its proxy.

use std::io;
use std::sync::{Arc, mpsc};

use shutfast_backends::{Additions, Backends, PROXY, Proven};
use shutfast_egress::Proxy;
use shutfast_guest::protocol::Call;
use shutfast_policy::{Guarantee, Policy, Refusal};

use crate::call::{self, Source};
use crate::link::Link;
use crate::monitor::Monitor;
use crate::protection;
use crate::sandbox::Sandbox;
use crate::tunnels::Passages;

const AUTHORITIES: &str = "authorities.pem";
/// It walks a workspace to the greatest depth that is allowed. Only what it touches takes memory.
const MONITOR_STACK: usize = 2 << 20;

impl Sandbox {
    pub fn open(
        backends: &Backends,
        policy: &Policy,
        additions: Additions,
    ) -> Result<Arc<Self>, Refusal> {
        let (hand_over, handed) = mpsc::channel();
        let mut monitor = Err(io::ErrorKind::NotFound.into());
        let (proven, guard) = protection::open(backends, policy, additions, || {
            let thread = std::thread::Builder::new().stack_size(MONITOR_STACK);
            monitor = thread.spawn(move || handed.recv().into_iter().for_each(Monitor::run));
        })?;
        let Proven {
            channel,
            mut enforcement,
            mut layout,
            keeper,
            proxy_door,
            ..
        } = proven;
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
            let tunnelled = proxy.clone().filter(|_| proxy_door.is_none());
            proxy
                .iter()
                .zip(proxy_door)
                .try_for_each(|(proxy, door)| proxy.listen(door))?;
            let (monitor, link) = (monitor?, Arc::new(Link::new(channel)?));
            let passages = tunnelled
                .map(|proxy| Passages::new(proxy, link.clone()))
                .transpose()?;
            let watcher = Monitor::new(link.clone(), keeper, passages);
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
            Refusal::unavailable(
                cause,
                "raise the limits on processes and open files (ulimit -u, ulimit -n)",
            )
        })?;
        if let Some(text) = sandbox.proxy.as_ref().and_then(|proxy| proxy.authorities()) {
            let write = Call::Write {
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
