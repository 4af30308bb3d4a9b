//! Plain values: what code may touch, what held it, and why nothing ran. No I/O.

mod config;
mod gate;
mod guarantee;
mod language;
mod limits;
mod names;
mod policy;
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
pub use language::Language;
pub use limits::{LimitChanges, Limits};
pub use policy::{Backend, Policy, check_variable};
pub use refusal::{Code, Refusal};
pub use report::{Enforcement, Feature, Grants, Held, Isolation, Strength};
pub use result::{BlockRun, Outcome, RunResult, SkippedBlock, Usage};
pub use serving::{ApprovalStatus, Role, ServerSettings, Tenant, check_tenant, parse_address};
pub use settings::Setting;
pub use time::Time;
pub use units::{Count, Cpus, Size, Span};
