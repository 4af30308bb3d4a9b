//! Tells whether the instance has filled one of its own file systems.

use rustix::fs::{FsWord, StatFs};

const TMPFS_MAGIC: FsWord = 0x0102_1994;
const WRITABLE_PLACES: [&str; 4] = ["/", "/tmp", "/workspace", "/dev/shm"];

pub(crate) fn is_full() -> bool {
    // Not every instance has every place, and one that is missing is not full.
    WRITABLE_PLACES
        .into_iter()
        .any(|path| rustix::fs::statfs(path).is_ok_and(is_full_tmpfs))
}

fn is_full_tmpfs(status: StatFs) -> bool {
    // A write that does not fit can fail whole and leave a little room.
    let is_used_up = |free: u64, total: u64| total > 0 && free <= total / 100;
    status.f_type == TMPFS_MAGIC
        && (is_used_up(status.f_bfree, status.f_blocks)
            || is_used_up(status.f_ffree, status.f_files))
}
