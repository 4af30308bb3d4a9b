//! A proven sandbox, from outside: watching its limits and ending it.

use std::io;
use std::time::Duration;

use crate::cgroup::{Group, Version};
use crate::check::{Check, Occasion};
use crate::disk::DiskMeter;
use crate::growth::{GrantMeter, PrivateUse};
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
    pub(crate) grants: Option<GrantMeter>,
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
        let memory = self.check_memory(occasion)?;
        if let Check::OutOfMemory = memory {
            return Ok(memory);
        }
        Ok(memory.or(self.check_disk(occasion)?))
    }

    fn check_memory(&mut self, occasion: Occasion) -> io::Result<Check> {
        let mut pause = LONGEST_PAUSE;
        if occasion == Occasion::Waking {
            return Ok(Check::Within(pause));
        }
        if occasion.is_periodic() {
            let Some(room) = self.memory_room()? else {
                return self.meter.kill_largest().map(|()| Check::OutOfMemory);
            };
            pause = pause.min(Duration::from_millis((room / MEMORY_BYTES_PER_MS).max(2)));
        }
        if std::mem::replace(&mut self.memory_kills, self.group.memory_kills()?) < self.memory_kills
        {
            return Ok(Check::OutOfMemory);
        }
        Ok(Check::Within(pause))
    }

    /// How much more memory can be taken before the kernel would act, or `None` if the limit is passed.
    fn memory_room(&mut self) -> io::Result<Option<u64>> {
        match self.proof.memory {
            Some(Holder::Supervisor) => self.meter.room(self.memory_limit),
            // cgroup v1 is not charged for TCP and UDP buffers.
            Some(Holder::Cgroup(Version::V1)) => match self.meter.loopback_bytes()? {
                0 => Ok(Some(u64::MAX)),
                buffered => Ok(self
                    .memory_limit
                    .checked_sub(buffered + self.group.resident_bytes()?)),
            },
            _ => Ok(Some(u64::MAX)),
        }
    }

    fn check_disk(&mut self, occasion: Occasion) -> io::Result<Check> {
        let mut check = Check::Within(LONGEST_PAUSE);
        if let Some(disk) = &mut self.disk {
            check = check.or(disk.check(Some(&self.meter), occasion)?);
        }
        if let Some(grants) = &mut self.grants {
            let private = match &self.disk {
                Some(disk) => PrivateUse {
                    bytes: disk.used,
                    is_on_host: true,
                },
                None => PrivateUse {
                    bytes: self.meter.root_bytes()?,
                    is_on_host: false,
                },
            };
            check = check.or(grants.check(Some(&self.meter), occasion, private)?);
        }
        Ok(check)
    }

    /// As last measured, where the disk limit is supervised.
    pub fn disk_used(&self) -> Option<u64> {
        let private = self.disk.as_ref().map(|disk| disk.used);
        let granted = self.grants.as_ref().and_then(GrantMeter::shared_use);
        private
            .into_iter()
            .chain(granted)
            .reduce(u64::saturating_add)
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
        self.ward
            .as_ref()
            .map_or_else(|| self.init.kill(), Ward::hang_up)
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        if let Some(ward) = &self.ward {
            ward.close(&self.init);
        }
    }
}
