//! The cheap part of each check: free space, the count of bytes written, and whether anything has run.

use std::io;
use std::path::PathBuf;

use super::file_systems::FileSystems;
use super::timeline::{Timeline, Timestamp, file_clock};
use crate::check::CheckReason;
use crate::meter::Meter;
use crate::workloads::Activity;

/// What a run may still write when it is over the limit or in the reserve, so that it can make room.
pub(super) const SLACK: u64 = 1 << 20;

/// Running totals that are cheap to read. Neither can fall.
#[derive(Clone, Copy, Default)]
pub(super) struct GrowthTotals {
    /// What the file systems gained or freed, whoever did it. Space that others free can hide a gain.
    pub changed: u64,
    /// What the sandbox wrote, wherever it wrote.
    pub written: u64,
}

/// The last time that the file systems were outside their reserve, or that shrinking was looked into.
#[derive(Clone, Copy)]
pub(super) struct ReserveMark {
    pub time: Timestamp,
    pub headroom: i64,
    pub written: u64,
}

pub(super) struct GrowthSampler {
    pub file_systems: FileSystems,
    pub timeline: Timeline,
    /// The state of the workloads when the sandbox last came to rest. `None` if it is not known.
    activity_at_rest: Option<Activity>,
    has_had_work: bool,
    pub totals: GrowthTotals,
    /// `totals.written` covers all that the sandbox wrote to the grants.
    pub is_written_complete: bool,
    /// How much fuller the file systems are than at their emptiest.
    pub net_growth: u64,
    /// The least space that any of the file systems has above its reserve.
    pub headroom: i64,
    pub reserve_mark: ReserveMark,
}

impl GrowthSampler {
    pub fn new(grants: &[PathBuf]) -> io::Result<Self> {
        let mut file_systems = FileSystems::holding(grants)?;
        let headroom = file_systems.sample()?.headroom;
        Ok(Self {
            file_systems,
            timeline: Timeline::new(),
            activity_at_rest: None,
            has_had_work: false,
            totals: GrowthTotals::default(),
            is_written_complete: false,
            net_growth: 0,
            headroom,
            reserve_mark: ReserveMark {
                time: file_clock(),
                headroom: headroom.min(0),
                written: 0,
            },
        })
    }

    pub fn sample(&mut self, inside: Option<&Meter>, check_reason: CheckReason) -> io::Result<()> {
        let now = file_clock();
        let sample = self.file_systems.sample()?;
        self.headroom = sample.headroom;
        if self.has_been_idle(inside, check_reason)? {
            self.timeline.note_idle_until(now);
            self.move_reserve_mark();
            return Ok(());
        }
        self.timeline.note_active();
        self.totals.changed = self
            .totals
            .changed
            .saturating_add(sample.gained)
            .saturating_add(sample.freed);
        self.net_growth = self
            .net_growth
            .saturating_add(sample.gained)
            .saturating_sub(sample.freed);
        let written = match inside {
            Some(inside) => inside.workloads.written()?,
            None => None,
        };
        self.is_written_complete = written.is_some() && self.file_systems.counts_writes;
        if let Some(written) = written {
            let bytes = if self.is_written_complete {
                written.to_storage
            } else {
                written.anywhere
            };
            self.totals.written = self.totals.written.max(bytes);
        }
        if self.headroom >= self.reserve_mark.headroom {
            self.move_reserve_mark();
        }
        Ok(())
    }

    /// Whether nothing in the sandbox has run since the last check.
    fn has_been_idle(
        &mut self,
        inside: Option<&Meter>,
        check_reason: CheckReason,
    ) -> io::Result<bool> {
        if check_reason == CheckReason::Timer {
            self.has_had_work = true;
            return Ok(false);
        }
        let activity = match inside {
            Some(inside) => Some(inside.workloads.activity()?),
            None => None,
        };
        let is_unchanged = activity.is_some() && activity == self.activity_at_rest;
        self.activity_at_rest = activity;
        let is_unused = matches!(check_reason, CheckReason::Idle | CheckReason::Resuming);
        self.has_had_work |= !is_unused;
        Ok(is_unused && (is_unchanged || !self.has_had_work))
    }

    pub fn move_reserve_mark(&mut self) {
        let headroom = self.headroom.min(0);
        self.reserve_mark = ReserveMark {
            time: file_clock(),
            headroom,
            written: self.totals.written,
        };
    }

    pub fn is_reserve_shrinking(&self) -> bool {
        self.headroom < self.reserve_mark.headroom - SLACK as i64
    }

    /// A sandbox whose writes cannot be counted is taken to be the cause.
    pub fn is_writing_into_reserve(&self, inside: Option<&Meter>) -> io::Result<bool> {
        if !self.is_reserve_shrinking() {
            return Ok(false);
        }
        let Some(inside) = inside else {
            return Ok(true);
        };
        Ok(self.totals.written > self.reserve_mark.written + SLACK
            || inside.workloads.any_is_undumpable()?
            || inside.workloads.any_ignores_children()?)
    }
}
