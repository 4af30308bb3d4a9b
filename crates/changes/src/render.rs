//! Reads the files of each change, and shows the changes as a patch or for a terminal.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use shutfast_api::{Error, Size};
use shutfast_layers::job::Job;

use crate::change::{CollectedChanges, ComparedFile, FileChange};
use crate::digest;
use crate::errors::{about, failed_to, outdated};
use crate::inventory::FileStamp;
use crate::patch::{self, Blob};
use crate::side::{Side, WorkPlaces};
use crate::summary::{count_text, kind_number, listed};
use crate::terminal::{self, Colour, TerminalText, shown_name};

/// A larger file is named, and its content is left out.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// After this much text, the rest of the files are only named.
const MAX_PATCH_BYTES: usize = 256 << 20;
const MAX_TERMINAL_BYTES: usize = 2 << 20;
/// Tools fill these, so a terminal counts their changes unless it is asked for all.
#[rustfmt::skip]
const BULK_FOLDERS: [&str; 9] = [
    "node_modules", "site-packages", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".tox", ".nox",
    ".gradle",
];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum DiffStyle {
    /// For `git apply`. Comments at its top name each change that the format cannot hold.
    Patch,
    Terminal {
        has_colour: bool,
        /// Show the files in folders such as `node_modules` too.
        shows_all: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct RenderJob {
    pub(crate) id: String,
    pub(crate) places: WorkPlaces,
    pub(crate) collected: CollectedChanges,
    pub(crate) style: DiffStyle,
}

impl Job for RenderJob {
    const NAME: &str = "show-changes";
    type Output = String;

    fn run(self) -> Result<String, Error> {
        let rendered = Side::host(&self.places).and_then(|host| {
            let renderer = Renderer {
                job: &self,
                host,
                work: Side::work(&self.places)?,
            };
            match self.style {
                DiffStyle::Patch => renderer.patch(),
                DiffStyle::Terminal {
                    has_colour,
                    shows_all,
                } => renderer.for_terminal(has_colour, shows_all),
            }
        });
        rendered.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => outdated(),
            _ => failed_to("show the changes")(error),
        })
    }
}

struct Renderer<'a> {
    job: &'a RenderJob,
    host: Side<'a>,
    work: Side<'a>,
}

/// A path's content on each side.
struct BlobPair {
    old: Option<Blob>,
    new: Option<Blob>,
}

impl Renderer<'_> {
    fn name<'p>(&self, path: &'p Path) -> &'p Path {
        self.job.places.relative(path)
    }

    /// `None` if a file is too large. The old side is the host's file as it is now.
    fn read(&self, change: &FileChange) -> io::Result<Option<BlobPair>> {
        let path = change.path();
        let old = self.host.stamp(path)?;
        let new = change.new.map(|new| new.stamp);
        if old.iter().chain(&new).any(|it| it.size > MAX_FILE_BYTES) {
            return Ok(None);
        }
        let old = match read_blob(&self.host, path, old) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(None),
            old => about(path, old)?,
        };
        let mut new = about(path, read_blob(&self.work, path, new))?;
        if let (Some(blob), Some(rewritten)) = (&mut new, &change.rewritten) {
            blob.content.clone_from(&rewritten.content);
        }
        // A sandbox that is still running must not show one file and have another applied.
        if let (Some(blob), Some(reviewed)) = (&new, change.new)
            && Some(digest::of_bytes(path, &blob.content)) != reviewed.digest
        {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Some(BlobPair { old, new }))
    }

    fn heading(&self, change: &FileChange) -> io::Result<String> {
        let path = change.path();
        let mut target = None;
        if let Some(new) = change.new.filter(|new| new.kind().is_symlink()) {
            let read = target.insert(self.work.read_link(path)?);
            if Some(digest::of_bytes(path, read)) != new.digest {
                return Err(io::ErrorKind::NotFound.into());
            }
        }
        Ok(terminal::heading(
            change,
            self.name(path),
            target.as_deref(),
        ))
    }

    fn patch(&self) -> io::Result<String> {
        let collected = &self.job.collected;
        let mut left_out = Vec::new();
        let mut body = String::new();
        for change in listed(&collected.changes) {
            let name = self.name(change.path());
            let is_gits = |name: &std::ffi::OsStr| name.eq_ignore_ascii_case(".git");
            let can_name = name.is_relative() && !name.iter().any(is_gits);
            let mut pair = None;
            if can_name && body.len() < MAX_PATCH_BYTES {
                pair = self.read(change)?;
            }
            if pair.is_none() || !fits_a_patch(change) {
                left_out.push(self.heading(change)?);
            }
            let Some(BlobPair { old, new }) = pair else {
                continue;
            };
            let kind = |blob: &Option<Blob>| blob.as_ref().map(|it| it.mode & !0o777);
            if kind(&old) == kind(&new) {
                patch::write_entry(&mut body, name, old.as_ref(), new.as_ref());
            } else {
                patch::write_entry(&mut body, name, old.as_ref(), None);
                patch::write_entry(&mut body, name, None, new.as_ref());
            }
        }
        let mut comments = String::new();
        let mut add = |title: &str, lines: Vec<String>| {
            if !lines.is_empty() {
                comments += &format!("# {title}\n");
                comments.extend(lines.iter().map(|line| format!("#   {line}\n")));
            }
        };
        let max = Size(MAX_FILE_BYTES);
        let title = format!(
            "Applied too, though a patch cannot hold git's own files, empty folders, most modes, or files over {max}:"
        );
        add(&title, left_out);
        add(
            "Changed on the host meanwhile:",
            self.names(&collected.conflicts),
        );
        add(
            "Protected, so never applied:",
            self.names(&collected.withheld),
        );
        Ok(comments + &body)
    }

    fn names(&self, paths: &[std::ffi::OsString]) -> Vec<String> {
        let names = paths.iter().map(|path| self.name(path.as_ref()));
        names
            .map(|name| shown_name(name.as_os_str().as_encoded_bytes()))
            .collect()
    }

    /// The summary comes last, so that a long diff cannot scroll it away.
    fn for_terminal(&self, has_colour: bool, shows_all: bool) -> io::Result<String> {
        let collected = &self.job.collected;
        let mut out = TerminalText {
            text: String::new(),
            has_colour,
        };
        let mut summary = Vec::new();
        let mut bulk: BTreeMap<PathBuf, [usize; 3]> = BTreeMap::new();
        let mut is_whole = true;
        let repositories = self.git_folders();
        for change in listed(&collected.changes) {
            let git_folder = repositories.iter().find(|it| change.path().starts_with(it));
            if let Some(folder) = self.bulk_folder(change, git_folder).filter(|_| !shows_all) {
                bulk.entry(folder).or_default()[kind_number(change)] += 1;
                continue;
            }
            let heading = self.heading(change)?;
            out.line(Colour::Bold, &heading);
            is_whole &= self.write_content(&mut out, change, shows_all)?;
            summary.push((kind_number(change), heading));
        }

        out.line(Colour::Plain, "");
        let workspace = self.job.places.workspace().as_os_str().as_encoded_bytes();
        out.line(
            Colour::Bold,
            &format!("Changes to {}:", shown_name(workspace)),
        );
        for (kind, heading) in summary {
            let colour = [Colour::Green, Colour::Yellow, Colour::Red][kind];
            out.line(colour, &format!("  {heading}"));
        }
        for (folder, counts) in &bulk {
            let name = shown_name(self.name(folder).as_os_str().as_encoded_bytes());
            out.line(
                Colour::Cyan,
                &format!("  in       {name}/: {}", count_text(*counts)),
            );
        }
        for name in self.names(&collected.conflicts) {
            out.line(
                Colour::Red,
                &format!("  CONFLICT {name} has changed on the host meanwhile"),
            );
        }
        for name in self.names(&collected.withheld) {
            out.line(
                Colour::Plain,
                &format!("  left out {name}, which is protected"),
            );
        }
        let id = &self.job.id;
        if !bulk.is_empty() {
            let line =
                format!("`shutfast changes diff --all {id}` shows what is only counted here.");
            out.line(Colour::Plain, &line);
        }
        if !is_whole {
            let line = format!(
                "Some text is cut short; `shutfast changes diff {id} | less` has all of it."
            );
            out.line(Colour::Yellow, &line);
        }
        Ok(out.text)
    }

    /// Returns false if some of the text is left out.
    fn write_content(
        &self,
        out: &mut TerminalText,
        change: &FileChange,
        shows_all: bool,
    ) -> io::Result<bool> {
        let is_file = |state: Option<ComparedFile>| state.is_some_and(|it| it.kind().is_file());
        if !is_file(change.old) && !is_file(change.new) {
            return Ok(true);
        }
        let max = if shows_all {
            MAX_PATCH_BYTES
        } else {
            MAX_TERMINAL_BYTES
        };
        if out.text.len() > max {
            out.line(Colour::Yellow, &terminal::sizes(change, "not shown"));
            return Ok(false);
        }
        let Some(BlobPair { old, new }) = self.read(change)? else {
            out.line(
                Colour::Yellow,
                &terminal::sizes(change, "too large to show"),
            );
            return Ok(true);
        };
        let text = |blob: Option<Blob>| {
            let file = blob.filter(|it| FileType::from_raw_mode(it.mode).is_file());
            file.map(|it| it.content).unwrap_or_default()
        };
        let (old, new) = (text(old), text(new));
        if old == new {
            return Ok(true);
        }
        if is_binary(&old) || is_binary(&new) {
            out.line(Colour::Yellow, &terminal::sizes(change, "binary"));
            return Ok(true);
        }
        Ok(out.diff(&old, &new))
    }

    /// The repositories' own folders that the changes lie in.
    fn git_folders(&self) -> BTreeSet<&Path> {
        let mut folders: BTreeSet<_> = self.job.places.folders[1..].iter().map(Path::new).collect();
        folders.retain(|folder| !self.job.places.workspace().starts_with(folder));
        for change in &self.job.collected.changes {
            let mut above = change.parent().ancestors();
            let found = above.find(|it| it.ends_with(".git") && self.host.top_of(it).is_ok());
            folders.extend(found);
        }
        folders
    }

    /// The folder in which the change is only counted. What git takes orders from is always shown.
    fn bulk_folder(&self, change: &FileChange, git_folder: Option<&&Path>) -> Option<PathBuf> {
        let path = change.path();
        if let Some(git_folder) = git_folder {
            let inner = path.strip_prefix(git_folder).ok()?;
            let is_record = inner.iter().any(|name| name == "objects" || name == "logs");
            let is_bulk = is_record && !inner.iter().any(|name| name == "info" || name == "refs")
                || inner.starts_with("logs")
                || inner.ends_with("index")
                || inner.extension().is_some_and(|end| end == "sample");
            let is_link = change.new.is_some_and(|new| new.kind().is_symlink());
            return (is_bulk && !is_link).then(|| git_folder.into());
        }
        let is_bulk = |folder: &&Path| {
            !self.job.places.workspace().starts_with(folder)
                && BULK_FOLDERS.iter().any(|name| folder.ends_with(name))
        };
        let outermost = change.parent().ancestors().filter(is_bulk).last();
        outermost.map(Into::into)
    }
}

fn read_blob(side: &Side, path: &Path, stamp: Option<FileStamp>) -> io::Result<Option<Blob>> {
    let Some(stamp) = stamp else {
        return Ok(None);
    };
    let mut content = Vec::new();
    let mode = match stamp.kind() {
        FileType::Symlink => {
            content = side.read_link(path)?;
            0o120_000
        }
        FileType::RegularFile => {
            let file = side.open_file(path)?;
            file.take(MAX_FILE_BYTES + 1).read_to_end(&mut content)?;
            if stamp.mode & 0o100 == 0 {
                0o100_644
            } else {
                0o100_755
            }
        }
        _ => return Ok(None),
    };
    Ok(Some(Blob { mode, content }))
}

/// Whether git's format says all there is to say of the change. It knows files and links, and two modes.
fn fits_a_patch(change: &FileChange) -> bool {
    let is_blob = |state: ComparedFile| state.kind().is_file() || state.kind().is_symlink();
    let has_plain_mode = match (change.old, change.new) {
        (_, None) => true,
        (Some(old), Some(new)) if old.kind() == new.kind() => {
            [0, 0o111].contains(&(old.permissions() ^ new.permissions()))
        }
        (_, Some(new)) => terminal::has_usual_mode(&new) || new.permissions() == 0o755,
    };
    change.old.into_iter().chain(change.new).all(is_blob)
        && has_plain_mode
        && change.same_file_as.is_none()
}

/// A script with a stray NUL or a few odd bytes still runs, so it must not pass for a binary file.
fn is_binary(content: &[u8]) -> bool {
    let odd = |chunk: std::str::Utf8Chunk| {
        let controls = chunk.valid().bytes().filter(|byte| *byte < 7).count();
        chunk.invalid().len() + controls
    };
    let odd_bytes: usize = content.utf8_chunks().map(odd).sum();
    !content.starts_with(b"#!") && content.contains(&0) && odd_bytes * 10 > content.len()
}
