//! What a result says about hidden files, and about changes that were undone.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Entrance, PolicyOption, SetAside, policy_advice};
use shutfast_protect::Findings;

const MAX_NAMED: usize = 5;

pub fn of_findings(findings: &Findings) -> Vec<String> {
    let Findings {
        undone,
        stale,
        visible_secrets,
    } = findings;
    let mut notes: Vec<_> = undone.iter().take(MAX_NAMED).map(of_change).collect();
    if undone.len() > MAX_NAMED {
        let more = undone.len() - MAX_NAMED;
        notes.push(format!(
            "{more} more changes were undone; `set_aside` in the JSON lists them"
        ));
    }
    if !undone.is_empty() {
        let advice = policy_advice(format_args!("name it in {}", PolicyOption::Write));
        notes.push(format!(
            "programs on the host run such files unasked; to let one change, make sure that it exists, and {advice}"
        ));
    }
    if !stale.is_empty() {
        notes.push(format!(
            "git could not update the protected {}; see `git status` on the host before the next commit, and update it there with `git restore`",
            names(&texts(stale))
        ));
    }
    if !visible_secrets.is_empty() {
        let names = names(&texts(visible_secrets));
        notes.push(format!(
            "{names} appeared during a run, so this sandbox can read it; a new one would not"
        ));
    }
    notes
}

fn of_change(SetAside { path, moved_to }: &SetAside) -> String {
    match moved_to {
        Some(place) => format!(
            "{} is protected, so a change during the run was set aside as {}",
            quoted(path),
            quoted(place)
        ),
        None => format!(
            "{} is protected, so it was put back as it was",
            quoted(path)
        ),
    }
}

pub fn hidden(hidden: &[String]) -> Option<String> {
    // A persistent sandbox's report still lists what the host has since removed.
    let hidden: Vec<_> = hidden
        .iter()
        .filter(|path| Path::new(path).exists())
        .cloned()
        .collect();
    let first = hidden.first()?;
    let verb = if hidden.len() == 1 { "is" } else { "are" };
    let remedy = match Entrance::current().is_operator() {
        true => format!(
            "name a path to show it, as in {}",
            PolicyOption::Read.set_to(first)
        ),
        false => policy_advice(format_args!(
            "show a path by naming it in {}",
            PolicyOption::Read
        )),
    };
    Some(format!(
        "{} {verb} hidden from the sandbox; {remedy}",
        names(&hidden)
    ))
}

fn texts(paths: &BTreeSet<PathBuf>) -> Vec<String> {
    paths
        .iter()
        .map(|path| path.to_string_lossy().into_owned())
        .collect()
}

fn names(paths: &[String]) -> String {
    let mut names = paths
        .iter()
        .take(MAX_NAMED)
        .map(|path| quoted(path))
        .collect::<Vec<_>>()
        .join(", ");
    if paths.len() > MAX_NAMED {
        names += &format!(" and {} more", paths.len() - MAX_NAMED);
    }
    names
}
