//! Keeps the selected files in the user's private folder, from which every sandbox mounts them.
//!
//! A copy never changes. It is complete once it has a manifest, and whoever uses it holds a shared lock on it.
//! When its sources change, a new one is made beside it, and old ones that nobody holds are removed.

use std::ffi::OsString;
use std::fs::{self, File, Permissions, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use rustix::process::Resource;
use serde::{Deserialize, Serialize};

use crate::host_files::MAX_FILE_BYTES;
use crate::opt::ProgramFolder;
use crate::own_files::own_files;
use crate::selection::{CopiedEntry, FileSelection};
use crate::watch::WatchList;
use crate::{private_folder, rules};

/// Raise this when the same host would give another copy, for a reason that `rules` does not show.
const FORMAT: u32 = 4;
/// Cleaners of temporary folders remove files that look unused, by default after ten days at the soonest.
const MAX_AGE: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const MAX_AGE_IF_PARTIAL: Duration = Duration::from_secs(60);
/// Several versions of shutfast, or several containers, may share one private folder.
const KEPT_COPIES: usize = 3;

/// After a copy has failed, launches do without one for this long.
const RETRY_DELAY: Duration = Duration::from_secs(60);
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);

const MANIFEST: &str = "manifest";
const EMPTY_FILE: &str = "empty-file";
const EMPTY_FOLDER: &str = "empty-folder";

/// Keeps a copy from being removed. Hold it for as long as a sandbox has the copy mounted.
pub struct CopyLock {
    _folder: Arc<File>,
}

/// The copy that was last opened, so that a server's sandboxes share one descriptor for it.
static LAST_LOCK: Mutex<Option<(PathBuf, Weak<File>)>> = Mutex::new(None);

impl CopyLock {
    fn of(folder: &Path) -> Option<Self> {
        let mut last = LAST_LOCK.lock().ok()?;
        if let Some((path, lock)) = &*last
            && path == folder
            && let Some(lock) = lock.upgrade()
        {
            return Some(Self { _folder: lock });
        }
        let lock = Arc::new(File::open(folder).ok()?);
        lock.try_lock_shared().ok()?;
        *last = Some((folder.into(), Arc::downgrade(&lock)));
        Some(Self { _folder: lock })
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CopyManifest {
    expires: SystemTime,
    pub watched: WatchList,
    /// Those of `COPIED_FOLDERS` that the copy has.
    pub copied_folders: Vec<OsString>,
    pub data_folders: Vec<OsString>,
    pub programs: Vec<ProgramFolder>,
    pub covered_in_usr: Vec<OsString>,
}

pub(crate) struct SystemCopy {
    folder: PathBuf,
    pub manifest: CopyManifest,
    pub lock: CopyLock,
}

impl SystemCopy {
    /// Finds a copy that is up to date, or makes one.
    pub fn current() -> io::Result<Self> {
        let store = private_folder::open()?.join("system");
        let key = host_key()?;
        if let Some(copy) = Self::find(&store, &key) {
            return Ok(copy);
        }
        // The kernel would kill this process for writing past the limit.
        let max_file_bytes = rustix::process::getrlimit(Resource::Fsize).current;
        if max_file_bytes.is_some_and(|limit| limit < MAX_FILE_BYTES) {
            return Err(io::Error::other("`ulimit -f` is too low"));
        }
        let failure = FailureRecord(store.with_extension(format!("{key}.failed")));
        failure.check()?;
        private_folder::make_folder(&store)?;
        let writer_lock = File::open(&store)?;
        wait_for_other_writer(&writer_lock);
        // Another launch may have made it, or failed to, while this one waited.
        let copy = match Self::find(&store, &key) {
            Some(copy) => Ok(copy),
            None => failure
                .check()
                .and_then(|()| Self::make(&store, &key).inspect_err(|error| failure.record(error))),
        };
        if let Err(error) = remove_unused(&store) {
            tracing::warn!("could not remove an old copy of /etc: {error}");
        }
        // A child that another thread has just forked shares the descriptor, so closing it is not enough.
        writer_lock.unlock()?;
        copy
    }

    /// Where the copy has this absolute path of the host's.
    pub fn source_of(&self, path: &Path) -> PathBuf {
        place_in(&self.folder, path)
    }

    pub fn empty_file(&self) -> PathBuf {
        self.folder.join(EMPTY_FILE)
    }

    pub fn empty_folder(&self) -> PathBuf {
        self.folder.join(EMPTY_FOLDER)
    }

    /// A copy that cannot be read is as good as none.
    fn find(store: &Path, key: &str) -> Option<Self> {
        let copies = newest_first(store).ok()?;
        let mut own = copies
            .into_iter()
            .filter(|copy| copy.extension().is_some_and(|found| found == key));
        own.find_map(Self::open_if_current)
    }

    fn open_if_current(folder: PathBuf) -> Option<Self> {
        let lock = CopyLock::of(&folder)?;
        let manifest = fs::read(folder.join(MANIFEST)).ok()?;
        let manifest: CopyManifest = postcard::from_bytes(&manifest).ok()?;
        let is_current = SystemTime::now() < manifest.expires && manifest.watched.is_unchanged();
        is_current.then_some(Self {
            folder,
            manifest,
            lock,
        })
    }

    fn make(store: &Path, key: &str) -> io::Result<Self> {
        let now = SystemTime::now();
        let since_epoch = now.duration_since(SystemTime::UNIX_EPOCH);
        let nanos = since_epoch.unwrap_or_default().as_nanos();
        let folder = store.join(format!("{nanos:020}.{key}"));
        fs::create_dir(&folder)?;
        let lock = File::open(&folder)?;
        lock.lock_shared()?;
        write_file(&folder.join(EMPTY_FILE), b"", 0o644)?;
        make_public_folder(&folder.join(EMPTY_FOLDER))?;

        let selection = FileSelection::of_host()?;
        for (path, entry) in &selection.entries {
            write_entry(&place_in(&folder, path), entry)?;
        }
        let is_copied = |top: &&str| selection.entries.contains_key(Path::new(top));
        let copied_folders = rules::COPIED_FOLDERS.into_iter().filter(is_copied);
        let max_age = if selection.is_partial {
            MAX_AGE_IF_PARTIAL
        } else {
            MAX_AGE
        };
        let manifest = CopyManifest {
            expires: now + max_age,
            copied_folders: copied_folders.map(OsString::from).collect(),
            watched: selection.watched,
            data_folders: selection.data_folders.into_iter().map(Into::into).collect(),
            programs: selection.programs,
            covered_in_usr: selection
                .covered_in_usr
                .into_iter()
                .map(Into::into)
                .collect(),
        };
        let draft = folder.join("draft");
        let bytes = postcard::to_stdvec(&manifest).map_err(io::Error::other)?;
        write_file(&draft, &bytes, 0o600)?;
        fs::rename(draft, folder.join(MANIFEST))?;
        Ok(Self {
            folder,
            manifest,
            lock: CopyLock {
                _folder: lock.into(),
            },
        })
    }
}

/// A file whose time says when a copy last failed, and whose text says why.
struct FailureRecord(PathBuf);

impl FailureRecord {
    fn check(&self) -> io::Result<()> {
        let failed = fs::metadata(&self.0).and_then(|found| found.modified());
        if !failed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < RETRY_DELAY)) {
            return Ok(());
        }
        // A full disk may have had room for the file and not for its text.
        let reason = fs::read_to_string(&self.0)
            .ok()
            .filter(|text| !text.is_empty());
        Err(io::Error::other(
            reason.unwrap_or_else(|| "the disk is full".into()),
        ))
    }

    fn record(&self, error: &io::Error) {
        if let Err(error) = fs::write(&self.0, error.to_string()) {
            tracing::debug!("could not record that the copy of /etc failed: {error}");
        }
    }
}

/// The lock only spares launches from each making a copy, so one that was suspended with it holds up no other for long.
fn wait_for_other_writer(store: &File) {
    let deadline = Instant::now() + WRITER_TIMEOUT;
    while matches!(store.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Tells apart the copies of other versions of shutfast, of another /etc, and from before the last boot.
/// A copy is not synced to disk, so a power cut may have damaged it.
fn host_key() -> io::Result<String> {
    let mut hasher = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), FORMAT, own_files()).hash(&mut hasher);
    (rules::GENERATED, rules::NEVER_SHOWN, rules::DATA_FOLDERS).hash(&mut hasher);
    rules::COVERED_IN_USR.hash(&mut hasher);
    let etc = fs::metadata("/etc")?;
    (etc.dev(), etc.ino()).hash(&mut hasher);
    // A container may mask this file. A copy then lasts until it expires.
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    boot.hash(&mut hasher);
    Ok(format!("{:016x}", hasher.finish()))
}

fn place_in(copy: &Path, path: &Path) -> PathBuf {
    let mut place = copy.join("root").into_os_string();
    place.push(path);
    place.into()
}

fn newest_first(store: &Path) -> io::Result<Vec<PathBuf>> {
    let mut copies = Vec::new();
    for entry in fs::read_dir(store)? {
        copies.push(entry?.path());
    }
    copies.sort_by(|one, other| other.cmp(one));
    Ok(copies)
}

/// Removes the unfinished copies and the old ones, but none that a sandbox uses.
fn remove_unused(store: &Path) -> io::Result<()> {
    for (index, folder) in newest_first(store)?.iter().enumerate() {
        let manifest = folder.join(MANIFEST);
        let is_complete = manifest.exists();
        let lock = File::open(folder)?;
        if (is_complete && index < KEPT_COPIES) || lock.try_lock().is_err() {
            continue;
        }
        // Without its manifest, no launch takes a copy that was only partly removed.
        if is_complete {
            fs::remove_file(manifest)?;
        }
        fs::remove_dir_all(folder)?;
    }
    Ok(())
}

fn write_entry(place: &Path, entry: &CopiedEntry) -> io::Result<()> {
    match entry {
        CopiedEntry::Folder => make_public_folder(place),
        CopiedEntry::Link(target) => symlink(target, place),
        CopiedEntry::File {
            contents,
            executable,
        } => write_file(place, contents, if *executable { 0o755 } else { 0o644 }),
    }
}

/// The workload may be another user, so the umask must not apply here or to folders.
fn write_file(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(contents)?;
    file.set_permissions(Permissions::from_mode(mode))
}

fn make_public_folder(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_remembered_for_a_minute() {
        let name = format!("shutfast-failure-{}", std::process::id());
        let failure = FailureRecord(std::env::temp_dir().join(name));
        assert!(failure.check().is_ok());
        failure.record(&io::Error::other("no room"));
        assert_eq!(failure.check().unwrap_err().to_string(), "no room");
        let file = File::open(&failure.0).unwrap();
        file.set_modified(SystemTime::now() - RETRY_DELAY).unwrap();
        assert!(failure.check().is_ok());
        fs::remove_file(&failure.0).unwrap();
    }
}
