//! A copy of a protected file or folder that no mount holds, and putting it back.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::files::{self, Kind, Status, Version, raw_path};
use crate::private::PrivateFolder;
use crate::quarantine::Quarantine;
use crate::scan::MAX_DEPTH;
use crate::scope::Scope;

/// This much of each protected path is kept in the journal. The rest is copied to a cache, once.
const MAX_INLINE_BYTES: u64 = 256 << 10;
/// What copies must leave of their disk.
const DISK_RESERVE: u64 = 512 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    status: Status,
    content: Content,
}

#[derive(Clone, Serialize, Deserialize)]
enum Content {
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    Copy {
        #[serde(with = "raw_path")]
        path: PathBuf,
        /// While the file has this version, its content need not be compared.
        version: Option<Version>,
    },
    Link(#[serde(with = "raw_path")] PathBuf),
    Folder(BTreeMap<OsString, Snapshot>),
    /// A special file, or one that is closed to this user.
    Unreadable,
}

/// Takes one snapshot.
pub(crate) struct Recorder<'a> {
    private: &'a PrivateFolder,
    scope: &'a Scope,
    top: &'a Path,
    cache: PathBuf,
    /// The copies in the cache that this snapshot has not used so far.
    unused: HashSet<OsString>,
    /// Files that have other names are first replaced by copies.
    pub unshares: bool,
    inline_bytes: u64,
    began: SystemTime,
}

impl<'a> Recorder<'a> {
    pub fn new(private: &'a PrivateFolder, scope: &'a Scope, top: &'a Path) -> io::Result<Self> {
        let cache = private.cache(("copies", top));
        let copies = files::names(&cache)?
            .into_iter()
            .filter(|(_, kind)| *kind == Kind::File);
        let unused = copies.map(|(name, _)| name).collect();
        Ok(Self {
            private,
            scope,
            top,
            cache,
            unused,
            unshares: false,
            inline_bytes: 0,
            began: SystemTime::now(),
        })
    }

    pub fn record(&mut self) -> io::Result<Option<Snapshot>> {
        let trusts_versions = files::versions_track_content(self.top.parent().unwrap_or(self.top))?;
        self.record_at(self.top, trusts_versions, 0)
    }

    /// Only for when no other sandbox's snapshot can need them.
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
    ) -> io::Result<Option<Snapshot>> {
        let Some(mut status) = files::status(path)? else {
            return Ok(None);
        };
        if self.unshares && status.kind == Kind::File && status.links > 1 {
            status = replace_with_copy(path, status)?;
        }
        let content = match status.kind {
            Kind::File => self.record_file(path, &status, trusts_versions)?,
            Kind::Link => Content::Link(fs::read_link(path)?),
            Kind::Folder if depth <= MAX_DEPTH => {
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
                Content::Folder(children)
            }
            Kind::Folder | Kind::Socket | Kind::Other => Content::Unreadable,
        };
        Ok(Some(Snapshot { status, content }))
    }

    fn record_file(
        &mut self,
        path: &Path,
        status: &Status,
        trusts_versions: bool,
    ) -> io::Result<Content> {
        // An empty file counts too, so that a large folder is soon past the limit.
        let cost = status.size.max(4096);
        if self.inline_bytes + cost <= MAX_INLINE_BYTES {
            self.inline_bytes += cost;
            return Ok(
                files::read(path, MAX_INLINE_BYTES)?.map_or(Content::Unreadable, Content::Bytes)
            );
        }
        let version = status
            .settled_version(self.began)
            .filter(|_| trusts_versions);
        let Version { inode, changed } = status.version();
        let mut name = OsString::from(format!("{inode}-{}", changed.as_nanos()));
        let mut copy = self.cache.join(&name);
        let is_cached = files::status(&copy)?.is_some_and(|cached| cached.size == status.size);
        if is_cached && (version.is_some() || is_same(files::open_file(path)?, File::open(&copy)?)?)
        {
            self.unused.remove(&name);
            return Ok(Content::Copy {
                path: copy,
                version,
            });
        }
        if is_cached {
            name.push(format!("-{}", files::random_name()?));
            copy = self.cache.join(&name);
        }
        let Some(mut original) = files::open_file(path)? else {
            return Ok(Content::Unreadable);
        };
        self.make_room(status.size)?;
        io::copy(&mut original, &mut File::create(&copy)?)?;
        self.unused.remove(&name);
        Ok(Content::Copy {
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
                files::shown(self.private.path())
            );
            return Err(io::Error::new(io::ErrorKind::StorageFull, cause));
        }
        Ok(())
    }
}

impl Snapshot {
    /// The content of a small file.
    pub fn bytes(&self) -> Option<&[u8]> {
        match &self.content {
            Content::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Makes `path` as it was. Whatever differs is set aside.
    pub fn put_back(&self, path: &Path, quarantine: &mut Quarantine) -> io::Result<()> {
        let Some(now) = files::status(path)? else {
            if !matches!(self.content, Content::Unreadable) {
                self.create(path, quarantine)?;
                quarantine.note_restored(path);
            }
            return Ok(());
        };
        if !self.is_same_as(path, &now)? {
            let moved_to = quarantine.set_aside(path)?;
            if self.status.kind == Kind::File
                && self.status.links > 1
                && now.identity == self.status.identity
            {
                self.repair_other_names(&moved_to)?;
            }
            return self.create(path, quarantine);
        }
        match &self.content {
            Content::Folder(children) => {
                put_back_children(children, path, quarantine)?;
                if now.permissions != self.status.permissions {
                    quarantine
                        .unlocked
                        .finish_with(path, self.status.permissions);
                }
            }
            // A hook that was switched off is one that is not executable.
            Content::Bytes(_) | Content::Copy { .. }
                if now.permissions != self.status.permissions =>
            {
                files::set_permissions(path, self.status.permissions)?;
                quarantine.note_restored(path);
            }
            _ => {}
        }
        Ok(())
    }

    /// A folder's children are not compared here.
    fn is_same_as(&self, path: &Path, now: &Status) -> io::Result<bool> {
        if now.kind != self.status.kind || (now.kind == Kind::File && now.size != self.status.size)
        {
            return Ok(false);
        }
        Ok(match &self.content {
            Content::Folder(_) => true,
            Content::Link(target) => fs::read_link(path)?.as_os_str() == target.as_os_str(),
            Content::Unreadable => now.version() == self.status.version(),
            Content::Copy { version, .. } if *version == Some(now.version()) => true,
            Content::Copy { .. } | Content::Bytes(_) => {
                is_same(files::open_file(path)?, self.reader()?)?
            }
        })
    }

    fn reader(&self) -> io::Result<Box<dyn Read + '_>> {
        match &self.content {
            Content::Bytes(bytes) => Ok(Box::new(&bytes[..])),
            Content::Copy { path, .. } => Ok(Box::new(File::open(path)?)),
            _ => Err(io::Error::other("it could not be read before the run")),
        }
    }

    /// A change in place reaches the file's other hard links too.
    fn repair_other_names(&self, changed: &Path) -> io::Result<()> {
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
            Content::Unreadable => return Ok(()),
            Content::Bytes(_) | Content::Copy { .. } => self.fill(files::create(path)?)?,
            Content::Link(target) => {
                let (folder, name) = files::open_parent(path)?;
                rustix::fs::symlinkat(target, folder, name)?;
            }
            Content::Folder(children) => {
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

/// uv, conda and pnpm make hard links to a cache that all projects share. A workload that changed such a file
/// and then removed it would leave the change in the cache, out of our reach. Returns the file's new status.
fn replace_with_copy(path: &Path, status: Status) -> io::Result<Status> {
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

fn set_mode_and_time(file: &File, status: &Status) -> io::Result<()> {
    // Python checks a module's time against its compiled form.
    file.set_modified(SystemTime::UNIX_EPOCH + status.modified)?;
    Ok(rustix::fs::fchmod(
        file,
        rustix::fs::Mode::from_raw_mode(status.permissions),
    )?)
}

/// One child that fails does not spare the others.
fn put_back_children(
    children: &BTreeMap<OsString, Snapshot>,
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
        Kind::Link => Ok(fs::read_link(copy)?.as_os_str() == fs::read_link(original)?.as_os_str()),
        Kind::File => {
            let gained_execution = ours.permissions & !theirs.permissions & 0o100 != 0;
            let Some(expected) = files::open_file(original)? else {
                return Ok(false);
            };
            Ok(!gained_execution && is_same(files::open_file(copy)?, expected)?)
        }
        Kind::Folder => {
            for (name, _) in files::names(copy)? {
                if !is_copy(&copy.join(&name), &original.join(&name))? {
                    return Ok(false);
                }
            }
            Ok(true)
        }
        Kind::Socket | Kind::Other => Ok(false),
    }
}

fn is_same(file: Option<File>, expected: impl Read) -> io::Result<bool> {
    let Some(file) = file else { return Ok(false) };
    let mut file = BufReader::new(file);
    let mut expected = BufReader::new(expected);
    loop {
        let (ours, theirs) = (file.fill_buf()?, expected.fill_buf()?);
        let length = ours.len().min(theirs.len());
        if length == 0 || ours[..length] != theirs[..length] {
            return Ok(ours.is_empty() && theirs.is_empty());
        }
        file.consume(length);
        expected.consume(length);
    }
}
