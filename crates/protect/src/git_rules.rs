//! The ignore rules and the filter by which a sandbox's git sees no change in a hidden file.
//!
//! A commit must never hold a stand-in, since a later checkout would put that over the real file. So an
//! untracked one is ignored, and for a tracked one a filter gives git the content that its index has.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use crate::files::{self, InodeKind};
use crate::git::Repository;
use crate::scope::Scope;

const MAX_RULES_BYTES: u64 = 16 << 20;
const FILTER: [&str; 3] = [
    "filter.shutfast-hidden.clean=git cat-file blob :0:%f 2> /dev/null || \
     { echo %f is hidden from the sandbox, and cannot be added >&2; false; }",
    "filter.shutfast-hidden.smudge=cat",
    "filter.shutfast-hidden.required=true",
];
/// Where the sandbox sees the rules that no repository could be given.
const GLOBAL_EXCLUDE: &str = "/.shutfast-git-exclude";
const GLOBAL_ATTRIBUTES: &str = "/.shutfast-git-attributes";

pub type Variables = Vec<(String, String)>;

#[derive(Default)]
pub(crate) struct GitRules {
    /// Patterns for each repository's `info` folder, whose attributes outrank the project's own.
    by_folder: BTreeMap<PathBuf, BTreeSet<String>>,
    /// For a repository that is read-only, or that the workload has yet to make.
    global: BTreeSet<String>,
}

impl GitRules {
    pub fn add(
        &mut self,
        hidden: &Path,
        repository: Option<&Repository>,
        scope: &Scope,
    ) -> io::Result<()> {
        let root = scope.writable_root(hidden).map(|root| &root.path);
        let top = repository
            .and_then(|repository| repository.work_tree.as_ref())
            .or(root);
        let Some(relative) = top.and_then(|top| hidden.strip_prefix(top).ok()) else {
            return Ok(());
        };
        let patterns = match repository.map(|repository| repository.common_folder.join("info")) {
            Some(info) if make_mount_points(&info, scope)? => {
                self.by_folder.entry(info).or_default()
            }
            _ => &mut self.global,
        };
        patterns.insert(pattern(relative));
        Ok(())
    }

    /// The files to show in the sandbox, each with its text.
    pub fn files(&self) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
        let mut all = Vec::new();
        for (info, patterns) in &self.by_folder {
            for (name, added) in [
                ("exclude", exclude(patterns)),
                ("attributes", attributes(patterns)),
            ] {
                let path = info.join(name);
                // Under review, the file that is covered may be in the upper layer alone.
                let own = files::read(&path, MAX_RULES_BYTES)?.unwrap_or_default();
                all.push((path, [&own[..], b"\n", added.as_bytes()].concat()));
            }
        }
        if !self.global.is_empty() {
            all.push((GLOBAL_EXCLUDE.into(), exclude(&self.global).into()));
            all.push((GLOBAL_ATTRIBUTES.into(), attributes(&self.global).into()));
        }
        Ok(all)
    }

    pub fn variables(&self) -> Variables {
        if self.by_folder.is_empty() && self.global.is_empty() {
            return Vec::new();
        }
        let mut settings: Vec<_> = FILTER
            .iter()
            .map(|setting| format!("'{setting}'"))
            .collect();
        if !self.global.is_empty() {
            settings.push(format!("'core.excludesFile={GLOBAL_EXCLUDE}'"));
            settings.push(format!("'core.attributesFile={GLOBAL_ATTRIBUTES}'"));
        }
        // This is how `git -c` passes settings on. Callers use GIT_CONFIG_COUNT, which leaves it alone.
        vec![("GIT_CONFIG_PARAMETERS".into(), settings.join(" "))]
    }
}

/// A mount needs a file to cover, so missing ones are made, empty. Returns whether both are there.
fn make_mount_points(info: &Path, scope: &Scope) -> io::Result<bool> {
    let git_folder = files::status(info.parent().unwrap_or(info))?;
    let Some(owner) = git_folder.filter(|_| scope.needs_protection(info)) else {
        return Ok(false);
    };
    if scope.in_upper_layer(info).is_some() {
        let is_file = |path: &Path| files::kind(path).is_ok_and(|it| it == Some(InodeKind::File));
        let is_shown = |path: PathBuf| match scope.in_upper_layer(&path) {
            Some(upper) if upper.symlink_metadata().is_ok() => is_file(&upper),
            _ => is_file(&path),
        };
        return Ok(is_shown(info.join("exclude")) && is_shown(info.join("attributes")));
    }
    for (path, kind) in [
        (info.into(), InodeKind::Folder),
        (info.join("exclude"), InodeKind::File),
        (info.join("attributes"), InodeKind::File),
    ] {
        let made = if kind == InodeKind::Folder {
            files::create_folder(&path)
        } else {
            files::create(&path).map(drop)
        };
        match made {
            Ok(()) => {
                let rights = if kind == InodeKind::Folder {
                    0o777
                } else {
                    0o666
                };
                files::set_permissions(&path, owner.permissions & rights)?;
                files::set_owner(&path, &owner)?;
            }
            Err(_) if files::kind(&path)? == Some(kind) => {}
            // The workload could not commit there either, or the name is taken by something else.
            Err(_) => return Ok(false),
        }
    }
    Ok(true)
}

fn exclude(patterns: &BTreeSet<String>) -> String {
    patterns
        .iter()
        .map(|pattern| format!("{pattern}\n"))
        .collect()
}

fn attributes(patterns: &BTreeSet<String>) -> String {
    const SETTINGS: &str = "filter=shutfast-hidden -text -ident !eol !working-tree-encoding";
    patterns
        .iter()
        .map(|pattern| format!("{pattern} {SETTINGS}\n{pattern}/** {SETTINGS}\n"))
        .collect()
}

/// A wildcard stands for each byte that would need escaping in one of the two files.
fn pattern(relative: &Path) -> String {
    let plain = |byte: u8| {
        if byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) {
            byte as char
        } else {
            '?'
        }
    };
    let path: String = relative
        .as_os_str()
        .as_encoded_bytes()
        .iter()
        .copied()
        .map(plain)
        .collect();
    format!("/{path}")
}
