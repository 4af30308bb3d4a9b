//! Decodes rows so that one which cannot be read fails alone, and is logged once.
//!
//! A query that is decoded here selects its key first, and also `rowid AS row`.

use std::collections::BTreeMap;
use std::fmt::Display;

use parking_lot::Mutex;
use rusqlite::types::ValueRef;
use rusqlite::{Row, Rows};
use serde::de::DeserializeOwned;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Time};

use crate::errors::QueryResult;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Table {
    Approvals,
    Audit,
    History,
    Runs,
    Sandboxes,
    Snapshots,
    TemplateBuilds,
    TemplateLogs,
    Tokens,
}

impl Table {
    fn name(self) -> &'static str {
        match self {
            Self::Approvals => "approvals",
            Self::Audit => "audit",
            Self::History => "history",
            Self::Runs => "runs",
            Self::Sandboxes => "sandboxes",
            Self::Snapshots => "snapshots",
            Self::TemplateBuilds => "template_builds",
            Self::TemplateLogs => "template_logs",
            Self::Tokens => "tokens",
        }
    }
}

#[derive(Default)]
pub(crate) struct RowDecoder {
    /// A description of each unreadable row that this process has met, by table and rowid.
    unreadable: Mutex<BTreeMap<(Table, i64), String>>,
}

impl RowDecoder {
    /// The first row, if there is one. It is an error if that row cannot be read.
    pub fn first<T>(
        &self,
        table: Table,
        mut rows: Rows,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> QueryResult<Option<T>> {
        let Some(row) = rows.next()? else {
            return Ok(None);
        };
        match read(row) {
            Ok(value) => Ok(Some(value)),
            Err(cause) => {
                let message = self.report(table, row, cause)?;
                let remedy = "make a new one, or ask the operator to repair it; the server's log has the cause";
                Err(Error::new(Code::Internal, message, remedy).into())
            }
        }
    }

    /// Leaves out the rows that cannot be read. A failure of the database itself is still an error.
    pub fn all<T>(
        &self,
        table: Table,
        mut rows: Rows,
        read: impl Fn(&Row) -> rusqlite::Result<T>,
    ) -> QueryResult<Vec<T>> {
        let mut decoded = Vec::new();
        while let Some(row) = rows.next()? {
            match read(row) {
                Ok(value) => decoded.push(value),
                Err(cause) => {
                    self.report(table, row, cause)?;
                }
            }
        }
        Ok(decoded)
    }

    /// Logs an unreadable row unless that has been done, and returns its description.
    pub fn report(&self, table: Table, row: &Row, cause: impl Display) -> rusqlite::Result<String> {
        let rowid = row.get("row")?;
        let id = lossy_text(row, 0)?.unwrap_or_default();
        let message = format!(
            "the record {} in the table `{}` cannot be read",
            quoted(&id),
            table.name()
        );
        let earlier = self
            .unreadable
            .lock()
            .insert((table, rowid), message.clone());
        if earlier.is_none() {
            tracing::error!(table = table.name(), id, rowid, %cause, "{message}");
        }
        Ok(message)
    }

    pub fn unreadable_rowids(&self, table: Table) -> Vec<i64> {
        self.unreadable
            .lock()
            .keys()
            .filter(|(own, _)| *own == table)
            .map(|(_, rowid)| *rowid)
            .collect()
    }

    pub fn descriptions(&self) -> Vec<String> {
        self.unreadable.lock().values().cloned().collect()
    }
}

/// The error for a column that has the right SQL type, and a value that makes no sense.
pub(crate) fn bad_value(
    cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> rusqlite::Error {
    rusqlite::Error::ToSqlConversionFailure(cause.into())
}

pub(crate) fn json_column<T: DeserializeOwned>(row: &Row, column: &str) -> rusqlite::Result<T> {
    let text: String = row.get(column)?;
    serde_json::from_str(&text).map_err(bad_value)
}

pub(crate) fn optional_json_column<T: DeserializeOwned>(
    row: &Row,
    column: &str,
) -> rusqlite::Result<Option<T>> {
    match row.get_ref(column)? {
        ValueRef::Null => Ok(None),
        _ => json_column(row, column).map(Some),
    }
}

pub(crate) fn optional_time_column(row: &Row, column: &str) -> rusqlite::Result<Option<Time>> {
    let milliseconds: Option<i64> = row.get(column)?;
    Ok(milliseconds.map(Time))
}

pub(crate) fn unsigned_column(row: &Row, column: &str) -> rusqlite::Result<u64> {
    let number: i64 = row.get(column)?;
    number.try_into().map_err(bad_value)
}

/// A column as text, whatever it holds. `None` if it is null.
pub(crate) fn lossy_text(row: &Row, column: usize) -> rusqlite::Result<Option<String>> {
    Ok(match row.get_ref(column)? {
        ValueRef::Null => None,
        ValueRef::Integer(number) => Some(number.to_string()),
        ValueRef::Real(number) => Some(number.to_string()),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => {
            Some(String::from_utf8_lossy(bytes).into_owned())
        }
    })
}
