//! Measures a sandbox's memory from outside, where no cgroup can be had.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::process::ids_in;
use crate::sys;

/// What the kernel keeps for each file, however empty.
const BYTES_PER_FILE: u64 = 1024;

pub(crate) struct Meter {
    /// The sandbox's processes, none hidden.
    pub processes: OwnedFd,
    pub root: OwnedFd,
    /// /proc/sysvipc/shm, opened inside. Absent from kernels without System V IPC.
    pub segments: Option<OwnedFd>,
}

impl Meter {
    /// Bytes in use. Pages that processes share count for each of them unless that would pass `limit`,
    /// because sharing them out is slow.
    pub fn measure(&self, limit: u64) -> io::Result<u64> {
        let stored = self.stored()?;
        let sizes = self.sizes()?;
        let rough = stored + sizes.iter().map(|size| size.private + size.shared).sum::<u64>();
        let largest = stored + sizes.iter().map(|size| size.private).max().unwrap_or(0);
        if rough <= limit || largest > limit {
            return Ok(rough);
        }
        let shared_out =
            |sizes: &[Size]| sizes.iter().map(|size| self.fair_share(size)).sum::<io::Result<u64>>();
        let first = stored + shared_out(&sizes)?;
        if first <= limit {
            return Ok(first);
        }
        // A fork or an exit in mid-count counts pages twice, so it takes two counts to convict.
        Ok(first.min(self.stored()? + shared_out(&self.sizes()?)?))
    }

    /// Files on the root, and System V segments.
    fn stored(&self) -> io::Result<u64> {
        let root = rustix::fs::fstatvfs(&self.root)?;
        let files =
            (root.f_blocks - root.f_bfree) * root.f_frsize + (root.f_files - root.f_ffree) * BYTES_PER_FILE;
        let table = self.segments.as_ref().map(|table| sys::reread(table.as_fd())).transpose()?;
        let rows = table.iter().flat_map(|table| table.lines().skip(1));
        // Each row ends with the bytes resident and the bytes swapped.
        let sizes = rows.flat_map(|row| row.split_whitespace().rev().take(2)).flat_map(str::parse::<u64>);
        Ok(files + sizes.sum::<u64>())
    }

    fn sizes(&self) -> io::Result<Vec<Size>> {
        let mut sizes = Vec::new();
        for pid in ids_in(self.processes.as_fd(), ".")? {
            let mut size = self.size(pid.to_string())?;
            if size.is_none() {
                // A process whose first thread has ended shows its memory only through the others.
                for thread in gone_is_empty(ids_in(self.processes.as_fd(), &format!("{pid}/task")))? {
                    size = self.size(format!("{pid}/task/{thread}"))?;
                    if size.is_some() {
                        break;
                    }
                }
            }
            sizes.extend(size);
        }
        Ok(sizes)
    }

    fn size(&self, folder: String) -> io::Result<Option<Size>> {
        let status = self.read(&folder, "status")?;
        let bytes = |key| kilobytes(&status, key);
        Ok(sys::field(&status, "RssAnon:").map(|_| Size {
            private: bytes("RssAnon:") + bytes("VmSwap:") + bytes("VmPTE:"),
            shared: bytes("RssShmem:"),
            page_tables: bytes("VmPTE:"),
            folder,
        }))
    }

    fn fair_share(&self, size: &Size) -> io::Result<u64> {
        let totals = match self.read(&size.folder, "smaps_rollup") {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Ok(size.private + size.shared);
            }
            totals => totals?,
        };
        let mut bytes = kilobytes(&totals, "Pss_Anon:") + kilobytes(&totals, "SwapPss:") + size.page_tables;
        if size.shared > 0 {
            // Mapped files and segments are in `stored`. Nameless shared memory is nowhere else.
            let mut nameless = false;
            for line in self.read(&size.folder, "smaps")?.lines() {
                if line.starts_with(|first: char| !first.is_ascii_uppercase()) {
                    nameless = line.ends_with("/dev/zero (deleted)") || line.contains("[anon_shmem:");
                } else if nameless {
                    bytes += kilobytes(line, "Pss:");
                }
            }
        }
        Ok(bytes)
    }

    fn read(&self, folder: &str, file: &str) -> io::Result<String> {
        gone_is_empty(sys::read_at(self.processes.as_fd(), format!("{folder}/{file}")))
    }
}

struct Size {
    folder: String,
    private: u64,
    shared: u64,
    page_tables: u64,
}

fn kilobytes(text: &str, key: &str) -> u64 {
    sys::number(text, key).unwrap_or(0) * 1024
}

/// A process that has just ended uses nothing.
fn gone_is_empty<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(T::default()),
        result => result,
    }
}
