//! Opens the database, and runs the reads and transactions that the other files define.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags};
use shutfast_api::Error;

use crate::errors::{QueryResult, cannot_open, damaged_state, unreadable, unusable, unwritable};
use crate::readers::ReaderPool;
use crate::rows::RowDecoder;
use crate::schema::migrate;
pub(crate) use crate::writer::Flush;
use crate::writer::{GroupWriter, LOCK_TIMEOUT};

const DATABASE_FILE: &str = "shutfast.db";
const WAL_FILE: &str = "shutfast.db-wal";
const READERS: usize = 4;
const CACHED_STATEMENTS: usize = 64;
/// From this length, which is 16 MiB, a checkpoint makes the write-ahead log start again.
const LONG_WAL_PAGES: i64 = 4096;
/// From this length, a commit makes a checkpoint itself. It is reached only if [`Store::checkpoint`] falls behind.
const MAX_WAL_PAGES: i64 = 8 * LONG_WAL_PAGES;

/// A server's records. Every call blocks, and may be made from any thread.
pub struct Store {
    path: PathBuf,
    writer: GroupWriter,
    /// Tokens have their own connection, so that checking one never waits for a write or a long read.
    token_reader: Mutex<Connection>,
    readers: ReaderPool,
    searcher: Mutex<Connection>,
    checkpointer: Mutex<Connection>,
    pub(crate) decoder: RowDecoder,
}

/// How far a checkpoint got.
struct WalProgress {
    pages: i64,
    is_all_copied: bool,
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
        let readers = (0..READERS).map(|_| new_connection());
        Ok(Self {
            writer: GroupWriter::new(writer, path.clone(), inode),
            token_reader: Mutex::new(new_connection()?),
            readers: ReaderPool::new(readers.collect::<Result<_, _>>()?),
            checkpointer: Mutex::new(new_connection()?),
            searcher: Mutex::new(new_connection()?),
            decoder: RowDecoder::default(),
            path,
        })
    }

    /// The state folder.
    pub(crate) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Makes all of `change` or, after any error, none of it. Other writes may share its transaction.
    pub(crate) fn write<T>(
        &self,
        flush: Flush,
        change: impl FnOnce(&Connection) -> QueryResult<T>,
    ) -> Result<T, Error> {
        self.writer.write(flush, change)
    }

    pub(crate) fn read<T>(
        &self,
        query: impl FnOnce(&Connection) -> QueryResult<T>,
    ) -> Result<T, Error> {
        self.readers
            .with(query)
            .map_err(|error| error.into_error(unreadable))
    }

    /// For a search that may go through a whole table. Searches take turns, so that no run waits for them.
    pub(crate) fn search<T>(
        &self,
        query: impl FnOnce(&Connection) -> QueryResult<T>,
    ) -> Result<T, Error> {
        query(&self.searcher.lock()).map_err(|error| error.into_error(unreadable))
    }

    pub(crate) fn read_tokens<T>(
        &self,
        query: impl FnOnce(&Connection) -> QueryResult<T>,
    ) -> Result<T, Error> {
        query(&self.token_reader.lock()).map_err(|error| error.into_error(unreadable))
    }

    /// Puts every write so far on the disk.
    pub fn checkpoint(&self) -> Result<(), Error> {
        let checkpointer = self.checkpointer.lock();
        let copy = || copy_wal(&checkpointer).map_err(unwritable);
        let progress = copy()?;
        if progress.is_all_copied {
            // The log starts again only if a write finds all of it copied, which steady writes never do.
            // They are paused just for the few pages that arrive during a second copy.
            if progress.pages >= LONG_WAL_PAGES && copy()?.pages > progress.pages {
                self.writer.pause(copy)?;
            }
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
        for check in checks {
            let verdict: String = self
                .readers
                .with(|reader| reader.query_row(check, [], |row| row.get(0)))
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
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    connection.pragma_update(None, "wal_autocheckpoint", MAX_WAL_PAGES)?;
    connection.pragma_update(None, "journal_size_limit", 32 << 20)?;
    // A large sort would otherwise need a temporary folder, which a container with a read-only root lacks.
    connection.pragma_update(None, "temp_store", "MEMORY")?;
    Ok(connection)
}

/// Copies as much of the write-ahead log into the database as readers allow. No write waits for this.
fn copy_wal(connection: &Connection) -> rusqlite::Result<WalProgress> {
    connection.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| {
        let was_blocked: bool = row.get(0)?;
        let pages: i64 = row.get(1)?;
        let copied: i64 = row.get(2)?;
        Ok(WalProgress {
            pages,
            is_all_copied: !was_blocked && copied == pages,
        })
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
        let fill = |writer: &Connection| Ok(writer.execute_batch(MANY_RUNS)?);
        store.write(Flush::AtCheckpoint, fill).unwrap();
        // Nothing has expired, so only a sort could write this much.
        let before = bytes_written_by_this_thread();
        store.expire_runs(HumanDuration::MAX, 1 << 30).unwrap();
        assert!(bytes_written_by_this_thread() - before < 1 << 20);
    }

    #[test]
    fn a_long_read_holds_up_no_write_checkpoint_or_other_read() {
        let state = tempfile::tempdir().unwrap();
        let store = Store::create(state.path()).unwrap();
        let count = |reader: &Connection| -> QueryResult<u32> {
            Ok(reader.query_row("SELECT count(*) FROM runs", [], |row| row.get(0))?)
        };
        let seen_by_long_read = store.read(|reader| {
            let snapshot = reader.unchecked_transaction()?;
            count(&snapshot)?;
            store.write(Flush::Now, |writer| Ok(writer.execute_batch(MANY_RUNS)?))?;
            store.checkpoint()?;
            assert_eq!(store.read(count)?, 10_000);
            count(&snapshot)
        });
        assert_eq!(seen_by_long_read, Ok(0));
    }
}
