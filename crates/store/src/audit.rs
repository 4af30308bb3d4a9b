//! The audit log. Each entry's hash covers the one before it, so no entry can be changed or removed
//! without changing every later hash.

use std::fmt;
use std::str::FromStr;

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use shutfast_api::{Error, Time};
use utoipa::ToSchema;

use crate::rows::{Table, lossy_text};
use crate::{Flush, Store, damaged, digest};

/// Who did something. Both are absent for the operator, and for a caller without a valid token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Actor<'a> {
    pub tenant: Option<&'a str>,
    /// The token's id, never the token.
    pub token: Option<&'a str>,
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
    pub after: i64,
    pub most: u32,
    pub tenant: Option<String>,
    pub event: Option<String>,
}

/// The last entry at some moment. Kept elsewhere, it shows whether the log was later cut or rewritten.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Head {
    seq: i64,
    hash: String,
}

pub enum Verified {
    Intact(Head),
    Broken(String),
}

/// An entry as it is stored and hashed.
struct Stored {
    seq: i64,
    time: i64,
    event: String,
    tenant: Option<String>,
    token: Option<String>,
    details: String,
}

const COLUMNS: &str = "seq, time, event, tenant, token, details, hash, seq AS row";

impl Stored {
    /// Damaged text is read as well as it can be. It then no longer matches its hash.
    fn read(row: &Row) -> rusqlite::Result<(Self, String)> {
        let entry = Self {
            seq: row.get(0)?,
            time: row.get(1)?,
            event: lossy_text(row, 2)?.unwrap_or_default(),
            tenant: lossy_text(row, 3)?,
            token: lossy_text(row, 4)?,
            details: lossy_text(row, 5)?.unwrap_or_default(),
        };
        Ok((entry, lossy_text(row, 6)?.unwrap_or_default()))
    }

    fn check_readable(row: &Row) -> rusqlite::Result<()> {
        for text_column in 2..=6 {
            row.get_ref(text_column)?.as_str_or_null()?;
        }
        serde_json::from_str::<IgnoredAny>(row.get_ref("details")?.as_str()?).map_err(damaged)?;
        Ok(())
    }

    fn hash_after(&self, previous: &str) -> String {
        digest(
            json!([
                previous,
                self.seq,
                self.time,
                self.event,
                self.tenant,
                self.token,
                self.details
            ])
            .to_string(),
        )
    }
}

pub(crate) fn head(connection: &Connection) -> rusqlite::Result<Head> {
    let mut last =
        connection.prepare_cached("SELECT seq, hash FROM audit ORDER BY seq DESC LIMIT 1")?;
    let last = last.query_row([], |row| {
        Ok(Head {
            seq: row.get(0)?,
            hash: lossy_text(row, 1)?.unwrap_or_default(),
        })
    });
    Ok(last.optional()?.unwrap_or_else(Head::of_empty_log))
}

pub(crate) fn append(
    connection: &Connection,
    event: &str,
    actor: Actor,
    details: &Value,
) -> rusqlite::Result<()> {
    let previous = head(connection)?;
    let entry = Stored {
        seq: previous.seq + 1,
        time: Time::now().0,
        event: event.into(),
        tenant: actor.tenant.map(Into::into),
        token: actor.token.map(Into::into),
        details: details.to_string(),
    };
    let Stored {
        seq,
        time,
        event,
        tenant,
        token,
        details,
    } = &entry;
    let mut insert = connection.prepare_cached("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?, ?)")?;
    // A trigger could swallow the row without an error.
    insert
        .insert(params![
            seq,
            time,
            event,
            tenant,
            token,
            details,
            entry.hash_after(&previous.hash)
        ])
        .map(drop)
}

impl Store {
    pub fn record(&self, event: &str, actor: Actor, details: &Value) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            append(transaction, event, actor, details)
        })
    }

    pub fn audit_head(&self) -> Result<Head, Error> {
        self.read(head)
    }

    /// Oldest first.
    pub fn audit(&self, filter: &AuditFilter) -> Result<Vec<AuditEntry>, Error> {
        self.entries(filter, ">", "ASC")
    }

    /// Newest first, so `after` is an entry that these are older than.
    pub fn audit_backwards(&self, filter: &AuditFilter) -> Result<Vec<AuditEntry>, Error> {
        self.entries(filter, "<", "DESC")
    }

    fn entries(
        &self,
        filter: &AuditFilter,
        beyond: &str,
        order: &str,
    ) -> Result<Vec<AuditEntry>, Error> {
        let query = format!(
            "SELECT {COLUMNS} FROM audit WHERE seq {beyond} ?1 AND (?2 IS NULL OR tenant = ?2) \
             AND (?3 IS NULL OR event = ?3) ORDER BY seq {order} LIMIT ?4"
        );
        let entry = |row: &Row| {
            let (
                Stored {
                    seq,
                    time,
                    event,
                    tenant,
                    token,
                    details,
                },
                hash,
            ) = Stored::read(row)?;
            // A damaged entry is still shown, since leaving it out would hide part of the record.
            if let Err(cause) = Stored::check_readable(row) {
                self.report_row(Table::Audit, row, cause)?;
            }
            let details = serde_json::from_str(&details).unwrap_or(Value::String(details));
            Ok(AuditEntry {
                seq,
                time: Time(time),
                event,
                tenant,
                token,
                details,
                hash,
            })
        };
        let AuditFilter {
            after,
            most,
            tenant,
            event,
        } = filter;
        self.read(|reader| {
            reader
                .prepare_cached(&query)?
                .query_map(params![after, tenant, event, most], entry)?
                .collect()
        })
    }

    pub fn verify_audit(&self, saved: Option<&Head>) -> Result<Verified, Error> {
        self.read(|reader| {
            let mut query = reader.prepare(&format!("SELECT {COLUMNS} FROM audit ORDER BY seq"))?;
            let mut head = Head::of_empty_log();
            for row in query.query_map([], Stored::read)? {
                let (entry, hash) = row?;
                let seq = head.seq + 1;
                if entry.seq != seq {
                    return Ok(Verified::Broken(format!("entry {seq} was removed")));
                }
                if entry.hash_after(&head.hash) != hash {
                    return Ok(Verified::Broken(format!("entry {seq} was changed")));
                }
                head = Head { seq, hash };
                if saved.is_some_and(|saved| saved.seq == seq && *saved != head) {
                    return Ok(Verified::Broken(format!(
                        "entry {seq} is not the saved head: the log was rewritten"
                    )));
                }
            }
            Ok(match saved.filter(|saved| saved.seq > head.seq) {
                Some(saved) => Verified::Broken(format!(
                    "the log was cut: it ends at entry {}, and the saved head is {}",
                    head.seq, saved.seq
                )),
                None => Verified::Intact(head),
            })
        })
    }
}

impl Head {
    fn of_empty_log() -> Self {
        Self {
            seq: 0,
            hash: "0".repeat(64),
        }
    }

    pub fn entries(&self) -> i64 {
        self.seq
    }
}

impl fmt::Display for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.seq, self.hash)
    }
}

impl FromStr for Head {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (seq, hash) = text.trim().split_once(':')?;
            let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
            let seq = seq.parse().into_iter().find(|seq| *seq >= 0 && is_hash)?;
            Some(Self {
                seq,
                hash: hash.to_ascii_lowercase(),
            })
        };
        parse().ok_or("give NUMBER:HASH, as `shutfast audit head` prints it")
    }
}
