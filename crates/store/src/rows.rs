//! Decodes rows so that one which cannot be read fails alone, and is logged once.
//!
//! A query that is decoded here selects its key first, and also `rowid AS row`.

use std::collections::BTreeMap;
use std::fmt::Display;

use parking_lot::Mutex;
use rusqlite::types::ValueRef;
use rusqlite::{Row, Rows};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};

use crate::{Store, damaged};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Table {
    Approvals,
    Audit,
    History,
    Runs,
    Sandboxes,
    Snapshots,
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
            Self::Tokens => "tokens",
        }
    }
}

/// A description of each unreadable row that this process has met, by table and rowid.
#[derive(Default)]
pub(crate) struct UnreadableRows(Mutex<BTreeMap<(Table, i64), String>>);

impl UnreadableRows {
    pub fn rowids(&self, table: Table) -> Vec<i64> {
        self.0
            .lock()
            .keys()
            .filter(|(own, _)| *own == table)
            .map(|(_, rowid)| *rowid)
            .collect()
    }
}

impl Store {
    /// Describes the unreadable rows that have been met so far, for a command that has no log.
    pub fn unreadable_rows(&self) -> Vec<String> {
        self.unreadable.0.lock().values().cloned().collect()
    }

    /// Logs the row unless that has been done, and returns its description.
    pub(crate) fn report_row(
        &self,
        table: Table,
        row: &Row,
        cause: impl Display,
    ) -> rusqlite::Result<String> {
        let rowid = row.get("row")?;
        let id = lossy_text(row, 0)?.unwrap_or_default();
        let message = format!(
            "the record {} in the table `{}` cannot be read",
            quoted(&id),
            table.name()
        );
        if self
            .unreadable
            .0
            .lock()
            .insert((table, rowid), message.clone())
            .is_none()
        {
            tracing::error!(table = table.name(), id, rowid, %cause, "{message}");
        }
        Ok(message)
    }

    /// The error for an unreadable row carries a refusal, which [`refusal_or`] takes out again.
    pub(crate) fn decode<T>(
        &self,
        table: Table,
        row: &Row,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        read(row).or_else(|cause| {
            let message = self.report_row(table, row, cause)?;
            let remedy =
                "make a new one, or ask the operator to repair it; the server's log has the cause";
            Err(damaged(Error::new(Code::Internal, message, remedy)))
        })
    }

    /// Leaves out the rows that cannot be read. A failure of the database itself is still an error.
    pub(crate) fn decode_all<T>(
        &self,
        table: Table,
        mut rows: Rows,
        read: impl Fn(&Row) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Vec<T>> {
        let mut decoded = Vec::new();
        while let Some(row) = rows.next()? {
            match read(row) {
                Ok(value) => decoded.push(value),
                Err(cause) => {
                    self.report_row(table, row, cause)?;
                }
            }
        }
        Ok(decoded)
    }
}

/// The refusal for an unreadable row if `error` carries one, or else what `otherwise` makes of it.
pub(crate) fn refusal_or(error: rusqlite::Error, otherwise: fn(rusqlite::Error) -> Error) -> Error {
    if let rusqlite::Error::ToSqlConversionFailure(cause) = &error
        && let Some(refusal) = cause.downcast_ref::<Error>()
    {
        return refusal.clone();
    }
    otherwise(error)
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
