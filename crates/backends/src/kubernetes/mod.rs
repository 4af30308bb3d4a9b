//! A pod for each sandbox. A cluster may accept a NetworkPolicy and ignore it, so each pod tries a canary.

mod api;
mod manifest;
mod network;
mod pod;
mod pool;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_jail::container::{Canary, Found, Wanted};
use shutfast_policy::{Backend, Guarantee, Held, Policy, Refusal};

use self::api::Api;
use self::manifest::Purpose;
use self::pod::Pod;
use self::pool::Pools;
use crate::contained::{self, Failure};
use crate::{Proven, jailed};

/// How long a cluster's rules for a new pod may take to arrive.
const RULES_PATIENCE: Duration = Duration::from_secs(5);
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
    controlled: Mutex<Option<Instant>>,
}

/// A pod that has been proved, and has had no workload.
struct Ready {
    pod: Pod,
    found: Found,
}

impl Cluster {
    pub fn open(&self, policy: &Policy, is_server: bool) -> Result<Proven, Refusal> {
        let place = self.place(policy)?;
        let pooled = is_server.then(|| self.pools.take(policy)).flatten();
        let Ready { pod, found } = pooled.map_or_else(|| place.prove(policy), Ok)?;
        // A policy that opens the network may have come since a pooled pod was proved.
        policy.requires(Guarantee::Network).then(|| network::check_policies(&place.api)).transpose()?;
        if is_server {
            self.pools.refill(&place, policy);
        }
        let network = match found.canary_answered {
            Some(false) => jailed::kernel(&["NetworkPolicy", "seccomp"], None),
            _ => Held::NOT,
        };
        let fits = found.scratch_bytes <= policy.limits.disk.0;
        let disk = if fits { jailed::kernel(&["tmpfs size"], None) } else { Held::NOT };
        let mut enforcement = contained::report(Backend::Kubernetes, policy, &found, network, disk);
        enforcement.caveats.extend(jailed::those_that_apply([(
            found.canary_answered.is_some(),
            "the network was tried by outgoing TCP to one address; the rest is the cluster's reading of the same policy",
        )]));
        let channel = pod.channel.try_clone().map_err(|error| pod.explain(Failure::Silent(error)))?;
        Ok(Proven {
            channel,
            enforcement,
            layout: contained::layout(&found),
            keeper: Box::new(pod),
            proxy_door: None,
        })
    }

    fn place(&self, policy: &Policy) -> Result<Arc<Place>, Refusal> {
        let mut places = self.places.lock();
        if let Some(known) = places.iter().find(|place| place.settings == policy.kubernetes) {
            return Ok(known.clone());
        }
        if policy.kubernetes.guest_image.is_none() {
            let message = "nothing ran: the `kubernetes` back end needs kubernetes.guest_image";
            return Err(Refusal::invalid(message, "name an image that was built from deploy/Dockerfile"));
        }
        let api = Arc::new(Api::connect(policy.kubernetes.namespace.clone())?);
        let place = Arc::new(Place {
            settings: policy.kubernetes.clone(),
            api,
            swept: None.into(),
            controlled: None.into(),
        });
        places.push(place.clone());
        Ok(place)
    }
}

/// Does `work` unless it was done lately.
fn refresh(done: &Mutex<Option<Instant>>, work: impl FnOnce() -> Result<(), Refusal>) -> Result<(), Refusal> {
    let mut done = done.lock();
    if done.is_none_or(|when| when.elapsed() > CONTROL_LASTS) {
        *done = work().map(|()| Some(Instant::now()))?;
    }
    Ok(())
}

impl Place {
    fn prove(&self, policy: &Policy) -> Result<Ready, Refusal> {
        refresh(&self.swept, || pod::remove_orphans(&self.api))?;
        if !policy.requires(Guarantee::Network) {
            return self.start(policy, Purpose::Open, None);
        }
        network::check_policies(&self.api)?;
        let listener = network::listen(&self.api, self.settings.canary_address)?;
        let canary = |should_answer| {
            Some(Canary { address: listener.address, should_answer, patience: RULES_PATIENCE })
        };
        // Silence proves nothing unless a pod with no policy is answered.
        let control = || {
            let answered =
                self.start(policy, Purpose::Control, canary(true))?.found.canary_answered == Some(true);
            if answered && listener.was_reached() {
                Ok(())
            } else {
                Err(network::unreachable(listener.address))
            }
        };
        let (ready, controlled) = std::thread::scope(|scope| {
            let controlled =
                std::thread::Builder::new().spawn_scoped(scope, || refresh(&self.controlled, control));
            (self.start(policy, Purpose::Shut, canary(false)), controlled.map(|thread| thread.join()))
        });
        let ready = ready?;
        if ready.found.canary_answered != Some(false) {
            return Err(Refusal::unavailable(
                "this cluster does not enforce its NetworkPolicy: a pod that it denies all traffic reached shutfast's canary",
                "install a network plugin that enforces policies, such as Calico or Cilium",
            ));
        }
        match controlled {
            Ok(Ok(controlled)) => controlled.map(|()| ready),
            _ => Err(Refusal::unavailable("the canary's control could not be run", "check ulimit -u")),
        }
    }

    fn start(&self, policy: &Policy, purpose: Purpose, canary: Option<Canary>) -> Result<Ready, Refusal> {
        let random = contained::random()?;
        let (name, uid) = (format!("shutfast-{random:016x}"), manifest::uid(random));
        let asked = manifest::pod(&name, uid, policy, purpose);
        let (pod, record) = Pod::start(&self.api, &name, &asked, self.settings.start_timeout.0)?;
        manifest::check(&record, &asked)?;
        let wanted = Wanted {
            scratch: manifest::SCRATCH.iter().map(|(path, _)| path.into()).collect(),
            most_file_bytes: policy.requires(Guarantee::Disk).then_some(policy.limits.disk.0),
            canary,
            ..contained::wanted(policy, uid)
        };
        let found = contained::question(&pod.channel, &wanted).map_err(|failure| pod.explain(failure))?;
        Ok(Ready { pod, found })
    }
}
