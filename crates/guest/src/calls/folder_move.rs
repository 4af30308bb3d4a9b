//! Moves a folder that overlayfs will not rename, without losing a file if it fails or is killed.
//!
//! A twin of the folder is built under a temporary name, from new folders and hard links. Making a link has the
//! kernel copy the file up, so both names are one file, and whoever has it open goes on writing to it. The whole
//! twin gets the new name in one step, and only then is the original removed.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags, Stat, StatxFlags};
use rustix::io::Errno;
use shutfast_layers::file_copy::copy_metadata;
use shutfast_layers::walk::{self, as_path, kind};
use shutfast_sys::{errno_of, keyed, procfs};

const TEMPORARY_PREFIX: &str = ".shutfast-rename-";
const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;

/// A file's device and inode.
type DeviceAndInode = (u64, u64);

/// A name in a folder.
#[derive(Clone, Copy)]
pub(super) struct FolderEntry<'a> {
    parent: BorrowedFd<'a>,
    name: &'a CStr,
}

pub(super) struct FolderMove<'a> {
    pub from: FolderEntry<'a>,
    pub to: FolderEntry<'a>,
    pub flags: RenameFlags,
}

impl<'a> FolderEntry<'a> {
    pub fn new(parent: &'a impl AsFd, name: &'a CStr) -> Self {
        let parent = parent.as_fd();
        Self { parent, name }
    }

    fn status(self) -> io::Result<Option<Stat>> {
        walk::status(self.parent, self.name)
    }

    pub fn is_folder(self) -> bool {
        matches!(self.status(), Ok(Some(status)) if kind(&status).is_dir())
    }

    fn rename_to(self, to: FolderEntry, flags: RenameFlags) -> rustix::io::Result<()> {
        keyed::rename((self.parent, self.name), (to.parent, to.name), flags)
            .map_err(|error| errno_of(&error))
    }
}

impl FolderMove<'_> {
    pub fn rename(&self) -> rustix::io::Result<()> {
        self.from.rename_to(self.to, self.flags)
    }

    /// The kernel has found nothing else wrong with a plain rename. `is_wanted` is asked while nothing has changed.
    pub fn run(&self, is_wanted: &dyn Fn() -> bool) -> io::Result<()> {
        if self.flags != RenameFlags::EXCHANGE {
            return self.move_to_new_name(is_wanted);
        }
        for entry in [self.from, self.to] {
            match self.rename() {
                Err(Errno::XDEV) if entry.is_folder() => replace_with_twin(entry, is_wanted)?,
                Err(Errno::XDEV) => {}
                renamed => return Ok(renamed?),
            }
        }
        Ok(self.rename()?)
    }

    fn move_to_new_name(&self, is_wanted: &dyn Fn() -> bool) -> io::Result<()> {
        // Overlayfs looks at this last, which would be after the copy.
        if let Ok(replaced) = walk::open_folder(self.to.parent, self.to.name)
            && !walk::names(replaced)?.is_empty()
        {
            return Err(Errno::NOTEMPTY.into());
        }
        let (name, linked) = build_twin(self.from, self.to.parent, is_wanted)?;
        let twin = FolderEntry::new(&self.to.parent, &name);
        if let Err(errno) = twin.rename_to(self.to, self.flags) {
            discard(twin)?;
            return Err(errno.into());
        }
        drain(self.from, self.to, &linked)
    }
}

/// An exchange has no free name to give the twin, so the twin keeps its temporary one until the original has gone.
fn replace_with_twin(original: FolderEntry, is_wanted: &dyn Fn() -> bool) -> io::Result<()> {
    let (name, linked) = build_twin(original, original.parent, is_wanted)?;
    let twin = FolderEntry::new(&original.parent, &name);
    drain(original, twin, &linked)?;
    Ok(twin.rename_to(original, RenameFlags::NOREPLACE)?)
}

/// Returns the twin's name in `parent`, and the files that it has.
fn build_twin(
    original: FolderEntry,
    parent: BorrowedFd,
    is_wanted: &dyn Fn() -> bool,
) -> io::Result<(CString, HashSet<DeviceAndInode>)> {
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    let name = format!("{TEMPORARY_PREFIX}{:016x}", u64::from_ne_bytes(random));
    let name = CString::new(name)?;
    let twin = FolderEntry::new(&parent, &name);
    let mut builder = TwinBuilder {
        top: parent,
        mount: mount_of(parent)?,
        is_wanted,
        linked: HashSet::new(),
        first_names: HashMap::new(),
    };
    if let Err(error) = builder.add_folder(original, twin, as_path(&name)) {
        discard(twin)?;
        return Err(error);
    }
    let linked = builder.linked;
    Ok((name, linked))
}

struct TwinBuilder<'a> {
    top: BorrowedFd<'a>,
    mount: u64,
    is_wanted: &'a dyn Fn() -> bool,
    linked: HashSet<DeviceAndInode>,
    /// Where each lower file with several names was first linked. A second copy up would make two files of it.
    first_names: HashMap<DeviceAndInode, (PathBuf, CString)>,
}

impl TwinBuilder<'_> {
    /// `path` leads from the top to `twin`.
    fn add_folder(
        &mut self,
        original: FolderEntry,
        twin: FolderEntry,
        path: &Path,
    ) -> io::Result<()> {
        // A program that is told EXDEV may be able to go deeper, or round a mount.
        walk::check_depth(path.iter().count()).or(Err(Errno::XDEV))?;
        let source = FolderWithRights::open(original, Mode::RUSR | Mode::XUSR)?;
        if mount_of(&source.folder)? != self.mount {
            return Err(Errno::XDEV.into());
        }
        rustix::fs::mkdirat(twin.parent, twin.name, Mode::RWXU)?;
        let target = walk::open_folder(twin.parent, twin.name)?;
        for name in walk::names(&source.folder)? {
            if !(self.is_wanted)() {
                return Err(Errno::INTR.into());
            }
            let from = FolderEntry::new(&source.folder, &name);
            let to = FolderEntry::new(&target, &name);
            match from.status()? {
                Some(status) if kind(&status).is_dir() => {
                    self.add_folder(from, to, &path.join(as_path(&name)))?
                }
                Some(status) => self.add_file(from, &status, to, path)?,
                None => {}
            }
        }
        // The filter passes a change to a set-id mode to the guest, which cannot read this fork's memory.
        let mut plain = source.status;
        plain.st_mode &= !SET_ID;
        copy_metadata(&source.folder, &plain, &target)?;
        if plain.st_mode != source.status.st_mode {
            set_mode(&target, source.status.st_mode)?;
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        from: FolderEntry,
        status: &Stat,
        to: FolderEntry,
        path: &Path,
    ) -> io::Result<()> {
        let link = |parent: BorrowedFd, name: &CStr| {
            rustix::fs::linkat(parent, name, to.parent, to.name, AtFlags::empty())
        };
        let before = inode_of(status);
        if let Some((folder, first)) = self.first_names.get(&before)
            && let Ok(folder) = walk::open_beneath(self.top, folder)
        {
            return Ok(link(folder.as_fd(), first)?);
        }
        link(from.parent, from.name)?;
        let after = inode_of(&to.status()?.ok_or(Errno::NOENT)?);
        // Where the layers are on several file systems, the old name can keep the lower file's number.
        self.linked.extend([before, after]);
        if status.st_nlink > 1 && after != before {
            self.first_names
                .insert(before, (path.into(), to.name.into()));
        }
        Ok(())
    }
}

/// Removes `original`. What another process has put there since the twin was built is moved to the twin.
fn drain(
    original: FolderEntry,
    twin: FolderEntry,
    linked: &HashSet<DeviceAndInode>,
) -> io::Result<()> {
    let source = FolderWithRights::open(original, Mode::RWXU)?;
    let target = FolderWithRights::open(twin, Mode::RWXU)?;
    for name in walk::names(&source.folder)? {
        let from = FolderEntry::new(&source.folder, &name);
        let to = FolderEntry::new(&target.folder, &name);
        match from.status()? {
            Some(status) if kind(&status).is_dir() && to.is_folder() => drain(from, to, linked)?,
            Some(status) if linked.contains(&inode_of(&status)) && to.status()?.is_some() => {
                rustix::fs::unlinkat(from.parent, from.name, AtFlags::empty())?
            }
            Some(_) => from.rename_to(to, RenameFlags::empty())?,
            None => {}
        }
    }
    rustix::fs::unlinkat(original.parent, original.name, AtFlags::REMOVEDIR)?;
    Ok(())
}

/// Removes a twin that was never given its name.
fn discard(twin: FolderEntry) -> io::Result<()> {
    if !twin.is_folder() {
        return walk::remove(twin.parent, twin.name);
    }
    let unlocked = FolderWithRights::open(twin, Mode::RWXU)?;
    for name in walk::names(&unlocked.folder)? {
        discard(FolderEntry::new(&unlocked.folder, &name))?;
    }
    walk::remove(twin.parent, twin.name)
}

/// An open folder whose owner has some rights in it until this is dropped.
struct FolderWithRights {
    folder: OwnedFd,
    /// From before it was unlocked.
    status: Stat,
    was_locked: bool,
}

impl FolderWithRights {
    fn open(entry: FolderEntry, rights: Mode) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = rustix::fs::openat(entry.parent, entry.name, flags, Mode::empty())?;
        let status = rustix::fs::fstat(&folder)?;
        let was_locked = !Mode::from_raw_mode(status.st_mode).contains(rights);
        if was_locked {
            set_mode(&folder, status.st_mode | rights.bits())?;
        }
        let mut unlocked = Self {
            folder,
            status,
            was_locked,
        };
        unlocked.folder = walk::open_folder(&unlocked.folder, c".")?;
        Ok(unlocked)
    }
}

impl Drop for FolderWithRights {
    fn drop(&mut self) {
        if self.was_locked {
            // This fails for a folder that has been removed.
            let _ = set_mode(&self.folder, self.status.st_mode);
        }
    }
}

fn set_mode(folder: &OwnedFd, mode: u32) -> io::Result<()> {
    keyed::chmod(&CString::new(procfs::path_of(folder))?, mode & 0o7777)
}

fn inode_of(status: &Stat) -> DeviceAndInode {
    (status.st_dev, status.st_ino)
}

pub(super) fn mount_of(file: impl AsFd) -> rustix::io::Result<u64> {
    let found = rustix::fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?;
    Ok(found.stx_mnt_id)
}
