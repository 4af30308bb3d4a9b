//! The free space of the file systems that hold the writable grants. Reading it costs one call for each.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, StatVfs};
use shutfast_sys::mounts;

use crate::tree::MIN_FILE_BYTES;

/// What a run must leave free. A small file system keeps a quarter of its size instead.
const RESERVE_BYTES: u64 = 256 << 20;
const RESERVE_FILES: u64 = 16 << 10;
/// ext4, XFS, Btrfs and F2FS. On these, the kernel's count of a process's writes is complete.
const COUNTING_TYPES: [u32; 4] = [0xEF53, 0x5846_5342, 0x9123_683E, 0xF2F5_2010];

pub(super) struct FileSystems {
    by_device: HashMap<u64, FileSystem>,
    /// Every one of them is of a type on which the kernel counts writes.
    pub counts_writes: bool,
}

struct FileSystem {
    handle: OwnedFd,
    used: [u64; 2],
}

/// What has changed since the last sample, whoever changed it.
pub(super) struct Sample {
    pub gained: u64,
    pub freed: u64,
    /// The least space that any of them has above its reserve. It is negative inside the reserve.
    pub headroom: i64,
}

impl FileSystems {
    pub fn holding(grants: &[PathBuf]) -> io::Result<Self> {
        let mut file_systems = Self {
            by_device: HashMap::new(),
            counts_writes: true,
        };
        for grant in grants {
            file_systems.add(grant)?;
        }
        for mount in mounts::table(mounts::open()?)? {
            let is_granted = grants.iter().any(|grant| mount.path.starts_with(grant));
            if !is_granted || mount.has("ro") || mount.kind == "autofs" {
                continue;
            }
            match file_systems.add(&mount.path) {
                // What the caller cannot reach, the workload cannot fill.
                Err(error) if super::scan::is_out_of_reach(&error) => {}
                added => added?,
            }
        }
        Ok(file_systems)
    }

    fn add(&mut self, path: &Path) -> io::Result<()> {
        let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let device = rustix::fs::fstat(&handle)?.st_dev;
        let used = used(&rustix::fs::fstatvfs(&handle)?);
        self.counts_writes &=
            COUNTING_TYPES.contains(&(rustix::fs::fstatfs(&handle)?.f_type as u32));
        self.by_device
            .entry(device)
            .or_insert(FileSystem { handle, used });
        Ok(())
    }

    pub fn devices(&self) -> Vec<u64> {
        self.by_device.keys().copied().collect()
    }

    pub fn sample(&mut self) -> io::Result<Sample> {
        let mut sample = Sample {
            gained: 0,
            freed: 0,
            headroom: i64::MAX,
        };
        for file_system in self.by_device.values_mut() {
            let status = rustix::fs::fstatvfs(&file_system.handle)?;
            let used = used(&status);
            for (now, before) in used.into_iter().zip(file_system.used) {
                sample.gained = sample.gained.saturating_add(now.saturating_sub(before));
                sample.freed = sample.freed.saturating_add(before.saturating_sub(now));
            }
            sample.headroom = sample.headroom.min(headroom(&status));
            file_system.used = used;
        }
        Ok(sample)
    }
}

/// The bytes in blocks, and what the files count as however empty they are.
fn used(status: &StatVfs) -> [u64; 2] {
    let bytes = status
        .f_blocks
        .saturating_sub(status.f_bfree)
        .saturating_mul(status.f_frsize);
    let files = status.f_files.saturating_sub(status.f_ffree);
    [bytes, files.saturating_mul(MIN_FILE_BYTES)]
}

fn headroom(status: &StatVfs) -> i64 {
    let above_reserve = |free: u64, total: u64, reserve: u64, unit: u64| {
        // A total of zero means that the file system has no such bound.
        if total == 0 {
            return i64::MAX;
        }
        let surplus = i128::from(free) - i128::from(reserve.min(total / 4));
        i64::try_from(surplus * i128::from(unit)).unwrap_or(i64::MAX)
    };
    let block = status.f_frsize.max(1);
    let by_blocks = above_reserve(
        status.f_bavail,
        status.f_blocks,
        RESERVE_BYTES / block,
        block,
    );
    let by_files = above_reserve(
        status.f_favail,
        status.f_files,
        RESERVE_FILES,
        MIN_FILE_BYTES,
    );
    by_blocks.min(by_files)
}
