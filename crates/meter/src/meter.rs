//! Measures an instance from outside: whether anything runs in it and, where no cgroup can be had, its memory.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::fs::StatVfs;

use crate::cpu_demand::{CpuDemand, DemandSampler};
use crate::cpu_time;
use crate::memory::{
    CountInputs, IpcTables, KernelMemory, LastCount, ProportionalCount, SocketScope,
    host_anonymous_bytes,
};
use crate::process_table::ProcessTable;
use crate::workloads::{TracedInstance, Workloads};

/// What the kernel keeps for each file, however empty.
const BYTES_PER_FILE: u64 = 1024;
/// How long a slow count may keep the caller from its deadlines.
const SLICE: Duration = Duration::from_millis(10);
/// The guest's id in a PID namespace of its own.
const INIT: i32 = 1;

/// Measures the processes and the memory of one instance.
pub struct Meter {
    pub(crate) workloads: Workloads,
    /// The instance's own file system, if it has one.
    root: Option<OwnedFd>,
    kernel: KernelMemory,
    count: Option<ProportionalCount>,
    last_count: LastCount,
    demand: DemandSampler,
}

impl Meter {
    /// For an instance that has its own PID namespace and root.
    pub fn new(
        processes: ProcessTable,
        root: OwnedFd,
        ipc: Option<IpcTables>,
        network: SocketScope,
    ) -> Self {
        Self {
            workloads: Workloads {
                table: processes,
                guest: INIT,
                traced: None,
            },
            root: Some(root),
            kernel: KernelMemory::new(network, ipc),
            count: None,
            last_count: LastCount::default(),
            demand: DemandSampler::default(),
        }
    }

    /// For an instance that has a tracer.
    pub fn traced(processes: ProcessTable, traced: TracedInstance, network: SocketScope) -> Self {
        // Before Linux 6.4 the first call reads /proc/self/auxv, which is denied while acting as the workload's user.
        let _ = rustix::param::page_size();
        Self {
            workloads: Workloads {
                table: processes,
                guest: traced.guest,
                traced: Some(traced),
            },
            root: None,
            kernel: KernelMemory::new(network, None),
            count: None,
            last_count: LastCount::default(),
            demand: DemandSampler::default(),
        }
    }

    /// For looking at a container's processes only, since its cgroup limits its memory.
    pub fn of_container(guest: i32) -> io::Result<Self> {
        let table = ProcessTable::descendants_of(guest)?;
        Ok(Self {
            workloads: Workloads {
                table,
                guest,
                traced: None,
            },
            root: None,
            kernel: KernelMemory::new(SocketScope::Private(None), None),
            count: None,
            last_count: LastCount::default(),
            demand: DemandSampler::default(),
        })
    }

    /// The room left under `limit`, or `None` if it is passed. While a count is unfinished there is no room.
    ///
    /// Pages that processes share count for each of them, unless that would pass the limit.
    pub fn room(&mut self, limit: u64) -> io::Result<Option<u64>> {
        let sizes = self.workloads.sizes()?;
        let files = self.stored_bytes()?;
        self.kernel.refresh(&self.workloads, &sizes, files, limit)?;
        let Some(limit) = limit.checked_sub(self.kernel.buffer_bytes()) else {
            return Ok(None);
        };
        let stored = files + self.kernel.mapping_bytes();
        let unfinished = self.count.take();
        let resident: u64 = sizes.values().map(|size| size.private + size.shared).sum();
        if let Some(room) = limit.checked_sub(stored + resident) {
            return Ok(Some(room));
        }
        if unfinished.is_none() {
            let inputs = CountInputs::read(&self.workloads, &sizes)?;
            let host_bytes = host_anonymous_bytes()?;
            if let Some(bound) = self
                .last_count
                .upper_bound(&inputs, host_bytes, Instant::now())
                && let Some(room) = limit.checked_sub(bound.total(stored))
            {
                return Ok(Some(room));
            }
            self.last_count = LastCount::begin(inputs, host_bytes);
        }
        let count = unfinished.unwrap_or_else(|| ProportionalCount::new(sizes.clone()));
        if stored + count.lower_bound(&sizes) > limit || count.has_timed_out() {
            return Ok(None);
        }
        self.continue_count(count, stored, limit)
    }

    /// Whether a count of memory is unfinished, and at risk of taking so long that the instance is stopped.
    pub fn is_count_slow(&self) -> bool {
        self.count.as_ref().is_some_and(ProportionalCount::is_slow)
    }

    /// Counts for one slice of time, and answers as [`Self::room`] does.
    fn continue_count(
        &mut self,
        mut count: ProportionalCount,
        stored: u64,
        limit: u64,
    ) -> io::Result<Option<u64>> {
        let slice_end = Instant::now() + SLICE;
        while Instant::now() < slice_end {
            let counted_one = count.count_next(&self.workloads)?;
            if counted_one {
                continue;
            }
            let total = count.counted.total(stored);
            if let Some(room) = limit.checked_sub(total) {
                if !count.is_recount {
                    self.last_count.finish(count.counted, Instant::now());
                }
                return Ok(Some(room));
            }
            if count.is_recount && !count.may_be_a_vfork(total - limit) {
                return Ok(None);
            }
            // A fork or an exit in mid-count counts pages twice, so a second count must confirm an excess.
            count = count.recount(self.workloads.sizes()?, &self.workloads.table);
        }
        self.count = Some(count);
        Ok(Some(0))
    }

    /// What the TCP and UDP sockets on the instance's own loopback hold.
    pub fn loopback_bytes(&self) -> io::Result<u64> {
        self.kernel.loopback_bytes(&self.workloads)
    }

    /// Whether any process but the guest is in the instance.
    pub fn has_workloads(&self) -> io::Result<bool> {
        Ok(!self.workloads.ids()?.is_empty())
    }

    /// The CPU time that the instance has used since it started.
    pub fn cpu_time(&self) -> io::Result<Duration> {
        cpu_time::total(&self.workloads)
    }

    /// Takes a sample of the CPU time that the instance wants and gets, and returns the totals so far.
    pub fn sample_cpu_demand(&mut self) -> io::Result<CpuDemand> {
        self.demand.sample(&self.workloads)
    }

    /// The bytes in files on the instance's own file system.
    pub fn root_bytes(&self) -> io::Result<u64> {
        Ok(self.root_status()?.as_ref().map_or(0, used_bytes))
    }

    /// Kills the largest process, as the kernel would in a cgroup, but never the guest.
    pub fn kill_largest(&mut self) -> io::Result<()> {
        // What the process held must not be held against the next one.
        self.kernel.expire();
        let mut sizes = self.workloads.sizes()?;
        sizes.remove(&INIT);
        match sizes.values().max_by_key(|size| size.private + size.shared) {
            Some(largest) => self.workloads.kill(largest.pid),
            None => Ok(()),
        }
    }

    pub(crate) fn root_status(&self) -> io::Result<Option<StatVfs>> {
        match &self.root {
            Some(root) => Ok(Some(rustix::fs::fstatvfs(root)?)),
            None => Ok(None),
        }
    }

    /// The memory in files on the root, and in System V segments.
    pub fn stored_bytes(&self) -> io::Result<u64> {
        let Some(root) = self.root_status()? else {
            return Ok(0);
        };
        let file_count = root.f_files - root.f_ffree;
        Ok(used_bytes(&root) + file_count * BYTES_PER_FILE + self.kernel.segment_bytes()?)
    }
}

pub(crate) fn used_bytes(file_system: &StatVfs) -> u64 {
    (file_system.f_blocks - file_system.f_bfree) * file_system.f_frsize
}
