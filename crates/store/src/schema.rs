//! Brings a database up to the current schema.

use std::path::Path;
use std::time::Duration;

use rusqlite::Connection;
use rusqlite_migration::{M, Migrations};
use shutfast_api::Error;
use shutfast_api::text::quoted;

use crate::errors::{cannot_open, unusable};

/// The schema's version is the number of these. A released one never changes.
const MIGRATIONS: &[M] = &[
    M::up(include_str!("migrations/1.sql")),
    M::up(include_str!("migrations/2.sql")),
];
const MAX_RETRIES: u32 = 20;
const RETRY_DELAY: Duration = Duration::from_millis(25);

pub(crate) fn migrate(writer: &mut Connection, state: &Path) -> Result<(), Error> {
    let version = writer
        .pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))
        .map_err(|error| cannot_open(state, error))? as usize;
    if version > MIGRATIONS.len() {
        let message = format!(
            "{} was written by a newer shutfast (schema {version})",
            quoted(&state.to_string_lossy())
        );
        return Err(Error::invalid(
            message,
            "upgrade shutfast; the folder was not changed",
        ));
    }
    if version == MIGRATIONS.len() {
        return Ok(());
    }
    // Two processes may try at once. The one that fails finds the work done when it tries again.
    for _ in 0..MAX_RETRIES {
        if upgrade(writer).is_ok() {
            return Ok(());
        }
        std::thread::sleep(RETRY_DELAY);
    }
    upgrade(writer).map_err(|error| match error {
        rusqlite_migration::Error::RusqliteError { err, .. } => cannot_open(state, err),
        other => unusable(state, other),
    })
}

fn upgrade(writer: &mut Connection) -> Result<(), rusqlite_migration::Error> {
    // This lets expired results give their space back. It must come before the first table.
    writer.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
    writer.pragma_update(None, "journal_mode", "WAL")?;
    Migrations::from_slice(MIGRATIONS).to_latest(writer)
}
