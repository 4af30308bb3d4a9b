//! How many bytes a sandbox's processes have written, by the kernel's own count.
//!
//! The kernel adds a process's count to its parent's when the parent reaps it. The guest is the last parent,
//! but it is undumpable, so its count cannot be read from outside. It therefore publishes the total as its
//! soft `RLIMIT_LOCKS`, which Linux does not enforce, anyone can read, and no workload can set.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::process::{Resource, Rlimit};
use shutfast_sys::procfs;

#[derive(Clone, Copy, Default)]
pub struct Written {
    /// To file systems that have a block device.
    pub to_storage: u64,
    /// To any file, pipes included. For a process that has ended, only `to_storage` is known.
    pub anywhere: u64,
}

/// Called by the guest for each child that it reaps.
pub fn publish(bytes: u64) -> io::Result<()> {
    let limit = rustix::process::getrlimit(Resource::Locks);
    if bytes == 0 || limit.maximum.is_some() {
        return Ok(());
    }
    let total = limit.current.unwrap_or(0).saturating_add(bytes);
    Ok(rustix::process::setrlimit(
        Resource::Locks,
        Rlimit {
            current: Some(total),
            maximum: None,
        },
    )?)
}

/// `None` where the kernel keeps no count, or the guest has ended or has no way to publish its own.
pub fn read(proc: BorrowedFd, guest: i32, workloads: &[i32]) -> Option<Written> {
    let limits = procfs::read_at(proc, format!("{guest}/limits")).ok()?;
    let mut values = procfs::field(&limits, "Max file locks")?.split_whitespace();
    let reaped = values.next()?.parse().unwrap_or(0);
    if values.next()? != "unlimited" {
        return None;
    }
    rustix::fs::statat(proc, format!("{guest}/io"), rustix::fs::AtFlags::empty()).ok()?;
    let mut written = Written {
        to_storage: reaped,
        anywhere: reaped,
    };
    for pid in workloads {
        // A process that is ending or undumpable is counted once it has been reaped.
        let Ok(counts) = procfs::read_at(proc, format!("{pid}/io")) else {
            continue;
        };
        let to_storage = procfs::number(&counts, "write_bytes:")?;
        written.to_storage += to_storage;
        written.anywhere += procfs::number(&counts, "wchar:")?.max(to_storage);
    }
    Some(written)
}
