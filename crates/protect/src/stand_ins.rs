//! What a sandbox sees in place of a hidden file or folder.
//!
//! git takes a file of another size for changed without reading it. So a tracked file's stand-in has the size
//! that git expects.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use shutfast_policy::StandIn;

use crate::files::{self, InodeKind};
use crate::git::Repository;
use crate::git_rules::{GitRules, Variables};
use crate::scope::Scope;

const NOTICE: &[u8] = b"# This file is hidden from the sandbox.\n";
/// The rest of a larger stand-in is a hole.
const MAX_FILLER_BYTES: usize = 64 << 10;

pub(crate) struct StandIns<'a> {
    folder: &'a Path,
    scope: &'a Scope,
    /// Every path that is to be mounted. One inside a hidden folder needs a place there.
    mount_points: &'a [PathBuf],
    made: Vec<StandIn>,
    git_rules: GitRules,
}

impl<'a> StandIns<'a> {
    pub fn new(folder: &'a Path, scope: &'a Scope, mount_points: &'a [PathBuf]) -> Self {
        Self {
            folder,
            scope,
            mount_points,
            made: Vec::new(),
            git_rules: GitRules::default(),
        }
    }

    pub fn hide(&mut self, path: &Path) -> io::Result<()> {
        let repository = Repository::visible_at(path, self.scope)?;
        self.git_rules.add(path, repository.as_ref(), self.scope)?;
        let tracked = match repository {
            Some(repository) => repository.tracked(&[path])?,
            None => Vec::new(),
        };
        if files::kind(path)? != Some(InodeKind::Folder) {
            let source = self.next_source(path);
            return write_stand_in(&source, path, tracked.first().map(|(_, entry)| entry.size));
        }
        let source = self.empty_folder(path)?;
        for (file, entry) in tracked {
            let Ok(relative) = file.strip_prefix(path) else {
                continue;
            };
            // The index is the workload's to write, so it is believed only about files that exist.
            let is_plain = relative
                .components()
                .all(|part| matches!(part, Component::Normal(_)));
            if !is_plain || files::open_file(&file)?.is_none() && !is_plain_link(&file)? {
                continue;
            }
            let place = source.join(relative);
            if place.symlink_metadata().is_err() {
                make_folders(&source, relative.parent().unwrap_or(relative))?;
                write_stand_in(&place, &file, Some(entry.size))?;
            }
        }
        Ok(())
    }

    /// Covers a file with this text.
    pub fn replace(&mut self, path: &Path, text: &[u8]) -> io::Result<()> {
        write_readable(&self.next_source(path), text)
    }

    /// Covers a folder with one that holds only the places of other mounts.
    pub fn empty_folder(&mut self, path: &Path) -> io::Result<PathBuf> {
        let source = self.next_source(path);
        make_folder(&source)?;
        for inner in self.mount_points.iter().filter(|inner| *inner != path) {
            let Ok(relative) = inner.strip_prefix(path) else {
                continue;
            };
            if inner.is_dir() {
                make_folders(&source, relative)?;
            } else {
                make_folders(&source, relative.parent().unwrap_or(relative))?;
                File::create(source.join(relative))?;
            }
        }
        Ok(source)
    }

    fn next_source(&mut self, target: &Path) -> PathBuf {
        let source = self.folder.join(format!("stand-in-{}", self.made.len()));
        self.made.push(StandIn {
            source: source.clone(),
            target: target.to_owned(),
        });
        source
    }

    /// Returns the mounts, and the variables that give git its settings.
    pub fn finish(mut self) -> io::Result<(Vec<StandIn>, Variables)> {
        for (path, text) in self.git_rules.files()? {
            self.replace(&path, &text)?;
        }
        Ok((self.made, self.git_rules.variables()))
    }
}

/// Whether it is a link with no other link above it.
fn is_plain_link(path: &Path) -> io::Result<bool> {
    Ok(files::kind(path)? == Some(InodeKind::Link) && files::open_parent(path).is_ok())
}

fn write_stand_in(place: &Path, original: &Path, tracked_size: Option<u32>) -> io::Result<()> {
    let status = files::status(original)?.ok_or(io::ErrorKind::NotFound)?;
    if status.kind == InodeKind::Link {
        return symlink(fs::read_link(original)?, place);
    }
    let size = tracked_size.map_or(NOTICE.len(), |size| size as usize);
    let mut filler = NOTICE.to_vec();
    filler.resize(size.min(MAX_FILLER_BYTES), b'\n');
    let mut file = File::create_new(place)?;
    file.write_all(&filler)?;
    file.set_len(size as u64)?;
    let is_executable = status.permissions & 0o100 != 0;
    file.set_permissions(Permissions::from_mode(if is_executable {
        0o755
    } else {
        0o644
    }))
}

/// The workload may be another user, so the umask must not apply here or to folders.
fn write_readable(path: &Path, text: &[u8]) -> io::Result<()> {
    fs::write(path, text)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

fn make_folder(path: &Path) -> io::Result<()> {
    crate::private::make_folder(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

fn make_folders(top: &Path, relative: &Path) -> io::Result<()> {
    let mut path = top.to_owned();
    for name in relative {
        path.push(name);
        make_folder(&path)?;
    }
    Ok(())
}
