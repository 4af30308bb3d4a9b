//! What a result says about hidden files, and about changes that were undone.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use shutfast_api::text::{quoted, shell_word};
use shutfast_api::{Enforcement, SetAside};
use shutfast_protect::Findings;

use crate::outcome::Audience;

const MAX_NAMED: usize = 5;
const MOUNT_ERRORS: [&str; 2] = ["Read-only file system", "Device or resource busy"];

pub fn of_findings(findings: &Findings, audience: &Audience) -> Vec<String> {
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
        let grant = write_option(audience);
        notes.push(format!(
            "programs on the host run such files unasked; to let one change, make sure that it exists and name it in {grant}"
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

pub fn hidden(hidden: &[String], audience: &Audience) -> Option<String> {
    // A persistent sandbox's report still lists what the host has since removed.
    let hidden: Vec<_> = hidden
        .iter()
        .filter(|path| Path::new(path).exists())
        .cloned()
        .collect();
    let first = hidden.first()?;
    let verb = if hidden.len() == 1 { "is" } else { "are" };
    let remedy = match audience {
        Audience::Operator(_) => {
            format!("name a path to show it, as in --read {}", shell_word(first))
        }
        Audience::Tenant => {
            "a path is shown if `read` names it, in the options or the profile".into()
        }
    };
    Some(format!(
        "{} {verb} hidden from the sandbox; {remedy}",
        names(&hidden)
    ))
}

/// The protected path that a line of this output names in a complaint about a read-only mount.
pub fn denied_path<'a>(output: &[u8], report: &'a Enforcement) -> Option<&'a str> {
    let output = String::from_utf8_lossy(output);
    let mut complaints = output
        .lines()
        .filter(|line| MOUNT_ERRORS.iter().any(|error| line.contains(error)));
    let is_named = |line: &str, path: &str| {
        let relative = path
            .strip_prefix(&report.workspace)
            .map(|rest| rest.trim_start_matches('/'));
        line.contains(relative.unwrap_or(path))
    };
    let protected = || report.grants.protected.iter().map(String::as_str);
    complaints.find_map(|line| protected().find(|path| is_named(line, path)))
}

pub fn denied(path: &str, audience: &Audience) -> String {
    let remedy = match audience {
        Audience::Operator(_) => format!("--write {}", shell_word(path)),
        Audience::Tenant => "`write`, in the options or the profile".into(),
    };
    format!(
        "{} is read-only, since programs on the host run it unasked; allow changes with {remedy}",
        quoted(path)
    )
}

fn write_option(audience: &Audience) -> &'static str {
    if matches!(audience, Audience::Operator(_)) {
        "--write"
    } else {
        "`write`"
    }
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
