//! What a sandbox sees in place of a hidden file or folder, and the settings by which git sees no change.
//!
//! git takes a file of another size for changed without reading it. So a tracked file's stand-in has the size
//! that git expects, and a filter answers for its content from the index. An untracked one is ignored, so that
//! no commit holds a stand-in that a later checkout would put over the real file.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use shutfast_policy::StandIn;

use crate::files::{self, Kind};
use crate::scope::Scope;
use crate::secrets;

const NOTICE: &[u8] = b"# This file is hidden from the sandbox.\n";
/// The rest of a larger stand-in is a hole.
const MAX_FILLER_BYTES: usize = 64 << 10;
/// Where the sandbox sees git's two files.
const GIT_FOLDER: &str = "/.shutfast-git";
const GIT_SETTINGS: [(&str, &str); 5] = [
    ("core.excludesFile", "/.shutfast-git/ignore"),
    ("core.attributesFile", "/.shutfast-git/attributes"),
    ("filter.shutfast-hidden.clean", "git cat-file blob :0:%f"),
    ("filter.shutfast-hidden.smudge", "cat"),
    ("filter.shutfast-hidden.required", "true"),
];

pub type Variables = Vec<(String, String)>;

pub(crate) struct StandIns<'a> {
    folder: &'a Path,
    scope: &'a Scope,
    /// Every path that is to be mounted. One inside a hidden folder needs a place there.
    mount_points: &'a [PathBuf],
    made: Vec<StandIn>,
    git_patterns: Vec<String>,
}

impl<'a> StandIns<'a> {
    pub fn new(folder: &'a Path, scope: &'a Scope, mount_points: &'a [PathBuf]) -> Self {
        Self { folder, scope, mount_points, made: Vec::new(), git_patterns: Vec::new() }
    }

    pub fn hide(&mut self, path: &Path) -> io::Result<()> {
        let (work_tree, tracked) = secrets::tracked_at(path, self.scope)?.unzip();
        // The workload may yet make a repository of a granted folder.
        let root = self.scope.writable_root(path).map(|root| root.path.clone());
        for relative in work_tree.iter().chain(&root).flat_map(|top| path.strip_prefix(top)) {
            self.git_patterns.push(git_pattern(relative));
        }
        let tracked = tracked.unwrap_or_default();
        if files::kind(path)? != Some(Kind::Folder) {
            let source = self.next_source(path);
            return write_stand_in(&source, path, tracked.first().map(|(_, entry)| entry.size));
        }
        let source = self.empty_folder(path)?;
        for (file, entry) in tracked {
            let Ok(relative) = file.strip_prefix(path) else { continue };
            // The index is the workload's to write, so it is believed only about files that exist.
            let is_plain = relative.components().all(|part| matches!(part, Component::Normal(_)));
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
            let Ok(relative) = inner.strip_prefix(path) else { continue };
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
        self.made.push(StandIn { source: source.clone(), target: target.to_owned() });
        source
    }

    /// Returns the mounts, and the variables that give git its settings.
    pub fn finish(mut self) -> io::Result<(Vec<StandIn>, Variables)> {
        if self.git_patterns.is_empty() {
            return Ok((self.made, Vec::new()));
        }
        self.git_patterns.dedup();
        let mut ignore = String::new();
        let mut attributes = String::new();
        for pattern in &self.git_patterns {
            ignore += &format!("{pattern}\n");
            attributes += &format!("{pattern} filter=shutfast-hidden\n{pattern}/** filter=shutfast-hidden\n");
        }
        let folder = self.empty_folder(Path::new(GIT_FOLDER))?;
        write_readable(&folder.join("ignore"), ignore.as_bytes())?;
        write_readable(&folder.join("attributes"), attributes.as_bytes())?;
        let mut env = vec![("GIT_CONFIG_COUNT".to_owned(), GIT_SETTINGS.len().to_string())];
        for (number, (key, value)) in GIT_SETTINGS.into_iter().enumerate() {
            env.push((format!("GIT_CONFIG_KEY_{number}"), key.into()));
            env.push((format!("GIT_CONFIG_VALUE_{number}"), value.into()));
        }
        Ok((self.made, env))
    }
}

/// Whether it is a link with no other link above it.
fn is_plain_link(path: &Path) -> io::Result<bool> {
    Ok(files::kind(path)? == Some(Kind::Link) && files::open_parent(path).is_ok())
}

fn write_stand_in(place: &Path, original: &Path, tracked_size: Option<u32>) -> io::Result<()> {
    let status = files::status(original)?.ok_or(io::ErrorKind::NotFound)?;
    if status.kind == Kind::Link {
        return symlink(fs::read_link(original)?, place);
    }
    let size = tracked_size.map_or(NOTICE.len(), |size| size as usize);
    let mut filler = NOTICE.to_vec();
    filler.resize(size.min(MAX_FILLER_BYTES), b'\n');
    let mut file = File::create_new(place)?;
    file.write_all(&filler)?;
    file.set_len(size as u64)?;
    let is_executable = status.permissions & 0o100 != 0;
    file.set_permissions(Permissions::from_mode(if is_executable { 0o755 } else { 0o644 }))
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

/// A wildcard stands for each byte that would need escaping in one of git's two files.
fn git_pattern(relative: &Path) -> String {
    let plain =
        |byte: u8| if byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) { byte as char } else { '?' };
    let path: String = relative.as_os_str().as_encoded_bytes().iter().copied().map(plain).collect();
    format!("/{path}")
}
