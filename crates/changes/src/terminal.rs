//! Writes changes for a person at a terminal.
//!
//! Every line of a file starts with a mark, and a name never spans lines, so neither can pass for shutfast's own
//! words. What a terminal would act on, or not show, is spelt out.

use std::path::Path;

use rustix::fs::FileType;
use shutfast_api::text::{rounded_bytes, spelt_out, visible};

use crate::change::{ComparedFile, FileChange};
use crate::patch::hunks;

const MAX_LINES_OF_A_FILE: usize = 2000;
const MAX_CHARS_OF_A_LINE: usize = 2000;

pub(crate) struct TerminalText {
    pub text: String,
    pub has_colour: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Colour {
    Plain = 0,
    Bold = 1,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

impl TerminalText {
    /// `line` must already be safe to show.
    pub fn line(&mut self, colour: Colour, line: &str) {
        self.text += &match colour {
            Colour::Plain => format!("{line}\n"),
            _ if !self.has_colour => format!("{line}\n"),
            _ => format!("\x1b[{}m{line}\x1b[0m\n", colour as u8),
        };
    }

    /// Returns false if some of the diff is left out.
    pub fn diff(&mut self, before: &[u8], after: &[u8]) -> bool {
        let diff = hunks(&spelt_out(before), &spelt_out(after));
        let mut lines = diff.split_terminator('\n');
        let mut is_whole = true;
        for line in lines.by_ref().take(MAX_LINES_OF_A_FILE) {
            let colour = match line.as_bytes().first() {
                Some(b'+') => Colour::Green,
                Some(b'-') => Colour::Red,
                Some(b'@') => Colour::Cyan,
                _ => Colour::Plain,
            };
            let start: String = line.chars().take(MAX_CHARS_OF_A_LINE).collect();
            self.line(colour, &visible(&start).replace("\\u{d}", "\\r"));
            if start.len() < line.len() {
                is_whole = false;
                let rest = line.len() - start.len();
                self.line(
                    Colour::Yellow,
                    &format!("(this line has {rest} more bytes)"),
                );
            }
        }
        let rest = lines.count();
        if rest > 0 {
            self.line(
                Colour::Yellow,
                &format!("({rest} more lines are not shown)"),
            );
        }
        is_whole && rest == 0
    }
}

/// A name on one line. A backslash is doubled, so that no name can imitate another's escapes.
pub(crate) fn shown_name(name: &[u8]) -> String {
    let parts: Vec<_> = name.split(|byte| *byte == b'\\').map(spelt_out).collect();
    let text = visible(&parts.join("\\\\"));
    text.replace('\n', "\\n").replace('\t', "\\t")
}

/// A word for the change, its name, and what a diff of the content would not show.
pub(crate) fn heading(change: &FileChange, name: &Path, link_target: Option<&[u8]>) -> String {
    let mut details = Vec::new();
    let word = match (&change.old, &change.new) {
        (Some(old), Some(new)) => {
            if old.kind() != new.kind() {
                details.push(format!("was a {}, now a {}", noun(old), noun(new)));
            } else if old.permissions() != new.permissions() {
                let (old, new) = (old.permissions(), new.permissions());
                details.push(format!("mode {old:o} -> {new:o}"));
            }
            "modified"
        }
        (None, Some(new)) if new.kind() == FileType::Fifo => {
            details.push(noun(new).into());
            "added   "
        }
        (None, _) => "added   ",
        (_, None) => "deleted ",
    };
    if let Some(new) = change.new
        && change.old.is_none_or(|old| old.kind() != new.kind())
        && !has_usual_mode(&new)
    {
        details.push(format!("mode {:o}", new.permissions()));
    }
    if let Some(target) = link_target {
        details.push(format!("link to {}", shown_name(target)));
    }
    if change.same_file_as.is_some() {
        details.push("hard link".into());
    }
    let name = shown_name(name.as_os_str().as_encoded_bytes());
    let is_folder = change.new.or(change.old).is_some_and(|it| it.is_folder());
    let slash = if is_folder { "/" } else { "" };
    match details.is_empty() {
        true => format!("{word} {name}{slash}"),
        false => format!("{word} {name}{slash}  ({})", details.join(", ")),
    }
}

/// Stands in for the diff of a binary or large file.
pub(crate) fn sizes(change: &FileChange, why: &str) -> String {
    let size = |state: Option<ComparedFile>| state.map_or(0, |it| it.stamp.size);
    let (old, new) = (size(change.old), size(change.new));
    format!("({why}: {} -> {})", rounded_bytes(old), rounded_bytes(new))
}

/// Whether a usual umask gives a new file this mode.
pub(crate) fn has_usual_mode(state: &ComparedFile) -> bool {
    match state.kind() {
        FileType::Symlink => true,
        FileType::Directory => [0o755, 0o775, 0o700].contains(&(state.permissions() & 0o1777)),
        _ => [0o644, 0o664, 0o600].contains(&state.permissions()),
    }
}

fn noun(state: &ComparedFile) -> &'static str {
    match state.kind() {
        FileType::Directory => "folder",
        FileType::RegularFile => "file",
        FileType::Symlink => "link",
        FileType::Fifo => "FIFO",
        _ => "special file",
    }
}
