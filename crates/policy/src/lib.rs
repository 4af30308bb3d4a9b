//! Plain values: what code may touch, what held it, and why nothing ran. No I/O.

mod config;
mod gate;
mod guarantee;
mod hosts;
mod language;
mod limits;
mod names;
mod network;
mod places;
mod policy;
mod profile;
mod refusal;
mod report;
mod result;
mod serving;
mod settings;
pub mod text;
mod time;
mod units;

pub use config::{Config, MAX_CONFIG_BYTES};
pub use gate::{GateSettings, Preset, Verdict};
pub use guarantee::Guarantee;
pub use hosts::{Destination, Host, HostRule};
pub use language::Language;
pub use limits::{LimitChanges, Limits};
pub use network::{BlockedHost, Network, PackageManager, Packages, Secret, SecretSource};
pub use places::{KubernetesSettings, RemoteSettings};
pub use policy::{Backend, Policy, check_module, check_variable};
pub use refusal::{Code, Refusal};
pub use report::{Enforcement, Feature, Grants, Held, Isolation, Strength};
pub use result::{BlockRun, Outcome, RunResult, SkippedBlock, Usage};
pub use serving::{ApprovalStatus, Role, ServerSettings, Tenant, check_tenant, parse_address};
pub use settings::Setting;
pub use time::Time;
pub use units::{Count, Cpus, Size, Span};
