//! Holds a sandbox to its disk limit in the host folders that shutfast made for it. They have no quota, and so
//! are measured.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};

use crate::check::{Check, Occasion};
use crate::memory::Meter;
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

/// Use at or above this is not measured further.
pub fn disk_ceiling(limit: u64) -> u64 {
    limit.saturating_add(limit.max(MIN_EXCESS))
}

pub struct DiskMeter {
    /// A lasting workspace, a private folder, or both. Each is held open, since a tracer may remove it.
    folders: Vec<(PathBuf, OwnedFd)>,
    /// The operator's writable grants, which have a meter of their own.
    grants: Vec<PathBuf>,
    limit: u64,
    pub used: u64,
    /// Use above this ends the runs: the limit, or a little more than what is already there.
    allowed: u64,
    /// As of the last walk: the room left on every file system, when it was, and how long it took.
    free: u64,
    walked: Instant,
    cost: Duration,
    /// The most room that the workspace's disk has had since it was last found to be filling.
    disk_room: u64,
}

impl DiskMeter {
    /// For a sandbox whose processes cannot be seen.
    pub fn from_outside(folder: PathBuf, limit: u64) -> io::Result<Self> {
        Self::new(vec![folder], &[], limit, None)
    }

    pub fn check_from_outside(&mut self, occasion: Occasion) -> io::Result<Check> {
        self.check(None, occasion)
    }

    pub fn check(&mut self, inside: Option<&Meter>, occasion: Occasion) -> io::Result<Check> {
        // A run may have made room for the upload that follows it.
        let may_have_made_room = occasion == Occasion::RunEnded && self.used > self.limit / 2;
        let shortage = match occasion {
            Occasion::Waking => None,
            _ => self.find_shortage(
                inside,
                occasion == Occasion::FilesChanged || may_have_made_room,
            )?,
        };
        Ok(shortage.unwrap_or_else(|| Check::Within(self.safe_pause())))
    }

    pub fn new(
        folders: Vec<PathBuf>,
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
            grants: grants.to_vec(),
            limit,
            used: 0,
            allowed: 0,
            free: 0,
            walked: Instant::now(),
            cost: Duration::ZERO,
            disk_room: 0,
        };
        meter.find_shortage(inside, true)?;
        Ok(meter)
    }

    /// A walk is slow, so it waits its turn unless the disks have lost more than the sandbox had room for.
    fn find_shortage(
        &mut self,
        inside: Option<&Meter>,
        thorough: bool,
    ) -> io::Result<Option<Check>> {
        let root = inside
            .and_then(|inside| inside.root.as_ref())
            .map(rustix::fs::fstatvfs)
            .transpose()?;
        let disks = self
            .folders
            .iter()
            .map(|(_, open)| rustix::fs::fstatvfs(open))
            .collect::<Result<Vec<_>, _>>()?;
        let free = disks
            .iter()
            .chain(&root)
            .map(|each| each.f_bfree * each.f_frsize)
            .sum::<u64>();
        let least_room = disks.iter().map(|disk| disk.f_bavail * disk.f_frsize).min();
        if self.eats_the_reserve(least_room.unwrap_or(u64::MAX), inside)? {
            return Ok(Some(Check::HostDiskLow));
        }
        let suspect = self.free.saturating_sub(free) >= self.allowed.saturating_sub(self.used);
        let due = self.walked.elapsed() >= (20 * self.cost).max(Duration::from_millis(40));
        if !(suspect
            || due
            || (thorough && (self.cost < Duration::from_millis(5) || self.used > self.limit)))
        {
            return Ok(None);
        }
        let started = Instant::now();
        self.used = root.map_or(0, |root| (root.f_blocks - root.f_bfree) * root.f_frsize)
            + inside.map_or(Ok(0), |inside| inside.as_workload(|| self.unlinked(inside)))?;
        for (folder, _) in &self.folders {
            self.used += tree::size(folder, disk_ceiling(self.limit))?;
        }
        (self.free, self.walked, self.cost) = (free, Instant::now(), started.elapsed());
        let exceeded = self.used > self.allowed
            || (self.used >= disk_ceiling(self.limit)
                && inside.map_or(Ok(false), Meter::has_workloads)?);
        let tolerated = if exceeded {
            self.used + SLACK
        } else {
            self.allowed.min(self.used + SLACK)
        };
        self.allowed = if self.used > self.limit {
            tolerated
        } else {
            self.limit
        };
        Ok(exceeded.then_some(Check::OutOfDisk))
    }

    /// A workload can hide what it writes from the walk, but not from the disk.
    fn eats_the_reserve(&mut self, room: u64, inside: Option<&Meter>) -> io::Result<bool> {
        let filling = room < RESERVE && room + SLACK < self.disk_room;
        self.disk_room = if filling {
            room
        } else {
            self.disk_room.max(room)
        };
        Ok(filling && inside.map_or(Ok(true), Meter::has_workloads)?)
    }

    fn safe_pause(&self) -> Duration {
        Duration::from_millis((self.limit.saturating_sub(self.used) / BYTES_PER_MS).max(10))
            .max(2 * self.cost)
    }

    /// Files that were in the folders, have no name now, and are still open.
    fn unlinked(&self, inside: &Meter) -> io::Result<u64> {
        let devices = self
            .folders
            .iter()
            .map(|(_, open)| Ok(rustix::fs::fstat(open)?.st_dev));
        let devices = devices.collect::<io::Result<Vec<_>>>()?;
        let proc = inside.processes.folder();
        let mut seen = HashSet::new();
        let mut bytes = 0;
        for task in inside.workload_folders()? {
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
