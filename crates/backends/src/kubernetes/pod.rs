//! A pod's life: starting it, connecting to its guest, learning why it ended, and deleting it.

use std::cell::Cell;
use std::fmt::Display;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodStatus};
use rustix::event::PollFlags;
use shutfast_api::text::quoted;
use shutfast_api::{Error, Time};
use shutfast_meter::{CheckReason, LimitStatus};
use shutfast_sys::is_ready;

use super::client::ClusterClient;
use super::lossless::Lossless;
use super::manifest::{self, RELAY_CONTAINER, SANDBOX_CONTAINER};
use crate::container::{HandshakeError, await_greeting};
use crate::internal_commands::POD_RELAY;
use crate::verified::InstanceHandle;

const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the kubelet has to say why a guest has gone.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A pod that has been pending for longer than this is taken to have no owner.
const MAX_PENDING_SECONDS: i64 = 3600;
/// The reasons for which a waiting container will never start.
const FATAL_WAITING_REASONS: [&str; 6] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
];

/// A pod that this process asked for. Dropping it deletes the pod.
struct OwnedPod {
    client: Arc<ClusterClient>,
    name: String,
}

impl Drop for OwnedPod {
    fn drop(&mut self) {
        if let Err(error) = self.client.delete_pod(&self.name) {
            eprintln!(
                "shutfast: a pod may be left for a later start to collect: {}",
                error.reason()
            );
        }
    }
}

/// A running pod, with the channel to its guest.
pub(super) struct PodHandle {
    pub channel: UnixStream,
    pod: OwnedPod,
    /// Whether the guest's end of the channel closed before ours did.
    was_lost: Cell<bool>,
}

impl PodHandle {
    /// Creates the pod and waits for its guest's greeting. Also returns the pod as the cluster has stored it.
    pub fn start(
        client: &Arc<ClusterClient>,
        name: &str,
        manifest: &Lossless<Pod>,
        timeout: Duration,
    ) -> Result<(Self, Lossless<Pod>), Error> {
        // It is owned first, because a request that fails may still have created it.
        let pod = OwnedPod {
            client: client.clone(),
            name: name.into(),
        };
        client.create_pod(manifest)?;
        let stored = wait_until_running(&pod, timeout)?;
        let handle = Self {
            channel: client.exec(name, RELAY_CONTAINER, ["shutfast", POD_RELAY])?,
            pod,
            was_lost: Cell::new(false),
        };
        await_greeting(&handle.channel, GREETING_TIMEOUT)
            .map_err(|failure| handle.explain(failure))?;
        Ok((handle, stored))
    }

    pub fn explain(&self, failure: HandshakeError) -> Error {
        match failure {
            HandshakeError::NoAnswer(error) => cannot_start(format_args!(
                "the guest in pods/{} did not answer: {error}",
                self.pod.name
            )),
            HandshakeError::Refused(error) => error,
        }
    }

    /// A channel that cannot be polled counts as closed.
    pub fn is_connected(&self) -> bool {
        is_ready(&self.channel, PollFlags::RDHUP, Duration::ZERO).is_ok_and(|hung_up| !hung_up)
    }

    /// Under cgroup v2 the memory limit kills the guest with everything else, so only the kubelet can tell.
    fn ran_out_of_memory(&self) -> io::Result<bool> {
        let OwnedPod { client, name } = &self.pod;
        let pod = client
            .watch_pod(name, STATUS_TIMEOUT, |pod| sandbox_exit(pod).is_some())
            .map_err(|error| io::Error::other(error.reason().to_owned()))?
            .ok_or_else(|| io::Error::other("its pod was deleted"))?;
        match sandbox_exit(&pod) {
            None => Ok(false),
            Some(exit) if exit.exit_code == 0 => Ok(false),
            Some(exit) if exit.reason.as_deref() == Some("OOMKilled") => Ok(true),
            Some(exit) => Err(io::Error::other(format!(
                "its pod ended: {}",
                describe(&exit.reason, &exit.message)
            ))),
        }
    }
}

impl InstanceHandle for PodHandle {
    fn check_limits(&mut self, check_reason: CheckReason) -> io::Result<LimitStatus> {
        if check_reason == CheckReason::RunEnded
            && self.was_lost.get()
            && self.ran_out_of_memory()?
        {
            return Ok(LimitStatus::OutOfMemory);
        }
        Ok(LimitStatus::Within(CHECK_INTERVAL))
    }

    fn kill(&self) -> io::Result<()> {
        self.was_lost.set(!self.is_connected());
        self.channel.shutdown(Shutdown::Both)
    }
}

fn wait_until_running(pod: &OwnedPod, timeout: Duration) -> Result<Lossless<Pod>, Error> {
    let is_settled = |pod: &Pod| {
        is_running(pod) || container_failure(pod).is_some() || phase(pod) == Some("Failed")
    };
    let stored = pod
        .client
        .watch_pod(&pod.name, timeout, is_settled)?
        .ok_or_else(|| cannot_start("it was deleted"))?;
    if is_running(&stored) {
        return Ok(stored);
    }
    let cause = container_failure(&stored).or_else(|| stored.status.as_ref().map(describe_status));
    Err(cannot_start(cause.unwrap_or_default()))
}

fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

/// The statuses of all the pod's containers, with the init containers first.
fn container_statuses(pod: &Pod) -> Vec<&ContainerStatus> {
    let Some(status) = &pod.status else {
        return Vec::new();
    };
    let init = status
        .init_container_statuses
        .as_deref()
        .unwrap_or_default();
    let main = status.container_statuses.as_deref().unwrap_or_default();
    init.iter().chain(main).collect()
}

/// Whether the sandbox's container and the relay's are both running.
fn is_running(pod: &Pod) -> bool {
    let running: Vec<&str> = container_statuses(pod)
        .into_iter()
        .filter(|status| {
            status
                .state
                .as_ref()
                .is_some_and(|state| state.running.is_some())
        })
        .map(|status| status.name.as_str())
        .collect();
    running.contains(&SANDBOX_CONTAINER) && running.contains(&RELAY_CONTAINER)
}

/// Describes the first container that has failed or will never start.
fn container_failure(pod: &Pod) -> Option<String> {
    for status in container_statuses(pod) {
        let name = &status.name;
        let Some(state) = &status.state else { continue };
        if let Some(waiting) = &state.waiting
            && let Some(reason) = &waiting.reason
            && FATAL_WAITING_REASONS.contains(&reason.as_str())
        {
            let cause = describe(&waiting.reason, &waiting.message);
            return Some(format!("{name:?} is at {cause}"));
        }
        if let Some(exit) = &state.terminated
            && exit.exit_code != 0
        {
            let cause = describe(&exit.reason, &exit.message);
            return Some(format!("{name:?} ended with {cause}"));
        }
    }
    None
}

fn sandbox_exit(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let sandbox = container_statuses(pod)
        .into_iter()
        .find(|status| status.name == SANDBOX_CONTAINER)?;
    sandbox.state.as_ref()?.terminated.as_ref()
}

/// Describes the pod's first unmet condition, or else the pod as a whole.
fn describe_status(status: &PodStatus) -> String {
    let conditions = status.conditions.as_deref().unwrap_or_default();
    match conditions
        .iter()
        .find(|condition| condition.status == "False")
    {
        Some(unmet) => describe(&unmet.reason, &unmet.message),
        None => describe(&status.reason, &status.message),
    }
}

fn describe(reason: &Option<String>, message: &Option<String>) -> String {
    match (reason, message) {
        (Some(reason), Some(message)) => quoted(&format!("{reason}: {message}")),
        (Some(text), None) | (None, Some(text)) => quoted(text),
        (None, None) => quoted(""),
    }
}

fn cannot_start(cause: impl Display) -> Error {
    let remedy = "check `image`, kubernetes.guest_image, and the namespace's events and quota";
    Error::unavailable(
        format_args!("the sandbox's pod did not start: {cause}"),
        remedy,
    )
}

/// Deletes the pods that a crash left behind.
pub(super) fn remove_orphans(client: &ClusterClient) -> Result<(), Error> {
    for pod in client.list_pods(&manifest::our_pods())? {
        if is_orphan(&pod)
            && let Some(name) = &pod.metadata.name
        {
            client.delete_pod(name)?;
        }
    }
    Ok(())
}

/// A pod ends when its channel closes, so one whose owner has gone has either ended or never started.
fn is_orphan(pod: &Pod) -> bool {
    let now = Time::now().0 / 1000;
    match (phase(pod), &pod.metadata.creation_timestamp) {
        (Some("Succeeded" | "Failed"), _) => true,
        (Some("Pending"), Some(created)) => now - created.0.as_second() > MAX_PENDING_SECONDS,
        _ => false,
    }
}
