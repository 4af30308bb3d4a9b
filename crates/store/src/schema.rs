//! Brings a database up to the current schema.

use std::fs::{File, TryLockError};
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
    let version = stored_version(writer, state)?;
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
    // An older server that is still running could not use the new schema. A new database has had no server.
    let _lock = if version > 0 {
        lock_out_servers(writer, state)?
    } else {
        None
    };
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

fn stored_version(writer: &Connection, state: &Path) -> Result<usize, Error> {
    let version = writer.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
    Ok(version.map_err(|error| cannot_open(state, error))? as usize)
}

/// Takes the lock that a server holds on its state folder. `None` if another process has migrated meanwhile.
fn lock_out_servers(writer: &Connection, state: &Path) -> Result<Option<File>, Error> {
    let folder = File::open(state).map_err(|error| unusable(state, error))?;
    for _ in 0..MAX_RETRIES {
        match folder.try_lock() {
            Ok(()) => return Ok(Some(folder)),
            Err(TryLockError::WouldBlock) => std::thread::sleep(RETRY_DELAY),
            Err(TryLockError::Error(error)) => return Err(unusable(state, error)),
        }
        if stored_version(writer, state)? == MIGRATIONS.len() {
            return Ok(None);
        }
    }
    let name = quoted(&state.to_string_lossy());
    Err(Error::invalid(
        format!("an older server is using the state folder {name}"),
        "stop it first, or use its own version of shutfast; the folder was not changed",
    ))
}

fn upgrade(writer: &mut Connection) -> Result<(), rusqlite_migration::Error> {
    // This lets expired results give their space back. It must come before the first table.
    writer.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
    writer.pragma_update(None, "journal_mode", "WAL")?;
    Migrations::from_slice(MIGRATIONS).to_latest(writer)
}
