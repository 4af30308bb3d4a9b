//! Lists and counts changes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;

use shutfast_api::text::{quoted, spelt_out};
use shutfast_api::{Changes, PolicyOption, policy_advice};

use crate::change::FileChange;
use crate::side::WorkPlaces;
use crate::terminal::has_usual_mode;

/// The most paths in each list of a result.
pub(crate) const MAX_LISTED: usize = 10_000;
const MAX_NAMED: usize = 5;

/// The changes, less each folder that goes without saying, because it is made or removed with what it holds.
pub(crate) fn listed(changes: &[FileChange]) -> Vec<&FileChange> {
    let parents: HashSet<_> = changes.iter().map(FileChange::parent).collect();
    let is_implied = |change: &FileChange| match (change.old, change.new) {
        (None, Some(new)) if !has_usual_mode(&new) => false,
        (Some(_), Some(_)) => false,
        _ => parents.contains(change.path()),
    };
    changes.iter().filter(|it| !is_implied(it)).collect()
}

/// The added, modified and deleted paths. A folder's ends in a slash.
pub(crate) fn by_kind(places: &WorkPlaces, changes: &[FileChange]) -> [Vec<String>; 3] {
    let mut lists = [Vec::new(), Vec::new(), Vec::new()];
    for change in listed(changes) {
        let mut name = path_text(places, &change.path);
        if change.new.or(change.old).is_some_and(|it| it.is_folder()) {
            name.push('/');
        }
        lists[kind_number(change)].push(name);
    }
    lists
}

/// 0 if the path is added, 1 if it is modified, and 2 if it is deleted.
pub(crate) fn kind_number(change: &FileChange) -> usize {
    match (change.old, change.new) {
        (None, _) => 0,
        (Some(_), Some(_)) => 1,
        (Some(_), None) => 2,
    }
}

pub(crate) fn path_text(places: &WorkPlaces, path: &OsString) -> String {
    spelt_out(
        places
            .relative(Path::new(path))
            .as_os_str()
            .as_encoded_bytes(),
    )
}

pub(crate) fn count_text([added, modified, deleted]: [usize; 3]) -> String {
    format!("{added} added, {modified} modified, {deleted} deleted")
}

/// As in "1 added, 2 modified, 0 deleted".
pub fn counts(changes: &Changes) -> String {
    let lists = [&changes.added, &changes.modified, &changes.deleted];
    let text = count_text(lists.map(Vec::len));
    match changes.unlisted {
        0 => text,
        more => format!("{text}, and {more} more"),
    }
}

/// The first few paths, for a message.
pub(crate) fn some_names(paths: &[String]) -> String {
    let first: Vec<_> = paths.iter().take(MAX_NAMED).map(|it| quoted(it)).collect();
    match paths.len().saturating_sub(MAX_NAMED) {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

pub fn withheld_note(paths: &[String]) -> Option<String> {
    let advice = policy_advice(format_args!("name it in {}", PolicyOption::Write));
    let note = format!(
        "changes to {} are left out, because such paths are protected or hidden; to let one change, make sure that it exists, and {advice}",
        some_names(paths)
    );
    (!paths.is_empty()).then_some(note)
}
