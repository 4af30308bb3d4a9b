//! What code may touch: policies, limits and the config file. No I/O.

mod config;
mod gate;
mod hosts;
mod limits;
mod network;
mod overlays;
mod places;
mod policy;
mod profile;
mod serving;
mod settings;

pub use config::{Config, MAX_CONFIG_BYTES};
pub use gate::{GateSettings, Preset, Verdict};
pub use hosts::{Destination, Host, HostRule};
pub use limits::{LimitChanges, Limits};
pub use network::{Network, PackageManager, Packages, Secret, SecretSource};
pub use overlays::{Overlays, StandIn};
pub use places::{KubernetesSettings, RemoteSettings};
pub use policy::{Policy, check_module, check_variable, hide_patterns};
pub use serving::{ApprovalStatus, Role, ServerSettings, Tenant, check_tenant, parse_address};
pub use settings::Setting;
