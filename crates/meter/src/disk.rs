//! Holds a sandbox to its disk limit in the host folders that shutfast made for it. They have no quota, and so
//! are measured.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use shutfast_layers::LayerStack;
use shutfast_layers::measure::hidden_bytes;
use shutfast_sys::clock::thread_cpu_time;

use crate::check::{CheckReason, LimitStatus};
use crate::meter::{Meter, used_bytes};
use crate::open_files::{self, file_id, hidden_is_empty};
use crate::tree;

/// How far past its limit a workspace may be, at the least, before code can no longer run in it.
const MIN_EXCESS: u64 = 512 << 20;
/// What a workload that is over the limit may still write, so that it can run at all to make room.
const SLACK: u64 = 1 << 20;
/// What workloads must leave of the workspace's disk, so that the server's log can still be written.
const RESERVE: u64 = 256 << 20;
/// About what a workload can write to the page cache.
const BYTES_PER_MS: u64 = 2 << 20;
const MIN_PAUSE: Duration = Duration::from_millis(10);
const MIN_WALK_INTERVAL: Duration = Duration::from_millis(40);
/// A walk that takes less CPU time than this is made whenever files have changed.
const CHEAP_WALK: Duration = Duration::from_millis(5);
/// A walk that takes longer than this is not made only to show its result.
const MAX_SHOWN_WALK: Duration = Duration::from_millis(200);
/// More than a workload can write between two cheap walks.
const LITTLE_ROOM: u64 = 256 << 20;

/// Use at or above this is not measured further.
pub fn disk_ceiling(limit: u64) -> u64 {
    limit.saturating_add(limit.max(MIN_EXCESS))
}

/// What a walk of upper layers does not find.
#[derive(Default)]
pub struct LayerUse {
    /// What the lower layers count for.
    pub lower_bytes: u64,
    /// The stacks that have those layers. What a workload deletes or replaces in them counts no longer.
    pub stacks: Vec<LayerStack>,
    /// A deleted file that is still open has the device number of its overlay.
    pub overlay_devices: Vec<u64>,
}

/// Measures a sandbox's own folders by walking them.
pub struct DiskMeter {
    /// A persistent workspace, a private folder, or both. Each is held open, since a tracer may remove it.
    folders: Vec<(PathBuf, OwnedFd)>,
    layers: LayerUse,
    /// How much of the lower layers was hidden at the last walk that could tell.
    hidden: u64,
    /// The operator's writable grants, which have a meter of their own.
    grants: Vec<PathBuf>,
    limit: u64,
    /// The bytes in use at the last walk.
    pub used: u64,
    /// Use above this ends the runs: the limit, or a little more than what is already there.
    allowed: u64,
    /// The free space of all the file systems at the last walk.
    free: u64,
    /// Their free inodes at the last walk. An empty file takes one of these, and no space.
    free_inodes: u64,
    last_walk: Instant,
    walk_cost: Duration,
    /// What [`Self::current_use`] last found, or else `used`. `None` if a check has put off a walk since.
    shown: Option<u64>,
    is_walk_cheap: bool,
    /// The most room that the workspace's disk has had since it was last found to be filling.
    disk_room: u64,
}

impl DiskMeter {
    /// For a sandbox whose processes cannot be seen.
    pub fn from_outside(folder: PathBuf, limit: u64) -> io::Result<Self> {
        Self::new(vec![folder], &[], limit, None)
    }

    pub fn check_from_outside(&mut self, check_reason: CheckReason) -> io::Result<LimitStatus> {
        self.check(None, check_reason)
    }

    pub fn check(
        &mut self,
        inside: Option<&Meter>,
        check_reason: CheckReason,
    ) -> io::Result<LimitStatus> {
        let wants_fresh_count = match check_reason {
            CheckReason::FilesChanged => true,
            CheckReason::RunEnded => self.is_near_limit(),
            CheckReason::Timer | CheckReason::Idle | CheckReason::Resuming => false,
        };
        // With no room left, any write to the host's disk would otherwise cause a walk at every check.
        let ignored_growth = if check_reason.is_periodic() { SLACK } else { 0 };
        let shortage = match check_reason {
            CheckReason::Resuming => None,
            _ => self.find_shortage(inside, wants_fresh_count, ignored_growth)?,
        };
        Ok(shortage.unwrap_or_else(|| LimitStatus::Within(self.safe_pause())))
    }

    /// If so, a run may have made room for the upload that follows it. It may also have passed the limit with no
    /// sign in the free space, if another program freed as much meanwhile.
    fn is_near_limit(&self) -> bool {
        let room = self.limit.saturating_sub(self.used);
        room < LITTLE_ROOM.max(self.limit / 2)
    }

    pub fn new(
        folders: Vec<PathBuf>,
        grants: &[PathBuf],
        limit: u64,
        inside: Option<&Meter>,
    ) -> io::Result<Self> {
        Self::with_layers(folders, LayerUse::default(), grants, limit, inside)
    }

    pub fn with_layers(
        folders: Vec<PathBuf>,
        layers: LayerUse,
        grants: &[PathBuf],
        limit: u64,
        inside: Option<&Meter>,
    ) -> io::Result<Self> {
        let open = |path| {
            rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
                .map(|open| (path, open))
        };
        let mut meter = Self {
            folders: folders.into_iter().map(open).collect::<Result<_, _>>()?,
            layers,
            hidden: 0,
            grants: grants.to_vec(),
            limit,
            used: 0,
            allowed: 0,
            free: 0,
            free_inodes: 0,
            last_walk: Instant::now(),
            walk_cost: Duration::ZERO,
            shown: None,
            is_walk_cheap: true,
            disk_room: 0,
        };
        meter.find_shortage(inside, true, 0)?;
        Ok(meter)
    }

    /// A walk is slow, so it waits its turn unless the disks have lost more than the sandbox had room for.
    /// With `wants_fresh_count`, it is also made if it is cheap or the sandbox is over its limit.
    fn find_shortage(
        &mut self,
        inside: Option<&Meter>,
        wants_fresh_count: bool,
        ignored_growth: u64,
    ) -> io::Result<Option<LimitStatus>> {
        let root = match inside {
            Some(inside) => inside.root_status()?,
            None => None,
        };
        let mut free = root.as_ref().map_or(0, |root| root.f_bfree * root.f_frsize);
        let mut free_inodes = 0u64;
        let mut least_room = u64::MAX;
        for (_, handle) in &self.folders {
            let disk = rustix::fs::fstatvfs(handle)?;
            free += disk.f_bfree * disk.f_frsize;
            free_inodes = free_inodes.saturating_add(disk.f_ffree);
            least_room = least_room.min(disk.f_bavail * disk.f_frsize);
        }
        if self.is_filling_reserve(least_room, inside)? {
            return Ok(Some(LimitStatus::HostDiskLow));
        }
        let new_files = self.free_inodes.saturating_sub(free_inodes);
        let new_files_bytes = new_files.saturating_mul(tree::MIN_FILE_BYTES);
        let growth = self
            .free
            .saturating_sub(free)
            .saturating_add(new_files_bytes);
        let may_be_over = growth >= self.allowed.saturating_sub(self.used).max(ignored_growth);
        let is_due = self.last_walk.elapsed() >= (20 * self.walk_cost).max(MIN_WALK_INTERVAL);
        let is_worth_refreshing =
            wants_fresh_count && (self.is_walk_cheap || self.used > self.limit);
        if !(may_be_over || is_due || is_worth_refreshing) {
            self.shown = None;
            return Ok(None);
        }
        self.walk(root.as_ref().map_or(0, used_bytes), inside)?;
        self.free = free;
        self.free_inodes = free_inodes;
        let exceeded = self.is_exceeded(inside)?;
        self.allowed = if self.used <= self.limit {
            self.limit
        } else if exceeded {
            self.used + SLACK
        } else {
            self.allowed.min(self.used + SLACK)
        };
        Ok(exceeded.then_some(LimitStatus::OutOfDisk))
    }

    /// The bytes in use, to be shown to a person. It changes nothing about when the limit is next checked.
    pub fn current_use(&mut self, inside: &Meter) -> io::Result<u64> {
        if self.shown.is_none() && self.walk_cost < MAX_SHOWN_WALK {
            self.shown = Some(self.count(inside.root_bytes()?, Some(inside))?);
        }
        Ok(self.shown.unwrap_or(self.used))
    }

    /// Measures `used` afresh.
    fn walk(&mut self, root_bytes: u64, inside: Option<&Meter>) -> io::Result<()> {
        let started = Instant::now();
        let cpu_time_before = thread_cpu_time();
        self.used = self.count(root_bytes, inside)?;
        self.shown = Some(self.used);
        self.last_walk = Instant::now();
        self.walk_cost = started.elapsed();
        self.is_walk_cheap = thread_cpu_time() - cpu_time_before < CHEAP_WALK;
        Ok(())
    }

    fn count(&mut self, root_bytes: u64, inside: Option<&Meter>) -> io::Result<u64> {
        let unlinked = match inside {
            Some(inside) => inside
                .workloads
                .as_their_user(|| self.unlinked_bytes(inside))?,
            None => 0,
        };
        let ceiling = disk_ceiling(self.limit);
        let mut written = 0;
        for (folder, _) in &self.folders {
            written += tree::size(folder, ceiling)?;
        }
        let used = root_bytes + unlinked + self.layers.lower_bytes + written;
        if written < ceiling {
            return Ok(used.saturating_sub(self.hidden_bytes()));
        }
        Ok(used)
    }

    fn hidden_bytes(&mut self) -> u64 {
        let stacks = self.layers.stacks.iter();
        let hidden = stacks.map(|stack| hidden_bytes(&stack.upper.files(), &stack.lower));
        // A changing or locked folder can fail the walk. What was hidden stays so, so the last figure gives no room.
        self.hidden = hidden.sum::<io::Result<u64>>().unwrap_or(self.hidden);
        self.hidden
    }

    fn is_exceeded(&self, inside: Option<&Meter>) -> io::Result<bool> {
        if self.used > self.allowed {
            return Ok(true);
        }
        // Growth above the ceiling is not measured, so nothing may run there.
        match inside {
            Some(inside) if self.used >= disk_ceiling(self.limit) => inside.has_workloads(),
            _ => Ok(false),
        }
    }

    /// A workload can hide what it writes from the walk, but not from the disk.
    fn is_filling_reserve(&mut self, room: u64, inside: Option<&Meter>) -> io::Result<bool> {
        let filling = room < RESERVE && room + SLACK < self.disk_room;
        self.disk_room = if filling {
            room
        } else {
            self.disk_room.max(room)
        };
        Ok(filling && inside.map_or(Ok(true), Meter::has_workloads)?)
    }

    fn safe_pause(&self) -> Duration {
        let room = self.limit.saturating_sub(self.used);
        let time_to_fill = Duration::from_millis(room / BYTES_PER_MS);
        time_to_fill.max(MIN_PAUSE).max(2 * self.walk_cost)
    }

    /// The bytes in files that were in the folders, have no name now, and are still open.
    fn unlinked_bytes(&self, inside: &Meter) -> io::Result<u64> {
        let devices = self
            .folders
            .iter()
            .map(|(_, open)| Ok(rustix::fs::fstat(open)?.st_dev));
        let mut devices = devices.collect::<io::Result<Vec<_>>>()?;
        devices.extend(&self.layers.overlay_devices);
        let proc = inside.workloads.proc();
        let mut seen = HashSet::new();
        let mut bytes = 0;
        for task in inside.workloads.folders()? {
            // A process that hides its files is a caveat in the report.
            for file in hidden_is_empty(open_files::open_in(proc, &task))? {
                let id = file_id(&file.status);
                let is_nameless = file.status.stx_nlink == 0 && file.kind().is_file();
                let is_ours =
                    is_nameless && devices.contains(&id.0) && !file.is_beneath(proc, &self.grants);
                if is_ours && seen.insert(id) {
                    bytes += file.status.stx_blocks * 512;
                }
            }
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 1 << 20;

    #[test]
    fn space_that_another_program_frees_does_not_hide_an_excess() -> io::Result<()> {
        for (written, is_over) in [(LIMIT / 2, false), (2 * LIMIT, true)] {
            let folder = tempfile::tempdir()?;
            let neighbour = tempfile::NamedTempFile::new()?;
            std::fs::write(&neighbour, vec![1; 4 * LIMIT])?;
            let mut meter = DiskMeter::from_outside(folder.path().into(), LIMIT as u64)?;
            neighbour.close()?;
            std::fs::write(folder.path().join("file"), vec![1; written])?;
            let status = meter.check_from_outside(CheckReason::RunEnded)?;
            assert_eq!(status.is_disk_shortage(), is_over);
        }
        Ok(())
    }
}
