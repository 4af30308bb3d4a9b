//! What a result says about hidden files, and about changes that were undone.

use shutfast_policy::SetAside;
use shutfast_policy::text::{quoted, shell_word};

use crate::outcome::Audience;

const MAX_NAMED: usize = 5;

pub(crate) fn undone(undone: &[SetAside]) -> Vec<String> {
    let note = |SetAside { path, moved_to }: &SetAside| match moved_to {
        Some(place) => format!(
            "{} could run on the host unasked, so the change to it was undone and set aside as {}",
            quoted(path),
            quoted(place)
        ),
        None => format!("{} is protected, so it was put back as it was", quoted(path)),
    };
    let mut notes: Vec<_> = undone.iter().take(MAX_NAMED).map(note).collect();
    if undone.len() > MAX_NAMED {
        notes.push(format!(
            "{} more changes were undone; `set_aside` in the JSON lists them",
            undone.len() - MAX_NAMED
        ));
    }
    notes
}

pub(crate) fn hidden(hidden: &[String], audience: &Audience) -> Option<String> {
    let first = hidden.first()?;
    let mut names = hidden.iter().take(MAX_NAMED).map(|path| quoted(path)).collect::<Vec<_>>().join(", ");
    if hidden.len() > MAX_NAMED {
        names += &format!(" and {} more", hidden.len() - MAX_NAMED);
    }
    let verb = if hidden.len() == 1 { "is" } else { "are" };
    let remedy = match audience {
        Audience::Operator(_) => format!("name a path to show it, as in --read {}", shell_word(first)),
        Audience::Tenant => "a path is shown if `read` names it, in the options or the profile".into(),
    };
    Some(format!("{names} {verb} hidden from the sandbox; {remedy}"))
}
