//! A copy of a protected file or folder that no mount holds, and putting it back.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::errors::quoted_path;
use crate::files::{self, InodeKind, InodeStatus, InodeVersion, raw_path};
use crate::private::PrivateFolder;
use crate::quarantine::Quarantine;
use crate::scan::MAX_DEPTH;
use crate::scope::Scope;

/// This much of each protected path is kept in the journal. The rest is copied to a cache, once.
const MAX_INLINE_BYTES: u64 = 256 << 10;
/// What copies must leave of their disk.
const DISK_RESERVE: u64 = 512 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FileSnapshot {
    status: InodeStatus,
    content: SnapshotContent,
}

#[derive(Clone, Serialize, Deserialize)]
enum SnapshotContent {
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    Copy {
        #[serde(with = "raw_path")]
        path: PathBuf,
        /// While the file has this version, its content need not be compared.
        version: Option<InodeVersion>,
    },
    Link(#[serde(with = "raw_path")] PathBuf),
    Folder(BTreeMap<OsString, FileSnapshot>),
    /// A special file, or one that is closed to this user.
    Unreadable,
}

/// Takes one snapshot.
pub(crate) struct SnapshotRecorder<'a> {
    private: &'a PrivateFolder,
    scope: &'a Scope,
    top: &'a Path,
    cache: PathBuf,
    /// The copies in the cache that this snapshot has not used so far.
    unused: HashSet<OsString>,
    /// Files that have other names are first replaced by copies.
    pub breaks_hard_links: bool,
    inline_bytes: u64,
    began: SystemTime,
}

impl<'a> SnapshotRecorder<'a> {
    pub fn new(private: &'a PrivateFolder, scope: &'a Scope, top: &'a Path) -> io::Result<Self> {
        let cache = private.cache(("copies", top));
        let copies = files::names(&cache)?
            .into_iter()
            .filter(|(_, kind)| *kind == InodeKind::File);
        let unused = copies.map(|(name, _)| name).collect();
        Ok(Self {
            private,
            scope,
            top,
            cache,
            unused,
            breaks_hard_links: false,
            inline_bytes: 0,
            began: SystemTime::now(),
        })
    }

    pub fn record(&mut self) -> io::Result<Option<FileSnapshot>> {
        let trusts_versions = files::versions_track_content(self.top.parent().unwrap_or(self.top))?;
        self.record_at(self.top, trusts_versions, 0)
    }

    /// Removes the cached copies that this snapshot did not use. No other sandbox's snapshot may need them.
    pub fn remove_unused_copies(self) -> io::Result<()> {
        self.unused
            .iter()
            .try_for_each(|name| fs::remove_file(self.cache.join(name)))
    }

    fn record_at(
        &mut self,
        path: &Path,
        trusts_versions: bool,
        depth: usize,
    ) -> io::Result<Option<FileSnapshot>> {
        let Some(mut status) = files::status(path)? else {
            return Ok(None);
        };
        if self.breaks_hard_links && status.kind == InodeKind::File && status.links > 1 {
            status = break_hard_link(path, status)?;
        }
        let content = match status.kind {
            InodeKind::File => self.record_file(path, &status, trusts_versions)?,
            InodeKind::Link => SnapshotContent::Link(fs::read_link(path)?),
            InodeKind::Folder if depth <= MAX_DEPTH => {
                let mut children = BTreeMap::new();
                for (name, _) in files::names(path)? {
                    let child = path.join(&name);
                    if !self.scope.is_named_writable(&child)
                        && let Some(snapshot) =
                            self.record_at(&child, trusts_versions, depth + 1)?
                    {
                        children.insert(name, snapshot);
                    }
                }
                SnapshotContent::Folder(children)
            }
            InodeKind::Folder | InodeKind::Socket | InodeKind::Other => SnapshotContent::Unreadable,
        };
        Ok(Some(FileSnapshot { status, content }))
    }

    fn record_file(
        &mut self,
        path: &Path,
        status: &InodeStatus,
        trusts_versions: bool,
    ) -> io::Result<SnapshotContent> {
        // An empty file counts too, so that a large folder is soon past the limit.
        let cost = status.size.max(4096);
        if self.inline_bytes + cost <= MAX_INLINE_BYTES {
            self.inline_bytes += cost;
            return Ok(files::read_if_readable(path, MAX_INLINE_BYTES)?
                .map_or(SnapshotContent::Unreadable, SnapshotContent::Bytes));
        }
        let version = status
            .settled_version(self.began)
            .filter(|_| trusts_versions);
        let InodeVersion { inode, changed } = status.version();
        let mut name = OsString::from(format!("{inode}-{}", changed.as_nanos()));
        let mut copy = self.cache.join(&name);
        let is_cached = files::status(&copy)?.is_some_and(|cached| cached.size == status.size);
        if is_cached && (version.is_some() || is_same(files::open_file(path)?, File::open(&copy)?)?)
        {
            self.unused.remove(&name);
            return Ok(SnapshotContent::Copy {
                path: copy,
                version,
            });
        }
        if is_cached {
            name.push(format!("-{}", files::random_name()?));
            copy = self.cache.join(&name);
        }
        let Some(mut original) = files::open_file(path)? else {
            return Ok(SnapshotContent::Unreadable);
        };
        self.make_room(status.size)?;
        io::copy(&mut original, &mut File::create(&copy)?)?;
        self.unused.remove(&name);
        Ok(SnapshotContent::Copy {
            path: copy,
            version,
        })
    }

    fn make_room(&self, bytes: u64) -> io::Result<()> {
        let root = self
            .scope
            .writable_root(self.top)
            .ok_or(io::ErrorKind::InvalidInput)?;
        self.private.make_cache(&self.cache, &root.path)?;
        let disk = rustix::fs::statvfs(&self.cache)?;
        if disk.f_bavail * disk.f_frsize < bytes + DISK_RESERVE {
            let cause = format!(
                "{} has no room for a copy",
                quoted_path(self.private.path())
            );
            return Err(io::Error::new(io::ErrorKind::StorageFull, cause));
        }
        Ok(())
    }
}

impl FileSnapshot {
    /// The content of a small file.
    pub fn bytes(&self) -> Option<&[u8]> {
        match &self.content {
            SnapshotContent::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Makes `path` as it was. Whatever differs is set aside.
    pub fn put_back(&self, path: &Path, quarantine: &mut Quarantine) -> io::Result<()> {
        let Some(now) = files::status(path)? else {
            if !matches!(self.content, SnapshotContent::Unreadable) {
                self.create(path, quarantine)?;
                quarantine.note_restored(path);
            }
            return Ok(());
        };
        if !self.is_same_as(path, &now)? {
            let moved_to = quarantine.set_aside(path)?;
            if self.status.kind == InodeKind::File
                && self.status.links > 1
                && now.identity == self.status.identity
            {
                self.restore_shared_inode(&moved_to)?;
            }
            return self.create(path, quarantine);
        }
        match &self.content {
            SnapshotContent::Folder(children) => {
                put_back_children(children, path, quarantine)?;
                if now.permissions != self.status.permissions {
                    quarantine
                        .unlocked
                        .finish_with(path, self.status.permissions);
                }
            }
            // A hook that was switched off is one that is not executable.
            SnapshotContent::Bytes(_) | SnapshotContent::Copy { .. }
                if now.permissions != self.status.permissions =>
            {
                files::set_permissions(path, self.status.permissions)?;
                quarantine.note_restored(path);
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether the file is unchanged. A folder's children are not compared here.
    fn is_same_as(&self, path: &Path, now: &InodeStatus) -> io::Result<bool> {
        if now.kind != self.status.kind
            || (now.kind == InodeKind::File && now.size != self.status.size)
        {
            return Ok(false);
        }
        Ok(match &self.content {
            SnapshotContent::Folder(_) => true,
            SnapshotContent::Link(target) => fs::read_link(path)?.as_os_str() == target.as_os_str(),
            SnapshotContent::Unreadable => now.version() == self.status.version(),
            SnapshotContent::Copy { version, .. } if *version == Some(now.version()) => true,
            SnapshotContent::Copy { .. } | SnapshotContent::Bytes(_) => {
                is_same(files::open_file(path)?, self.reader()?)?
            }
        })
    }

    fn reader(&self) -> io::Result<Box<dyn Read + '_>> {
        match &self.content {
            SnapshotContent::Bytes(bytes) => Ok(Box::new(&bytes[..])),
            SnapshotContent::Copy { path, .. } => Ok(Box::new(File::open(path)?)),
            _ => Err(io::Error::other("it could not be read before the run")),
        }
    }

    /// After a run: writes the old content back into a file that has other hard links, since a change in place
    /// reached those too. `changed` becomes a separate file that keeps the new content.
    fn restore_shared_inode(&self, changed: &Path) -> io::Result<()> {
        files::set_permissions(changed, 0o600)?;
        let shared = files::open(changed, OFlags::RDWR | OFlags::NONBLOCK)?;
        let mut shared = File::from(shared.ok_or(io::ErrorKind::NotFound)?);
        let (folder, name) = files::open_parent(changed)?;
        rustix::fs::unlinkat(folder, name, rustix::fs::AtFlags::empty())?;
        io::copy(&mut shared, &mut files::create(changed)?)?;
        files::set_owner(changed, &self.status)?;
        shared.set_len(0)?;
        io::Seek::rewind(&mut shared)?;
        self.fill(shared)
    }

    fn fill(&self, mut file: File) -> io::Result<()> {
        io::copy(&mut self.reader()?, &mut file)?;
        set_mode_and_time(&file, &self.status)
    }

    fn create(&self, path: &Path, quarantine: &mut Quarantine) -> io::Result<()> {
        quarantine
            .unlocked
            .allow_changes(path.parent().unwrap_or(path))?;
        match &self.content {
            SnapshotContent::Unreadable => return Ok(()),
            SnapshotContent::Bytes(_) | SnapshotContent::Copy { .. } => {
                self.fill(files::create(path)?)?
            }
            SnapshotContent::Link(target) => {
                let (folder, name) = files::open_parent(path)?;
                rustix::fs::symlinkat(target, folder, name)?;
            }
            SnapshotContent::Folder(children) => {
                files::create_folder(path)?;
                for (name, child) in children {
                    child.create(&path.join(name), quarantine)?;
                }
                quarantine
                    .unlocked
                    .finish_with(path, self.status.permissions);
            }
        }
        files::set_owner(path, &self.status)
    }
}

/// Before a run: replaces a file that has other hard links with a copy, and returns the copy's status.
///
/// uv, conda and pnpm make hard links to a cache that all projects share. A workload that changed such a file
/// and then removed it would leave the change in the cache, out of our reach.
fn break_hard_link(path: &Path, status: InodeStatus) -> io::Result<InodeStatus> {
    let user = rustix::process::geteuid();
    let is_closed_to_workloads =
        !user.is_root() && status.uid != user.as_raw() && status.permissions & 0o022 == 0;
    let Some(mut shared) = files::open_file(path)?.filter(|_| !is_closed_to_workloads) else {
        return Ok(status);
    };
    let draft = path.with_file_name(format!(".shutfast-{}", files::random_name()?));
    let (folder, draft_name) = files::open_parent(&draft)?;
    let mut copy = files::create(&draft)?;
    let mut replace = || {
        io::copy(&mut shared, &mut copy)?;
        files::set_owner(&draft, &status)?;
        set_mode_and_time(&copy, &status)?;
        io::Result::Ok(rustix::fs::renameat(
            &folder,
            draft_name,
            &folder,
            path.file_name().unwrap_or_default(),
        )?)
    };
    if let Err(error) = replace() {
        rustix::fs::unlinkat(&folder, draft_name, rustix::fs::AtFlags::empty())?;
        return Err(error);
    }
    files::status(path)?.ok_or(io::ErrorKind::NotFound.into())
}

fn set_mode_and_time(file: &File, status: &InodeStatus) -> io::Result<()> {
    // Python checks a module's time against its compiled form.
    file.set_modified(SystemTime::UNIX_EPOCH + status.modified)?;
    Ok(rustix::fs::fchmod(
        file,
        rustix::fs::Mode::from_raw_mode(status.permissions),
    )?)
}

/// Puts back every child of a folder, even after one has failed, and returns the first error.
fn put_back_children(
    children: &BTreeMap<OsString, FileSnapshot>,
    folder: &Path,
    quarantine: &mut Quarantine,
) -> io::Result<()> {
    let mut outcome = Ok(());
    for (name, _) in files::names(folder)? {
        let path = folder.join(&name);
        if !children.contains_key(&name) && !quarantine.scope.is_named_writable(&path) {
            outcome = outcome.and(quarantine.set_aside(&path).map(drop));
        }
    }
    for (name, child) in children {
        outcome = outcome.and(child.put_back(&folder.join(name), quarantine));
    }
    outcome
}

/// Whether everything at `copy` is also at `original`, with the same content. The copy may lack files.
pub(crate) fn is_copy(copy: &Path, original: &Path) -> io::Result<bool> {
    let (Some(ours), Some(theirs)) = (files::status(copy)?, files::status(original)?) else {
        return Ok(false);
    };
    if ours.kind != theirs.kind {
        return Ok(false);
    }
    match ours.kind {
        InodeKind::Link => {
            Ok(fs::read_link(copy)?.as_os_str() == fs::read_link(original)?.as_os_str())
        }
        InodeKind::File => {
            let gained_execution = ours.permissions & !theirs.permissions & 0o100 != 0;
            let Some(expected) = files::open_file(original)? else {
                return Ok(false);
            };
            Ok(!gained_execution && is_same(files::open_file(copy)?, expected)?)
        }
        InodeKind::Folder => {
            for (name, _) in files::names(copy)? {
                if !is_copy(&copy.join(&name), &original.join(&name))? {
                    return Ok(false);
                }
            }
            Ok(true)
        }
        InodeKind::Socket | InodeKind::Other => Ok(false),
    }
}

fn is_same(file: Option<File>, expected: impl Read) -> io::Result<bool> {
    let Some(file) = file else { return Ok(false) };
    let mut file = BufReader::new(file);
    let mut expected = BufReader::new(expected);
    loop {
        let ours = file.fill_buf()?;
        let theirs = expected.fill_buf()?;
        let length = ours.len().min(theirs.len());
        if length == 0 || ours[..length] != theirs[..length] {
            return Ok(ours.is_empty() && theirs.is_empty());
        }
        file.consume(length);
        expected.consume(length);
    }
}
