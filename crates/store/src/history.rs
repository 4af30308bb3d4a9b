//! A sandbox's latest runs, for the compatibility protocols that list and annotate them.

use rusqlite::{OptionalExtension, Row, params};
use serde_json::Value;
use shutfast_api::Error;

use crate::database::{Flush, Store};
use crate::rows::{Table, json_column};

/// How many entries of each kind a sandbox keeps.
const MAX_ENTRIES: i64 = 100;

impl Store {
    /// Returns the run's number among the sandbox's runs of that kind, or `None` if the sandbox has gone.
    pub fn add_to_history(
        &self,
        sandbox: &str,
        kind: &str,
        run: &str,
        entry: &Value,
    ) -> Result<Option<i64>, Error> {
        let insert = "INSERT INTO history SELECT id, ?2, \
                      1 + (SELECT coalesce(max(number), 0) FROM history WHERE sandbox = ?1 AND kind = ?2), \
                      ?3, ?4 FROM sandboxes WHERE id = ?1 RETURNING number";
        let trim = "DELETE FROM history WHERE sandbox = ? AND kind = ? AND number <= ? - ?";
        let entry = entry.to_string();
        self.write(Flush::AtCheckpoint, |transaction| {
            let number = transaction
                .prepare_cached(insert)?
                .query_row([sandbox, kind, run, &entry], |row| row.get(0))
                .optional()?;
            let values = params![sandbox, kind, number, MAX_ENTRIES];
            transaction.prepare_cached(trim)?.execute(values)?;
            Ok(number)
        })
    }

    /// The sandbox's entries, newest first.
    pub fn history(&self, sandbox: &str) -> Result<Vec<Value>, Error> {
        let sql =
            "SELECT run, entry, rowid AS row FROM history WHERE sandbox = ? ORDER BY rowid DESC";
        let read_entry = |row: &Row| json_column(row, "entry").map(Value::Object);
        self.read(|reader| {
            let mut query = reader.prepare_cached(sql)?;
            self.decoder
                .all(Table::History, query.query([sandbox])?, read_entry)
        })
    }

    /// Applies `changes` to the run's entry, as a JSON merge patch.
    pub fn amend_history(&self, sandbox: &str, run: &str, changes: &Value) -> Result<(), Error> {
        let update = "UPDATE history SET entry = json_patch(entry, ?) \
                      WHERE sandbox = ? AND run = ? AND json_valid(entry)";
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction.execute(update, [&changes.to_string(), sandbox, run])?;
            Ok(())
        })
    }
}
