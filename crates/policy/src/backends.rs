//! The settings of the back ends that make their instances somewhere else.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shutfast_api::HumanDuration;

/// A profile's `remote` table replaces the inherited one whole.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    default,
    expecting = "a table with url and token_file"
)]
pub struct RemoteSettings {
    pub url: Option<String>,
    pub token_file: Option<PathBuf>,
    /// The other server's profile to use.
    pub profile: Option<String>,
    pub allow_plain_http: bool,
}

/// A profile's `kubernetes` table replaces the inherited one whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a table of Kubernetes keys")]
pub struct KubernetesSettings {
    pub namespace: Option<String>,
    /// An image with this version of shutfast on its PATH.
    pub guest_image: Option<String>,
    /// An address of this machine that pods could reach, were it not for their policy.
    pub canary_address: Option<IpAddr>,
    /// How many verified pods a server keeps ready.
    pub pool: u8,
    pub start_timeout: HumanDuration,
}

impl Default for KubernetesSettings {
    fn default() -> Self {
        let start_timeout = HumanDuration(Duration::from_secs(120));
        Self {
            namespace: None,
            guest_image: None,
            canary_address: None,
            pool: 2,
            start_timeout,
        }
    }
}
