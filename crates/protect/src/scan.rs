//! Finds the names that the rules care about, at every depth of a granted folder.
//!
//! Reading every folder of a large project would take many times as long as a launch. So a listing remembers
//! each folder's version, and a later scan reads only the folders that have changed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::errors::quoted_path;
use crate::files::{self, InodeKind, InodeVersion, UnlockedFolders, raw_path};
use crate::patterns::Patterns;
use crate::private::{self, PrivateFolder};
use crate::rules::{self, MARKER_NAMES, PROTECTED, SECRETS};
use crate::scope::{GrantedPath, Scope};
use crate::threads::on_several_cores;

pub(crate) const MAX_DEPTH: usize = 128;
/// Leaves room under the kernel's 4096 for the names of a repository's files.
const MAX_PATH_BYTES: usize = 3500;
/// A listing is stored once that would spare the next scan this many names.
const NAMES_WORTH_STORING: usize = 500;
const MAX_THREADS: usize = 8;
/// Fewer would take less time than starting the thread.
const FOLDERS_PER_THREAD: usize = 200;
const FOLDERS_PER_BATCH: usize = 32;
const LISTING_FILE: &str = "listing-2";

/// The first components of the built-in rules: those that start with a dot, and the few that do not.
static FIRST_NAMES: LazyLock<(Vec<&str>, Vec<&str>)> = LazyLock::new(|| {
    let all = PROTECTED
        .iter()
        .chain(SECRETS)
        .chain(MARKER_NAMES)
        .map(|rule| rules::split(rule).0);
    all.partition(|name| name.starts_with('.'))
});

/// A name that a rule or a pattern may match.
pub(crate) struct ScanEntry {
    pub path: PathBuf,
    /// The granted folder in which it was found.
    pub root: PathBuf,
}

#[derive(Default)]
pub(crate) struct ScanResult {
    pub entries: Vec<ScanEntry>,
    /// Folders that lie too deep to be scanned.
    pub too_deep: Vec<PathBuf>,
    /// The user's own folders in a read grant whose mode keeps the scan out. It need not keep a workload out.
    pub locked: Vec<PathBuf>,
    /// Other users' folders that cannot be listed, but in which a name that is known can be opened.
    pub search_only: Vec<PathBuf>,
    pub sockets: Vec<PathBuf>,
    folders_with_links: Vec<PathBuf>,
    /// For each granted folder that has links, the last time that a folder which holds one changed.
    pub links_changed: HashMap<PathBuf, Duration>,
}

impl ScanResult {
    /// The symbolic links at any depth of a folder.
    pub fn links_in(&self, top: &Path) -> io::Result<Vec<PathBuf>> {
        let mut links = Vec::new();
        if self.folders_with_links.is_empty() || !top.is_dir() {
            return Ok(links);
        }
        // A folder with no usable path is none of those that were scanned.
        let Ok(real) = top.canonicalize() else {
            return Ok(links);
        };
        for folder in self
            .folders_with_links
            .iter()
            .filter(|folder| folder.starts_with(&real))
        {
            let names = files::names(folder)?
                .into_iter()
                .filter(|(_, kind)| *kind == InodeKind::Link);
            links.extend(names.map(|(name, _)| folder.join(name)));
        }
        Ok(links)
    }
}

pub(crate) struct ScanOptions<'a> {
    pub only_writable: bool,
    /// A folder past this count is an error.
    pub max_folders: usize,
    /// Says whether a folder that a rule or a pattern matched is left unread.
    pub skips: &'a dyn Fn(&ScanEntry) -> bool,
}

#[derive(Default, Serialize, Deserialize)]
struct CachedListing {
    #[serde(with = "raw_path")]
    name: PathBuf,
    /// `None` if it must be read again.
    version: Option<InodeVersion>,
    /// This scan has already found it to have that version.
    #[serde(skip)]
    is_unchanged: bool,
    /// When it last changed, if it holds a link.
    links_changed: Option<Duration>,
    matches: Vec<MatchedName>,
    subfolders: Vec<CachedListing>,
}

#[derive(Serialize, Deserialize)]
struct MatchedName {
    #[serde(with = "raw_path")]
    name: PathBuf,
    kind: InodeKind,
}

/// Keeps the listings of one sandbox's grants between scans.
pub(crate) struct Scanner {
    pub private: PrivateFolder,
    listings: HashMap<PathBuf, CachedListing>,
}

impl Scanner {
    pub fn new(private: PrivateFolder) -> Self {
        Self {
            private,
            listings: HashMap::new(),
        }
    }

    pub fn scan(
        &mut self,
        scope: &Scope,
        patterns: &Patterns,
        options: &ScanOptions,
        unlocked: &mut UnlockedFolders,
    ) -> io::Result<ScanResult> {
        let mut found = ScanResult::default();
        for root in scope
            .roots()
            .filter(|root| root.writable || !options.only_writable)
        {
            let Some(handle) = files::open(&root.path, OFlags::PATH | OFlags::DIRECTORY)? else {
                continue;
            };
            let cache =
                self.private
                    .cache((&root.path, &scope.hide, PROTECTED, SECRETS, MARKER_NAMES));
            let stored = cache.join(LISTING_FILE);
            let mut top = match self.listings.remove(&root.path) {
                Some(top) => top,
                None => private::load(&stored)?.unwrap_or_default(),
            };
            let mut walk = Walk {
                root,
                handle,
                patterns,
                options,
                trusts_versions: files::versions_track_names(&root.path)?,
                began: SystemTime::now(),
                unlocked,
                found: &mut found,
                folders: 0,
                links_changed: None,
                names_read: 0,
            };
            if walk.trusts_versions {
                mark_unchanged(&mut top, root, &walk.handle);
            }
            walk.visit(&mut top, &mut PathBuf::new(), 0)?;
            if let Some(changed) = walk.links_changed {
                walk.found.links_changed.insert(root.path.clone(), changed);
            }
            if walk.names_read >= NAMES_WORTH_STORING {
                let saved = self
                    .private
                    .make_cache(&cache, &root.path)
                    .and_then(|()| private::save(&stored, &top));
                // Without it the next scan is only slower.
                if let Err(error) = saved {
                    eprintln!(
                        "shutfast: could not store {}: {error}",
                        quoted_path(&stored)
                    );
                }
            }
            self.listings.insert(root.path.clone(), top);
        }
        Ok(found)
    }
}

struct Walk<'a> {
    root: &'a GrantedPath,
    handle: OwnedFd,
    patterns: &'a Patterns,
    options: &'a ScanOptions<'a>,
    trusts_versions: bool,
    began: SystemTime,
    unlocked: &'a mut UnlockedFolders,
    found: &'a mut ScanResult,
    folders: usize,
    links_changed: Option<Duration>,
    /// In folders that the listing can now remember.
    names_read: usize,
}

impl Walk<'_> {
    fn visit(
        &mut self,
        folder: &mut CachedListing,
        relative: &mut PathBuf,
        depth: usize,
    ) -> io::Result<()> {
        self.folders += 1;
        if self.folders > self.options.max_folders {
            let cause = format!(
                "{} has over {} folders",
                quoted_path(&self.root.path),
                self.options.max_folders
            );
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, cause));
        }
        let is_known = std::mem::take(&mut folder.is_unchanged);
        if !is_known && !self.refresh(folder, relative, depth)? {
            return Ok(());
        }
        if folder.links_changed.is_some() {
            self.links_changed = self.links_changed.max(folder.links_changed);
            self.found.folders_with_links.push(self.absolute(relative));
        }
        let mut skipped = Vec::new();
        for each in &folder.matches {
            let path = self.absolute(relative).join(&each.name);
            if each.kind == InodeKind::Socket {
                self.found.sockets.push(path.clone());
            }
            let entry = ScanEntry {
                path,
                root: self.root.path.clone(),
            };
            if each.kind == InodeKind::Folder && (self.options.skips)(&entry) {
                skipped.push(&each.name);
            }
            self.found.entries.push(entry);
        }
        for subfolder in &mut folder.subfolders {
            if !skipped.contains(&&subfolder.name) {
                let parent_length = relative.as_os_str().len();
                relative.push(&subfolder.name);
                self.visit(subfolder, relative, depth + 1)?;
                truncate(relative, parent_length);
            }
        }
        Ok(())
    }

    /// Reads the folder again if it has changed. Returns whether it is still there to be scanned.
    fn refresh(
        &mut self,
        folder: &mut CachedListing,
        relative: &Path,
        depth: usize,
    ) -> io::Result<bool> {
        let status = files::status_at(&self.handle, relative)?;
        let Some(status) = status.filter(|status| status.kind == InodeKind::Folder) else {
            return Ok(false);
        };
        if depth > MAX_DEPTH
            || self.root.path.as_os_str().len() + relative.as_os_str().len() > MAX_PATH_BYTES
        {
            self.found.too_deep.push(self.absolute(relative));
            return Ok(false);
        }
        if UnlockedFolders::is_locked(&status, UnlockedFolders::LIST) {
            if !self.root.writable {
                self.found.locked.push(self.absolute(relative));
                return Ok(false);
            }
            // A workload can open a folder that it owns, so a locked one must not keep the scan out.
            self.unlocked
                .unlock(&self.absolute(relative), &status, UnlockedFolders::LIST)?;
        }
        if depth > 0 && files::is_search_only(&self.handle, relative, &status) {
            self.found.search_only.push(self.absolute(relative));
            return Ok(false);
        }
        let is_trusted =
            self.trusts_versions && status.identity.device == self.root.identity.device;
        if !is_trusted || folder.version != Some(status.version()) {
            let count = self.read(folder, relative, status.version().changed)?;
            // A folder that could not be opened looks empty, and may open for the next scan.
            folder.version = status
                .settled_version(self.began)
                .filter(|_| is_trusted && count > 0);
            if folder.version.is_some() {
                self.names_read += count;
            }
        }
        Ok(true)
    }

    /// Returns how many names the folder has.
    fn read(
        &self,
        folder: &mut CachedListing,
        relative: &Path,
        changed: Duration,
    ) -> io::Result<usize> {
        let mut known: HashMap<_, _> = folder
            .subfolders
            .drain(..)
            .map(|old| (old.name.clone(), old))
            .collect();
        folder.matches.clear();
        folder.links_changed = None;
        let mut count = 0;
        files::for_each_name(&self.absolute(relative), |name, kind| {
            count += 1;
            if kind == InodeKind::Link {
                folder.links_changed = Some(changed);
            }
            if kind == InodeKind::Socket || is_built_in(name) || self.patterns.may_match(name) {
                folder.matches.push(MatchedName {
                    name: name.into(),
                    kind,
                });
            }
            if kind == InodeKind::Folder {
                let unread = || CachedListing {
                    name: name.into(),
                    ..CachedListing::default()
                };
                folder
                    .subfolders
                    .push(known.remove(Path::new(name)).unwrap_or_else(unread));
            }
        })?;
        Ok(count)
    }

    fn absolute(&self, relative: &Path) -> PathBuf {
        if relative.as_os_str().is_empty() {
            self.root.path.clone()
        } else {
            self.root.path.join(relative)
        }
    }
}

/// Asking for each folder's version is most of a scan, so it is shared among the cores. A folder that this
/// leaves unmarked, for whatever reason, is looked at by the walk.
fn mark_unchanged(top: &mut CachedListing, root: &GrantedPath, handle: &OwnedFd) {
    let mut known = Vec::new();
    let mut pending = vec![(top, PathBuf::new())];
    while let Some((
        CachedListing {
            version,
            is_unchanged,
            subfolders,
            ..
        },
        relative,
    )) = pending.pop()
    {
        *is_unchanged = false;
        for subfolder in subfolders {
            let path = relative.join(&subfolder.name);
            pending.push((subfolder, path));
        }
        if let Some(version) = version {
            known.push((relative, *version, is_unchanged));
        }
    }
    let threads = MAX_THREADS.min(known.len() / FOLDERS_PER_THREAD);
    let batches = Mutex::new(known.chunks_mut(FOLDERS_PER_BATCH));
    let next_batch = || batches.lock().next();
    on_several_cores(threads, || {
        while let Some(batch) = next_batch() {
            for (relative, version, is_unchanged) in batch {
                let Ok(Some(now)) = files::status_at(handle, relative) else {
                    continue;
                };
                **is_unchanged =
                    now.version() == *version && now.identity.device == root.identity.device;
            }
        }
    });
}

/// Quicker than `pop`, which parses the path again.
fn truncate(path: &mut PathBuf, length: usize) {
    use std::os::unix::ffi::OsStringExt;
    let mut bytes = std::mem::take(path).into_os_string().into_vec();
    bytes.truncate(length);
    *path = std::ffi::OsString::from_vec(bytes).into();
}

fn is_built_in(name: &OsStr) -> bool {
    let (dotted, plain) = &*FIRST_NAMES;
    let matches = |pattern: &&str| rules::name_matches(pattern, name);
    plain.iter().any(matches)
        || (name.as_encoded_bytes().starts_with(b".") && dotted.iter().any(matches))
}
