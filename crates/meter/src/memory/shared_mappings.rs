//! Anonymous shared memory, whose pages stay allocated when they leave every process's page tables.
//!
//! That happens on `MADV_DONTNEED`, on unmapping a part, and when the process that touched them exits. The
//! kernel tells an ordinary user nothing about such pages. But each one was allocated by a page fault in the
//! sandbox, and raised the host's total of shared memory at that moment. So whenever both rise together, the
//! smaller rise is charged to the sandbox's shared mappings, until the last mapping of each has gone.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::CWD;
use shutfast_sys::procfs;
use shutfast_sys::procfs::gone_is_empty;

use crate::open_files::{self, FileId};
use crate::proc_text::{kilobytes, stat_field};
use crate::workloads::ProcessMemory;

/// Positions in /proc/PID/stat: the minor faults of a process, and of the children that it has reaped.
const FAULT_FIELDS: [usize; 2] = [10, 11];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum MappingKey {
    Object(FileId),
    /// All that an undumpable process may have mapped.
    HiddenProcess(i32),
}

#[derive(Clone, Copy, Default)]
struct MappedObject {
    size: u64,
    charged: u64,
}

#[derive(Clone, Copy)]
struct SharedMemoryTotals {
    /// The host's shared memory, less what the sandbox is charged for in other ways.
    host_shared: i64,
    faulted: u64,
}

#[derive(Default)]
pub(super) struct SharedMappings {
    objects: HashMap<MappingKey, MappedObject>,
    last: Option<SharedMemoryTotals>,
    /// The two totals are not read at one instant, so a rise that had no match is kept for a while.
    unmatched_shared: u64,
    unmatched_faults: u64,
}

impl SharedMappings {
    pub fn charged(&self) -> u64 {
        self.objects.values().map(|object| object.charged).sum()
    }

    /// `stored` is the shared memory that is counted elsewhere: files on the root, and System V segments.
    pub fn update(
        &mut self,
        proc: BorrowedFd,
        guest: i32,
        workloads: &[&ProcessMemory],
        stored: u64,
    ) -> io::Result<()> {
        let meminfo = procfs::read_at(CWD, "/proc/meminfo")?;
        let host_shared = kilobytes(&meminfo, "Shmem:") as i64 - stored as i64;
        let faulted = faulted_bytes(proc, guest, workloads)?;
        let Some(last) = self.last.replace(SharedMemoryTotals {
            host_shared,
            faulted,
        }) else {
            return Ok(());
        };
        let mut rise = host_shared - last.host_shared;
        let mut new_objects = Vec::new();
        if rise > 0 || !self.objects.is_empty() {
            let sizes = mapped_sizes(proc, workloads)?;
            let charged_before = self.charged();
            self.objects.retain(|key, _| sizes.contains_key(key));
            // What the sandbox freed must not hide what it allocated at the same time.
            rise += (charged_before - self.charged()) as i64;
            for (key, size) in sizes {
                if !self.objects.contains_key(&key) {
                    new_objects.push(key);
                }
                let object = self.objects.entry(key).or_default();
                object.size = object.size.max(size);
            }
        }
        let shared = (rise + self.unmatched_shared as i64).max(0) as u64;
        let mut faults = faulted.saturating_sub(last.faulted) + self.unmatched_faults;
        // The faults of a child that no one waits for are lost when it exits.
        if workloads.iter().any(|process| process.ignores_children) {
            faults = faults.max(shared);
        }
        let matched = shared.min(faults);
        self.unmatched_shared = (shared - matched) / 2;
        self.unmatched_faults = (faults - matched) / 2;
        self.charge(matched, &new_objects);
        Ok(())
    }

    fn charge(&mut self, mut bytes: u64, new_objects: &[MappingKey]) {
        for object in self.objects.values_mut() {
            let share = bytes.min(object.size.saturating_sub(object.charged));
            object.charged += share;
            bytes -= share;
        }
        // A new object may have been larger, and partly unmapped before it was first seen.
        for key in new_objects {
            if let (MappingKey::Object(_), Some(object)) = (key, self.objects.get_mut(key)) {
                object.charged += bytes / new_objects.len() as u64;
            }
        }
    }
}

fn mapped_sizes(
    proc: BorrowedFd,
    workloads: &[&ProcessMemory],
) -> io::Result<HashMap<MappingKey, u64>> {
    let mut sizes = HashMap::new();
    for process in workloads {
        let mappings = match open_files::nameless_mappings(proc, &process.folder) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                sizes.insert(
                    MappingKey::HiddenProcess(process.pid),
                    process.peak_address_space,
                );
                continue;
            }
            mappings => mappings?,
        };
        for mapping in mappings.iter().filter(|mapping| mapping.is_anonymous) {
            let size = sizes.entry(MappingKey::Object(mapping.file)).or_default();
            *size = mapping.end_offset.max(*size);
        }
    }
    Ok(sizes)
}

pub(super) fn faulted_bytes(
    proc: BorrowedFd,
    guest: i32,
    workloads: &[&ProcessMemory],
) -> io::Result<u64> {
    let mut faults = 0;
    for pid in workloads.iter().map(|process| process.pid).chain([guest]) {
        let stat = gone_is_empty(procfs::read_at(proc, format!("{pid}/stat")))?;
        faults += FAULT_FIELDS
            .into_iter()
            .map(|position| stat_field(&stat, position))
            .sum::<u64>();
    }
    Ok(faults * rustix::param::page_size() as u64)
}
