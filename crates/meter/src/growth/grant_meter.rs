//! Decides when to scan the grants, and holds the result against the limit.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use shutfast_launcher::ResolvedGrants;
use shutfast_policy::Policy;

use super::ledger::Ledger;
use super::sampler::{GrowthSampler, GrowthTotals, SLACK};
use super::scan::{Scan, ScanInputs};
use super::timeline::file_clock;
use crate::check::{CheckReason, LimitStatus};
use crate::meter::Meter;
use crate::open_files::{self, hidden_is_empty};

/// About what a few cores can write to the page cache.
const BYTES_PER_MS: u64 = 4 << 20;
/// How long a scan may keep the caller from its deadlines.
const SLICE: Duration = Duration::from_millis(10);
const MIN_PAUSE: Duration = Duration::from_millis(2);

/// The other places that count toward the disk limit.
#[derive(Clone, Copy, Default)]
pub struct PrivateUse {
    pub bytes: u64,
    /// They are host folders with a meter of their own, and may share a file system with a grant.
    pub is_on_host: bool,
}

struct ScanInProgress {
    scan: Scan,
    /// A deleted file may be held where its size cannot be read: in a mapping, or by an undumpable process.
    met_unreadable_file: bool,
    is_written_complete: bool,
    is_for_reserve: bool,
    /// The limit was found to be passed before the scan was complete.
    has_reported: bool,
    cost: Duration,
}

/// Measures what a sandbox has added to its writable grants.
pub struct GrantMeter {
    paths: Vec<PathBuf>,
    handles: Vec<OwnedFd>,
    /// The device number of an overlay whose upper layer is one of `paths`.
    overlay: Option<u64>,
    sampler: GrowthSampler,
    limit: u64,
    /// The limit is one total with the sandbox's private places, and not an allowance of the grants' own.
    is_limit_shared: bool,
    /// Use above this ends the runs: the limit, or a little more than what is already there.
    allowed: u64,
    /// The result of the last complete scan.
    ledger: Ledger,
    scan: Option<ScanInProgress>,
    totals_at_scan: GrowthTotals,
    /// A running workload can dodge a scan by moving folders, so this is kept from the last one after a process ended.
    written_at_final_scan: u64,
    scan_ended: Instant,
    scan_cost: Duration,
}

impl GrantMeter {
    /// Whether a sandbox with this policy has a meter.
    pub fn is_needed(policy: &Policy, granted: &ResolvedGrants) -> bool {
        granted.need_disk_meter(policy)
    }

    pub fn new(policy: &Policy, granted: &ResolvedGrants) -> io::Result<Option<Self>> {
        if !Self::is_needed(policy, granted) {
            return Ok(None);
        }
        let mut paths = granted.writable.clone();
        paths.sort();
        paths.dedup_by(|inner, outer| inner.starts_with(outer));
        let open = |path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let handles = paths.iter().map(open).collect::<Result<_, _>>()?;
        let sampler = GrowthSampler::new(&paths)?;
        let limit = policy.limits.disk_in_grants().0;
        Ok(Some(Self {
            paths,
            handles,
            overlay: None,
            sampler,
            limit,
            is_limit_shared: policy.limits.is_disk_set,
            allowed: limit,
            ledger: Ledger::default(),
            scan: None,
            totals_at_scan: GrowthTotals::default(),
            written_at_final_scan: 0,
            scan_ended: Instant::now(),
            scan_cost: Duration::ZERO,
        }))
    }

    /// Also counts the deleted files that are still open on the overlay with this device number.
    pub fn with_overlay(self, overlay: Option<u64>) -> Self {
        Self { overlay, ..self }
    }

    /// The part of `limits.disk` that the grants took when last measured. `None` if they have their own.
    pub fn shared_use(&self) -> Option<u64> {
        self.is_limit_shared.then_some(self.ledger.added)
    }

    /// `inside` is `None` for a sandbox whose processes cannot be seen.
    pub fn check(
        &mut self,
        inside: Option<&Meter>,
        check_reason: CheckReason,
        private: PrivateUse,
    ) -> io::Result<LimitStatus> {
        self.sampler.sample(inside, check_reason)?;
        let shortage = match check_reason {
            CheckReason::Resuming => None,
            _ if self.sampler.is_writing_into_reserve(inside)? => Some(LimitStatus::HostDiskLow),
            CheckReason::Timer | CheckReason::Idle => self.check_periodically(inside, private)?,
            CheckReason::RunEnded | CheckReason::FilesChanged => {
                self.check_after_process(inside, private)?
            }
        };
        if shortage == Some(LimitStatus::HostDiskLow) {
            self.sampler.move_reserve_mark();
        }
        Ok(shortage.unwrap_or_else(|| LimitStatus::Within(self.safe_pause(private))))
    }

    /// What the grants may hold of the sandbox's.
    fn room(&self, private: PrivateUse) -> u64 {
        self.allowed.saturating_sub(self.private_share(private))
    }

    fn private_share(&self, private: PrivateUse) -> u64 {
        if self.is_limit_shared {
            private.bytes
        } else {
            0
        }
    }

    /// The most that the sandbox can have added, as far as the cheap totals tell.
    fn upper_bound(&self) -> u64 {
        let changed = self.sampler.totals.changed - self.totals_at_scan.changed;
        let written = self.sampler.totals.written - self.totals_at_scan.written;
        self.ledger.added.saturating_add(changed.max(written))
    }

    fn needs_scan(&self, private: PrivateUse) -> bool {
        self.upper_bound() > self.room(private) || self.sampler.is_reserve_shrinking()
    }

    fn check_periodically(
        &mut self,
        inside: Option<&Meter>,
        private: PrivateUse,
    ) -> io::Result<Option<LimitStatus>> {
        // Another program that fills the file system must not keep this one scanning all the time.
        let is_writing = self.sampler.totals.written > self.totals_at_scan.written + SLACK;
        let rest = self.scan_cost * if is_writing { 1 } else { 8 };
        let is_due = self.scan_ended.elapsed() >= rest || self.sampler.is_reserve_shrinking();
        if self.scan.is_none() && is_due && self.needs_scan(private) {
            self.start_scan(inside, private)?;
        }
        if self.open_files_overtake_scan(inside, private)? {
            return Ok(Some(self.limit_reached()));
        }
        self.advance_scan(Some(Instant::now() + SLICE), private)
    }

    /// A walk sees each file once. Through a long one, the files that are being written are looked at again.
    fn open_files_overtake_scan(
        &mut self,
        inside: Option<&Meter>,
        private: PrivateUse,
    ) -> io::Result<bool> {
        let is_waiting = self
            .scan
            .as_ref()
            .is_some_and(|progress| !progress.has_reported);
        let has_written = self.sampler.totals.written > self.totals_at_scan.written + SLACK;
        let Some(inside) = inside.filter(|_| is_waiting && has_written) else {
            return Ok(false);
        };
        let mut open = Ledger::default();
        inside
            .workloads
            .as_their_user(|| self.record_open_files(inside, private, &mut open))?;
        let is_over_limit = open.added > self.room(private);
        if let Some(progress) = &mut self.scan {
            progress.has_reported = is_over_limit;
        }
        Ok(is_over_limit)
    }

    fn limit_reached(&self) -> LimitStatus {
        if self.is_limit_shared {
            LimitStatus::OutOfDisk
        } else {
            LimitStatus::OutOfGrantAllowance
        }
    }

    fn check_after_process(
        &mut self,
        inside: Option<&Meter>,
        private: PrivateUse,
    ) -> io::Result<Option<LimitStatus>> {
        let earlier = self.advance_scan(None, private)?;
        let wrote_much =
            self.sampler.totals.written - self.written_at_final_scan > self.room(private);
        // The process may have made room for the upload that follows it.
        let is_worth_refreshing =
            self.ledger.added > self.limit / 2 || (self.ledger.added > 0 && self.scan_cost < SLICE);
        if !(self.needs_scan(private) || wrote_much || is_worth_refreshing) {
            return Ok(earlier);
        }
        self.written_at_final_scan = self.sampler.totals.written;
        self.start_scan(inside, private)?;
        let latest = self.advance_scan(None, private)?;
        Ok(earlier.or(latest))
    }

    fn start_scan(&mut self, inside: Option<&Meter>, private: PrivateUse) -> io::Result<()> {
        let started = Instant::now();
        let mut ledger = Ledger::new(self.sampler.reserve_mark.time);
        let mut met_mapped_file = false;
        let mut met_undumpable = false;
        let mut is_written_complete = self.sampler.is_written_complete;
        if let Some(inside) = inside {
            met_mapped_file = inside
                .workloads
                .as_their_user(|| self.record_open_files(inside, private, &mut ledger))?;
            met_undumpable = inside.workloads.any_is_undumpable()?;
            is_written_complete &= !met_undumpable && !inside.workloads.any_ignores_children()?;
        }
        self.totals_at_scan = self.sampler.totals;
        self.scan = Some(ScanInProgress {
            scan: Scan::new(ledger),
            met_unreadable_file: met_mapped_file || met_undumpable,
            is_written_complete,
            is_for_reserve: self.sampler.is_reserve_shrinking(),
            has_reported: false,
            cost: started.elapsed(),
        });
        Ok(())
    }

    /// This finds deleted files, which no walk does, and finds a busy writer before a long walk would.
    /// Returns whether a deleted file is mapped but not open.
    fn record_open_files(
        &self,
        inside: &Meter,
        private: PrivateUse,
        ledger: &mut Ledger,
    ) -> io::Result<bool> {
        let proc = inside.workloads.proc();
        let devices = self.sampler.file_systems.devices();
        let mut mapped = Vec::new();
        for task in inside.workloads.folders()? {
            for file in hidden_is_empty(open_files::open_in(proc, &task))? {
                let (device, _) = open_files::file_id(&file.status);
                let is_granted = file.kind().is_file()
                    && devices.contains(&device)
                    && (file.status.stx_nlink == 0 || file.is_open_for_writing(proc))
                    && (!private.is_on_host || file.is_beneath(proc, &self.paths));
                // While it has a name, the scan finds it in the upper layer.
                let is_deleted_on_overlay =
                    Some(device) == self.overlay && file.status.stx_nlink == 0;
                if is_granted || is_deleted_on_overlay {
                    ledger.record(&file.status, &self.ledger, &self.sampler.timeline);
                }
            }
            mapped.extend(hidden_is_empty(open_files::nameless_mappings(proc, &task))?);
        }
        let is_measured = |device| devices.contains(&device) || Some(device) == self.overlay;
        Ok(mapped
            .iter()
            .any(|mapping| is_measured(mapping.file.0) && !ledger.has(mapping.file)))
    }

    fn advance_scan(
        &mut self,
        deadline: Option<Instant>,
        private: PrivateUse,
    ) -> io::Result<Option<LimitStatus>> {
        let Some(mut progress) = self.scan.take() else {
            return Ok(None);
        };
        let started = Instant::now();
        let inputs = ScanInputs {
            grants: &self.handles,
            previous: &self.ledger,
            timeline: &self.sampler.timeline,
        };
        let is_complete = progress.scan.advance(&inputs, deadline)?;
        progress.cost += started.elapsed();
        if is_complete {
            self.estimate_unseen(&mut progress, private);
        }
        let ledger = &progress.scan.ledger;
        let is_over_limit = ledger.added > self.room(private);
        let shortage = if progress.has_reported {
            None
        } else if is_over_limit {
            Some(self.limit_reached())
        } else {
            (progress.is_for_reserve && ledger.added_recently > SLACK)
                .then_some(LimitStatus::HostDiskLow)
        };
        progress.has_reported |= shortage.is_some();
        if is_complete {
            self.finish_scan(progress, private);
        } else {
            self.scan = Some(progress);
        }
        Ok(shortage)
    }

    /// A scan cannot tell how much an older file grew before it was first seen, nor what an unreadable folder holds.
    /// That is at most what the file systems gained, and at most what the sandbox wrote.
    fn estimate_unseen(&self, progress: &mut ScanInProgress, private: PrivateUse) {
        let elsewhere = if private.is_on_host { private.bytes } else { 0 };
        let by_growth = self.sampler.net_growth.saturating_sub(elsewhere);
        let written = self.sampler.totals.written.saturating_sub(elsewhere);
        let by_both = if progress.is_written_complete {
            by_growth.min(written)
        } else {
            by_growth
        };
        let ledger = &mut progress.scan.ledger;
        ledger.attribute(by_both.saturating_sub(ledger.added));
        // Empty files take no writes, so only the growth bounds an unreadable folder.
        if progress.scan.met_unreadable_folder {
            ledger.count(by_growth.saturating_sub(ledger.added), file_clock());
        } else if progress.met_unreadable_file {
            ledger.count(by_both.saturating_sub(ledger.added), file_clock());
        }
    }

    fn finish_scan(&mut self, progress: ScanInProgress, private: PrivateUse) {
        self.ledger = progress.scan.ledger;
        self.scan_cost = progress.cost;
        self.scan_ended = Instant::now();
        let used = self.ledger.added + self.private_share(private);
        self.allowed = if used <= self.limit {
            self.limit
        } else if used > self.allowed {
            used + SLACK
        } else {
            self.allowed.min(used + SLACK)
        };
        if progress.is_for_reserve {
            // The mark keeps its time, so that a slow writer's files add up from one scan to the next.
            self.sampler.reserve_mark.headroom = self.sampler.headroom.min(0);
        }
    }

    fn safe_pause(&self, private: PrivateUse) -> Duration {
        if self.scan.is_some() {
            return Duration::ZERO;
        }
        let under_limit = self.room(private).saturating_sub(self.upper_bound());
        let above_reserve = self.sampler.headroom.max(0) as u64;
        Duration::from_millis(under_limit.min(above_reserve) / BYTES_PER_MS).max(MIN_PAUSE)
    }
}
