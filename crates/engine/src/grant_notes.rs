//! What a result says about hidden files, and about changes that were undone.

use std::collections::BTreeSet;
use std::path::PathBuf;

use shutfast_policy::SetAside;
use shutfast_policy::text::{quoted, shell_word};
use shutfast_protect::Findings;

use crate::outcome::Audience;

const MAX_NAMED: usize = 5;

pub(crate) fn of_findings(findings: &Findings, audience: &Audience) -> Vec<String> {
    let Findings { undone, stale, visible_secrets } = findings;
    let mut notes: Vec<_> = undone.iter().take(MAX_NAMED).map(of_change).collect();
    if undone.len() > MAX_NAMED {
        let more = undone.len() - MAX_NAMED;
        notes.push(format!("{more} more changes were undone; `set_aside` in the JSON lists them"));
    }
    if !undone.is_empty() {
        let grant = if matches!(audience, Audience::Operator(_)) { "--write" } else { "`write`" };
        notes.push(format!(
            "programs on the host run such files unasked; to let one change, name it in {grant}"
        ));
    }
    if !stale.is_empty() {
        notes.push(format!(
            "git could not update the protected {}; check it, and run `git restore` for it on the host before the next commit",
            names(&texts(stale))
        ));
    }
    if !visible_secrets.is_empty() {
        let names = names(&texts(visible_secrets));
        notes
            .push(format!("{names} appeared during a run, so this sandbox can read it; a new one would not"));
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
        None => format!("{} is protected, so it was put back as it was", quoted(path)),
    }
}

pub(crate) fn hidden(hidden: &[String], audience: &Audience) -> Option<String> {
    let first = hidden.first()?;
    let verb = if hidden.len() == 1 { "is" } else { "are" };
    let remedy = match audience {
        Audience::Operator(_) => format!("name a path to show it, as in --read {}", shell_word(first)),
        Audience::Tenant => "a path is shown if `read` names it, in the options or the profile".into(),
    };
    Some(format!("{} {verb} hidden from the sandbox; {remedy}", names(hidden)))
}

fn texts(paths: &BTreeSet<PathBuf>) -> Vec<String> {
    paths.iter().map(|path| path.to_string_lossy().into_owned()).collect()
}

fn names(paths: &[String]) -> String {
    let mut names = paths.iter().take(MAX_NAMED).map(|path| quoted(path)).collect::<Vec<_>>().join(", ");
    if paths.len() > MAX_NAMED {
        names += &format!(" and {} more", paths.len() - MAX_NAMED);
    }
    names
}
