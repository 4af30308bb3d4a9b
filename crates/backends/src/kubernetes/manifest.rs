//! The pod that the cluster is asked for, and the check that it stored that pod.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Capabilities as LinuxCapabilities, Container, EmptyDirVolumeSource, Pod, PodSecurityContext,
    PodSpec, ResourceRequirements, SeccompProfile, SecurityContext, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::ObjectMeta;
use shutfast_api::{Error, Guarantee};
use shutfast_policy::Policy;

use super::lossless::Lossless;
use crate::container::OWN_FOLDER;
use crate::internal_commands::{POD_GUEST, POD_HOLD, POD_INSTALL};

const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
const MANAGER: &str = "shutfast";
pub(super) const NETWORK_LABEL: &str = "shutfast/network";
/// The container that runs the guest and the workload.
pub(super) const SANDBOX_CONTAINER: &str = "sandbox";
/// The container in which the host's `exec` session relays the channel.
pub(super) const RELAY_CONTAINER: &str = "relay";
/// The volume into which the init container copies the guest's binary.
const GUEST_VOLUME: &str = "guest";
const SCRATCH_VOLUME: &str = "scratch";
/// Each writable path, with its folder on the scratch volume. They share that volume's size limit.
pub(super) const SCRATCH_MOUNTS: [(&str, &str); 3] = [
    ("/workspace", "workspace"),
    ("/tmp", "tmp"),
    ("/dev/shm", "shm"),
];
/// Pods' uids are below 2^31, and far above those that people and other back ends use.
const FIRST_UID: u64 = 0x7100_0000;
const UID_COUNT: u64 = 0x0700_0000;
/// The disk limit is rounded down to this, so that no kernel rounds it up.
const MAX_PAGE_BYTES: u64 = 64 << 10;

/// What a pod may reach. It is the value of the pod's [`NETWORK_LABEL`].
#[derive(Clone, Copy)]
pub(super) enum PodNetwork {
    /// The deny-all policy selects the pod.
    Denied,
    /// The network guarantee is waived.
    Open,
    /// The pod shows that the canary can be reached, and never gets a workload.
    Control,
}

impl PodNetwork {
    pub fn label(self) -> &'static str {
        match self {
            Self::Denied => "shut",
            Self::Open => "open",
            Self::Control => "control",
        }
    }

    /// All the labels of such a pod.
    pub fn labels(self) -> BTreeMap<String, String> {
        BTreeMap::from([
            (MANAGED_BY_LABEL.into(), MANAGER.into()),
            (NETWORK_LABEL.into(), self.label().into()),
        ])
    }
}

/// The label selector for every pod that shutfast creates.
pub(super) fn our_pods() -> String {
    format!("{MANAGED_BY_LABEL}={MANAGER}")
}

/// Each pod has a uid of its own, because the kernel counts processes for each user of the node.
pub(super) fn uid(random: u64) -> u32 {
    (FIRST_UID + random % UID_COUNT) as u32
}

/// With no `node`, the scheduler chooses one.
pub(super) fn pod(
    name: &str,
    uid: u32,
    policy: &Policy,
    network: PodNetwork,
    node: Option<&str>,
) -> Lossless<Pod> {
    let security_context = PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: Some(uid.into()),
        run_as_group: Some(uid.into()),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            ..Default::default()
        }),
        ..Default::default()
    };
    let install = Container {
        volume_mounts: Some(vec![mount(GUEST_VOLUME, OWN_FOLDER)]),
        ..helper_container("install", POD_INSTALL, policy)
    };
    let relay = helper_container(RELAY_CONTAINER, POD_HOLD, policy);
    let mut sandbox = sandbox_container(policy);
    if matches!(network, PodNetwork::Control) {
        // It only opens a connection, and must fit on the node and in the quota beside the sandbox's own pod.
        sandbox.resources = Some(helper_resources());
    }
    let spec = PodSpec {
        node_name: node.map(Into::into),
        restart_policy: Some("Never".into()),
        termination_grace_period_seconds: Some(1),
        runtime_class_name: policy.runtime.clone(),
        automount_service_account_token: Some(false),
        enable_service_links: Some(false),
        hostname: Some("sandbox".into()),
        security_context: Some(security_context),
        volumes: Some(volumes(policy)),
        init_containers: Some(vec![install]),
        containers: vec![sandbox, relay],
        ..Default::default()
    };
    Lossless::new(Pod {
        metadata: ObjectMeta {
            name: Some(name.into()),
            labels: Some(network.labels()),
            ..Default::default()
        },
        spec: Some(spec),
        status: None,
    })
}

fn volumes(policy: &Policy) -> Vec<Volume> {
    let disk_bytes = policy.limits.disk.0 / MAX_PAGE_BYTES * MAX_PAGE_BYTES;
    let tmpfs = EmptyDirVolumeSource {
        medium: Some("Memory".into()),
        size_limit: policy
            .requires(Guarantee::Disk)
            .then(|| Quantity(disk_bytes.to_string())),
    };
    let volume = |name: &str, source| Volume {
        name: name.into(),
        empty_dir: Some(source),
        ..Default::default()
    };
    vec![
        volume(GUEST_VOLUME, EmptyDirVolumeSource::default()),
        volume(SCRATCH_VOLUME, tmpfs),
    ]
}

fn sandbox_container(policy: &Policy) -> Container {
    let mut limits = BTreeMap::new();
    if policy.requires(Guarantee::Memory) {
        let bytes = policy.limits.memory.0;
        limits.insert("memory".into(), Quantity(bytes.to_string()));
    }
    if let Some(cpus) = policy.limits.cpus
        && policy.requires(Guarantee::Cpu)
    {
        limits.insert("cpu".into(), Quantity(format!("{}m", cpus.0)));
    }
    let mut mounts = Vec::new();
    for (path, folder) in SCRATCH_MOUNTS {
        mounts.push(VolumeMount {
            sub_path: Some(folder.into()),
            ..mount(SCRATCH_VOLUME, path)
        });
    }
    mounts.push(VolumeMount {
        read_only: Some(true),
        ..mount(GUEST_VOLUME, OWN_FOLDER)
    });
    Container {
        image: policy.image.clone(),
        command: Some(vec![format!("{OWN_FOLDER}/shutfast"), POD_GUEST.into()]),
        resources: Some(ResourceRequirements {
            requests: Some(quantities(&[("cpu", "10m")])),
            limits: Some(limits),
            ..Default::default()
        }),
        volume_mounts: Some(mounts),
        ..unprivileged_container(SANDBOX_CONTAINER, policy)
    }
}

/// A small container that runs an internal command from the guest image.
fn helper_container(name: &str, internal_command: &str, policy: &Policy) -> Container {
    Container {
        image: policy.kubernetes.guest_image.clone(),
        command: Some(vec!["shutfast".into(), internal_command.into()]),
        resources: Some(helper_resources()),
        ..unprivileged_container(name, policy)
    }
}

fn helper_resources() -> ResourceRequirements {
    ResourceRequirements {
        requests: Some(quantities(&[("cpu", "10m"), ("memory", "16Mi")])),
        limits: Some(quantities(&[("memory", "96Mi")])),
        ..Default::default()
    }
}

fn unprivileged_container(name: &str, policy: &Policy) -> Container {
    let pull_policy = match policy.pull {
        Some(false) => "Never",
        _ => "IfNotPresent",
    };
    Container {
        name: name.into(),
        image_pull_policy: Some(pull_policy.into()),
        working_dir: Some("/".into()),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(LinuxCapabilities {
                add: None,
                drop: Some(vec!["ALL".into()]),
            }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount {
        name: volume.into(),
        mount_path: path.into(),
        ..Default::default()
    }
}

fn quantities(amounts: &[(&str, &str)]) -> BTreeMap<String, Quantity> {
    amounts
        .iter()
        .map(|&(resource, amount)| (resource.into(), Quantity(amount.into())))
        .collect()
}

/// Fails if an admission webhook has weakened the pod. A sidecar, for one, would share the sandbox's loopback.
pub(super) fn check_stored(stored: &Lossless<Pod>, requested: &Lossless<Pod>) -> Result<(), Error> {
    match changed_part(stored, requested) {
        None => Ok(()),
        Some(part) => Err(Error::unavailable(
            format_args!("the cluster changed the sandbox's pod: {part}"),
            "exempt the sandboxes' namespace from admission webhooks that add to pods",
        )),
    }
}

fn changed_part(stored: &Lossless<Pod>, requested: &Lossless<Pod>) -> Option<&'static str> {
    let (Some(spec), Some(requested_spec)) = (&stored.spec, &requested.spec) else {
        return Some("its containers and volumes");
    };
    let counts = |spec: &PodSpec| {
        [
            Some(spec.containers.len()),
            spec.init_containers.as_ref().map(Vec::len),
            spec.volumes.as_ref().map(Vec::len),
        ]
    };
    if counts(spec) != counts(requested_spec) {
        return Some("its containers and volumes");
    }
    let shared_namespaces = [
        spec.host_network,
        spec.host_pid,
        spec.host_ipc,
        spec.share_process_namespace,
    ];
    if shared_namespaces.contains(&Some(true)) {
        return Some("its namespaces");
    }
    if network_label(stored) != network_label(requested) {
        return Some("its labels");
    }
    if spec.runtime_class_name != requested_spec.runtime_class_name {
        return Some("its RuntimeClass");
    }
    // The context is compared as JSON, because a field that this version does not know could grant a privilege.
    if spec.automount_service_account_token != Some(false)
        || !stored.same_at(requested, "/spec/containers/0/securityContext")
    {
        return Some("its rights");
    }
    None
}

fn network_label(pod: &Pod) -> Option<&String> {
    pod.metadata.labels.as_ref()?.get(NETWORK_LABEL)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// What the check says once `key` of the object at `pointer` has been set to `value`.
    fn changed_by(pointer: &str, key: &str, value: Value) -> Option<&'static str> {
        let requested = pod("a", uid(0), &Policy::default(), PodNetwork::Denied, None);
        let mut stored = json!(requested);
        stored.pointer_mut(pointer).unwrap()[key] = value;
        changed_part(&serde_json::from_value(stored).unwrap(), &requested)
    }

    #[test]
    fn what_a_cluster_ordinarily_adds_is_accepted() {
        assert_eq!(changed_by("/spec", "nodeName", json!("node")), None);
        assert_eq!(changed_by("/spec", "hostPID", json!(false)), None);
        assert_eq!(changed_by("/metadata/labels", "zone", json!("a")), None);
    }

    #[test]
    fn a_weakened_pod_is_refused() {
        for (key, value) in [
            ("containers", json!([{ "name": "a" }])),
            ("initContainers", json!([{ "name": "a" }, { "name": "b" }])),
            ("volumes", json!([])),
            ("hostNetwork", json!(true)),
            ("hostPID", json!(true)),
            ("hostIPC", json!(true)),
            ("shareProcessNamespace", json!(true)),
            ("runtimeClassName", json!("other")),
            ("automountServiceAccountToken", Value::Null),
        ] {
            assert!(changed_by("/spec", key, value).is_some(), "{key}");
        }
        let relabelled = changed_by("/metadata/labels", NETWORK_LABEL, json!("open"));
        assert_eq!(relabelled, Some("its labels"));
    }

    #[test]
    fn an_unknown_field_in_the_security_context_is_refused() {
        let context = "/spec/containers/0/securityContext";
        for pointer in [context, &format!("{context}/capabilities")] {
            let changed = changed_by(pointer, "addedLater", json!(["SYS_ADMIN"]));
            assert_eq!(changed, Some("its rights"), "{pointer}");
        }
    }
}
