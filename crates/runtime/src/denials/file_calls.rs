//! The remedy for a file call that met a wall.

use rustix::io::Errno;
use shutfast_api::{Cause, Error};
use shutfast_policy::Policy;
use shutfast_protocol::FileOp;

use super::paths::{PathFault, PathUse, explain_use};
use super::view::SandboxView;
use crate::grant_notes;
use crate::instance::Instance;

/// The paths that a file call names, kept for after the call.
pub struct CalledPaths {
    paths: Vec<String>,
    is_write: bool,
}

pub fn paths_of(operation: &FileOp) -> CalledPaths {
    let (paths, is_write) = match operation {
        FileOp::Read(path)
        | FileOp::Stat(path)
        | FileOp::List(path)
        | FileOp::Walk { path, .. }
        | FileOp::Pack(path) => (vec![path], false),
        FileOp::MakeFolder(path)
        | FileOp::Unpack(path)
        | FileOp::SetAttributes { path, .. }
        | FileOp::Write { path, .. }
        | FileOp::Delete { path, .. } => (vec![path], true),
        FileOp::Move { from, to } => (vec![from, to], true),
        FileOp::PackWorkspace
        | FileOp::Processes
        | FileOp::Kill { .. }
        | FileOp::EndInterpreter(_) => (Vec::new(), false),
    };
    let paths = paths.iter().map(|path| path.to_string_lossy().into_owned());
    CalledPaths {
        paths: paths.collect(),
        is_write,
    }
}

/// Replaces the error's remedy, if a wall explains it.
pub fn explain_file_error(
    error: Error,
    called: &CalledPaths,
    instance: &Instance,
    policy: &Policy,
) -> Error {
    let view = SandboxView::new(instance, policy);
    let Cause::FileOperation { errno } = error.cause else {
        return error;
    };
    let fault = match Errno::from_raw_os_error(errno) {
        _ if !view.capabilities.confines => return error,
        Errno::NOENT => PathFault::Absent,
        Errno::ACCESS => PathFault::Denied,
        Errno::ROFS => PathFault::ReadOnly,
        Errno::BUSY => PathFault::Busy,
        _ => return error,
    };
    let explain = |named: &String| {
        if view.is_hidden(&view.resolve(named)) {
            return grant_notes::hidden(&view.report.grants.hidden);
        }
        let is_write = called.is_write;
        explain_use(
            &view,
            &PathUse {
                named,
                fault,
                is_write,
            },
        )
    };
    match called.paths.iter().find_map(explain) {
        Some(remedy) => Error { remedy, ..error },
        None => error,
    }
}
