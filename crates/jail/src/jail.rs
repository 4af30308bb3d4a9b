//! A proven sandbox, from outside: watching its limits and ending it.

use std::io;
use std::time::Duration;

use crate::cgroup::Group;
use crate::check::{Check, Occasion};
use crate::disk::DiskMeter;
use crate::meter::Meter;
use crate::process::Child;
use crate::proof::{Holder, Proof};
use crate::ward::Ward;

/// Where the kernel holds a limit, looking only finds out why a process died.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// About what a few cores can fault in.
const MEMORY_BYTES_PER_MS: u64 = 8 << 20;

/// Dropping it ends every process in the sandbox and removes its cgroup.
pub struct Jail {
    // Dropped in this order: a cgroup must be empty to be removed.
    /// The guest or, with `ward`, the warden.
    pub(crate) init: Child,
    pub(crate) ward: Option<Ward>,
    pub(crate) group: Group,
    pub(crate) meter: Meter,
    pub(crate) disk: Option<DiskMeter>,
    pub(crate) memory_limit: u64,
    pub(crate) memory_kills: u64,
    pub(crate) proof: Proof,
}

impl Jail {
    pub fn proof(&self) -> &Proof {
        &self.proof
    }

    /// The host's id for the process that ends last.
    pub fn process_id(&self) -> u32 {
        self.init.id().as_raw_pid() as u32
    }

    pub fn check_limits(&mut self, occasion: Occasion) -> io::Result<Check> {
        let mut pause = LONGEST_PAUSE;
        if self.proof.memory == Some(Holder::Supervisor) && occasion == Occasion::Timer {
            let Some(room) = self.meter.room(self.memory_limit)? else {
                return self.meter.kill_largest().map(|()| Check::OutOfMemory);
            };
            pause = pause.min(Duration::from_millis((room / MEMORY_BYTES_PER_MS).max(2)));
        }
        if std::mem::replace(&mut self.memory_kills, self.group.memory_kills()?) < self.memory_kills {
            return Ok(Check::OutOfMemory);
        }
        if let Some(disk) = &mut self.disk {
            if disk.check(Some(&self.meter), occasion)? {
                return Ok(Check::OutOfDisk);
            }
            pause = pause.min(disk.safe_pause());
        }
        Ok(Check::Within(pause))
    }

    /// As last measured, where the disk limit is supervised.
    pub fn disk_used(&self) -> Option<u64> {
        self.disk.as_ref().map(|disk| disk.used)
    }

    /// With no process but the guest, nothing can change until it is given an order.
    pub fn has_workloads(&self) -> io::Result<bool> {
        self.meter.has_workloads()
    }

    /// Known only where a cgroup holds the process limit.
    pub fn refused_forks(&self) -> io::Result<u64> {
        self.group.refused_forks()
    }

    /// The kernel kills every other process in the sandbox when the first one dies. A warden does it itself.
    pub fn kill(&self) -> io::Result<()> {
        self.ward.as_ref().map_or_else(|| self.init.kill(), Ward::hang_up)
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        if let Some(ward) = &self.ward {
            ward.close(&self.init);
        }
    }
}
