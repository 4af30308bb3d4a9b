//! A pod for each sandbox. A cluster may accept a NetworkPolicy and ignore it, so each pod tries a canary.

mod api;
mod manifest;
mod network;
mod pod;
mod pool;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::{BackendName, Error, Guarantee, Held};
use shutfast_policy::Policy;

use self::api::Api;
use self::manifest::Purpose;
use self::pod::Pod;
use self::pool::Pools;
use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::contained::{self, Failure};
use crate::container::{Canary, Found, Wanted};
use crate::jailed;
use crate::verified::Verified;

/// How long a cluster's rules for a new pod may take to arrive.
const RULES_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it stands that the canary can be reached, and that no pod has been left behind.
const CONTROL_LASTS: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Cluster {
    places: Mutex<Vec<Arc<Place>>>,
    pools: Pools,
}

/// One namespace, and the canary's address for it.
struct Place {
    settings: shutfast_policy::KubernetesSettings,
    api: Arc<Api>,
    swept: Mutex<Option<Instant>>,
    /// When a pod on each node last reached the canary.
    controlled: Mutex<HashMap<String, Instant>>,
}

/// A pod that has been proved, and has had no workload.
struct Ready {
    pod: Pod,
    found: Found,
    node: String,
}

impl Backend for Cluster {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            programs: ProgramSource::Image,
            is_local: false,
            allow_list: true,
            terminal: true,
            preload: false,
            pooled: false,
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
        let place = self.place(policy)?;
        // The policies may have changed since a pooled pod was proved.
        if is_server && policy.requires(Guarantee::Network) && !network::check_policies(&place.api)?
        {
            self.pools.empty();
        }
        let pooled = is_server.then(|| self.pools.take(policy)).flatten();
        let Ready { pod, found, .. } = pooled.map_or_else(|| place.prove(policy), Ok)?;
        if is_server {
            self.pools.refill(&place, policy);
        }
        let network = match found.canary_answered {
            Some(false) => jailed::kernel(&["NetworkPolicy", "seccomp"], None),
            _ => Held::NOT,
        };
        let fits = found.scratch_bytes <= policy.limits.disk.0;
        let disk = if fits {
            jailed::kernel(&["tmpfs size"], None)
        } else {
            Held::NOT
        };
        let mut enforcement =
            contained::report(BackendName::Kubernetes, policy, &found, network, disk);
        enforcement.caveats.extend(jailed::those_that_apply([(
            found.canary_answered.is_some(),
            "the network was tried by outgoing TCP to one address; the rest is the cluster's reading of the same policy",
        ), (policy.runtime.is_some(), "what the RuntimeClass stands for is the cluster's word: a second kernel is not confirmed")]));
        let channel = pod
            .channel
            .try_clone()
            .map_err(|error| pod.explain(Failure::Silent(error)))?;
        Ok(Verified {
            channel,
            enforcement,
            layout: contained::layout(&found),
            handle: Box::new(pod),
            proxy_listener: None,
            read_only: Vec::new(),
        })
    }

    fn place(&self, policy: &Policy) -> Result<Arc<Place>, Error> {
        let mut places = self.places.lock();
        if let Some(known) = places
            .iter()
            .find(|place| place.settings == policy.kubernetes)
        {
            return Ok(known.clone());
        }
        if policy.kubernetes.guest_image.is_none() {
            let message = "nothing ran: the `kubernetes` back end needs kubernetes.guest_image";
            return Err(Error::invalid(
                message,
                "name an image that was built from deploy/Dockerfile",
            ));
        }
        let api = Arc::new(Api::connect(policy.kubernetes.namespace.clone())?);
        let place = Arc::new(Place {
            settings: policy.kubernetes.clone(),
            api,
            swept: None.into(),
            controlled: Mutex::default(),
        });
        places.push(place.clone());
        Ok(place)
    }
}

impl Place {
    fn sweep(&self) -> Result<(), Error> {
        let mut swept = self.swept.lock();
        if swept.is_none_or(|when| when.elapsed() > CONTROL_LASTS) {
            *swept = pod::remove_orphans(&self.api).map(|()| Some(Instant::now()))?;
        }
        Ok(())
    }

    fn prove(&self, policy: &Policy) -> Result<Ready, Error> {
        self.sweep()?;
        if !policy.requires(Guarantee::Network) {
            return self.start(policy, Purpose::Open, None, None);
        }
        network::check_policies(&self.api)?;
        let listener = network::listen(&self.api, self.settings.canary_address)?;
        let canary = |should_answer| {
            Some(Canary {
                address: listener.address,
                should_answer,
                timeout: RULES_TIMEOUT,
            })
        };
        // Silence proves nothing unless a pod with no policy, on the same node, is answered.
        let control = |node: Option<&str>| {
            let mut controlled = self.controlled.lock();
            controlled.retain(|_, when| when.elapsed() < CONTROL_LASTS);
            if node.map_or(controlled.is_empty(), |node| !controlled.contains_key(node)) {
                let Ready { found, node, .. } =
                    self.start(policy, Purpose::Control, canary(true), node)?;
                if found.canary_answered != Some(true) || !listener.was_reached() {
                    return Err(network::unreachable(listener.address));
                }
                controlled.insert(node, Instant::now());
            }
            Ok(())
        };
        // The first is tried meanwhile, since it may well land on the same node.
        let (ready, controlled) = std::thread::scope(|scope| {
            let controlled = std::thread::Builder::new().spawn_scoped(scope, || control(None));
            (
                self.start(policy, Purpose::Shut, canary(false), None),
                controlled.map(|thread| thread.join()),
            )
        });
        let ready = ready?;
        if ready.found.canary_answered != Some(false) {
            return Err(Error::unavailable(
                "this cluster does not enforce its NetworkPolicy: a pod that it denies all traffic reached shutfast's canary",
                "install a network plugin that enforces policies, such as Calico or Cilium",
            ));
        }
        match controlled {
            Ok(Ok(controlled)) => controlled
                .and_then(|()| control(Some(&ready.node)))
                .map(|()| ready),
            _ => Err(Error::unavailable(
                "the canary's control could not be run",
                "check ulimit -u",
            )),
        }
    }

    fn start(
        &self,
        policy: &Policy,
        purpose: Purpose,
        canary: Option<Canary>,
        node: Option<&str>,
    ) -> Result<Ready, Error> {
        let random = contained::random()?;
        let (name, uid) = (format!("shutfast-{random:016x}"), manifest::uid(random));
        let mut asked = manifest::pod(&name, uid, policy, purpose);
        asked["spec"]["nodeName"] = node.into();
        let (pod, record) = Pod::start(&self.api, &name, &asked, self.settings.start_timeout.0)?;
        manifest::check(&record, &asked)?;
        let wanted = Wanted {
            scratch: manifest::SCRATCH
                .iter()
                .map(|(path, _)| path.into())
                .collect(),
            most_file_bytes: policy
                .requires(Guarantee::Disk)
                .then_some(policy.limits.disk.0),
            canary,
            ..contained::wanted(policy, uid)
        };
        let found =
            contained::question(&pod.channel, &wanted).map_err(|failure| pod.explain(failure))?;
        Ok(Ready {
            pod,
            found,
            node: record["spec"]["nodeName"]
                .as_str()
                .unwrap_or_default()
                .into(),
        })
    }
}
