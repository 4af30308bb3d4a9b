//! Starts a pod and verifies it: its stored manifest, what its guest finds inside, and its network.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::{Error, Guarantee};
use shutfast_policy::{KubernetesSettings, Policy};

use super::canary::CanaryListener;
use super::client::ClusterClient;
use super::manifest::{self, PodNetwork};
use super::network_policy::ensure_deny_all;
use super::pod::{PodHandle, remove_orphans};
use crate::container;
use crate::container::{Canary, ContainerPlan, ContainerReadback};

/// How long a cluster may take to apply its network rules to a new pod.
const RULES_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a control pod's success counts for its node.
const CONTROL_LIFETIME: Duration = Duration::from_secs(600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

/// Makes verified pods in one namespace.
pub(super) struct PodFactory {
    pub settings: KubernetesSettings,
    pub client: Arc<ClusterClient>,
    swept_at: Mutex<Option<Instant>>,
    /// For each node, when a control pod there last reached the canary.
    controlled_at: Mutex<HashMap<String, Instant>>,
}

/// A pod whose guest has reported what it found, and that has had no workload.
pub(super) struct ReadyPod {
    pub handle: PodHandle,
    pub readback: ContainerReadback,
    node: String,
}

impl PodFactory {
    pub fn connect(settings: &KubernetesSettings) -> Result<Self, Error> {
        if settings.guest_image.is_none() {
            return Err(Error::invalid(
                "nothing ran: the `kubernetes` back end needs kubernetes.guest_image",
                "name an image that was built from deploy/Dockerfile",
            ));
        }
        Ok(Self {
            settings: settings.clone(),
            client: Arc::new(ClusterClient::connect(settings.namespace.as_deref())?),
            swept_at: Mutex::default(),
            controlled_at: Mutex::default(),
        })
    }

    pub fn verified_pod(&self, policy: &Policy) -> Result<ReadyPod, Error> {
        self.sweep_if_due()?;
        if !policy.requires(Guarantee::Network) {
            return self.start_pod(policy, PodNetwork::Open, None, None);
        }
        ensure_deny_all(&self.client)?;
        let listener = CanaryListener::start(&self.client, self.settings.canary_address)?;
        // The first control pod starts at the same time, since it may well land on the same node.
        let (pod, first_control) = std::thread::scope(|scope| {
            let control = std::thread::Builder::new()
                .spawn_scoped(scope, || self.run_control(policy, &listener, None));
            let canary = canary(&listener, false);
            let pod = self.start_pod(policy, PodNetwork::Denied, Some(canary), None);
            (pod, control.map(|thread| thread.join()))
        });
        let pod = pod?;
        if pod.readback.canary_answered != Some(false) {
            return Err(Error::unavailable(
                "this cluster does not enforce its NetworkPolicy: a pod that it denies all traffic reached shutfast's canary",
                "install a network plugin that enforces policies, such as Calico or Cilium",
            ));
        }
        // The thread either could not start or panicked.
        let Ok(Ok(first_control)) = first_control else {
            return Err(Error::unavailable(
                "the canary's control could not be run",
                "check ulimit -u",
            ));
        };
        first_control?;
        self.run_control(policy, &listener, Some(&pod.node))?;
        Ok(pod)
    }

    fn sweep_if_due(&self) -> Result<(), Error> {
        let mut swept_at = self.swept_at.lock();
        if swept_at.is_none_or(|time| time.elapsed() > SWEEP_INTERVAL) {
            remove_orphans(&self.client)?;
            *swept_at = Some(Instant::now());
        }
        Ok(())
    }

    /// Checks that a pod with no NetworkPolicy, on `node` or else on any node, reaches the canary. Without that, a
    /// denied pod's failure to reach it would show nothing. A recent success is not repeated.
    fn run_control(
        &self,
        policy: &Policy,
        listener: &CanaryListener,
        node: Option<&str>,
    ) -> Result<(), Error> {
        let mut controlled_at = self.controlled_at.lock();
        controlled_at.retain(|_, time| time.elapsed() < CONTROL_LIFETIME);
        let is_known = match node {
            Some(node) => controlled_at.contains_key(node),
            None => !controlled_at.is_empty(),
        };
        if is_known {
            return Ok(());
        }
        let canary = canary(listener, true);
        // The control pod is deleted at the end of this statement.
        let ReadyPod { readback, node, .. } =
            self.start_pod(policy, PodNetwork::Control, Some(canary), node)?;
        if readback.canary_answered != Some(true) || !listener.was_reached() {
            return Err(listener.unreachable());
        }
        controlled_at.insert(node, Instant::now());
        Ok(())
    }

    fn start_pod(
        &self,
        policy: &Policy,
        network: PodNetwork,
        canary: Option<Canary>,
        node: Option<&str>,
    ) -> Result<ReadyPod, Error> {
        let random = container::random()?;
        let name = format!("shutfast-{random:016x}");
        let uid = manifest::uid(random);
        let requested = manifest::pod(&name, uid, policy, network, node);
        let timeout = self.settings.start_timeout.0;
        let (handle, stored) = PodHandle::start(&self.client, &name, &requested, timeout)?;
        manifest::check_stored(&stored, &requested)?;
        let plan = ContainerPlan {
            scratch: manifest::SCRATCH_MOUNTS.map(|(path, _)| path.into()).into(),
            max_file_bytes: policy
                .requires(Guarantee::Disk)
                .then_some(policy.limits.disk.0),
            canary,
            ..container::base_plan(policy, uid)
        };
        let readback = container::exchange_plan(&handle.channel, &plan)
            .map_err(|failure| handle.explain(failure))?;
        let node = stored.spec.as_ref().and_then(|spec| spec.node_name.clone());
        Ok(ReadyPod {
            handle,
            readback,
            node: node.unwrap_or_default(),
        })
    }
}

fn canary(listener: &CanaryListener, should_answer: bool) -> Canary {
    Canary {
        address: listener.address,
        should_answer,
        timeout: RULES_TIMEOUT,
    }
}
