//! What code may touch: policies, limits and the config file. No I/O.

mod backends;
mod config;
mod gate;
mod hosts;
mod images;
mod limits;
mod narrowing;
mod network;
mod overlays;
mod policy;
mod profile;
mod sandbox_domain;
mod server;
mod settings;
mod toml_file;
mod validation;

pub use backends::{KubernetesSettings, RemoteSettings};
pub use config::{Config, MAX_CONFIG_BYTES};
pub use gate::{GateSettings, Preset, Verdict};
pub use hosts::{Destination, Host, HostRule};
pub use images::{DOCKER_HUB, ImageName, ImagePattern};
pub use limits::{LimitChanges, Limits};
pub use narrowing::{NetworkNarrowing, NetworkTarget};
pub use network::{Network, PackageManager, Packages, Secret, SecretSource};
pub use overlays::{Overlays, StandIn};
pub use policy::Policy;
pub use sandbox_domain::SandboxDomain;
pub use server::{
    ApprovalStatus, Role, ServerSettings, Tenant, TenantRegistries, check_tenant, parse_address,
};
pub use settings::Setting;
pub use validation::{check_module, check_variable, hide_patterns};
