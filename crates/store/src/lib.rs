//! What a server keeps, in one SQLite file. A change and its audit entry are written together, or not at all.
//!
//! No SQLite type is public. `tests/contract` states what any store must do, using this API alone.

mod answers;
mod approval_parts;
mod approvals;
mod audit;
mod audit_chain;
mod audit_export;
mod audit_retention;
mod audit_search;
mod database;
mod errors;
mod history;
mod ids;
mod readers;
mod rows;
mod run_code;
mod run_search;
mod run_statistics;
mod runs;
mod sandbox_state;
mod sandboxes;
mod saved_files;
mod schema;
mod settings;
mod snapshots;
mod template_builds;
mod template_tags;
mod tokens;
mod writer;

pub use answers::StoredAnswer;
pub use approvals::{Approval, ApprovalFilter, Question};
pub use audit::{Actor, AuditEntry, AuditEvent, AuditFilter};
pub use audit_chain::{AuditHead, AuditSpan, AuditVerdict};
pub use audit_export::verify_audit_exports;
pub use audit_search::AuditSearch;
pub use database::Store;
pub use errors::damaged_state;
pub use ids::{digest, new_id};
pub use run_code::KeptCode;
pub use run_search::{OutcomeFilter, RunCursor, RunFilter, RunPage, RunRecord};
pub use run_statistics::{OUTCOME_GROUPS, RunInterval, RunStatistics};
pub use sandbox_state::{ExpiryAction, SandboxState, StopReason};
pub use sandboxes::{Label, PinnedImage, SandboxExpiry, SandboxRecord, ServerId, StoredSandbox};
pub use saved_files::{ChainLink, LayerChain, SandboxOrigin, SavedImage, SnapshotFiles};
pub use snapshots::{Snapshot, SnapshotFormat};
pub use template_builds::{BuildFailure, BuildStatus, TemplateBuild};
pub use template_tags::TemplateTag;
pub use tokens::Token;
