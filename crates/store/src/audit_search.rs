//! Searches the audit log for a person, newest first.

use std::ops::Range;

use rusqlite::{Connection, named_params};
use shutfast_api::{Error, Time};

use crate::audit::{AuditEntry, AuditFilter};
use crate::database::Store;
use crate::errors::QueryResult;
use crate::rows::lossy_text;

/// The events that the index `audit_by_event` leaves out, and its condition.
const COMMON_EVENTS: [&str; 2] = ["run_started", "run_finished"];
const IS_INDEXED: &str = "event NOT IN ('run_started', 'run_finished')";
/// The log has no bound, so it is searched in parts. Other searches and the checkpoints go in between.
const MAX_SEARCHED_AT_ONCE: i64 = 20_000;

#[derive(Clone, Debug, Default)]
pub struct AuditSearch {
    pub tenant: Option<String>,
    pub event: Option<String>,
    /// A token's id, or any text in an entry's details, such as a run's id.
    pub text: Option<String>,
    pub since: Option<Time>,
    pub until: Option<Time>,
    /// Entries whose `seq` is less than this.
    pub before: Option<i64>,
}

/// The `seq` from which entries are no older than `time`. They are appended in the order of their times.
fn first_seq_since(connection: &Connection, time: Time, among: Range<i64>) -> QueryResult<i64> {
    let mut low = among.start;
    let mut high = among.end;
    let mut time_from =
        connection.prepare_cached("SELECT time FROM audit WHERE seq >= ? ORDER BY seq LIMIT 1")?;
    while low < high {
        let middle = low.midpoint(high);
        if time_from.query_row([middle], |row| row.get::<_, i64>(0))? < time.0 {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    Ok(low)
}

/// The numbers of the newest part of the log that is below `before` and within the search's times.
fn next_part(reader: &Connection, search: &AuditSearch, before: i64) -> QueryResult<Range<i64>> {
    let sql = "SELECT ifnull(max(seq) + 1, 0) FROM audit WHERE seq < ?";
    let mut seqs = 0..reader.query_row(sql, [before], |row| row.get(0))?;
    if let Some(since) = search.since {
        seqs.start = first_seq_since(reader, since, seqs.clone())?;
    }
    if let Some(until) = search.until {
        seqs.end = first_seq_since(reader, until, seqs.clone())?;
    }
    seqs.start = seqs
        .start
        .max(seqs.end.saturating_sub(MAX_SEARCHED_AT_ONCE));
    Ok(seqs)
}

/// The newest `limit` of the entries in `seqs` that match.
fn matching_seqs(
    reader: &Connection,
    search: &AuditSearch,
    seqs: Range<i64>,
    limit: u32,
) -> QueryResult<Vec<i64>> {
    let event = match search.event.as_deref() {
        None => ":event IS NULL".into(),
        Some(event) if COMMON_EVENTS.contains(&event) => "event = :event".into(),
        Some(_) => format!("event = :event AND {IS_INDEXED}"),
    };
    let mut query = reader.prepare_cached(&format!(
        "SELECT seq FROM audit WHERE seq >= :first AND seq < :end AND {event} \
         AND (:tenant IS NULL OR tenant = :tenant) \
         AND (:text IS NULL OR token = :text OR instr(details, :text)) ORDER BY seq DESC LIMIT :limit"
    ))?;
    let values = named_params! {
        ":first": seqs.start, ":end": seqs.end, ":event": search.event, ":tenant": search.tenant,
        ":text": search.text, ":limit": limit,
    };
    let matches = query.query_map(values, |row| row.get(0))?;
    Ok(matches.collect::<Result<_, _>>()?)
}

impl Store {
    /// Up to `limit` of the entries that match, newest first.
    pub fn search_audit(&self, search: &AuditSearch, limit: u32) -> Result<Vec<AuditEntry>, Error> {
        let mut before = search.before.unwrap_or(i64::MAX);
        let mut found = Vec::new();
        while found.len() < limit as usize {
            let part = self.read(|reader| next_part(reader, search, before))?;
            if part.is_empty() {
                break;
            }
            before = part.start;
            let wanted = limit - found.len() as u32;
            found.extend(self.search(|reader| matching_seqs(reader, search, part, wanted))?);
        }
        let mut entries = Vec::new();
        for seq in found {
            let only_that_one = AuditFilter {
                after: seq + 1,
                limit: 1,
                ..AuditFilter::default()
            };
            entries.extend(self.audit_backwards(&only_that_one)?);
        }
        Ok(entries)
    }

    /// The events that can be found in the log, in alphabetical order.
    pub fn audit_events(&self) -> Result<Vec<String>, Error> {
        let sql = format!("SELECT DISTINCT event FROM audit WHERE {IS_INDEXED}");
        let mut events: Vec<String> = COMMON_EVENTS.map(String::from).into();
        self.search(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            for event in query.query_map([], |row| lossy_text(row, 0))? {
                events.extend(event?);
            }
            Ok(())
        })?;
        events.sort();
        Ok(events)
    }
}
