//! Remembers the inode and change time of every entry in a tree, to find later what has changed.
//!
//! A workload can set a file's other times, but not its change time.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use rustix::fs::{Mode, OFlags, ResolveFlags, Stat};
use serde::{Deserialize, Serialize};

use crate::copy::Marks;
use crate::marks::{is_opaque, is_whiteout};
use crate::walk::{self, kind};

/// ext4, XFS, Btrfs, F2FS and ZFS. On others, such as tmpfs, a write through a mapping may leave no change time.
const FILE_SYSTEMS_WITH_CHANGE_TIMES: [u32; 5] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1];
const MAX_THREADS: usize = 4;
/// A share of an index that takes about a millisecond to check.
const BYTES_PER_THREAD: usize = 32 << 10;

pub(super) fn keeps_change_times(folder: impl AsFd) -> io::Result<bool> {
    let magic = rustix::fs::fstatfs(folder)?.f_type as u32;
    Ok(FILE_SYSTEMS_WITH_CHANGE_TIMES.contains(&magic))
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct ChangeStamp {
    pub inode: u64,
    /// In nanoseconds.
    pub changed: i64,
}

impl ChangeStamp {
    /// What a folder's parent records of it. The folder has a record of its own.
    pub const FOLDER: Self = Self {
        inode: 0,
        changed: i64::MAX,
    };
    /// It matches nothing, so the entry is copied again next time.
    pub const UNKNOWN: Self = Self {
        inode: 0,
        changed: i64::MIN,
    };

    /// Overlayfs makes all its whiteouts names of one file, so each new one gives the others a new change time.
    const WHITEOUT: Self = Self {
        inode: 0,
        changed: 0,
    };

    pub fn of(status: &Stat) -> Self {
        if is_whiteout(status) {
            return Self::WHITEOUT;
        }
        let seconds: i64 = status.st_ctime as _;
        Self {
            inode: status.st_ino,
            changed: seconds.wrapping_mul(1_000_000_000) + status.st_ctime_nsec as i64,
        }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct FolderRecord {
    pub stamp: ChangeStamp,
    pub is_opaque: bool,
    /// For each entry in order, its name, a NUL and its stamp. Packed, since nearly all are only compared.
    #[serde(with = "serde_bytes")]
    entries: Vec<u8>,
}

impl FolderRecord {
    pub fn new(stamp: ChangeStamp, is_opaque: bool) -> Self {
        Self {
            stamp,
            is_opaque,
            entries: Vec::new(),
        }
    }

    /// Reads a folder. It is not listed again if `earlier` has its names.
    pub fn read(folder: BorrowedFd, earlier: Option<&Self>, marks: Marks) -> io::Result<Self> {
        let stamp = ChangeStamp::of(&rustix::fs::fstat(folder)?);
        if let Some(earlier) = earlier.filter(|earlier| earlier.stamp == stamp) {
            let mut record = Self::new(stamp, earlier.is_opaque);
            record.entries.reserve(earlier.entries.len());
            for (name, _) in earlier.entries() {
                record.read_entry(folder, name, marks)?;
            }
            return Ok(record);
        }
        let mut record = Self::new(stamp, marks == Marks::Keep && is_opaque(folder)?);
        for name in walk::names(folder)? {
            record.read_entry(folder, &name, marks)?;
        }
        Ok(record)
    }

    fn read_entry(&mut self, folder: BorrowedFd, name: &CStr, marks: Marks) -> io::Result<()> {
        match walk::status(folder, name)? {
            None => {}
            Some(status) if marks == Marks::Drop && is_whiteout(&status) => {}
            Some(status) if kind(&status).is_dir() => self.push(name, ChangeStamp::FOLDER),
            Some(status) => self.push(name, ChangeStamp::of(&status)),
        }
        Ok(())
    }

    pub fn push(&mut self, name: &CStr, stamp: ChangeStamp) {
        self.entries.extend_from_slice(name.to_bytes_with_nul());
        self.entries.extend_from_slice(&stamp.inode.to_ne_bytes());
        self.entries.extend_from_slice(&stamp.changed.to_ne_bytes());
    }

    pub fn entries(&self) -> impl Iterator<Item = (&CStr, ChangeStamp)> {
        let mut rest = self.entries.as_slice();
        std::iter::from_fn(move || {
            let name = CStr::from_bytes_until_nul(rest).ok()?;
            let (inode, after) = rest[name.count_bytes() + 1..].split_first_chunk()?;
            let (changed, after) = after.split_first_chunk()?;
            rest = after;
            let stamp = ChangeStamp {
                inode: u64::from_ne_bytes(*inode),
                changed: i64::from_ne_bytes(*changed),
            };
            Some((name, stamp))
        })
    }
}

/// A folder's path from the top, with a slash after each name. So the keys beneath a folder start with its own.
pub(super) type FolderKey = Vec<u8>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct TreeIndex(pub BTreeMap<FolderKey, FolderRecord>);

/// The folders that differ from an index, each with its present record if that could be read.
pub(super) type ChangedFolders = BTreeMap<FolderKey, Option<FolderRecord>>;

impl TreeIndex {
    /// Looks at every entry that is listed. This is nearly all the cost of a small change, so threads share it.
    pub fn changed_folders(&self, top: BorrowedFd, marks: Marks) -> ChangedFolders {
        let folders: Vec<_> = self.0.iter().collect();
        let next = AtomicUsize::new(0);
        let check = || {
            let mut changed = ChangedFolders::new();
            while let Some((key, earlier)) = folders.get(next.fetch_add(1, Ordering::Relaxed)) {
                // A folder that cannot be read here counts as changed, and is tried again by the copy.
                let present = read_by_key(top, key, earlier, marks).ok();
                if present.as_ref() != Some(*earlier) {
                    changed.insert(key.to_vec(), present);
                }
            }
            changed
        };
        let bytes: usize = self.0.values().map(|record| record.entries.len()).sum();
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        let threads = cpus.min(MAX_THREADS).min(bytes / BYTES_PER_THREAD);
        thread::scope(|scope| {
            let others: Vec<_> = (1..threads)
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, check).ok())
                .collect();
            let mut changed = check();
            for other in others {
                changed.extend(other.join().expect("a check does not panic"));
            }
            changed
        })
    }

    /// Forgets a folder and all that is beneath it.
    pub fn forget_folder(&mut self, key: &FolderKey) {
        let beneath = self.0.range(key.clone()..).map(|(other, _)| other);
        let beneath = beneath.take_while(|other| other.starts_with(key));
        for other in beneath.cloned().collect::<Vec<_>>() {
            self.0.remove(&other);
        }
    }

    /// Makes every name of these inodes count as changed. Returns whether there was any.
    pub fn forget_files(&mut self, is_wanted: impl Fn(u64) -> bool) -> bool {
        let mut has_any = false;
        for record in self.0.values_mut() {
            let mut kept = FolderRecord::new(record.stamp, record.is_opaque);
            for (name, mut stamp) in record.entries() {
                if is_wanted(stamp.inode) {
                    stamp = ChangeStamp::UNKNOWN;
                    has_any = true;
                }
                kept.push(name, stamp);
            }
            *record = kept;
        }
        has_any
    }
}

fn read_by_key(
    top: BorrowedFd,
    key: &[u8],
    earlier: &FolderRecord,
    marks: Marks,
) -> io::Result<FolderRecord> {
    let path = CString::new([key, b"."].concat())?;
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let folder = rustix::fs::openat2(top, path, flags, Mode::empty(), resolve)?;
    FolderRecord::read(folder.as_fd(), Some(earlier), marks)
}
