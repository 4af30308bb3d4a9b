//! What the cluster is asked for, and the check that its record still says so.

use serde_json::{Value, json};
use shutfast_api::{Error, Guarantee};
use shutfast_policy::Policy;

use crate::container::OWN_FOLDER;

pub(super) const MANAGED: (&str, &str) = ("app.kubernetes.io/managed-by", "shutfast");
pub(super) const NETWORK: &str = "shutfast/network";
pub(super) const SANDBOX: &str = "sandbox";
pub(super) const RELAY: &str = "relay";
/// Each with its folder on the one scratch volume.
pub(super) const SCRATCH: [(&str, &str); 3] = [
    ("/workspace", "workspace"),
    ("/tmp", "tmp"),
    ("/dev/shm", "shm"),
];
/// Below 2^31, and far above the ids that people and other sandboxes have.
const FIRST_UID: u64 = 0x7100_0000;
const UIDS: u64 = 0x0700_0000;
/// The largest page size, so that no kernel rounds a limit up.
const PAGE: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Shut,
    /// The network is waived.
    Open,
    /// It only tries the canary, and never gets a workload.
    Control,
}

impl Purpose {
    pub fn label(self) -> &'static str {
        match self {
            Self::Shut => "shut",
            Self::Open => "open",
            Self::Control => "control",
        }
    }
}

/// Its own, since the kernel counts processes for each user of the node.
pub(super) fn uid(random: u64) -> u32 {
    (FIRST_UID + random % UIDS) as u32
}

pub(super) fn pod(name: &str, uid: u32, policy: &Policy, purpose: Purpose) -> Value {
    let limits = &policy.limits;
    let container = |name,
                     image: &Option<String>,
                     command: [&str; 2],
                     resources: Value,
                     mounts: Value| {
        json!({
            "name": name, "image": image, "command": command, "resources": resources, "volumeMounts": mounts,
            "imagePullPolicy": if policy.pull == Some(false) { "Never" } else { "IfNotPresent" }, "workingDir": "/",
            "securityContext": {
                "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] },
            },
        })
    };
    let small =
        json!({ "requests": { "cpu": "10m", "memory": "16Mi" }, "limits": { "memory": "96Mi" } });
    let helper = |name, part, mounts| {
        container(
            name,
            &policy.kubernetes.guest_image,
            ["shutfast", part],
            small.clone(),
            mounts,
        )
    };
    let mut resources = json!({ "requests": { "cpu": "10m" }, "limits": {} });
    if policy.requires(Guarantee::Memory) {
        resources["limits"]["memory"] = limits.memory.0.to_string().into();
    }
    if let Some(cpus) = limits.cpus.filter(|_| policy.requires(Guarantee::Cpu)) {
        resources["limits"]["cpu"] = format!("{}m", cpus.0).into();
    }
    let scratch = SCRATCH
        .iter()
        .map(|(path, folder)| json!({ "name": "scratch", "mountPath": path, "subPath": folder }));
    let mounts = scratch
        .chain([json!({ "name": "guest", "mountPath": OWN_FOLDER, "readOnly": true })])
        .collect();
    let size = policy
        .requires(Guarantee::Disk)
        .then(|| (limits.disk.0 / PAGE * PAGE).to_string());
    let guest = [
        &*format!("{OWN_FOLDER}/shutfast"),
        crate::internal_commands::POD_GUEST,
    ]
    .map(str::to_owned);
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": name, "labels": { MANAGED.0: MANAGED.1, NETWORK: purpose.label() } },
        "spec": {
            "restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "runtimeClassName": policy.runtime,
            "automountServiceAccountToken": false, "enableServiceLinks": false, "hostname": "sandbox",
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": uid, "runAsGroup": uid, "seccompProfile": { "type": "RuntimeDefault" },
            },
            "volumes": [
                { "name": "guest", "emptyDir": {} },
                { "name": "scratch", "emptyDir": { "medium": "Memory", "sizeLimit": size } },
            ],
            "initContainers": [helper("install", crate::internal_commands::POD_INSTALL, json!([{ "name": "guest", "mountPath": OWN_FOLDER }]))],
            "containers": [
                container(SANDBOX, &policy.image, [&guest[0], &guest[1]], resources, mounts),
                helper(RELAY, crate::internal_commands::POD_HOLD, Value::Null),
            ],
        },
    })
}

/// An admission webhook can change a pod. A sidecar, for one, would share the sandbox's loopback.
pub(super) fn check(record: &Value, asked: &Value) -> Result<(), Error> {
    let count = |pod: &Value, list: &str| pod["spec"][list].as_array().map(Vec::len);
    let is_same = |place: &str| {
        record.pointer(place).unwrap_or(&Value::Null)
            == asked.pointer(place).unwrap_or(&Value::Null)
    };
    let is_off = |key: &&str| record["spec"][*key] != true;
    let facts = [
        (
            ["containers", "initContainers", "volumes"]
                .iter()
                .all(|list| count(record, list) == count(asked, list)),
            "its containers and volumes",
        ),
        (
            ["hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace"]
                .iter()
                .all(is_off),
            "its namespaces",
        ),
        (
            record["metadata"]["labels"][NETWORK] == asked["metadata"]["labels"][NETWORK],
            "its labels",
        ),
        (is_same("/spec/runtimeClassName"), "its RuntimeClass"),
        (
            is_same("/spec/automountServiceAccountToken")
                && is_same("/spec/containers/0/securityContext"),
            "its rights",
        ),
    ];
    match facts.iter().find(|(holds, _)| !holds) {
        None => Ok(()),
        Some((_, what)) => Err(Error::unavailable(
            format_args!("the cluster changed the sandbox's pod: {what}"),
            "exempt the sandboxes' namespace from admission webhooks that add to pods",
        )),
    }
}
