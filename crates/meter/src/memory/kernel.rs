//! The memory that the kernel holds for the workloads outside their page tables.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use super::buffers::{self, SocketScope};
use super::ipc::IpcTables;
use super::shared_mappings::SharedMappings;
use crate::workloads::{Activity, ProcessMemory, Workloads};

/// However slow a measurement is, the wait between two can grow only slowly past this.
const USUAL_WAIT: Duration = Duration::from_millis(100);

/// The last measurement. It is slower to take than the processes' sizes, so it is taken less often.
pub(crate) struct KernelMemory {
    network: SocketScope,
    ipc: Option<IpcTables>,
    buffer_bytes: u64,
    /// What the last measurement could not read, and took to be full.
    assumed_bytes: u64,
    mappings: SharedMappings,
    next_measurement: Option<Instant>,
    /// The context switches of each process, if all were asleep at the last measurement.
    asleep: Option<Activity>,
}

impl KernelMemory {
    pub fn new(network: SocketScope, ipc: Option<IpcTables>) -> Self {
        Self {
            network,
            ipc,
            buffer_bytes: 0,
            assumed_bytes: 0,
            mappings: SharedMappings::default(),
            next_measurement: None,
            asleep: None,
        }
    }

    /// The bytes in pipes, sockets, message queues and semaphores.
    pub fn buffer_bytes(&self) -> u64 {
        self.buffer_bytes
    }

    /// The bytes in anonymous shared mappings.
    pub fn mapping_bytes(&self) -> u64 {
        self.mappings.charged()
    }

    /// The bytes in System V segments now.
    pub fn segment_bytes(&self) -> io::Result<u64> {
        self.ipc.as_ref().map_or(Ok(0), IpcTables::segment_bytes)
    }

    /// The bytes in the TCP and UDP sockets of a private network now.
    pub fn loopback_bytes(&self, workloads: &Workloads) -> io::Result<u64> {
        buffers::loopback_bytes(workloads.proc(), &self.network)
    }

    /// Makes the next measurement due at once.
    pub fn expire(&mut self) {
        self.next_measurement = None;
    }

    /// Measures again if that is due. `stored` is the shared memory that is counted elsewhere.
    pub fn refresh(
        &mut self,
        workloads: &Workloads,
        sizes: &HashMap<i32, ProcessMemory>,
        stored: u64,
        limit: u64,
    ) -> io::Result<()> {
        let started = Instant::now();
        let processes: Vec<&ProcessMemory> = sizes
            .values()
            .filter(|size| size.pid != workloads.guest)
            .collect();
        let asleep: Option<Activity> = processes
            .iter()
            .map(|size| Some((size.pid, size.switches_while_asleep?)))
            .collect();
        let is_unchanged = asleep.is_some() && asleep == self.asleep;
        let is_due = self.next_measurement.is_none_or(|next| started >= next);
        if is_unchanged || !is_due {
            return Ok(());
        }
        let proc = workloads.proc();
        let buffered = workloads.as_their_user(|| {
            self.mappings
                .update(proc, workloads.guest, &processes, stored)?;
            buffers::measure(proc, &processes, &self.network, limit / 32)
        })?;
        let queued = self
            .ipc
            .as_ref()
            .map_or(Ok(0), IpcTables::queue_and_semaphore_bytes)?;
        // A socket that is closed in mid-count looks unlisted, so an assumption counts only if it is made twice.
        let assumed = buffered.assumed.min(self.assumed_bytes);
        self.buffer_bytes = buffered.measured + assumed + queued;
        self.assumed_bytes = buffered.assumed;
        self.asleep = asleep.filter(|_| assumed == buffered.assumed);
        let cost = started.elapsed();
        self.next_measurement = Some(Instant::now() + (4 * cost).min(USUAL_WAIT + cost));
        Ok(())
    }
}
