//! Takes the inventory of the folders under review, and fills the work with what must be copied.
//!
//! Without an overlay, that is everything. With one, it is the files that the overlay would get wrong: it cannot
//! copy up another user's or group's file, and it parts the names of a hard link.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{Access, AtFlags, FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_layers::copy::{Marks, TreeCopy};
use shutfast_layers::file_copy::copy_metadata;
use shutfast_layers::job::Job;
use shutfast_layers::walk::{self, WalkEntry};
use shutfast_protect::ChangeScreen;

use crate::digest::may_be_git_index;
use crate::errors::about;
use crate::inventory::{FileStamp, Inventory, KnownPath};
use crate::side::{Side, WorkPlaces};

/// Longer than a tick of the clock that stamps files. After it, any write gives a file a new stamp.
pub(crate) const CLOCK_TICK: Duration = Duration::from_millis(11);
const MAX_POINTER_BYTES: u64 = 8192;

#[derive(Serialize, Deserialize)]
pub struct PrepareJob {
    pub(crate) places: WorkPlaces,
    pub(crate) screen: ChangeScreen,
}

#[derive(Serialize, Deserialize)]
pub struct PreparedWork {
    pub(crate) inventory: Inventory,
    /// How many files were copied into an overlay's upper layer.
    pub(crate) copied_up: usize,
}

impl Job for PrepareJob {
    const NAME: &str = "prepare-review";
    type Output = PreparedWork;

    fn run(self) -> Result<PreparedWork, Error> {
        self.prepare().map_err(|error| {
            Error::unavailable(
                format_args!("the workspace could not be made ready for review: {error}"),
                "check its permissions and the free space in XDG_STATE_HOME, or review a smaller folder",
            )
        })
    }
}

impl PrepareJob {
    fn prepare(&self) -> io::Result<PreparedWork> {
        let host = Side::host(&self.places)?;
        let work = Side::work(&self.places)?;
        let (mut inventory, mut wanted) = self.take_inventory(&host)?;
        let is_file = |path: &&OsString| !inventory[*path].host.is_some_and(|it| it.is_folder());
        let copied_up = wanted.iter().filter(is_file).count();
        let placeholders = self.placeholders(&inventory);
        for path in wanted.clone().iter().chain(&placeholders) {
            let above = Path::new(path).ancestors().map(Path::as_os_str);
            wanted.extend(
                above
                    .filter(|it| inventory.contains_key(*it))
                    .map(Into::into),
            );
        }

        // A write within a tick of the last one keeps its stamp. It must come before the file is used.
        let now = UNIX_EPOCH.elapsed().map_err(io::Error::other)?.as_secs() as i64;
        let mut stamps = inventory.values().filter_map(|known| known.host);
        if stamps.any(|stamp| stamp.change_seconds() >= now - 2) {
            std::thread::sleep(CLOCK_TICK);
        }
        for (path, known) in &mut inventory {
            if let Some(stamp) = known.host.filter(|_| may_be_git_index(path.as_ref())) {
                // Without its digest, any rewrite of an index counts as a conflict.
                known.digest = host
                    .state(path.as_ref(), stamp)
                    .ok()
                    .and_then(|it| it.digest);
            }
        }

        self.copy(&host, &work, &wanted, &placeholders, &inventory)?;
        for path in wanted.iter().chain(&placeholders) {
            inventory.entry(path.clone()).or_default().work = work.stamp(path.as_ref())?;
        }
        if !wanted.is_empty() {
            std::thread::sleep(CLOCK_TICK);
        }
        Ok(PreparedWork {
            inventory,
            copied_up,
        })
    }

    /// Returns the inventory, and the paths to copy.
    fn take_inventory(&self, host: &Side) -> io::Result<(Inventory, BTreeSet<OsString>)> {
        let mut inventory = Inventory::new();
        let mut wanted = BTreeSet::new();
        let mut names_by_inode: HashMap<_, Vec<OsString>> = HashMap::new();
        host.walk(|path, entry| {
            let stamp = FileStamp::of(entry.status);
            let known = KnownPath {
                host: Some(stamp),
                ..KnownPath::default()
            };
            inventory.insert(path.into(), known);
            if !can_copy(entry, &stamp) {
                return Ok(false);
            }
            let is_anothers = || is_anothers_to_change(entry, &stamp) && !self.screen.holds(path);
            if !self.places.is_overlay() || is_anothers() {
                wanted.insert(path.into());
            } else if stamp.has_other_names && !stamp.is_folder() {
                names_by_inode
                    .entry(stamp.inode)
                    .or_default()
                    .push(path.into());
            }
            Ok(true)
        })?;
        for mut names in names_by_inode.into_values() {
            names.retain(|path| !self.screen.holds(path.as_ref()));
            if names.len() > 1 {
                wanted.extend(names);
            }
        }
        Ok((inventory, wanted))
    }

    /// The empty files that git's rules for hidden files are mounted on, where a repository lacks them.
    fn placeholders(&self, inventory: &Inventory) -> Vec<OsString> {
        let mut missing = Vec::new();
        if self.screen.hidden().next().is_none() {
            return missing;
        }
        let has = |path: &Path| inventory.contains_key(path.as_os_str());
        for (path, known) in inventory {
            let info = Path::new(path);
            if info.ends_with("info")
                && known.host.is_some_and(|stamp| stamp.is_folder())
                && has(&info.with_file_name("HEAD"))
                && has(&info.with_file_name("objects"))
            {
                let files = ["exclude", "attributes"].map(|name| info.join(name));
                missing.extend(files.into_iter().filter(|it| !has(it)).map(Into::into));
            }
        }
        missing
    }

    fn copy(
        &self,
        host: &Side,
        work: &Side,
        wanted: &BTreeSet<OsString>,
        placeholders: &[OsString],
        inventory: &Inventory,
    ) -> io::Result<()> {
        let is_folder = |path: &OsString| inventory[path].host.is_some_and(|it| it.is_folder());
        for (top, opened) in self.places.folders.iter().zip(work.tops()) {
            let mut copy = TreeCopy::new(opened.as_fd(), Marks::Drop);
            for path in wanted {
                let (holder, relative) = work.top_of(path.as_ref())?;
                if !std::ptr::eq(holder, opened) {
                    continue;
                }
                let copied = match is_folder(path) {
                    true => make_folder(work, path.as_ref()),
                    false => copy_file(&mut copy, host, work, Path::new(top), relative),
                };
                unless_removed(path, copied)?;
                if !is_folder(path) {
                    unless_removed(path, self.redirect_git_pointer(work, path.as_ref()))?;
                }
            }
        }
        for path in placeholders {
            unless_removed(path, make_placeholder(host, work, path.as_ref()))?;
        }
        // A folder's mode may shut its owner out, so it is set last.
        let folders = wanted.iter().rev().filter(|path| is_folder(path));
        for path in folders.chain(&self.places.folders) {
            let copied = host.folder(path.as_ref()).and_then(|original| {
                let status = rustix::fs::fstat(&original)?;
                copy_metadata(original, &status, work.folder(path.as_ref())?)
            });
            unless_removed(path, copied)?;
        }
        Ok(())
    }

    /// A linked worktree and its repository name each other by absolute paths. Their copies must name the copies.
    fn redirect_git_pointer(&self, work: &Side, path: &Path) -> io::Result<()> {
        let prefix: &[u8] = match path.file_name().map(OsStr::as_bytes) {
            _ if self.places.is_overlay() => return Ok(()),
            Some(b".git") => b"gitdir: ",
            Some(b"gitdir") => b"",
            _ => return Ok(()),
        };
        let Some(stamp) = work.stamp(path)?.filter(|it| it.kind().is_file()) else {
            return Ok(());
        };
        let mut text = Vec::new();
        let original = work.open_file(path)?;
        (&original).take(MAX_POINTER_BYTES).read_to_end(&mut text)?;
        let target = text.trim_ascii_end().strip_prefix(prefix);
        let copy = target.and_then(|it| self.places.work_path(OsStr::from_bytes(it).as_ref()));
        let Some(copy) = copy.filter(|_| !stamp.has_other_names) else {
            return Ok(());
        };
        let (folder, name) = work.entry(path)?;
        rustix::fs::unlinkat(&folder, name, AtFlags::empty())?;
        let mut pointer = create_file(&folder, name)?;
        pointer.write_all(&[prefix, copy.as_os_str().as_bytes(), b"\n"].concat())?;
        copy_metadata(&original, &rustix::fs::fstat(&original)?, &pointer)
    }
}

/// What this user cannot read, a sandbox cannot read either.
fn can_copy(entry: &WalkEntry, stamp: &FileStamp) -> bool {
    match stamp.kind() {
        FileType::Directory => may(entry, entry.name, Access::READ_OK | Access::EXEC_OK),
        FileType::RegularFile => may(entry, entry.name, Access::READ_OK),
        FileType::Symlink | FileType::Fifo => true,
        _ => false,
    }
}

/// Whether an ordinary user could change or move the file, although its owner or group is not that user's own.
fn is_anothers_to_change(entry: &WalkEntry, stamp: &FileStamp) -> bool {
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    if uid.is_root() || stamp.owner == (uid.as_raw(), gid.as_raw()) {
        return false;
    }
    let is_movable = !stamp.is_folder() && may(entry, c".", Access::WRITE_OK);
    is_movable || may(entry, entry.name, Access::WRITE_OK)
}

fn may(entry: &WalkEntry, name: &std::ffi::CStr, rights: Access) -> bool {
    // The job has the host's folder read-only, which the kernel reports only after the permissions allow a write.
    let answer = rustix::fs::accessat(entry.parent, name, rights, AtFlags::EACCESS);
    matches!(answer, Ok(()) | Err(rustix::io::Errno::ROFS))
}

/// A file that the host has removed since the inventory is left out.
fn unless_removed(path: &OsStr, result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => about(path, result),
    }
}

fn make_folder(work: &Side, path: &Path) -> io::Result<()> {
    let (parent, name) = work.entry(path)?;
    match rustix::fs::mkdirat(parent, name, Mode::RWXU) {
        // It lies above another folder under review.
        Err(rustix::io::Errno::EXIST) => Ok(()),
        made => Ok(made?),
    }
}

fn copy_file(
    copy: &mut TreeCopy,
    host: &Side,
    work: &Side,
    top: &Path,
    relative: &Path,
) -> io::Result<()> {
    let path = top.join(relative);
    let (source, name) = host.entry(&path)?;
    let (target, _) = work.entry(&path)?;
    let name = CString::new(name.as_bytes())?;
    let at = relative.parent().unwrap_or(relative);
    walk::check_depth(at.iter().count())?;
    copy.copy_entry(source.as_fd(), &name, target.as_fd(), at)
}

fn make_placeholder(host: &Side, work: &Side, path: &Path) -> io::Result<()> {
    let (folder, name) = work.entry(path)?;
    let file = create_file(&folder, name)?;
    if rustix::process::geteuid().is_root() {
        let owner = rustix::fs::fstat(host.entry(path)?.0)?;
        std::os::unix::fs::fchown(&file, Some(owner.st_uid), Some(owner.st_gid))?;
    }
    Ok(rustix::fs::fchmod(file, Mode::from(0o644))?)
}

/// Makes a new file that only its owner can use.
pub(crate) fn create_file(folder: impl AsFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}
