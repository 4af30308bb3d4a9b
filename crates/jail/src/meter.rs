//! Measures a sandbox from outside: whether anything runs in it and, where no cgroup can be had, its memory.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::process::{Pid, Signal};

use crate::census::Census;
use crate::process::ids_in;
use crate::sys;

/// What the kernel keeps for each file, however empty.
const BYTES_PER_FILE: u64 = 1024;
/// How long a slow count may keep the caller from its deadlines.
const SLICE: Duration = Duration::from_millis(10);
/// A workload that makes itself slower to count than this is taken at its rough size.
const LONGEST_COUNT: Duration = Duration::from_secs(1);

pub(crate) struct Meter {
    /// The sandbox's processes, none hidden.
    pub processes: Census,
    /// Its own file system, if it has one.
    pub root: Option<OwnedFd>,
    traced: Option<Traced>,
    /// /proc/sysvipc/shm, opened inside. Absent from kernels without System V IPC.
    segments: Option<OwnedFd>,
    count: Option<Count>,
}

/// For a sandbox whose processes are in the host's /proc.
pub(crate) struct Traced {
    pub warden: Pid,
    /// The workload's ids, where they are not ours.
    pub user: Option<(Uid, Gid)>,
}

#[derive(Clone)]
struct Size {
    folder: String,
    parent: i32,
    private: u64,
    shared: u64,
    page_tables: u64,
}

/// A count in progress that divides each page among the processes that share it.
struct Count {
    began: Instant,
    at_start: HashMap<i32, Size>,
    uncounted: Vec<Size>,
    private: u64,
    shared: u64,
    is_recount: bool,
}

impl Count {
    fn new(at_start: HashMap<i32, Size>) -> Self {
        let uncounted = at_start.values().cloned().collect();
        Self { began: Instant::now(), at_start, uncounted, private: 0, shared: 0, is_recount: false }
    }

    /// Between vfork and exec, a child shows all of its parent's memory as its own. So this leaves out a child
    /// of its parent's size if it is new since the first count, or if the kernel says that they are one.
    fn again(&self, sizes: HashMap<i32, Size>, processes: &Census) -> Self {
        let is_alike = |size: &Size| {
            sizes
                .get(&size.parent)
                .is_some_and(|parent| parent.private.abs_diff(size.private) <= size.private / 10)
        };
        let mut ids = HashMap::new();
        let mut is_its_parent = |pid: i32, size: &Size| {
            if ids.is_empty() {
                // What cannot be looked up is counted.
                ids = processes.host_ids(pid).unwrap_or_default();
            }
            let pair = ids.get(&pid).zip(ids.get(&size.parent));
            // Two processes whose first threads have ended would compare as equal.
            size.folder == pid.to_string()
                && pair.is_some_and(|(own, parent)| sys::share_memory(*own, *parent))
        };
        let mut is_left_out = |pid: &i32, size: &Size| {
            is_alike(size) && (!self.at_start.contains_key(pid) || is_its_parent(*pid, size))
        };
        let uncounted = sizes
            .iter()
            .filter(|(pid, size)| !is_left_out(pid, size))
            .map(|(_, size)| size.clone())
            .collect();
        Self { uncounted, is_recount: true, ..Self::new(sizes) }
    }
}

impl Meter {
    pub fn new(processes: Census, root: OwnedFd, segments: Option<OwnedFd>) -> Self {
        Self { processes, root: Some(root), traced: None, segments, count: None }
    }

    pub fn traced(processes: Census, traced: Traced) -> Self {
        Self { processes, root: None, traced: Some(traced), segments: None, count: None }
    }

    /// Root in a container may not look into another user's processes, but may look as that user.
    pub fn as_workload<T>(&self, look: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let Some(user) = self.traced.as_ref().and_then(|traced| traced.user) else { return look() };
        let own = sys::swap_file_ids(user)?;
        let seen = look();
        sys::swap_file_ids(own).and(seen)
    }

    /// An id on a warden's roster can be reused just after it was read.
    fn is_inside(&self, status: &str) -> bool {
        let tracer = sys::number(status, "TracerPid:");
        self.traced.as_ref().is_none_or(|traced| tracer == Some(traced.warden.as_raw_pid() as u64))
    }

    /// The room left under `limit`, or `None` if it is passed. While a count is unfinished there is no room.
    ///
    /// Pages that processes share count for each of them, unless that would pass the limit.
    pub fn room(&mut self, limit: u64) -> io::Result<Option<u64>> {
        let (stored, sizes) = (self.stored()?, self.sizes()?);
        let count = self.count.take();
        if let Some(room) =
            limit.checked_sub(stored + sizes.values().map(|size| size.private + size.shared).sum::<u64>())
        {
            return Ok(Some(room));
        }
        let mut count = count.unwrap_or_else(|| Count::new(sizes.clone()));
        // Neither of these can be shared pages counted twice.
        let largest = sizes.values().map(|size| size.private).max().unwrap_or(0);
        let growth =
            |(pid, size): (&i32, &Size)| Some(size.private.saturating_sub(count.at_start.get(pid)?.private));
        if stored + largest.max(sizes.iter().filter_map(growth).sum()) > limit
            || count.began.elapsed() > LONGEST_COUNT
        {
            return Ok(None);
        }
        let slice_end = Instant::now() + SLICE;
        while Instant::now() < slice_end {
            let Some(size) = count.uncounted.pop() else {
                // Mapped files and segments are in both.
                match limit.checked_sub(count.private + count.shared.max(stored)) {
                    // A fork or an exit in mid-count counts pages twice, so it takes two counts to convict.
                    None if !count.is_recount => count = count.again(self.sizes()?, &self.processes),
                    room => return Ok(room),
                }
                continue;
            };
            let (private, shared) = self.fair_share(&size)?;
            (count.private, count.shared) = (count.private + private, count.shared + shared);
        }
        self.count = Some(count);
        Ok(Some(0))
    }

    pub fn has_workloads(&self) -> io::Result<bool> {
        Ok(self.processes.ids()?.iter().any(|pid| *pid != 1))
    }

    /// As the kernel would in a cgroup, but never the guest.
    pub fn kill_largest(&self) -> io::Result<()> {
        let sizes = self.sizes()?.into_iter().filter(|(pid, _)| *pid != 1);
        let Some((pid, _)) = sizes.max_by_key(|(_, size)| size.private + size.shared) else { return Ok(()) };
        let kill = || {
            // A folder in /proc serves as a handle for signals.
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let process = rustix::fs::openat(self.processes.folder(), pid.to_string(), flags, Mode::empty())?;
            if self.is_inside(&sys::read_at(process.as_fd(), "status")?) {
                rustix::process::pidfd_send_signal(process, Signal::KILL)?;
            }
            Ok(())
        };
        gone_is_empty(kill())
    }

    /// Files on the root, and System V segments.
    fn stored(&self) -> io::Result<u64> {
        let Some(root) = self.root.as_ref().map(rustix::fs::fstatvfs).transpose()? else { return Ok(0) };
        let files =
            (root.f_blocks - root.f_bfree) * root.f_frsize + (root.f_files - root.f_ffree) * BYTES_PER_FILE;
        let table = self.segments.as_ref().map(|table| sys::reread(table.as_fd())).transpose()?;
        let rows = table.iter().flat_map(|table| table.lines().skip(1));
        // Each row ends with the bytes resident and the bytes swapped.
        let sizes = rows.flat_map(|row| row.split_whitespace().rev().take(2)).flat_map(str::parse::<u64>);
        Ok(files + sizes.sum::<u64>())
    }

    fn sizes(&self) -> io::Result<HashMap<i32, Size>> {
        let mut sizes = HashMap::new();
        for pid in self.processes.ids()? {
            let mut size = self.size(pid.to_string())?;
            if size.is_none() {
                // A process whose first thread has ended shows its memory only through the others.
                for thread in gone_is_empty(ids_in(self.processes.folder(), &format!("{pid}/task")))? {
                    size = self.size(format!("{pid}/task/{thread}"))?;
                    if size.is_some() {
                        break;
                    }
                }
            }
            sizes.extend(size.map(|size| (pid, size)));
        }
        Ok(sizes)
    }

    fn size(&self, folder: String) -> io::Result<Option<Size>> {
        let status = self.read(&folder, "status")?;
        let bytes = |key| kilobytes(&status, key);
        Ok(sys::field(&status, "RssAnon:").filter(|_| self.is_inside(&status)).map(|_| Size {
            parent: sys::number(&status, "PPid:").unwrap_or(0) as i32,
            private: bytes("RssAnon:") + bytes("VmSwap:") + bytes("VmPTE:"),
            shared: bytes("RssShmem:"),
            page_tables: bytes("VmPTE:"),
            folder,
        }))
    }

    /// Its part of the private memory, and of the shared.
    fn fair_share(&self, size: &Size) -> io::Result<(u64, u64)> {
        let totals = match self.as_workload(|| self.read(&size.folder, "smaps_rollup")) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Ok((size.private, size.shared));
            }
            totals => totals?,
        };
        let bytes = |key| kilobytes(&totals, key);
        Ok((bytes("Pss_Anon:") + bytes("SwapPss:") + size.page_tables, bytes("Pss_Shmem:")))
    }

    fn read(&self, folder: &str, file: &str) -> io::Result<String> {
        gone_is_empty(sys::read_at(self.processes.folder(), format!("{folder}/{file}")))
    }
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
