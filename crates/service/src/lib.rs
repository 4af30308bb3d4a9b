//! What a server does, apart from speaking HTTP: tenants' runs, persistent sandboxes and their records.
//!
//! [`Service`] owns one part for each job, such as [`Runs`] and [`Sandboxes`]. A call may be made from any
//! thread, and blocks unless it says otherwise.

mod approval_requests;
mod approvals;
mod approved_runs;
mod callers;
mod calls;
mod contents;
mod creation;
mod errors;
mod handle;
mod installs;
mod lifecycle;
mod lifetimes;
mod network_audit;
mod one_shot;
mod periodic;
mod placement;
mod pools;
mod profile;
mod profiles;
mod quota;
mod request;
mod run_table;
mod runs;
mod sandbox;
mod sandbox_runs;
mod sandboxes;
mod service;
mod sessions;
mod settings;
mod setup;
mod shutdown;
mod snapshots;
mod starts;
mod startup;
mod state_folder;
mod stops;
mod templates;
mod tenancy;
mod transitions;
mod turns;

pub use approvals::{Approvals, DueRun};
pub use callers::Callers;
pub use calls::{check_path, parse_mode};
pub use contents::{InstalledPrograms, SandboxContents};
pub use handle::{PendingRun, RunHandle, RunSummary};
pub use installs::Install;
pub use lifetimes::SandboxExtension;
pub use periodic::{PeriodicTask, PeriodicWork};
pub use profile::ProfileInfo;
pub use profiles::Profiles;
pub use quota::{Permit, Quotas};
pub use request::{NewFile, NewSandbox, RunRequest};
pub use runs::{Ended, Executed, Lookup, Runs};
pub use sandboxes::{SandboxInfo, Sandboxes};
pub use service::Service;
pub use settings::RuntimeInfo;
pub use setup::Setup;
pub use snapshots::Snapshots;
pub use transitions::Transition;
