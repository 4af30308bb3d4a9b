//! Counts the kept runs by time and outcome, for charts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use serde::Serialize;
use shutfast_api::{Error, Time};
use utoipa::ToSchema;

use crate::database::Store;
use crate::run_search::OutcomeFilter;

/// Every run matches exactly one of these.
pub const OUTCOME_GROUPS: [OutcomeFilter; 7] = [
    OutcomeFilter::Succeeded,
    OutcomeFilter::Failed,
    OutcomeFilter::Limit,
    OutcomeFilter::Cancelled,
    OutcomeFilter::Denied,
    OutcomeFilter::Error,
    OutcomeFilter::Running,
];

#[derive(Serialize, ToSchema)]
pub struct RunStatistics {
    pub total: RunInterval,
    /// Oldest first.
    pub intervals: Vec<RunInterval>,
}

/// The runs that started in a span of time.
#[derive(Serialize, ToSchema)]
pub struct RunInterval {
    pub since: Time,
    pub until: Time,
    pub runs: u32,
    #[schema(value_type = BTreeMap<String, u32>)]
    pub outcomes: BTreeMap<OutcomeFilter, u32>,
    /// The most runs that were in progress at once, whenever they started.
    pub peak_in_progress: u32,
    /// Of the time from a run's start to its result. Null if no run gave one.
    pub median_ms: Option<i64>,
    pub p95_ms: Option<i64>,
}

#[derive(Clone, Default)]
struct IntervalTally {
    by_group: [u32; OUTCOME_GROUPS.len()],
    peak: u32,
    durations: Vec<i64>,
}

impl IntervalTally {
    fn add(&mut self, other: &Self) {
        for (sum, count) in self.by_group.iter_mut().zip(other.by_group) {
            *sum += count;
        }
        self.peak = self.peak.max(other.peak);
        self.durations.extend(&other.durations);
    }

    fn percentile(&mut self, percent: usize) -> Option<i64> {
        let index = (self.durations.len() * percent)
            .div_ceil(100)
            .checked_sub(1)?;
        Some(*self.durations.select_nth_unstable(index).1)
    }

    fn finish(mut self, since: i64, until: i64) -> RunInterval {
        RunInterval {
            since: Time(since),
            until: Time(until),
            runs: self.by_group.iter().sum(),
            outcomes: OUTCOME_GROUPS.into_iter().zip(self.by_group).collect(),
            peak_in_progress: self.peak,
            median_ms: self.percentile(50),
            p95_ms: self.percentile(95),
        }
    }
}

/// Takes runs in the order of their starts.
struct RunSweep {
    since: i64,
    interval_ms: i64,
    /// The intervals that have begun.
    tallies: Vec<IntervalTally>,
    /// When each run that is in progress will end.
    ends: BinaryHeap<Reverse<i64>>,
}

impl RunSweep {
    fn in_progress_at(&mut self, time: i64) -> u32 {
        while self.ends.peek().is_some_and(|end| end.0 <= time) {
            self.ends.pop();
        }
        self.ends.len() as u32
    }

    /// Begins each interval that starts by `time`, with the runs that are still in progress then.
    fn advance_to(&mut self, time: i64) {
        loop {
            let start = self.since + self.tallies.len() as i64 * self.interval_ms;
            if start > time {
                return;
            }
            let peak = self.in_progress_at(start);
            self.tallies.push(IntervalTally {
                peak,
                ..IntervalTally::default()
            });
        }
    }

    fn count(&mut self, started: i64, ended: Option<i64>, group: usize, has_result: bool) {
        self.advance_to(started);
        let in_progress = self.in_progress_at(started) + 1;
        self.ends.push(Reverse(ended.unwrap_or(i64::MAX)));
        // A run from before the first interval adds only to the load.
        let Some(tally) = self.tallies.last_mut() else {
            return;
        };
        tally.peak = tally.peak.max(in_progress);
        tally.by_group[group] += 1;
        if has_result && let Some(ended) = ended {
            tally.durations.push(ended.saturating_sub(started).max(0));
        }
    }
}

impl Store {
    /// Counts the runs of one tenant, or of all, in `count` intervals of which the last holds the present.
    pub fn run_statistics(
        &self,
        tenant: Option<&str>,
        interval_ms: i64,
        count: i64,
    ) -> Result<RunStatistics, Error> {
        let until = (Time::now().0 / interval_ms + 1) * interval_ms;
        let since = until - count * interval_ms;
        let cases: String = OUTCOME_GROUPS
            .iter()
            .enumerate()
            .map(|(index, group)| format!("WHEN {} THEN {index} ", group.condition()))
            .collect();
        let sql = format!(
            "SELECT started, ended, CASE {cases} END, exit_code IS NOT NULL \
             FROM runs INDEXED BY runs_by_start WHERE started < ?2 AND (ended IS NULL OR ended >= ?1) \
             AND (?3 IS NULL OR tenant = ?3) ORDER BY started"
        );
        let mut sweep = RunSweep {
            since,
            interval_ms,
            tallies: Vec::new(),
            ends: BinaryHeap::new(),
        };
        self.search(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            let mut rows = query.query((since, until, tenant))?;
            while let Some(row) = rows.next()? {
                // Only a damaged row is in no group.
                if let Some(group) = row.get::<_, Option<u8>>(2)? {
                    sweep.count(row.get(0)?, row.get(1)?, group.into(), row.get(3)?);
                }
            }
            Ok(())
        })?;
        sweep.advance_to(until - 1);
        let mut total = IntervalTally::default();
        let mut intervals = Vec::new();
        for tally in sweep.tallies {
            total.add(&tally);
            let start = since + intervals.len() as i64 * interval_ms;
            intervals.push(tally.finish(start, start + interval_ms));
        }
        Ok(RunStatistics {
            total: total.finish(since, until),
            intervals,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_adds_to_the_load_of_every_interval_that_it_spans() {
        let mut sweep = RunSweep {
            since: 100,
            interval_ms: 10,
            tallies: Vec::new(),
            ends: BinaryHeap::new(),
        };
        for (started, ended) in [(50, 125), (101, 103), (102, 104), (105, 106)] {
            sweep.count(started, Some(ended), 0, true);
        }
        sweep.advance_to(139);
        let peaks: Vec<_> = sweep.tallies.iter().map(|tally| tally.peak).collect();
        assert_eq!(peaks, [3, 1, 1, 0]);
        let first = sweep.tallies.remove(0).finish(100, 110);
        assert_eq!((first.runs, first.median_ms), (3, Some(2)));
    }
}
