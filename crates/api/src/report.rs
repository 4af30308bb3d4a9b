//! The report of how a run was confined. It lists what was verified, never what was only requested.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::backend::BackendName;
use crate::guarantee::Guarantee;
use crate::names::named_enum;

named_enum! {
    Isolation, "isolation" {
        Full = "full",
        /// Something was waived.
        Partial = "partial",
        None = "none",
    }
}

named_enum! {
    Strength, "strength" {
        Kernel = "kernel",
        /// A supervisor measures and kills, so a workload can overshoot briefly.
        Supervised = "supervised",
        None = "none",
    }
}

named_enum! {
    /// Something that ordinary programs may need and that not every back end can offer.
    Feature, "feature" {
        PrivateRoot = "private_root",
        PrivateTmp = "private_tmp",
        PrivateProc = "private_proc",
        Loopback = "loopback",
        UnixSockets = "unix_sockets",
        Terminal = "terminal",
    }
}

/// Declares [`Mechanism`] from one table of variants and their names in a report.
macro_rules! mechanisms {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)+) => {
        /// Something that enforces a guarantee. In JSON it is its name.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(from = "String", into = "String")]
        pub enum Mechanism {
            $($(#[$doc])* $variant,)+
            /// A container runtime, or a mechanism that only another version knows. Its name is kept as it is.
            Other(String),
        }

        impl Mechanism {
            pub fn name(&self) -> &str {
                match self {
                    $(Self::$variant => $name,)+
                    Self::Other(name) => name,
                }
            }
        }

        impl From<&str> for Mechanism {
            fn from(name: &str) -> Self {
                match name {
                    $($name => Self::$variant,)+
                    _ => Self::Other(name.to_owned()),
                }
            }
        }
    };
}

mechanisms! {
    MountNamespace = "mount namespace",
    ReadOnlyMounts = "read-only mounts",
    NetworkNamespace = "network namespace",
    PidNamespace = "PID namespace",
    IpcNamespace = "IPC namespace",
    UserNamespace = "user namespace",
    NoCapabilities = "no capabilities",
    NoNewPrivs = "no_new_privs",
    /// No other sandbox or host process has the workload's uid.
    OwnHostUid = "own host uid",
    Landlock = "landlock",
    Seccomp = "seccomp",
    /// The process that traces a `landlock` instance and answers the calls that Landlock does not see.
    Tracer = "warden",
    /// shutfast measures use from outside, and kills what passes the limit.
    Supervisor = "supervisor",
    Proxy = "proxy",
    NetworkPolicy = "NetworkPolicy",
    CgroupV1 = "cgroup v1",
    CgroupV2 = "cgroup v2",
    RlimitNproc = "RLIMIT_NPROC",
    TmpfsSize = "tmpfs size",
    CpuAffinity = "CPU affinity",
    /// The container has a kernel of its own, which was given no more memory than the limit.
    KernelMemory = "its kernel's whole memory",
}

impl Mechanism {
    /// The container runtime or RuntimeClass that a policy names.
    pub fn runtime(name: &str) -> Self {
        Self::Other(format!("runtime {name}"))
    }
}

impl From<String> for Mechanism {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl From<Mechanism> for String {
    fn from(mechanism: Mechanism) -> Self {
        mechanism.name().to_owned()
    }
}

/// This lets a list of mechanisms be joined for display.
impl Borrow<str> for Mechanism {
    fn borrow(&self) -> &str {
        self.name()
    }
}

/// How one guarantee is held.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = GuaranteeReport)]
pub struct Held {
    pub enforced: bool,
    pub strength: Strength,
    #[schema(value_type = Vec<String>)]
    pub by: Vec<Mechanism>,
}

impl Held {
    pub const NOT: Self = Self {
        enforced: false,
        strength: Strength::None,
        by: Vec::new(),
    };

    pub fn by<T: Into<Mechanism>>(
        strength: Strength,
        mechanisms: impl IntoIterator<Item = T>,
    ) -> Self {
        Self {
            enforced: true,
            strength,
            by: mechanisms.into_iter().map(Into::into).collect(),
        }
    }

    pub fn by_kernel(mechanisms: impl IntoIterator<Item = Mechanism>) -> Self {
        Self::by(Strength::Kernel, mechanisms)
    }

    /// Adds a mechanism that only some instances have.
    pub fn and_if(mut self, applies: bool, mechanism: Mechanism) -> Self {
        if applies {
            self.by.push(mechanism);
        }
        self
    }
}

/// What a sandbox can reach: hosts, and host paths beyond the system's, implicit ones included.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Grants {
    pub read: Vec<String>,
    pub write: Vec<String>,
    /// Paths in those that the workload does not see.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hidden: Vec<String>,
    /// Paths in the writable ones that no run leaves changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub protected: Vec<String>,
    /// The allow-list, as the proxy holds it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    /// Its ports that `--publish` has opened to the host.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<PublishedPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct PublishedPort {
    /// The port inside.
    pub port: u16,
    /// Where shutfast listens for it on the host.
    pub address: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Enforcement {
    pub backend: BackendName,
    pub isolation: Isolation,
    pub waived: Vec<Guarantee>,
    pub caveats: Vec<String>,
    pub policy_digest: String,
    pub guarantees: BTreeMap<Guarantee, Held>,
    /// What holds the limit on CPU time, if one is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_time: Option<Held>,
    /// What shares the CPUs among a server's tenants and then among their sandboxes, if anything does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_sharing: Option<Held>,
    pub features: Vec<Feature>,
    pub grants: Grants,
    /// The working folder, as the workload sees it.
    #[serde(default)]
    pub workspace: String,
    /// The run's Python was a fork of the profile's template.
    #[serde(default)]
    pub warm: bool,
}

impl Enforcement {
    pub fn is_held_by(&self, guarantee: Guarantee, mechanism: &Mechanism) -> bool {
        self.guarantees
            .get(&guarantee)
            .is_some_and(|held| held.by.contains(mechanism))
    }

    pub fn holds(&self, guarantee: Guarantee) -> bool {
        self.guarantees
            .get(&guarantee)
            .is_some_and(|held| held.enforced)
    }

    /// Whether only Landlock and the tracer separate this sandbox from others that have the same uid.
    pub fn shares_its_user(&self) -> bool {
        self.is_held_by(Guarantee::Processes, &Mechanism::Tracer)
            && !self.is_held_by(Guarantee::Privileges, &Mechanism::OwnHostUid)
    }
}
