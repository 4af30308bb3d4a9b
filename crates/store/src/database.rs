//! Opens the database, and runs the reads and transactions that the other files define.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior};
use shutfast_api::Error;

use crate::errors::{QueryResult, cannot_open, damaged_state, unreadable, unusable, unwritable};
use crate::rows::RowDecoder;
use crate::schema::migrate;

const DATABASE_FILE: &str = "shutfast.db";
const WAL_FILE: &str = "shutfast.db-wal";
/// How long to wait for another process, such as `shutfast token create`.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// A server's records. Every call blocks, and may be made from any thread.
pub struct Store {
    path: PathBuf,
    inode: u64,
    writer: Mutex<Connection>,
    /// Tokens have their own connection, so that checking one never waits for a write or a long read.
    token_reader: Mutex<Connection>,
    reader: Mutex<Connection>,
    pub(crate) decoder: RowDecoder,
}

/// Whether a write must be on the disk before it returns.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flush {
    Now,
    AtCheckpoint,
}

impl Store {
    /// Makes the folder and the database if they are missing.
    pub fn create(state: &Path) -> Result<Self, Error> {
        check_wal_has_database(state)?;
        create_files(state).map_err(|error| unusable(state, error))?;
        Self::open(state)
    }

    /// Opens an existing database, and brings its schema up to date.
    pub fn open(state: &Path) -> Result<Self, Error> {
        check_wal_has_database(state)?;
        let path = std::path::absolute(state.join(DATABASE_FILE))
            .map_err(|error| unusable(state, error))?;
        let inode = fs::metadata(&path)
            .map_err(|error| unusable(state, format_args!("{DATABASE_FILE}: {error}")))?
            .ino();
        let new_connection = || connect(&path).map_err(|error| cannot_open(state, error));
        let mut writer = new_connection()?;
        migrate(&mut writer, state)?;
        Ok(Self {
            inode,
            writer: Mutex::new(writer),
            token_reader: Mutex::new(new_connection()?),
            reader: Mutex::new(new_connection()?),
            decoder: RowDecoder::default(),
            path,
        })
    }

    /// The state folder.
    pub(crate) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Runs `change` in a transaction, which any error rolls back.
    pub(crate) fn write<T>(
        &self,
        flush: Flush,
        change: impl FnOnce(&Transaction) -> QueryResult<T>,
    ) -> Result<T, Error> {
        // SQLite would go on writing to a file that no longer has a name.
        if !fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            return Err(unwritable("the database was removed or replaced"));
        }
        let mut writer = self
            .writer
            .try_lock_for(2 * LOCK_TIMEOUT)
            .ok_or_else(|| unwritable("it is locked"))?;
        if flush == Flush::Now {
            set_synchronous(&writer, "FULL").map_err(unwritable)?;
        }
        let committed = commit(&mut writer, change);
        if flush == Flush::Now {
            set_synchronous(&writer, "NORMAL").map_err(unwritable)?;
        }
        committed.map_err(|error| error.into_error(unwritable))
    }

    pub(crate) fn read<T>(
        &self,
        query: impl FnOnce(&Connection) -> QueryResult<T>,
    ) -> Result<T, Error> {
        query(&self.reader.lock()).map_err(|error| error.into_error(unreadable))
    }

    pub(crate) fn read_tokens<T>(
        &self,
        query: impl FnOnce(&Connection) -> QueryResult<T>,
    ) -> Result<T, Error> {
        query(&self.token_reader.lock()).map_err(|error| error.into_error(unreadable))
    }

    /// Puts every write so far on the disk.
    pub fn checkpoint(&self) -> Result<(), Error> {
        if let Some(reader) = self.reader.try_lock()
            && copy_whole_wal(&reader).map_err(unwritable)?
        {
            return Ok(());
        }
        // A long read holds SQLite's own flush back, so the log is flushed directly. Closing a file
        // drops the process's locks on it, but SQLite keeps none on this one.
        let wal = File::open(self.folder().join(WAL_FILE)).map_err(unwritable)?;
        wal.sync_data().map_err(unwritable)
    }

    /// Reads every page, because a damaged table can look like one with fewer rows.
    pub fn check_integrity(&self) -> Result<(), Error> {
        // The slower check also compares rows with their index. These rows decide which files are kept.
        let checks = [
            "PRAGMA quick_check(1)",
            "PRAGMA integrity_check(sandboxes)",
            "PRAGMA integrity_check(snapshots)",
        ];
        let reader = self.reader.lock();
        for check in checks {
            let verdict: String = reader
                .query_row(check, [], |row| row.get(0))
                .map_err(|error| cannot_open(self.folder(), error))?;
            if verdict != "ok" {
                return Err(damaged_state(self.folder(), verdict.replace('\n', " ")));
            }
        }
        Ok(())
    }

    /// Describes the unreadable rows that have been met so far, for a command that has no log.
    pub fn unreadable_rows(&self) -> Vec<String> {
        self.decoder.descriptions()
    }
}

fn create_files(state: &Path) -> io::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(state)?;
    let database = state.join(DATABASE_FILE);
    if !database.exists() && fs::read_dir(state)?.next().is_none() {
        fs::set_permissions(state, fs::Permissions::from_mode(0o700))?;
    }
    // SQLite gives its other files this one's mode.
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(database)?;
    Ok(())
}

/// SQLite would delete a write-ahead log whose database is missing or empty, and it may hold every row.
fn check_wal_has_database(state: &Path) -> Result<(), Error> {
    let has_content = |name: &str| fs::metadata(state.join(name)).is_ok_and(|file| file.len() > 0);
    if has_content(WAL_FILE) && !has_content(DATABASE_FILE) {
        return Err(damaged_state(
            state,
            format_args!("{DATABASE_FILE} is missing or empty"),
        ));
    }
    Ok(())
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(LOCK_TIMEOUT)?;
    set_synchronous(&connection, "NORMAL")?;
    connection.pragma_update(None, "journal_size_limit", 16 << 20)?;
    // A large sort would otherwise need a temporary folder, which a container with a read-only root lacks.
    connection.pragma_update(None, "temp_store", "MEMORY")?;
    Ok(connection)
}

fn set_synchronous(connection: &Connection, level: &str) -> rusqlite::Result<()> {
    connection.pragma_update(None, "synchronous", level)
}

fn commit<T>(
    writer: &mut Connection,
    change: impl FnOnce(&Transaction) -> QueryResult<T>,
) -> QueryResult<T> {
    let transaction = writer.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let value = change(&transaction)?;
    transaction.commit()?;
    Ok(value)
}

/// Copies the write-ahead log into the database, and says whether all of it could be copied.
fn copy_whole_wal(connection: &Connection) -> rusqlite::Result<bool> {
    connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| {
        let was_blocked: bool = row.get(0)?;
        let pages: i64 = row.get(1)?;
        let copied: i64 = row.get(2)?;
        Ok(!was_blocked && copied == pages)
    })
}

#[cfg(test)]
mod tests {
    use shutfast_api::HumanDuration;

    use super::*;

    const MANY_RUNS: &str = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 10000) \
        INSERT INTO runs (id, tenant, started, ended, bytes) SELECT i, hex(zeroblob(200)), i, i, 1 FROM n";

    fn bytes_written_by_this_thread() -> u64 {
        let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
        let written = counters
            .lines()
            .find_map(|line| line.strip_prefix("wchar: "));
        written.unwrap().parse().unwrap()
    }

    #[test]
    fn the_search_for_expired_results_writes_no_temporary_file() {
        let state = tempfile::tempdir().unwrap();
        let store = Store::create(state.path()).unwrap();
        store.writer.lock().execute_batch(MANY_RUNS).unwrap();
        // Nothing has expired, so only a sort could write this much.
        let search_writes = || {
            let before = bytes_written_by_this_thread();
            store.expire_runs(HumanDuration::MAX, 1 << 30).unwrap();
            bytes_written_by_this_thread() - before > 1 << 20
        };
        assert!(!search_writes());
        store
            .reader
            .lock()
            .pragma_update(None, "temp_store", "FILE")
            .unwrap();
        assert!(search_writes());
    }
}
