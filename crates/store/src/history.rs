//! A sandbox's latest runs, for the protocols that list and annotate them.

use rusqlite::{OptionalExtension, Row, params};
use serde_json::Value;
use shutfast_api::Error;

use crate::rows::Table;
use crate::{Flush, Store, damaged};

/// Of each kind, in each sandbox.
const MAX_ENTRIES: i64 = 100;

impl Store {
    /// Returns its number among the sandbox's runs of that kind, or nothing if the sandbox has gone.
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
            let mut insert = transaction.prepare_cached(insert)?;
            let number = insert
                .query_row([sandbox, kind, run, &entry], |row| row.get(0))
                .optional()?;
            transaction.prepare_cached(trim)?.execute(params![
                sandbox,
                kind,
                number,
                MAX_ENTRIES
            ])?;
            Ok(number)
        })
    }

    /// Newest first.
    pub fn history(&self, sandbox: &str) -> Result<Vec<Value>, Error> {
        let query =
            "SELECT run, entry, rowid AS row FROM history WHERE sandbox = ? ORDER BY rowid DESC";
        let entry = |row: &Row| {
            let fields = serde_json::from_str(&row.get::<_, String>("entry")?).map_err(damaged)?;
            Ok(Value::Object(fields))
        };
        self.read(|reader| {
            self.decode_all(
                Table::History,
                reader.prepare_cached(query)?.query([sandbox])?,
                entry,
            )
        })
    }

    /// Lays the fields of `changes` over the entry's.
    pub fn amend_history(&self, sandbox: &str, run: &str, changes: &Value) -> Result<(), Error> {
        let update = "UPDATE history SET entry = json_patch(entry, ?) \
                      WHERE sandbox = ? AND run = ? AND json_valid(entry)";
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction
                .execute(update, [&changes.to_string(), sandbox, run])
                .map(drop)
        })
    }
}
