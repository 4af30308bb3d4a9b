//! Follows a path as the kernel would for the caller. The guest has the caller's root and rights, but a /proc/self
//! of its own, which no path may reach. So it takes one name at a time, and the kernel follows no link for it but
//! the magic links of workloads.

use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, StatxFlags};
use rustix::io::{Errno, Result};
use shutfast_sys::procfs;

use super::caller::CallingThread;

/// The kernel's limit.
const MAX_LINKS: u32 = 40;
const PROC_ROOT_INODE: u64 = 1;
const SCOPED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::IN_ROOT);

/// Where a path ends.
pub(super) enum PathEnd {
    /// A name in a folder. It need not exist, and must not be followed.
    Entry(OwnedFd, Vec<u8>),
    /// A file that is open with `O_PATH`.
    File(OwnedFd),
}

impl PathEnd {
    pub fn open(&self, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        match self {
            Self::Entry(folder, name) => {
                rustix::fs::openat(folder, &**name, flags | OFlags::NOFOLLOW, mode)
            }
            Self::File(file) => {
                rustix::fs::open(procfs::path_of(file), flags - OFlags::NOFOLLOW, mode)
            }
        }
    }
}

pub(super) fn is_in_proc(file: &OwnedFd) -> Result<bool> {
    Ok(rustix::fs::fstatfs(file)?.f_type == PROC_SUPER_MAGIC)
}

/// Follows `path` from the caller's descriptor `folder`. `follow` says whether a link at the end is followed.
pub(super) fn resolve(
    caller: &CallingThread,
    folder: i32,
    path: &[u8],
    rules: ResolveFlags,
    follow: bool,
) -> Result<PathEnd> {
    if path.is_empty() {
        return Err(Errno::NOENT);
    }
    let start = if path.starts_with(b"/") && !rules.contains(ResolveFlags::IN_ROOT) {
        open_root()?
    } else {
        caller.descriptor(folder)?
    };
    let mut walk = PathWalk {
        caller,
        rules,
        here: Position::of(rustix::io::fcntl_dupfd_cloexec(&start, 0)?)?,
        start,
        above: Vec::new(),
        names: Vec::new(),
        links: 0,
    };
    walk.take_path(path)?;
    walk.finish(follow)
}

fn open_root() -> Result<OwnedFd> {
    rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct MountedInode {
    mount: u64,
    inode: u64,
}

impl MountedInode {
    fn at(folder: impl std::os::fd::AsFd, name: &[u8]) -> Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        let found = rustix::fs::statx(folder, name, flags, StatxFlags::MNT_ID | StatxFlags::INO)?;
        Ok(Self {
            mount: found.stx_mnt_id,
            inode: found.stx_ino,
        })
    }
}

struct Position {
    file: OwnedFd,
    id: MountedInode,
    is_in_proc: bool,
}

impl Position {
    fn of(file: OwnedFd) -> Result<Self> {
        let id = MountedInode::at(&file, b"")?;
        let is_in_proc = is_in_proc(&file)?;
        // A grant can hold another /proc, in which the guest has another id.
        if is_in_proc
            && rustix::fs::fstat(&file)?.st_dev
                != rustix::fs::statat(CWD, "/proc", AtFlags::empty())?.st_dev
        {
            return Err(Errno::NOSYS);
        }
        Ok(Self {
            file,
            id,
            is_in_proc,
        })
    }

    fn is_proc_root(&self) -> bool {
        self.is_in_proc && self.id.inode == PROC_ROOT_INODE
    }
}

struct PathWalk<'a> {
    caller: &'a CallingThread<'a>,
    rules: ResolveFlags,
    start: OwnedFd,
    here: Position,
    /// The folders from `start` down to the parent of `here`, if the walk is scoped.
    above: Vec<MountedInode>,
    /// The names that are left, the next one last.
    names: Vec<Vec<u8>>,
    links: u32,
}

impl PathWalk<'_> {
    fn finish(mut self, follow: bool) -> Result<PathEnd> {
        while let Some(name) = self.names.pop() {
            let is_last = self.names.is_empty();
            if name == b".." {
                self.go_up()?;
                continue;
            }
            if self.here.is_proc_root() && name.iter().all(u8::is_ascii_digit) {
                self.enter_process(&name)?;
                continue;
            }
            if (follow || !is_last)
                && let Ok(target) = rustix::fs::readlinkat(&self.here.file, &*name, Vec::new())
            {
                self.follow_link(&name, target.as_bytes())?;
            } else if is_last {
                if let Ok(found) = MountedInode::at(&self.here.file, &name) {
                    self.check_mount(found)?;
                }
                return Ok(PathEnd::Entry(self.here.file, name));
            } else {
                self.go_down(&name)?;
            }
        }
        Ok(PathEnd::File(self.here.file))
    }

    /// Puts the names of a path, or of a link's target, ahead of those that are left.
    fn take_path(&mut self, path: &[u8]) -> Result<()> {
        if path.starts_with(b"/") {
            if self.rules.contains(ResolveFlags::BENEATH) {
                return Err(Errno::XDEV);
            }
            self.above.clear();
            let root = match self.rules.contains(ResolveFlags::IN_ROOT) {
                true => rustix::io::fcntl_dupfd_cloexec(&self.start, 0)?,
                false => open_root()?,
            };
            self.move_to(root)?;
        }
        if path.ends_with(b"/") {
            self.names.push(b".".into());
        }
        let names = path.rsplit(|byte| *byte == b'/');
        self.names
            .extend(names.filter(|name| !name.is_empty()).map(Vec::from));
        Ok(())
    }

    fn check_mount(&self, next: MountedInode) -> Result<()> {
        if self.rules.contains(ResolveFlags::NO_XDEV) && next.mount != self.here.id.mount {
            return Err(Errno::XDEV);
        }
        Ok(())
    }

    fn move_to(&mut self, file: OwnedFd) -> Result<()> {
        let next = Position::of(file)?;
        self.check_mount(next.id)?;
        self.here = next;
        Ok(())
    }

    fn open_folder(&self, name: &[u8]) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        rustix::fs::openat(&self.here.file, name, flags, Mode::empty())
    }

    fn go_down(&mut self, name: &[u8]) -> Result<()> {
        let folder = self.open_folder(name)?;
        if name != b"." {
            self.above.push(self.here.id);
        }
        self.move_to(folder)
    }

    fn go_up(&mut self) -> Result<()> {
        let parent = self.open_folder(b"..")?;
        if !self.rules.intersects(SCOPED) {
            return self.move_to(parent);
        }
        match self.above.pop() {
            None if self.rules.contains(ResolveFlags::BENEATH) => Err(Errno::XDEV),
            None => Ok(()),
            Some(expected) if expected == MountedInode::at(&parent, b"")? => self.move_to(parent),
            // A folder was moved meanwhile.
            Some(_) => Err(Errno::AGAIN),
        }
    }

    /// Enters a process's folder in /proc. The guest can see some that the caller cannot, so only the caller's will do.
    fn enter_process(&mut self, name: &[u8]) -> Result<()> {
        if name == b"1" {
            return Err(Errno::NOENT);
        }
        if name != self.caller.process()?.to_string().as_bytes() {
            return Err(Errno::NOSYS);
        }
        // The folder of a template's fork is hidden from the guest, so its descriptors are reached another way.
        match self.go_down(name) {
            Err(Errno::NOENT | Errno::PERM | Errno::ACCESS) => self.jump_to_descriptor(),
            entered => entered,
        }
    }

    /// Follows `fd/N`, if those are the next names.
    fn jump_to_descriptor(&mut self) -> Result<()> {
        if self.names.pop().as_deref() != Some(b"fd") {
            return Err(Errno::NOSYS);
        }
        let name = self.names.pop().unwrap_or_default();
        let number: u16 = String::from_utf8_lossy(&name)
            .parse()
            .or(Err(Errno::NOSYS))?;
        self.check_magic_link()?;
        let file = self.caller.descriptor(number.into());
        self.move_to(file.or(Err(Errno::NOENT))?)
    }

    fn check_magic_link(&self) -> Result<()> {
        if self
            .rules
            .intersects(ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_SYMLINKS)
        {
            return Err(Errno::LOOP);
        }
        if self.rules.intersects(SCOPED) {
            return Err(Errno::XDEV);
        }
        Ok(())
    }

    fn follow_link(&mut self, name: &[u8], target: &[u8]) -> Result<()> {
        self.links += 1;
        if self.links > MAX_LINKS || self.rules.contains(ResolveFlags::NO_SYMLINKS) {
            return Err(Errno::LOOP);
        }
        if self.here.is_proc_root() {
            let process = self.caller.process()?;
            return match name {
                b"self" => self.take_path(process.to_string().as_bytes()),
                b"thread-self" => {
                    self.take_path(format!("{process}/task/{}", self.caller.id).as_bytes())
                }
                _ => self.take_path(target),
            };
        }
        if !self.here.is_in_proc {
            return self.take_path(target);
        }
        self.check_magic_link()?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        self.move_to(rustix::fs::openat(
            &self.here.file,
            name,
            flags,
            Mode::empty(),
        )?)
    }
}
