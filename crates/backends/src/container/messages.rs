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
