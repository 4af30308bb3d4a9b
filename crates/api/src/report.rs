//! What was confirmed to hold a run. Never what was requested.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::backend::BackendName;
use crate::guarantee::Guarantee;
use crate::named_enum;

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

/// How one guarantee is held.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = GuaranteeReport)]
pub struct Held {
    pub enforced: bool,
    pub strength: Strength,
    pub by: Vec<String>,
}

impl Held {
    pub const NOT: Self = Self {
        enforced: false,
        strength: Strength::None,
        by: Vec::new(),
    };

    pub fn by<T: Into<String>>(
        strength: Strength,
        mechanisms: impl IntoIterator<Item = T>,
    ) -> Self {
        Self {
            enforced: true,
            strength,
            by: mechanisms.into_iter().map(Into::into).collect(),
        }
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
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Enforcement {
    pub backend: BackendName,
    pub isolation: Isolation,
    pub waived: Vec<Guarantee>,
    pub caveats: Vec<String>,
    pub policy_digest: String,
    pub guarantees: BTreeMap<Guarantee, Held>,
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
    /// How the report says that no other sandbox or host process has the workload's uid.
    pub const OWN_UID: &str = "own host uid";

    /// Nothing but Landlock and the warden parts this sandbox from others of the same user.
    pub fn shares_its_user(&self) -> bool {
        let own = |held: &Held| held.by.iter().any(|by| by == Self::OWN_UID);
        self.backend == BackendName::Landlock
            && !self.guarantees.get(&Guarantee::Privileges).is_some_and(own)
    }
}
