//! Appends to the audit log, and lists it.

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use shutfast_api::{Error, Time};
use utoipa::ToSchema;

use crate::audit_chain::{AuditHead, AuditRow, SELECT};
use crate::database::{Flush, Store};
use crate::errors::QueryResult;
use crate::rows::{Table, bad_value, lossy_text};

/// Who did something. Both are absent for the operator, and for a caller without a valid token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Actor<'a> {
    pub tenant: Option<&'a str>,
    /// The token's id, never the token.
    pub token: Option<&'a str>,
}

impl<'a> Actor<'a> {
    /// The server or its operator, acting on something of this tenant's.
    pub fn server_for(tenant: &'a str) -> Self {
        Self {
            tenant: Some(tenant),
            token: None,
        }
    }
}

/// An entry that is to be appended together with a change.
pub struct AuditEvent<'a> {
    pub name: &'static str,
    pub actor: Actor<'a>,
    pub details: Value,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct AuditEntry {
    pub seq: i64,
    pub time: Time,
    pub event: String,
    pub tenant: Option<String>,
    /// The id of the token that was used.
    pub token: Option<String>,
    #[schema(value_type = Object)]
    pub details: Value,
    pub hash: String,
}

#[derive(Clone, Debug, Default)]
pub struct AuditFilter {
    /// The list starts next to the entry with this `seq`, and leaves that one out.
    pub after: i64,
    /// How many entries to list at most.
    pub limit: u32,
    pub tenant: Option<String>,
    pub event: Option<String>,
}

impl AuditRow {
    fn check_readable(row: &Row) -> rusqlite::Result<()> {
        for text_column in 2..=6 {
            row.get_ref(text_column)?.as_str_or_null()?;
        }
        let details = row.get_ref("details")?.as_str()?;
        serde_json::from_str::<IgnoredAny>(details).map_err(bad_value)?;
        Ok(())
    }

    fn into_entry(self) -> AuditEntry {
        AuditEntry {
            seq: self.seq,
            time: Time(self.time),
            event: self.event,
            tenant: self.tenant,
            token: self.token,
            details: serde_json::from_str(&self.details).unwrap_or(Value::String(self.details)),
            hash: self.hash,
        }
    }
}

fn head(connection: &Connection) -> QueryResult<AuditHead> {
    let mut query =
        connection.prepare_cached("SELECT seq, hash FROM audit ORDER BY seq DESC LIMIT 1")?;
    let last = query.query_row([], |row| {
        Ok(AuditHead {
            seq: row.get(0)?,
            hash: lossy_text(row, 1)?.unwrap_or_default(),
        })
    });
    Ok(last.optional()?.unwrap_or_else(AuditHead::of_empty_log))
}

pub(crate) fn append(
    connection: &Connection,
    event: &str,
    actor: Actor,
    details: &Value,
) -> QueryResult<()> {
    let previous = head(connection)?;
    let mut row = AuditRow {
        seq: previous.seq + 1,
        time: Time::now().0,
        event: event.into(),
        tenant: actor.tenant.map(Into::into),
        token: actor.token.map(Into::into),
        details: details.to_string(),
        hash: String::new(),
    };
    row.hash = row.hash_after(&previous.hash);
    let values = params![
        row.seq,
        row.time,
        row.event,
        row.tenant,
        row.token,
        row.details,
        row.hash
    ];
    // Unlike `execute`, `insert` fails if a trigger swallows the row.
    connection
        .prepare_cached("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?, ?)")?
        .insert(values)?;
    Ok(())
}

impl Store {
    /// Appends an entry that goes with no other change.
    pub fn record(&self, event: &str, actor: Actor, details: &Value) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            append(transaction, event, actor, details)
        })
    }

    /// Appends an entry and rolls it back.
    pub fn check_writable(&self) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction.execute_batch("SAVEPOINT trial")?;
            append(transaction, "trial", Actor::default(), &Value::Null)?;
            transaction.execute_batch("ROLLBACK TO trial")?;
            Ok(())
        })
    }

    /// Whether a server has ever started on this store.
    pub fn has_served(&self) -> Result<bool, Error> {
        // Only a server trims the log, and it may have trimmed its own start.
        let sql = "SELECT 1 FROM audit WHERE event IN ('server_started', 'audit_trimmed')";
        self.read(|reader| Ok(reader.prepare(sql)?.exists([])?))
    }

    pub fn audit_head(&self) -> Result<AuditHead, Error> {
        self.read(head)
    }

    /// The entries that are newer than `filter.after`, oldest first.
    pub fn audit(&self, filter: &AuditFilter) -> Result<Vec<AuditEntry>, Error> {
        self.entries(filter, ">", "ASC")
    }

    /// The entries that are older than `filter.after`, newest first.
    pub fn audit_backwards(&self, filter: &AuditFilter) -> Result<Vec<AuditEntry>, Error> {
        self.entries(filter, "<", "DESC")
    }

    fn entries(
        &self,
        filter: &AuditFilter,
        comparison: &str,
        order: &str,
    ) -> Result<Vec<AuditEntry>, Error> {
        let sql = format!(
            "{SELECT} WHERE seq {comparison} ?1 AND (?2 IS NULL OR tenant = ?2) \
             AND (?3 IS NULL OR event = ?3) ORDER BY seq {order} LIMIT ?4"
        );
        let values = params![filter.after, filter.tenant, filter.event, filter.limit];
        self.read(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            let mut rows = query.query(values)?;
            let mut entries = Vec::new();
            while let Some(row) = rows.next()? {
                // A damaged entry is still shown, since leaving it out would hide part of the record.
                entries.push(AuditRow::read(row)?.into_entry());
                if let Err(cause) = AuditRow::check_readable(row) {
                    self.decoder.report(Table::Audit, row, cause)?;
                }
            }
            Ok(entries)
        })
    }
}
