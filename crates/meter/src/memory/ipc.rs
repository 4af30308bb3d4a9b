//! The memory in a sandbox's System V segments, message queues and semaphores.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use shutfast_sys::procfs;

// About what the kernel keeps beside the contents.
const BYTES_PER_OBJECT: u64 = 512;
const BYTES_PER_MESSAGE: u64 = 64;
const BYTES_PER_SEMAPHORE: u64 = 64;

/// The kernel's tables, which show the IPC namespace in which they were opened.
pub struct IpcTables(pub [OwnedFd; 3]);

impl IpcTables {
    pub(super) fn segment_bytes(&self) -> io::Result<u64> {
        // Each row ends with the bytes resident and the bytes swapped.
        sum_rows(&self.0[0], |row| row.iter().rev().take(2).sum())
    }

    pub(super) fn queue_and_semaphore_bytes(&self) -> io::Result<u64> {
        let column = |row: &[u64], index: usize| row.get(index).copied().unwrap_or(0);
        // The allocator can round a message up to twice its size.
        let queue = |row: &[u64]| {
            BYTES_PER_OBJECT + 2 * column(row, 3) + column(row, 4) * BYTES_PER_MESSAGE
        };
        let set = |row: &[u64]| BYTES_PER_OBJECT + column(row, 3) * BYTES_PER_SEMAPHORE;
        Ok(sum_rows(&self.0[1], queue)? + sum_rows(&self.0[2], set)?)
    }
}

fn sum_rows(table: &OwnedFd, bytes_of: impl Fn(&[u64]) -> u64) -> io::Result<u64> {
    let mut bytes = 0;
    for row in procfs::reread(table.as_fd())?.lines().skip(1) {
        // Only a key can be negative, and no key is used.
        let numbers: Vec<u64> = row
            .split_whitespace()
            .map(|word| word.parse().unwrap_or(0))
            .collect();
        bytes += bytes_of(&numbers);
    }
    Ok(bytes)
}
