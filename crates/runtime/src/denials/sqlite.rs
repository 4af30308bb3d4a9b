//! Notes about a database that SQLite could not open. It gives no cause, and through a library no path either.

use super::beside_grants;
use super::failure::{FailedRun, after};
use super::host_files::HostFiles;
use super::named_paths::quoted_in;
use super::paths::{PathFault, PathUse, explain_use};

/// What comes before the path in Python, Node.js and Ruby.
const OPENING_CALLS: [&str; 4] = ["connect(", "Database(", "DatabaseSync(", "Database.new("];

pub(super) fn explain(run: &FailedRun, line: &str) -> Option<String> {
    let rest = after(line, "unable to open database")?;
    let in_code = |text| {
        let arguments = OPENING_CALLS.iter().find_map(|call| after(text, call))?;
        let is_literal = arguments.starts_with(['\'', '"']);
        is_literal.then(|| quoted_in(arguments).first().copied())?
    };
    let in_line = quoted_in(rest).first().copied();
    let named = in_line.or_else(|| run.texts().find_map(in_code))?;
    let named = match named.strip_prefix("file:") {
        Some(uri) => uri.split('?').next()?,
        None => named,
    };
    if !run.may_search() {
        return None;
    }
    let path = run.view.resolve(named);
    let is_new = HostFiles::for_reader().is_some_and(|host| !host.has(&path));
    if is_new && let Some(note) = beside_grants::explain_creation(run.view, &path) {
        return Some(note);
    }
    let fault = match run.view.read_grant_at(&path) {
        Some(_) => PathFault::ReadOnly,
        None => PathFault::Absent,
    };
    let used = PathUse {
        named,
        fault,
        is_write: is_new,
    };
    explain_use(run.view, &used)
}
