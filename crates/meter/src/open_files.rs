//! What a process has open or mapped, as /proc shows it.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, Statx, StatxFlags};
use shutfast_sys::procfs;
use shutfast_sys::procfs::{gone_is_empty, ids_in};

/// A device and an inode.
pub type FileId = (u64, u64);

pub fn file_id(file: &Statx) -> FileId {
    (
        rustix::fs::makedev(file.stx_dev_major, file.stx_dev_minor),
        file.stx_ino,
    )
}

pub struct OpenFile {
    /// The descriptor's link, relative to /proc.
    pub link: String,
    pub status: Statx,
}

impl OpenFile {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.status.stx_mode.into())
    }

    /// False if it has been closed since it was listed.
    pub fn is_open_for_writing(&self, proc: BorrowedFd) -> bool {
        let link = rustix::fs::statat(proc, &self.link, AtFlags::SYMLINK_NOFOLLOW);
        link.is_ok_and(|link| Mode::from_raw_mode(link.st_mode).contains(Mode::WUSR))
    }

    /// Whether it is in one of `folders`, or was when it was deleted. False if it has been closed since it was listed.
    pub fn is_beneath(&self, proc: BorrowedFd, folders: &[PathBuf]) -> bool {
        let Ok(target) = rustix::fs::readlinkat(proc, &self.link, Vec::new()) else {
            return false;
        };
        let path = Path::new(std::ffi::OsStr::from_bytes(target.as_bytes()));
        folders.iter().any(|folder| path.starts_with(folder))
    }
}

/// `task` is a folder in /proc. An undumpable process gives `PermissionDenied`.
pub fn open_in(proc: BorrowedFd, task: &str) -> io::Result<Vec<OpenFile>> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
    let mut files = Vec::new();
    for descriptor in gone_is_empty(ids_in(proc, &format!("{task}/fd")))? {
        let link = format!("{task}/fd/{descriptor}");
        match rustix::fs::statx(proc, &link, AtFlags::STATX_DONT_SYNC, wanted) {
            Ok(status) => files.push(OpenFile { link, status }),
            Err(errno @ rustix::io::Errno::ACCESS) => return Err(errno.into()),
            // It was closed meanwhile, or is a file on a server that has gone.
            Err(_) => {}
        }
    }
    Ok(files)
}

/// A mapping of a file that has no name. Anonymous shared memory is such a file.
pub struct NamelessMapping {
    pub file: FileId,
    /// The offset in the file at which the mapping ends.
    pub end_offset: u64,
    pub is_anonymous: bool,
}

/// `task` is a folder in /proc. An undumpable process gives `PermissionDenied`.
pub fn nameless_mappings(proc: BorrowedFd, task: &str) -> io::Result<Vec<NamelessMapping>> {
    let maps = gone_is_empty(procfs::read_at(proc, format!("{task}/maps")))?;
    let is_nameless = |line: &&str| line.ends_with(" (deleted)") || line.contains(" [anon_shmem:");
    Ok(maps
        .lines()
        .filter(is_nameless)
        .filter_map(parse_mapping)
        .collect())
}

fn parse_mapping(line: &str) -> Option<NamelessMapping> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let offset = fields.nth(1)?;
    let (major, minor) = fields.next()?.split_once(':')?;
    let inode = fields.next()?.parse().ok()?;
    let name = fields.next()?;
    Some(NamelessMapping {
        file: (
            rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32),
            inode,
        ),
        end_offset: hex(offset)?.saturating_add(hex(end)? - hex(start)?),
        is_anonymous: name == "/dev/zero" || name.starts_with("[anon_shmem:"),
    })
}

/// For a caller that has another way to bound what an undumpable process holds.
pub fn hidden_is_empty<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(T::default()),
        result => result,
    }
}
