//! Measures a sandbox from outside: whether anything runs in it and, where no cgroup can be had, its memory.

mod buffers;
mod ipc;
mod shared_mappings;
mod sockets;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::process::{Pid, Signal};
use shutfast_sys::procfs::gone_is_empty;
use shutfast_sys::{credentials, process, procfs};

pub use self::buffers::Network;
pub use self::ipc::IpcTables;
use self::shared_mappings::SharedMappings;
pub use self::sockets::SocketTable;
use crate::process_table::ProcessTable;
use crate::write_counter::{self, Written};

/// What the kernel keeps for each file, however empty.
const BYTES_PER_FILE: u64 = 1024;
/// How long a slow count may keep the caller from its deadlines.
const SLICE: Duration = Duration::from_millis(10);
/// A workload that makes itself slower to count than this is taken at its rough size.
const LONGEST_COUNT: Duration = Duration::from_secs(1);
/// However slow kernel memory is to measure, the wait between two measurements can grow only slowly past this.
const USUAL_KERNEL_WAIT: Duration = Duration::from_millis(100);
/// Positions in /proc/PID/stat: the time spent in user mode and in the kernel.
const CPU_TIME_FIELDS: [usize; 2] = [14, 15];

/// A number for each task that changes whenever the task runs.
pub type Activity = HashMap<i32, u64>;

pub struct Meter {
    /// The sandbox's processes, none hidden.
    pub processes: ProcessTable,
    /// Its own file system, if it has one.
    pub root: Option<OwnedFd>,
    traced: Option<Traced>,
    /// The guest's id among `processes`.
    guest: i32,
    ipc: Option<IpcTables>,
    network: Network,
    kernel: KernelMemory,
    count: Option<Count>,
}

/// What the kernel holds for the workloads outside their page tables. It is slower to measure than the rest.
#[derive(Default)]
struct KernelMemory {
    buffers: u64,
    /// The part of the last measurement that was assumed.
    assumed: u64,
    mappings: SharedMappings,
    next_measurement: Option<Instant>,
    /// The context switches of each process, if all were asleep at the last measurement.
    asleep: Option<Activity>,
}

/// For a sandbox whose processes are in the host's /proc.
pub struct Traced {
    pub tracer: Pid,
    pub guest: i32,
    /// The workload's ids, where they are not ours.
    pub user: Option<(Uid, Gid)>,
}

#[derive(Clone)]
struct Size {
    pid: i32,
    folder: String,
    parent: i32,
    private: u64,
    shared: u64,
    page_tables: u64,
    peak_address_space: u64,
    descriptor_slots: u64,
    ignores_children: bool,
    /// Its context switches, if it has one thread and that is asleep.
    switches_while_asleep: Option<u64>,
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
        Self {
            began: Instant::now(),
            at_start,
            uncounted,
            private: 0,
            shared: 0,
            is_recount: false,
        }
    }

    /// Between vfork and exec, a child shows all of its parent's memory as its own. So this leaves out a child
    /// of its parent's size if it is new since the first count, or if the kernel shows that they are one.
    fn again(&self, sizes: HashMap<i32, Size>, processes: &ProcessTable) -> Self {
        let is_alike = |size: &Size| {
            sizes
                .get(&size.parent)
                .is_some_and(|parent| parent.private.abs_diff(size.private) <= size.private / 10)
        };
        let mut ids = HashMap::new();
        let mut vforks = HashMap::new();
        let mut is_its_parent = |pid: i32, size: &Size| {
            if ids.is_empty() {
                // What cannot be looked up is counted.
                ids = processes.host_ids(pid).unwrap_or_default();
            }
            let pair = ids.get(&pid).zip(ids.get(&size.parent));
            // Two processes whose first threads have ended would compare as equal.
            if size.folder != pid.to_string() {
                return false;
            }
            if let Some(answer) =
                pair.and_then(|(own, parent)| process::share_memory(*own, *parent))
            {
                return answer;
            }
            // Containers deny that call. Each thread that waits in vfork still accounts for one such child.
            let waiting = vforks
                .entry(size.parent)
                .or_insert_with(|| threads_in_vfork(processes, size.parent));
            let has_one = *waiting > 0;
            *waiting = waiting.saturating_sub(1);
            has_one
        };
        let mut is_left_out = |pid: &i32, size: &Size| {
            is_alike(size) && (!self.at_start.contains_key(pid) || is_its_parent(*pid, size))
        };
        let uncounted = sizes
            .iter()
            .filter(|(pid, size)| !is_left_out(pid, size))
            .map(|(_, size)| size.clone())
            .collect();
        Self {
            uncounted,
            is_recount: true,
            ..Self::new(sizes)
        }
    }
}

/// A thread that cannot be looked at is not among them.
fn threads_in_vfork(processes: &ProcessTable, pid: i32) -> usize {
    let is_in_vfork = |thread: &i32| {
        let place = procfs::read_at(processes.folder(), format!("{pid}/task/{thread}/wchan"))
            .unwrap_or_default();
        place.starts_with("kernel_clone") || place.starts_with("wait_for_vfork_done")
    };
    processes
        .threads(pid)
        .unwrap_or_default()
        .into_iter()
        .filter(is_in_vfork)
        .count()
}

impl Meter {
    fn of(processes: ProcessTable, guest: i32, network: Network) -> Self {
        let kernel = KernelMemory::default();
        Self {
            processes,
            root: None,
            traced: None,
            guest,
            ipc: None,
            network,
            kernel,
            count: None,
        }
    }

    pub fn new(
        processes: ProcessTable,
        root: OwnedFd,
        ipc: Option<IpcTables>,
        network: Network,
    ) -> Self {
        Self {
            root: Some(root),
            ipc,
            ..Self::of(processes, 1, network)
        }
    }

    pub fn traced(processes: ProcessTable, traced: Traced, network: Network) -> Self {
        let guest = traced.guest;
        Self {
            traced: Some(traced),
            ..Self::of(processes, guest, network)
        }
    }

    /// Only for looking at processes. The container's cgroup holds its memory.
    pub fn of_container(guest: i32) -> io::Result<Self> {
        Ok(Self::of(
            ProcessTable::descendants_of(guest)?,
            guest,
            Network::Private(None),
        ))
    }

    /// Root in a container may not look into another user's processes, but may look as that user.
    pub fn as_workload<T>(&self, look: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let Some(user) = self.traced.as_ref().and_then(|traced| traced.user) else {
            return look();
        };
        let own = credentials::swap_file_ids(user)?;
        let seen = look();
        credentials::swap_file_ids(own).and(seen)
    }

    /// An id on a tracer's roster can be reused just after it was read.
    fn is_inside(&self, status: &str) -> bool {
        let tracer = procfs::number(status, "TracerPid:");
        self.traced
            .as_ref()
            .is_none_or(|traced| tracer == Some(traced.tracer.as_raw_pid() as u64))
    }

    /// The room left under `limit`, or `None` if it is passed. While a count is unfinished there is no room.
    ///
    /// Pages that processes share count for each of them, unless that would pass the limit.
    pub fn room(&mut self, limit: u64) -> io::Result<Option<u64>> {
        let sizes = self.sizes()?;
        let files = self.stored()?;
        self.measure_kernel_memory(&sizes, files, limit)?;
        let Some(limit) = limit.checked_sub(self.kernel.buffers) else {
            return Ok(None);
        };
        let stored = files + self.kernel.mappings.charged();
        let count = self.count.take();
        if let Some(room) = limit.checked_sub(
            stored
                + sizes
                    .values()
                    .map(|size| size.private + size.shared)
                    .sum::<u64>(),
        ) {
            return Ok(Some(room));
        }
        let mut count = count.unwrap_or_else(|| Count::new(sizes.clone()));
        // Neither of these can be shared pages counted twice.
        let largest = sizes.values().map(|size| size.private).max().unwrap_or(0);
        let growth = |(pid, size): (&i32, &Size)| {
            Some(
                size.private
                    .saturating_sub(count.at_start.get(pid)?.private),
            )
        };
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
                    None if !count.is_recount => {
                        count = count.again(self.sizes()?, &self.processes)
                    }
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

    fn measure_kernel_memory(
        &mut self,
        sizes: &HashMap<i32, Size>,
        stored: u64,
        limit: u64,
    ) -> io::Result<()> {
        let started = Instant::now();
        let workloads: Vec<&Size> = sizes
            .values()
            .filter(|size| size.pid != self.guest)
            .collect();
        let asleep: Option<Activity> = workloads
            .iter()
            .map(|size| Some((size.pid, size.switches_while_asleep?)))
            .collect();
        let is_unchanged = asleep.is_some() && asleep == self.kernel.asleep;
        if is_unchanged
            || self
                .kernel
                .next_measurement
                .is_some_and(|next| started < next)
        {
            return Ok(());
        }
        let proc = self.processes.folder();
        let mut mappings = std::mem::take(&mut self.kernel.mappings);
        let buffered = self.as_workload(|| {
            mappings.update(proc, self.guest, &workloads, stored)?;
            buffers::measure(proc, &workloads, &self.network, limit / 32)
        })?;
        let queued = self
            .ipc
            .as_ref()
            .map_or(Ok(0), IpcTables::queue_and_semaphore_bytes)?;
        // A socket that is closed in mid-count looks unlisted, so an assumption counts only if it is made twice.
        let assumed = buffered.assumed.min(self.kernel.assumed);
        let cost = started.elapsed();
        self.kernel = KernelMemory {
            buffers: buffered.measured + assumed + queued,
            assumed: buffered.assumed,
            mappings,
            next_measurement: Some(Instant::now() + (4 * cost).min(USUAL_KERNEL_WAIT + cost)),
            asleep: asleep.filter(|_| assumed == buffered.assumed),
        };
        Ok(())
    }

    /// What the TCP and UDP sockets on the sandbox's own loopback hold.
    pub fn loopback_bytes(&self) -> io::Result<u64> {
        buffers::loopback_bytes(self.processes.folder(), &self.network)
    }

    fn workloads(&self) -> io::Result<Vec<i32>> {
        let mut ids = self.processes.ids()?;
        ids.retain(|pid| *pid != self.guest);
        Ok(ids)
    }

    pub fn has_workloads(&self) -> io::Result<bool> {
        Ok(!self.workloads()?.is_empty())
    }

    /// For each workload, the folder in /proc that shows its files and mappings.
    pub fn workload_folders(&self) -> io::Result<Vec<String>> {
        let workloads = self
            .sizes()?
            .into_values()
            .filter(|size| size.pid != self.guest);
        Ok(workloads.map(|size| size.folder).collect())
    }

    /// An undumpable process shows neither its open files nor its count of bytes written.
    pub fn has_undumpable_workload(&self) -> io::Result<bool> {
        for size in self
            .sizes()?
            .into_values()
            .filter(|size| size.pid != self.guest)
        {
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let path = format!("{}/fd", size.folder);
            let listing = self.as_workload(|| {
                Ok(rustix::fs::openat(
                    self.processes.folder(),
                    path,
                    flags,
                    Mode::empty(),
                ))
            })?;
            // One that has just ended is denied too.
            if matches!(listing, Err(rustix::io::Errno::ACCESS))
                && self.size(size.pid, size.folder)?.is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The counts of a child that no one waits for are lost when it exits.
    pub fn has_workload_ignoring_children(&self) -> io::Result<bool> {
        Ok(self.sizes()?.values().any(|size| size.ignores_children))
    }

    pub fn written(&self) -> io::Result<Option<Written>> {
        let workloads = self.workloads()?;
        self.as_workload(|| {
            Ok(write_counter::read(
                self.processes.folder(),
                self.guest,
                &workloads,
            ))
        })
    }

    pub fn activity(&self) -> io::Result<Activity> {
        let mut activity = Activity::new();
        for pid in self.workloads()? {
            for thread in self.processes.threads(pid)? {
                let folder = format!("{pid}/task/{thread}");
                let stat = self.read(&folder, "stat")?;
                let ticks: u64 = CPU_TIME_FIELDS
                    .into_iter()
                    .map(|position| stat_field(&stat, position))
                    .sum();
                activity.insert(
                    thread,
                    ticks + context_switches(&self.read(&folder, "status")?),
                );
            }
        }
        Ok(activity)
    }

    /// The bytes in files on the sandbox's own file system.
    pub fn root_bytes(&self) -> io::Result<u64> {
        let root = self.root.as_ref().map(rustix::fs::fstatvfs).transpose()?;
        Ok(root.map_or(0, |root| (root.f_blocks - root.f_bfree) * root.f_frsize))
    }

    /// As the kernel would in a cgroup, but never the guest.
    pub fn kill_largest(&mut self) -> io::Result<()> {
        // What the process held must not be held against the next one.
        self.kernel.next_measurement = None;
        let sizes = self.sizes()?.into_iter().filter(|(pid, _)| *pid != 1);
        let Some((pid, _)) = sizes.max_by_key(|(_, size)| size.private + size.shared) else {
            return Ok(());
        };
        let kill = || {
            // A folder in /proc serves as a handle for signals.
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let process = rustix::fs::openat(
                self.processes.folder(),
                pid.to_string(),
                flags,
                Mode::empty(),
            )?;
            if self.is_inside(&procfs::read_at(process.as_fd(), "status")?) {
                rustix::process::pidfd_send_signal(process, Signal::KILL)?;
            }
            Ok(())
        };
        gone_is_empty(kill())
    }

    /// Files on the root, and System V segments.
    fn stored(&self) -> io::Result<u64> {
        let Some(root) = self.root.as_ref().map(rustix::fs::fstatvfs).transpose()? else {
            return Ok(0);
        };
        let files = (root.f_blocks - root.f_bfree) * root.f_frsize
            + (root.f_files - root.f_ffree) * BYTES_PER_FILE;
        Ok(files + self.ipc.as_ref().map_or(Ok(0), IpcTables::segment_bytes)?)
    }

    fn sizes(&self) -> io::Result<HashMap<i32, Size>> {
        let mut sizes = HashMap::new();
        for pid in self.processes.ids()? {
            let mut size = self.size(pid, pid.to_string())?;
            if size.is_none() {
                // A process whose first thread has ended shows its memory only through the others.
                for thread in self.processes.threads(pid)? {
                    size = self.size(pid, format!("{pid}/task/{thread}"))?;
                    if size.is_some() {
                        break;
                    }
                }
            }
            sizes.extend(size.map(|size| (pid, size)));
        }
        Ok(sizes)
    }

    fn size(&self, pid: i32, folder: String) -> io::Result<Option<Size>> {
        let status = self.read(&folder, "status")?;
        let bytes = |key| kilobytes(&status, key);
        let ignored_signals =
            procfs::field(&status, "SigIgn:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        let is_asleep = procfs::number(&status, "Threads:") == Some(1)
            && procfs::field(&status, "State:").is_some_and(|state| state.starts_with('S'));
        Ok(procfs::field(&status, "RssAnon:")
            .filter(|_| self.is_inside(&status))
            .map(|_| Size {
                parent: procfs::number(&status, "PPid:").unwrap_or(0) as i32,
                private: bytes("RssAnon:") + bytes("VmSwap:") + bytes("VmPTE:"),
                shared: bytes("RssShmem:"),
                page_tables: bytes("VmPTE:"),
                peak_address_space: bytes("VmPeak:"),
                descriptor_slots: procfs::number(&status, "FDSize:").unwrap_or(0),
                ignores_children: ignored_signals
                    .is_some_and(|mask| mask & (1 << (libc::SIGCHLD - 1)) != 0),
                switches_while_asleep: is_asleep.then(|| context_switches(&status)),
                pid,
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
        Ok((
            bytes("Pss_Anon:") + bytes("SwapPss:") + size.page_tables,
            bytes("Pss_Shmem:"),
        ))
    }

    fn read(&self, folder: &str, file: &str) -> io::Result<String> {
        gone_is_empty(procfs::read_at(
            self.processes.folder(),
            format!("{folder}/{file}"),
        ))
    }
}

fn kilobytes(text: &str, key: &str) -> u64 {
    procfs::number(text, key).unwrap_or(0) * 1024
}

fn context_switches(status: &str) -> u64 {
    let keys = ["voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"];
    keys.into_iter()
        .filter_map(|key| procfs::number(status, key))
        .sum()
}

/// A number in /proc/PID/stat, by its position in proc_pid_stat(5). It is 0 if the process has ended.
fn stat_field(stat: &str, position: usize) -> u64 {
    // The second field is the program's name, which can hold spaces and brackets.
    let after_name = stat.rsplit_once(')').map_or("", |(_, rest)| rest);
    after_name
        .split_whitespace()
        .nth(position - 3)
        .and_then(|word| word.parse().ok())
        .unwrap_or(0)
}
