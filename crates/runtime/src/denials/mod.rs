//! Finds the wall that a failed run met, from the end of its output, and words the fix.
//!
//! The workload wrote that output, so it can make any of these notes appear. Hence only an operator is told what
//! the host has, no note advises a grant that would expose credentials or a whole home, and all text is quoted.

mod beside_grants;
mod calls;
mod destinations;
mod differences;
mod failure;
mod file_calls;
mod host_files;
mod named_paths;
mod network;
mod package_hosts;
mod paths;
mod patterns;
mod programs;
mod resources;
mod rustup;
mod sqlite;
mod tail;
mod view;

pub(crate) use beside_grants::explain_unsaved;
pub(crate) use calls::read_only_system;
pub(crate) use destinations::is_metadata_grant;
pub(crate) use failure::{FailedRun, request_text};
pub use file_calls::{CalledPaths, explain_file_error, paths_of};
pub(crate) use network::variable_to_fail_fast;
pub(crate) use paths::explain_missing_folder;
pub(crate) use programs::explain_missing_program;
pub(crate) use tail::OutputTail;
pub(crate) use view::SandboxView;

/// The note for the last complaint that a wall explains.
pub(crate) fn explain(run: &FailedRun) -> Option<String> {
    if !run.view.capabilities.confines {
        return None;
    }
    let explainers = [
        calls::explain,
        differences::explain,
        network::explain,
        resources::explain,
        rustup::explain,
        sqlite::explain,
        programs::explain,
        paths::explain,
    ];
    let mut lines = run.lines.iter().rev();
    let note = lines.find_map(|line| explainers.iter().find_map(|explain| explain(run, line)));
    note.or_else(|| network::explain_status(run))
        .or_else(|| differences::explain_status(run))
}
