//! A verified instance joined with its meters: watching its limits, and ending it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Pid;
use shutfast_launcher::cgroup::{Cgroup, CgroupVersion, Controller};
use shutfast_meter::{
    CheckReason, CpuDemand, CpuShare, DemandSample, DiskMeter, Footprint, GrantMeter, LimitStatus,
    Meter, PrivateUse, cgroup_counters,
};
use shutfast_system::SystemView;

use super::confinement::LimitMechanism;
use crate::journal_folders::JournalFolder;
use crate::pause::PauseTarget;
use crate::verified::InstanceHandle;
use crate::warm::IdleOpener;

/// Where the kernel holds a limit, a check only finds out why a process died.
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// This is about as much memory as a few cores can fault in. It sets the pause between checks.
const MEMORY_BYTES_PER_MS: u64 = 8 << 20;
/// What the guest and one file call may need.
const FILE_CALL_BYTES: u64 = 4 << 20;

/// The process of an instance that ends last. Dropping it ends every process in the instance.
pub(crate) trait FirstProcess: Send {
    fn id(&self) -> Pid;
    /// The guest, if this process is not that but its tracer.
    fn traced_guest(&self) -> Option<Pid> {
        None
    }
    /// Starts to end every process in the instance.
    fn kill_all(&self) -> io::Result<()>;
    /// See [`InstanceHandle::system_view`].
    fn system_view(&self) -> Option<Arc<SystemView>> {
        None
    }
    /// Called once, as the instance is dropped. It may take the cgroup for a later instance.
    fn hand_on(&mut self, _cgroup: &mut Cgroup) {}
}

/// Dropping it ends every process in the instance and removes its cgroup.
pub(crate) struct MeteredInstance {
    // Fields are dropped in order, and a cgroup must be empty to be removed.
    pub first_process: Box<dyn FirstProcess>,
    pub cgroup: Cgroup,
    pub meter: Meter,
    /// Present if its share of the CPUs is supervised.
    pub cpu_share: Option<CpuShare>,
    /// In a warm instance, until the guest first needs it.
    pub opener: Option<IdleOpener>,
    pub journal_folders: Vec<JournalFolder>,
    pub disk: Option<DiskMeter>,
    pub grants: Option<GrantMeter>,
    pub memory_mechanism: Option<LimitMechanism>,
    pub memory_limit: u64,
    /// How many processes the cgroup had killed at the last check.
    pub memory_kills: u64,
}

impl Drop for MeteredInstance {
    fn drop(&mut self) {
        self.first_process.hand_on(&mut self.cgroup);
    }
}

impl MeteredInstance {
    fn check_memory(&mut self, check_reason: CheckReason) -> io::Result<LimitStatus> {
        let mut pause = MAX_PAUSE;
        if check_reason == CheckReason::Resuming {
            return Ok(LimitStatus::Within(pause));
        }
        if check_reason.is_periodic() {
            let Some(room) = self.memory_room()? else {
                self.meter.kill_largest()?;
                return Ok(LimitStatus::OutOfMemory);
            };
            pause = pause.min(Duration::from_millis((room / MEMORY_BYTES_PER_MS).max(2)));
        }
        let earlier_kills = self.memory_kills;
        self.memory_kills = cgroup_counters::memory_kills(&self.cgroup)?;
        if self.memory_kills > earlier_kills {
            return Ok(LimitStatus::OutOfMemory);
        }
        Ok(LimitStatus::Within(pause))
    }

    /// How much more memory can be taken before the kernel would act, or `None` if the limit is passed.
    fn memory_room(&mut self) -> io::Result<Option<u64>> {
        match self.memory_mechanism {
            Some(LimitMechanism::Supervisor) => self.meter.room(self.memory_limit),
            // cgroup v1 is not charged for TCP and UDP buffers.
            Some(LimitMechanism::Cgroup(CgroupVersion::V1)) => match self.meter.loopback_bytes()? {
                0 => Ok(Some(u64::MAX)),
                buffered => Ok(self
                    .memory_limit
                    .checked_sub(buffered + cgroup_counters::resident_bytes(&self.cgroup)?)),
            },
            _ => Ok(Some(u64::MAX)),
        }
    }

    fn check_cpu_share(&mut self, check_reason: CheckReason) -> io::Result<LimitStatus> {
        let mut pause = MAX_PAUSE;
        match &mut self.cpu_share {
            Some(share) if check_reason == CheckReason::Resuming => share.note_beginning(),
            Some(share) if check_reason.is_periodic() => {
                if self.meter.is_count_slow() {
                    share.note_server_is_slow();
                }
                pause = share.adjust()?;
            }
            _ => {}
        }
        Ok(LimitStatus::Within(pause))
    }

    fn with_granted_use(&self, private: Option<u64>) -> Option<u64> {
        let granted = self.grants.as_ref().and_then(GrantMeter::shared_use);
        match (private, granted) {
            (Some(private), Some(granted)) => Some(private.saturating_add(granted)),
            _ => private.or(granted),
        }
    }

    fn check_disk(&mut self, check_reason: CheckReason) -> io::Result<LimitStatus> {
        let mut check = LimitStatus::Within(MAX_PAUSE);
        if let Some(disk) = &mut self.disk {
            check = check.or(disk.check(Some(&self.meter), check_reason)?);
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
            check = check.or(grants.check(Some(&self.meter), check_reason, private)?);
        }
        Ok(check)
    }
}

impl InstanceHandle for MeteredInstance {
    fn check_limits(&mut self, check_reason: CheckReason) -> io::Result<LimitStatus> {
        let memory = self.check_memory(check_reason)?;
        if let LimitStatus::OutOfMemory = memory {
            return Ok(memory);
        }
        let disk = self.check_disk(check_reason)?;
        Ok(memory.or(disk).or(self.check_cpu_share(check_reason)?))
    }

    fn needs_early_check(&self) -> bool {
        matches!(self.memory_mechanism, Some(LimitMechanism::Supervisor))
            || self.disk.is_some()
            || self.grants.is_some()
    }

    fn disk_used(&self) -> Option<u64> {
        self.with_granted_use(self.disk.as_ref().map(|disk| disk.used))
    }

    fn current_disk_use(&mut self) -> io::Result<Option<u64>> {
        let private = self.disk.as_mut().map(|disk| disk.current_use(&self.meter));
        Ok(self.with_granted_use(private.transpose()?))
    }

    fn cpu_time(&self) -> io::Result<Option<Duration>> {
        self.meter.cpu_time().map(Some)
    }

    fn sample_cpu_demand(&mut self) -> io::Result<Option<CpuDemand>> {
        self.meter.sample_cpu_demand().map(Some)
    }

    fn footprint(&self) -> io::Result<Option<Footprint>> {
        let mut footprint = self.meter.footprint()?;
        // A cgroup counts the pages that forks share only once.
        if let Some(LimitMechanism::Cgroup(_)) = self.memory_mechanism {
            footprint.memory_bytes = cgroup_counters::resident_bytes(&self.cgroup)?;
        }
        Ok(Some(footprint))
    }

    fn needs_watching(&self) -> io::Result<bool> {
        self.meter.has_workloads()
    }

    fn sample_demand(&self) -> io::Result<DemandSample> {
        let memory_bytes = match self.memory_mechanism {
            Some(LimitMechanism::Cgroup(_)) => cgroup_counters::resident_bytes(&self.cgroup)?,
            Some(_) => self.meter.held_bytes()?.min(self.memory_limit),
            None => self.meter.held_bytes()?,
        };
        Ok(DemandSample {
            memory_bytes,
            busy_threads: self.meter.busy_threads()?,
        })
    }

    fn process_id(&self) -> Option<u32> {
        Some(self.first_process.id().as_raw_pid() as u32)
    }

    fn is_full_of_files(&self) -> io::Result<bool> {
        if self.memory_mechanism != Some(LimitMechanism::Supervisor) {
            return Ok(false);
        }
        let reserve = FILE_CALL_BYTES.min(self.memory_limit / 8);
        Ok(self.meter.stored_bytes()? + reserve > self.memory_limit)
    }

    fn refused_forks(&self) -> io::Result<u64> {
        cgroup_counters::refused_forks(&self.cgroup)
    }

    fn guest_requests(&self) -> Option<BorrowedFd<'_>> {
        self.opener.as_ref().map(AsFd::as_fd)
    }

    fn serve_guest(&mut self) -> io::Result<()> {
        self.opener.take().map_or(Ok(()), IdleOpener::start)
    }

    fn system_view(&self) -> Option<Arc<SystemView>> {
        self.first_process.system_view()
    }

    fn unsaved_files(&mut self) -> io::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for folder in &mut self.journal_folders {
            files.extend(folder.new_files()?);
        }
        Ok(files)
    }

    fn pause_target(&self) -> Option<PauseTarget> {
        let first = self.first_process.id();
        let traced_guest = self.first_process.traced_guest();
        Some(PauseTarget {
            guest: traced_guest.unwrap_or(first),
            tracer: traced_guest.and(Some(first)),
            has_cgroup: self.cgroup.folder_of(Controller::Memory).is_some(),
        })
    }

    fn kill(&self) -> io::Result<()> {
        self.first_process.kill_all()
    }
}
