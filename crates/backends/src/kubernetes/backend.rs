//! Takes a verified pod, from the pool or new, and returns it as an instance with its report.

use std::sync::Arc;

use parking_lot::Mutex;
use shutfast_api::{BackendName, Enforcement, Error, Guarantee, Held, Mechanism};
use shutfast_policy::{KubernetesSettings, Policy};

use super::network_policy::{DenyAllPolicy, ensure_deny_all};
use super::pool::PodPools;
use super::verify::{PodFactory, ReadyPod};
use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::container;
use crate::container::{ContainerReadback, HandshakeError};
use crate::verified::Verified;

#[derive(Default)]
pub(crate) struct Cluster {
    /// One for each distinct `kubernetes` table in the config.
    factories: Mutex<Vec<Arc<PodFactory>>>,
    pools: PodPools,
}

impl Backend for Cluster {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            makes_namespaces: false,
            programs: ProgramSource::Image,
            is_local: false,
            allow_list: true,
            terminal: true,
            preload: false,
            pooled: false,
            layers: false,
            own_generations: None,
        }
    }

    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
        let policy = launch.spec.policy;
        let is_server = launch.host.is_server;
        Ok(Box::new(move || self.open(policy, is_server)))
    }
}

impl Cluster {
    fn open(&self, policy: &Policy, is_server: bool) -> Result<Verified, Error> {
        let factory = self.factory(&policy.kubernetes)?;
        let ReadyPod {
            handle, readback, ..
        } = if is_server {
            self.pooled_or_new_pod(&factory, policy)?
        } else {
            factory.verified_pod(policy)?
        };
        let channel = handle
            .channel
            .try_clone()
            .map_err(|error| handle.explain(HandshakeError::NoAnswer(error)))?;
        Ok(Verified {
            channel,
            enforcement: report(policy, &readback),
            layout: container::layout(&readback),
            handle: Box::new(handle),
            proxy_listener: None,
            read_only: Vec::new(),
        })
    }

    fn pooled_or_new_pod(
        &self,
        factory: &Arc<PodFactory>,
        policy: &Policy,
    ) -> Result<ReadyPod, Error> {
        // The namespace's policies may have changed since a pooled pod was verified.
        if policy.requires(Guarantee::Network)
            && ensure_deny_all(&factory.client)? == DenyAllPolicy::Missing
        {
            self.pools.clear();
        }
        let pod = match self.pools.take(policy) {
            Some(pod) => pod,
            None => factory.verified_pod(policy)?,
        };
        self.pools.refill(factory, policy);
        Ok(pod)
    }

    fn factory(&self, settings: &KubernetesSettings) -> Result<Arc<PodFactory>, Error> {
        let mut factories = self.factories.lock();
        if let Some(known) = factories.iter().find(|known| known.settings == *settings) {
            return Ok(known.clone());
        }
        let factory = Arc::new(PodFactory::connect(settings)?);
        factories.push(factory.clone());
        Ok(factory)
    }
}

fn report(policy: &Policy, readback: &ContainerReadback) -> Enforcement {
    let network = match readback.canary_answered {
        Some(false) => Held::by_kernel([Mechanism::NetworkPolicy, Mechanism::Seccomp]),
        _ => Held::NOT,
    };
    let disk = if readback.scratch_bytes <= policy.limits.disk.0 {
        Held::by_kernel([Mechanism::TmpfsSize])
    } else {
        Held::NOT
    };
    let mut report = container::report(BackendName::Kubernetes, policy, readback, network, disk);
    if readback.canary_answered.is_some() {
        let caveat = "the network was tried by outgoing TCP to one address; \
                      the rest is the cluster's reading of the same policy";
        report.caveats.push(caveat.into());
    }
    if policy.runtime.is_some() {
        let caveat = "what the RuntimeClass stands for is the cluster's word: \
                      a second kernel is not confirmed";
        report.caveats.push(caveat.into());
    }
    report
}
