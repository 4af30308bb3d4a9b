//! Counts memory by proportional set size, which divides each page among the processes that share it.
//!
//! This is slow, so it is done only when the plain sizes add up to more than the limit, and a slice at a time.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use shutfast_sys::clock::thread_cpu_time;
use shutfast_sys::{process, procfs};

use crate::proc_text::kilobytes;
use crate::process_table::ProcessTable;
use crate::workloads::{ProcessMemory, Workloads};

/// A workload that makes itself slower to count than this is taken at its plain size.
const COUNT_TIMEOUT: Duration = Duration::from_secs(1);
/// A count that has had less CPU time than this was starved, perhaps by another sandbox, and is given longer.
const STARVED_CPU_TIME: Duration = Duration::from_millis(500);
const STARVED_COUNT_TIMEOUT: Duration = Duration::from_secs(3);
/// A count that has taken this long may be short of CPU time.
const SLOW_COUNT: Duration = Duration::from_millis(100);
/// On a busy host, a vfork can wait this long for a CPU just before or after its parent sleeps.
const VFORK_GRACE: Duration = Duration::from_millis(500);

/// The processes' memory, with each page counted once.
#[derive(Clone, Copy, Default)]
pub(crate) struct CountedBytes {
    pub private: u64,
    pub shared: u64,
}

impl CountedBytes {
    /// Mapped files and segments are both in `stored` and in the processes' shared memory.
    pub fn total(self, stored: u64) -> u64 {
        self.private + self.shared.max(stored)
    }
}

/// A count in progress.
pub(crate) struct ProportionalCount {
    began: Instant,
    cpu_time_at_start: Duration,
    at_start: HashMap<i32, ProcessMemory>,
    uncounted: Vec<ProcessMemory>,
    pub counted: CountedBytes,
    pub is_recount: bool,
    /// When the first count of this series began.
    first_began: Instant,
    /// The size of the largest child that was counted, and that may yet be in vfork.
    possible_vfork_bytes: u64,
}

impl ProportionalCount {
    pub fn new(at_start: HashMap<i32, ProcessMemory>) -> Self {
        let uncounted = at_start.values().cloned().collect();
        Self {
            began: Instant::now(),
            cpu_time_at_start: thread_cpu_time(),
            at_start,
            uncounted,
            counted: CountedBytes::default(),
            is_recount: false,
            first_began: Instant::now(),
            possible_vfork_bytes: 0,
        }
    }

    /// Whether one child in vfork would explain `excess`, and it is too soon to rule that out.
    pub fn may_be_a_vfork(&self, excess: u64) -> bool {
        excess <= self.possible_vfork_bytes && self.first_began.elapsed() < VFORK_GRACE
    }

    pub fn is_slow(&self) -> bool {
        self.began.elapsed() > SLOW_COUNT
    }

    pub fn has_timed_out(&self) -> bool {
        let was_starved =
            thread_cpu_time().saturating_sub(self.cpu_time_at_start) < STARVED_CPU_TIME;
        let timeout = if was_starved {
            STARVED_COUNT_TIMEOUT
        } else {
            COUNT_TIMEOUT
        };
        self.began.elapsed() > timeout
    }

    /// The least private memory that the processes can hold: the largest of them, or all that they have gained
    /// since the count began. Neither can be shared pages counted twice.
    pub fn lower_bound(&self, sizes: &HashMap<i32, ProcessMemory>) -> u64 {
        let mut largest = 0;
        let mut growth = 0;
        for (pid, size) in sizes {
            largest = size.private.max(largest);
            if let Some(before) = self.at_start.get(pid) {
                growth += size.private.saturating_sub(before.private);
            }
        }
        largest.max(growth)
    }

    /// Counts one more process. Returns false if none was left.
    pub fn count_next(&mut self, workloads: &Workloads) -> io::Result<bool> {
        let Some(size) = self.uncounted.pop() else {
            return Ok(false);
        };
        match workloads.as_their_user(|| workloads.read(&size.folder, "smaps_rollup")) {
            Ok(totals) => {
                let bytes = |key| kilobytes(&totals, key);
                self.counted.private += bytes("Pss_Anon:") + bytes("SwapPss:") + size.page_tables;
                self.counted.shared += bytes("Pss_Shmem:");
            }
            // An undumpable process is taken at its plain size.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                self.counted.private += size.private;
                self.counted.shared += size.shared;
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Begins a second count.
    ///
    /// Between vfork and exec, a child shows all of its parent's memory as its own. So this leaves out a child
    /// of its parent's size if it is new since the first count, or if the kernel shows that they are one.
    pub fn recount(&self, sizes: HashMap<i32, ProcessMemory>, table: &ProcessTable) -> Self {
        let mut vforks = VforkDetector {
            table,
            host_ids: HashMap::new(),
            waiting_threads: HashMap::new(),
        };
        let mut uncounted = Vec::new();
        let mut possible_vfork_bytes = 0;
        for size in sizes.values() {
            let is_like_parent = sizes
                .get(&size.parent)
                .is_some_and(|parent| parent.private.abs_diff(size.private) <= size.private / 10);
            let is_new = !self.at_start.contains_key(&size.pid);
            if is_like_parent && is_new {
                continue;
            }
            if is_like_parent {
                match vforks.shares_memory_with_parent(size) {
                    Some(true) => continue,
                    Some(false) => {}
                    None => possible_vfork_bytes = size.private.max(possible_vfork_bytes),
                }
            }
            uncounted.push(size.clone());
        }
        Self {
            uncounted,
            is_recount: true,
            first_began: self.first_began,
            possible_vfork_bytes,
            ..Self::new(sizes)
        }
    }
}

/// Finds the children that are between vfork and exec. What it cannot look up is counted as a process of its own.
struct VforkDetector<'a> {
    table: &'a ProcessTable,
    host_ids: HashMap<i32, i32>,
    /// For each parent, the threads in vfork that no child has been matched with yet.
    waiting_threads: HashMap<i32, usize>,
}

impl VforkDetector<'_> {
    /// `None` if the kernel will not compare them, and the parent is not asleep in vfork.
    fn shares_memory_with_parent(&mut self, child: &ProcessMemory) -> Option<bool> {
        if self.host_ids.is_empty() {
            // Without the ids, the parent's threads are looked at below.
            self.host_ids = self.table.host_ids(child.pid).unwrap_or_default();
        }
        // Two processes whose first threads have ended would compare as equal.
        if child.folder != child.pid.to_string() {
            return Some(false);
        }
        if let Some(own) = self.host_ids.get(&child.pid)
            && let Some(parent) = self.host_ids.get(&child.parent)
            && let Some(answer) = process::shares_address_space(*own, *parent)
        {
            return Some(answer);
        }
        // Containers deny that call. Each thread that waits in vfork still accounts for one such child.
        let waiting = self
            .waiting_threads
            .entry(child.parent)
            .or_insert_with(|| threads_in_vfork(self.table, child.parent));
        let has_one = *waiting > 0;
        *waiting = waiting.saturating_sub(1);
        has_one.then_some(true)
    }
}

/// How many threads of a process wait in vfork. One that cannot be looked at is not among them.
fn threads_in_vfork(table: &ProcessTable, pid: i32) -> usize {
    let is_in_vfork = |thread: &i32| {
        let place = procfs::read_at(table.folder(), format!("{pid}/task/{thread}/wchan"))
            .unwrap_or_default();
        place.starts_with("kernel_clone") || place.starts_with("wait_for_vfork_done")
    };
    table
        .threads(pid)
        .unwrap_or_default()
        .into_iter()
        .filter(is_in_vfork)
        .count()
}
