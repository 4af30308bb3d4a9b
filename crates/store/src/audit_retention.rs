//! Trims the audit log's oldest entries, and verifies what is left.
//!
//! A trim appends an entry with the number and hash of the last one that it removes. The chain is then checked
//! from there, so entries that are missing without such a record still break it.

use std::time::Duration;

use rusqlite::{Connection, OptionalExtension};
use serde::Deserialize;
use serde_json::json;
use shutfast_api::{Code, Error, HumanDuration, Time};

use crate::audit::{Actor, append};
use crate::audit_chain::{AuditHead, AuditRow, AuditVerdict, ChainCheck, SELECT};
use crate::database::{Flush, Store};
use crate::errors::QueryResult;

const TRIMMED: &str = "audit_trimmed";
/// Entries are removed in batches, so that other writes can go in between.
const MAX_TRIMMED_AT_ONCE: usize = 512;
/// A trim waits until an entry is overdue by a tenth of the retention, or by this, since each adds an entry.
const MAX_DELAY: Duration = Duration::from_secs(3600);

/// What a trim's entry says of the last entry that it removed.
#[derive(Deserialize)]
struct TrimDetails {
    through: i64,
    hash: String,
}

/// Entries that have been verified, and are to be removed.
struct TrimBatch {
    count: usize,
    last: AuditHead,
    last_time: Time,
}

impl Store {
    /// Checks every hash, and that the log still holds the `saved` head.
    pub fn verify_audit(&self, saved: Option<&AuditHead>) -> Result<AuditVerdict, Error> {
        self.read(|reader| {
            let snapshot = reader.unchecked_transaction()?;
            let mut check = ChainCheck::new(start_of_log(&snapshot)?, saved);
            let mut query = snapshot.prepare(&format!("{SELECT} ORDER BY seq"))?;
            for row in query.query_map([], AuditRow::read)? {
                check.add(&row?);
                if check.fault().is_some() {
                    break;
                }
            }
            Ok(check.finish()?)
        })
    }

    /// Removes the entries that are older than `retention`. It fails at a broken part of the chain, and keeps that.
    pub fn trim_audit(&self, retention: HumanDuration) -> Result<(), Error> {
        let cutoff = Time(Time::now().0 - retention.0.as_millis() as i64);
        let delay = HumanDuration(MAX_DELAY.min(retention.0 / 10));
        let oldest = self.read(oldest_entry)?;
        if oldest.is_none_or(|(_, time)| time.plus(delay) >= cutoff) {
            return Ok(());
        }
        while let Some(batch) = self.read(|reader| next_batch(reader, cutoff))? {
            self.write(Flush::AtCheckpoint, |transaction| {
                remove(transaction, &batch, retention)
            })?;
        }
        Ok(())
    }
}

fn oldest_entry(connection: &Connection) -> QueryResult<Option<(i64, Time)>> {
    let mut query =
        connection.prepare_cached("SELECT seq, time FROM audit ORDER BY seq LIMIT 1")?;
    let oldest = query.query_row([], |row| Ok((row.get(0)?, Time(row.get(1)?))));
    Ok(oldest.optional()?)
}

/// The entry that the oldest one must follow, going by the trims that the log records.
pub(crate) fn start_of_log(connection: &Connection) -> QueryResult<AuditHead> {
    let first = oldest_entry(connection)?.map_or(1, |(seq, _)| seq);
    let sql = format!("{SELECT} WHERE event = '{TRIMMED}' ORDER BY seq DESC");
    let mut query = connection.prepare_cached(&sql)?;
    for row in query.query_map([], AuditRow::read)? {
        // A record that cannot be read excuses nothing, so the check reports its entries as removed.
        if let Ok(TrimDetails { through, hash }) = serde_json::from_str(&row?.details)
            && (1..first).contains(&through)
        {
            return Ok(AuditHead { seq: through, hash });
        }
    }
    Ok(AuditHead::of_empty_log())
}

fn next_batch(reader: &Connection, cutoff: Time) -> QueryResult<Option<TrimBatch>> {
    let snapshot = reader.unchecked_transaction()?;
    let mut check = ChainCheck::new(start_of_log(&snapshot)?, None);
    let sql = format!("{SELECT} ORDER BY seq LIMIT {MAX_TRIMMED_AT_ONCE}");
    let mut query = snapshot.prepare_cached(&sql)?;
    let mut count = 0;
    let mut last_time = cutoff;
    let mut has_other_events = false;
    for row in query.query_map([], AuditRow::read)? {
        let row = row?;
        if Time(row.time) >= cutoff {
            break;
        }
        check.add(&row);
        count += 1;
        last_time = Time(row.time);
        has_other_events |= row.event != TRIMMED;
    }
    if let Some(fault) = check.fault() {
        return Err(broken(fault).into());
    }
    // An idle server would otherwise go on replacing one record of a trim with the next.
    let is_worthwhile = has_other_events || count == MAX_TRIMMED_AT_ONCE;
    Ok(is_worthwhile.then(|| TrimBatch {
        count,
        last: check.head().clone(),
        last_time,
    }))
}

fn remove(writer: &Connection, batch: &TrimBatch, retention: HumanDuration) -> QueryResult<()> {
    let details = json!({
        "through": batch.last.seq,
        "hash": batch.last.hash,
        "until": batch.last_time,
        "retention": retention,
    });
    append(writer, TRIMMED, Actor::default(), &details)?;
    let removed = writer.execute("DELETE FROM audit WHERE seq <= ?", [batch.last.seq])?;
    if removed != batch.count {
        return Err(broken("its oldest entries changed while they were checked").into());
    }
    writer.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
    Ok(())
}

fn broken(fault: &str) -> Error {
    Error::new(
        Code::Conflict,
        format!("the audit log is no longer trimmed, because it is broken: {fault}"),
        "find out who changed it, and restore the state folder from a backup or start a new one",
    )
}
