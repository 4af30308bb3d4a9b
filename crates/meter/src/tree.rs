//! Measures, hands over and removes a folder that a workload has filled. It may be deep, locked, full of links
//! or still changing, so everything goes by descriptor and no link is followed.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
pub use shutfast_layers::measure::MIN_FILE_BYTES;
use shutfast_sys::procfs;

/// A walk holds a descriptor for each level.
const MAX_DEPTH: usize = 128;
const FOLDER: OFlags = OFlags::DIRECTORY
    .union(OFlags::NOFOLLOW)
    .union(OFlags::CLOEXEC);

/// The bytes beneath `folder`, or `enough` if there are that many or it is too deep.
pub fn size(folder: &Path, enough: u64) -> io::Result<u64> {
    let mut count = TreeSize {
        bytes: 0,
        enough,
        linked: HashSet::new(),
    };
    count.add(CWD, &c_path(folder)?, 0)?;
    Ok(count.bytes.min(enough))
}

struct TreeSize {
    bytes: u64,
    enough: u64,
    /// The inodes with several names whose blocks have been counted.
    linked: HashSet<u64>,
}

impl TreeSize {
    fn add(&mut self, parent: BorrowedFd, name: &CStr, depth: usize) -> io::Result<()> {
        if depth > MAX_DEPTH {
            self.bytes = self.enough;
            return Ok(());
        }
        let Some(folder) = UnlockedFolder::open(parent, name, Mode::RUSR | Mode::XUSR)? else {
            return Ok(());
        };
        let names = folder.names()?;
        let counted = self.add_entries(&folder, names, depth);
        folder.lock_again()?;
        // Once there is enough, an error cannot change the answer.
        if self.bytes >= self.enough {
            return Ok(());
        }
        counted
    }

    fn add_entries(
        &mut self,
        folder: &UnlockedFolder,
        names: impl Iterator<Item = io::Result<CString>>,
        depth: usize,
    ) -> io::Result<()> {
        for name in names {
            if self.bytes >= self.enough {
                break;
            }
            let name = name?;
            let found = match rustix::fs::statat(&folder.handle, &name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                found => found?,
            };
            let is_folder = FileType::from_raw_mode(found.st_mode).is_dir();
            let is_first_name =
                is_folder || found.st_nlink <= 1 || self.linked.insert(found.st_ino);
            let bytes = if is_first_name {
                found.st_blocks as u64 * 512
            } else {
                0
            };
            self.bytes += bytes.max(MIN_FILE_BYTES);
            if is_folder {
                self.add(folder.handle.as_fd(), &name, depth + 1)?;
            }
        }
        Ok(())
    }
}

/// Changes the owner of `folder` and what it holds, the folder last. Nothing may be running in it.
pub fn give(folder: &Path, owner: (Uid, Gid)) -> io::Result<()> {
    fn give_at(
        parent: BorrowedFd,
        name: &CStr,
        (uid, gid): (Uid, Gid),
        depth: usize,
    ) -> io::Result<()> {
        if let Some(folder) =
            UnlockedFolder::open(parent, name, Mode::RWXU)?.filter(|_| depth <= MAX_DEPTH)
        {
            folder.names()?.try_for_each(|name| {
                give_at(folder.handle.as_fd(), &name?, (uid, gid), depth + 1)
            })?;
        }
        Ok(rustix::fs::chownat(
            parent,
            name,
            Some(uid),
            Some(gid),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }
    give_at(CWD, &c_path(folder)?, owner, 0)
}

/// Removes `folder` and all that it holds. Nothing may be running in it.
pub fn remove_tree(folder: &Path) -> io::Result<()> {
    let Some(top) = UnlockedFolder::open(CWD, &c_path(folder)?, Mode::RWXU)? else {
        return Ok(());
    };
    let mut lifted = 0;
    loop {
        remove_contents(&top, &top, 0, &mut lifted)?;
        match rustix::fs::rmdir(folder) {
            Err(Errno::NOTEMPTY) if top.names()?.next().is_some() => {}
            removed => return Ok(removed?),
        }
    }
}

/// What lies too deep is lifted to the top, for the next round.
fn remove_contents(
    folder: &UnlockedFolder,
    top: &UnlockedFolder,
    depth: usize,
    lifted: &mut u64,
) -> io::Result<()> {
    for name in folder.names()? {
        let name = name?;
        match UnlockedFolder::open(folder.handle.as_fd(), &name, Mode::RWXU)? {
            None => rustix::fs::unlinkat(&folder.handle, &name, AtFlags::empty())?,
            Some(_) if depth == MAX_DEPTH => {
                *lifted += 1;
                let new_name = format!(
                    "{:?}-{lifted}",
                    std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
                );
                rustix::fs::renameat(&folder.handle, &name, &top.handle, new_name)?;
            }
            Some(inner) => {
                remove_contents(&inner, top, depth + 1, lifted)?;
                rustix::fs::unlinkat(&folder.handle, &name, AtFlags::REMOVEDIR)?;
            }
        }
    }
    Ok(())
}

/// A folder on which its owner has been given the rights that a walk needs.
struct UnlockedFolder {
    handle: OwnedFd,
    locked_mode: Option<Mode>,
}

impl UnlockedFolder {
    /// Returns `None` if it is gone, or is no folder.
    fn open(parent: BorrowedFd, name: &CStr, rights: Mode) -> io::Result<Option<Self>> {
        let handle = match rustix::fs::openat(parent, name, FOLDER | OFlags::PATH, Mode::empty()) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            handle => handle?,
        };
        let mode = Mode::from_raw_mode(rustix::fs::fstat(&handle)?.st_mode);
        let locked = !mode.contains(rights) && !rustix::process::geteuid().is_root();
        let folder = Self {
            handle,
            locked_mode: locked.then_some(mode),
        };
        if locked {
            folder.set_mode(mode | rights)?;
        }
        Ok(Some(folder))
    }

    fn set_mode(&self, mode: Mode) -> io::Result<()> {
        Ok(rustix::fs::chmod(procfs::path_of(&self.handle), mode)?)
    }

    fn lock_again(&self) -> io::Result<()> {
        self.locked_mode.map_or(Ok(()), |mode| self.set_mode(mode))
    }

    fn names(&self) -> io::Result<impl Iterator<Item = io::Result<CString>> + use<>> {
        let mut entries = match rustix::fs::openat(&self.handle, c".", FOLDER, Mode::empty()) {
            // A folder that has been removed has no names.
            Err(Errno::NOENT) => None,
            folder => Some(Dir::new(folder?)?),
        };
        let entries = std::iter::from_fn(move || entries.as_mut()?.read());
        let names = entries.map(|entry| Ok(entry?.file_name().to_owned()));
        Ok(names.filter(|name| !matches!(name, Ok(name) if [c".", c".."].contains(&&**name))))
    }
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_encoded_bytes())?)
}
