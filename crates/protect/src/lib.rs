//! Keeps granted folders safe to use on the host.
//!
//! Before a launch, a [`Survey`] finds the secrets to hide and the protected paths, which are those that a
//! host program would run unasked. Mounts hold what they can. A [`Guard`] records the protected paths before
//! each run and undoes the rest after it. If shutfast is killed, a watchdog process does that.

mod baseline;
mod errors;
mod files;
mod git;
mod git_rules;
mod guard;
mod inspection;
mod inventory;
mod journal;
mod links;
mod patterns;
mod private;
mod processes;
mod quarantine;
mod repository_screen;
mod rules;
mod scan;
mod scope;
mod screen;
mod secrets;
mod snapshot;
mod stale;
mod stand_ins;
mod survey;
mod threads;
mod undo;
mod venv;
mod watchdog;

pub use git::index::staged_in_index;
pub use guard::{Confinement, Findings, Guard};
pub use journal::move_from_undo;
pub use links::check_links;
pub use private::changes_folder;
pub use processes::ProcessTree;
pub use repository_screen::{AppliedTree, RepositoryScreen, UnsafeChange};
pub use rules::is_named_as_secret;
pub use screen::ChangeScreen;
pub use survey::Survey;
pub use watchdog::{WATCHDOG, run_watchdog};
