//! What the host asks of a container, and what the guest answers.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shutfast_api::{Error, Mechanism};

/// Where shutfast's binary is, inside.
pub const OWN_FOLDER: &str = "/.shutfast";
/// The container's root is read-only, so these lie on its `/tmp`.
pub const HOME: &str = "/tmp/.home";
pub const SCRIPTS: &str = "/tmp/.shutfast";

/// What the host asks the guest to set up and verify, before any workload.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ContainerPlan {
    pub uid: u32,
    pub binds: Vec<Bind>,
    /// The private, writable mounts.
    pub scratch: Vec<OsString>,
    pub private_network: bool,
    pub with_proxy: bool,
    pub allow_list: bool,
    pub max_file_bytes: Option<u64>,
    /// The workspace or a writable grant is a host folder that is measured.
    pub measured: bool,
    /// The limit on tasks, which counts the guest.
    pub max_tasks: Option<u64>,
    pub host: Kernel,
    pub canary: Option<Canary>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bind {
    pub source: OsString,
    pub target: OsString,
    pub writable: bool,
    /// The device and inode that were granted.
    pub identity: (u64, u64),
}

/// A listener of the host's, for the guest to try.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Canary {
    pub address: SocketAddr,
    /// True in a control, which shows that the listener can be reached at all.
    /// A network's rules take time to arrive, so the guest tries until it gets this.
    pub should_answer: bool,
    pub timeout: Duration,
}

/// A running kernel, and a process's namespaces in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Kernel {
    pub(super) boot: String,
    pub(super) namespaces: Vec<(String, String)>,
}

/// What the guest read back. It leaves out what every container must have, since the guest answers with an
/// error if any of that is missing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContainerReadback {
    pub is_host_kernel: bool,
    pub is_host_root: bool,
    /// The container has no interface but loopback.
    pub no_route_out: bool,
    pub canary_answered: Option<bool>,
    pub denies_outside_sockets: bool,
    pub memory: Option<Limit>,
    pub pids: Option<Limit>,
    /// In thousandths of a CPU.
    pub cpu: Option<Limit>,
    pub scratch_bytes: u64,
    pub caveats: Vec<String>,
    /// The image's environment, with what a workload needs added.
    pub env: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub max: u64,
    pub by: Mechanism,
}

impl Kernel {
    /// What cannot be read is left empty, and so equals nothing of another kernel's.
    pub fn seen_from_here() -> Self {
        let link =
            |name: &str| std::fs::read_link(format!("/proc/self/ns/{name}")).unwrap_or_default();
        let namespace = |name: &str| (name.to_owned(), link(name).to_string_lossy().into_owned());
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self {
            boot,
            namespaces: ["ipc", "net"].map(namespace).into(),
        }
    }

    pub(super) fn shares(&self, other: &Self, namespace: &str) -> bool {
        self.boot == other.boot
            && self
                .namespaces
                .iter()
                .any(|own| own.0 == namespace && other.namespaces.contains(own))
    }
}

pub(super) fn confirm(holds: bool, fact: impl std::fmt::Display) -> Result<(), Error> {
    let remedy = "check the engine's or the cluster's defaults, which have overridden what shutfast asked for";
    if holds {
        return Ok(());
    }
    Err(Error::unavailable(
        format_args!("could not confirm from inside that {fact}"),
        remedy,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pod's guest may be another build, which is told apart only by the protocol's version.
    fn pin(value: &impl Serialize, expected: &[&[u8]]) {
        let remedy = "the protocol has changed: raise its VERSION, then update this test";
        let mut frame = Vec::new();
        shutfast_protocol::encode(value, &mut frame);
        assert_eq!(shutfast_protocol::VERSION, 2, "{remedy}");
        assert_eq!(frame[4..], expected.concat(), "{remedy}");
    }

    #[test]
    fn the_plans_bytes_change_only_with_the_protocols_version() {
        let plan = ContainerPlan {
            uid: 7,
            binds: vec![Bind {
                source: "a".into(),
                target: "b".into(),
                writable: true,
                identity: (2, 3),
            }],
            scratch: vec!["c".into()],
            private_network: true,
            with_proxy: false,
            allow_list: true,
            max_file_bytes: Some(4),
            measured: false,
            max_tasks: Some(5),
            host: Kernel {
                boot: "d".into(),
                namespaces: vec![("e".into(), "f".into())],
            },
            canary: Some(Canary {
                address: ([127, 0, 0, 1], 6).into(),
                should_answer: true,
                timeout: Duration::from_secs(8),
            }),
        };
        let mounts = b"\x01\0\x01a\0\x01b\x01\x02\x03\x01\0\x01c";
        let settings = [1, 0, 1, 1, 4, 0, 1, 5];
        let kernel = b"\x01d\x01\x01e\x01f";
        let canary = [1, 0, 127, 0, 0, 1, 6, 1, 8, 0];
        pin(&plan, &[&[7], mounts, &settings, kernel, &canary]);
    }

    #[test]
    fn the_readbacks_bytes_change_only_with_the_protocols_version() {
        let limit = |max| {
            Some(Limit {
                max,
                by: Mechanism::Other("x".into()),
            })
        };
        let readback = ContainerReadback {
            is_host_kernel: true,
            is_host_root: false,
            no_route_out: true,
            canary_answered: Some(false),
            denies_outside_sockets: true,
            memory: limit(2),
            pids: limit(3),
            cpu: limit(4),
            scratch_bytes: 5,
            caveats: vec!["y".into()],
            env: vec![("k".into(), "v".into())],
        };
        let limits = b"\x01\x02\x01x\x01\x03\x01x\x01\x04\x01x\x05";
        let texts = b"\x01\x01y\x01\x01k\x01v";
        pin(&readback, &[&[1, 0, 1, 1, 0, 1], limits, texts]);
    }
}
