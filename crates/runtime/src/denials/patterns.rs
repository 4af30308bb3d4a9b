//! A shell passes on a pattern that matched nothing, and the program then complains of it as of a file.

use std::fs;
use std::path::Path;

use super::host_files::{HostFiles, is_too_wide};

const WILDCARDS: [char; 2] = ['*', '?'];
const MAX_NAMES: usize = 10_000;

/// What the sandbox would need for the pattern to match: its folder, or a match in the operator's working folder.
pub(super) fn path_needed_by(pattern: &str) -> Option<String> {
    let (start, _) = pattern.split_once(WILDCARDS)?;
    if let Some((folder, _)) = start.rsplit_once('/')
        && folder != "."
    {
        return (!is_too_wide(Path::new(folder))).then(|| folder.into());
    }
    let start = start.trim_start_matches("./");
    let (_, end) = pattern.rsplit_once(WILDCARDS)?;
    let entries = fs::read_dir(HostFiles::for_reader()?.caller.cwd?).ok()?;
    let names = entries.take(MAX_NAMES).flatten();
    names
        .filter_map(|entry| entry.file_name().into_string().ok())
        .find(|name| name.starts_with(start) && name.ends_with(end) && !name.starts_with('.'))
}
