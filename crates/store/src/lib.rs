//! What a server keeps, in one SQLite file. Every change is written with its audit entry, or not at all.

mod answers;
mod approvals;
mod audit;
mod history;
mod parts;
mod rows;
mod runs;
mod sandboxes;
mod settings;
mod tokens;

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use answers::StoredAnswer;
pub use approvals::{Approval, ApprovalFilter, Question};
pub use audit::{Actor, AuditEntry, AuditFilter, Head, Verified};
use parking_lot::Mutex;
pub use runs::RunRecord;
use rusqlite::{Connection, ErrorCode, OpenFlags, Transaction, TransactionBehavior};
use rusqlite_migration::{M, Migrations};
pub use sandboxes::{Label, Lifetime, SandboxRecord, Snapshot};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
pub use tokens::Token;

use crate::rows::{UnreadableRows, refusal_or};

const FILE: &str = "shutfast.db";
const LOG_FILE: &str = "shutfast.db-wal";
/// The schema's version is the number of these. A released one never changes.
const MIGRATIONS: &[M] = &[M::up(include_str!("migrations/1.sql"))];
/// How long to wait for another process, such as `shutfast token create`.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Store {
    path: PathBuf,
    inode: u64,
    writer: Mutex<Connection>,
    /// Apart, so that checking a token never waits for a write or a long read.
    token_reader: Mutex<Connection>,
    reader: Mutex<Connection>,
    unreadable: UnreadableRows,
}

/// Whether a write must be on the disk before it returns.
#[derive(Clone, Copy, PartialEq)]
enum Flush {
    Now,
    AtCheckpoint,
}

impl Store {
    /// Makes the folder and the database if they are missing.
    pub fn create(state: &Path) -> Result<Self, Error> {
        check_log_has_database(state)?;
        let make = || {
            fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(state)?;
            if !state.join(FILE).exists() && fs::read_dir(state)?.next().is_none() {
                fs::set_permissions(state, fs::Permissions::from_mode(0o700))?;
            }
            // SQLite gives its other files this one's mode.
            fs::OpenOptions::new()
                .create(true)
                .append(true)
                .mode(0o600)
                .open(state.join(FILE))
        };
        make().map_err(|error| unusable(state, error))?;
        Self::open(state)
    }

    /// Opens an existing database, and brings its schema up to date.
    pub fn open(state: &Path) -> Result<Self, Error> {
        check_log_has_database(state)?;
        let path = std::path::absolute(state.join(FILE)).map_err(|error| unusable(state, error))?;
        let inode = fs::metadata(&path)
            .map_err(|error| unusable(state, format_args!("{FILE}: {error}")))?
            .ino();
        let connect = || {
            let connection = Connection::open_with_flags(
                &path,
                OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
            )?;
            connection.busy_timeout(LOCK_TIMEOUT)?;
            connection.pragma_update(None, "synchronous", "NORMAL")?;
            connection.pragma_update(None, "journal_size_limit", 16 << 20)?;
            Ok(connection)
        };
        let connect = || connect().map_err(|error| unopened(state, error));
        let mut writer = connect()?;
        migrate(&mut writer, state)?;
        Ok(Self {
            inode,
            writer: writer.into(),
            token_reader: connect()?.into(),
            reader: connect()?.into(),
            unreadable: UnreadableRows::default(),
            path,
        })
    }

    fn write<T>(
        &self,
        flush: Flush,
        change: impl FnOnce(&Transaction) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        // SQLite would go on writing to a file that no longer has a name.
        if !fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            return Err(unwritable("the database was removed or replaced"));
        }
        let mut writer = self
            .writer
            .try_lock_for(2 * LOCK_TIMEOUT)
            .ok_or_else(|| unwritable("it is locked"))?;
        let durability = |writer: &Connection, level| match flush {
            Flush::Now => writer.pragma_update(None, "synchronous", level),
            Flush::AtCheckpoint => Ok(()),
        };
        durability(&writer, "FULL").map_err(unwritable)?;
        let done = writer
            .transaction_with_behavior(TransactionBehavior::Immediate)
            .and_then(|transaction| {
                let value = change(&transaction)?;
                transaction.commit().map(|()| value)
            });
        durability(&writer, "NORMAL")
            .and(done)
            .map_err(|error| refusal_or(error, unwritable))
    }

    fn read<T>(&self, query: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T, Error> {
        query(&self.reader.lock()).map_err(|error| refusal_or(error, unreadable))
    }

    /// Puts every write so far on the disk.
    pub fn checkpoint(&self) -> Result<(), Error> {
        let copy = |row: &rusqlite::Row| {
            Ok(row.get::<_, i64>(0)? == 0 && row.get::<_, i64>(1)? == row.get::<_, i64>(2)?)
        };
        let checkpoint =
            |reader: &Connection| reader.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], copy);
        if self
            .reader
            .try_lock()
            .map(|reader| checkpoint(&reader))
            .transpose()
            .map_err(unwritable)?
            == Some(true)
        {
            return Ok(());
        }
        // A long read holds SQLite's own flush back. It keeps no lock on this file, which closing would drop.
        fs::File::open(self.path.with_file_name(LOG_FILE))
            .and_then(|log| log.sync_data())
            .map_err(unwritable)
    }

    /// Reads every page. A damaged table can look like one with fewer rows.
    pub fn check_whole(&self) -> Result<(), Error> {
        let state = self.path.parent().unwrap_or(&self.path);
        // The slower check also compares rows with their index. These rows decide which files are kept.
        [
            "quick_check(1)",
            "integrity_check(sandboxes)",
            "integrity_check(snapshots)",
        ]
        .iter()
        .try_for_each(|check| {
            match self
                .reader
                .lock()
                .query_row(&format!("PRAGMA {check}"), [], |row| {
                    row.get::<_, String>(0)
                }) {
                Ok(verdict) if verdict == "ok" => Ok(()),
                Ok(fault) => Err(damaged_state(state, fault.replace('\n', " "))),
                Err(error) => Err(unopened(state, error)),
            }
        })
    }

    pub fn has_served(&self) -> Result<bool, Error> {
        let query = "SELECT EXISTS (SELECT 1 FROM audit WHERE event = 'server_started')";
        self.read(|reader| reader.query_row(query, [], |row| row.get(0)))
    }

    pub fn check_writable(&self) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            transaction.execute_batch("SAVEPOINT trial")?;
            audit::append(
                transaction,
                "trial",
                Actor::default(),
                &serde_json::Value::Null,
            )?;
            transaction.execute_batch("ROLLBACK TO trial")
        })
    }
}

/// SQLite would delete a write-ahead log whose database is missing or empty, and it may hold every row.
fn check_log_has_database(state: &Path) -> Result<(), Error> {
    let has_content = |name: &str| fs::metadata(state.join(name)).is_ok_and(|file| file.len() > 0);
    if has_content(LOG_FILE) && !has_content(FILE) {
        return Err(damaged_state(
            state,
            format_args!("{FILE} is missing or empty"),
        ));
    }
    Ok(())
}

fn migrate(writer: &mut Connection, state: &Path) -> Result<(), Error> {
    let version = |writer: &Connection| {
        writer.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))
    };
    let found = version(writer).map_err(|error| unopened(state, error))? as usize;
    if found > MIGRATIONS.len() {
        let message = format!(
            "{} was written by a newer shutfast (schema {found})",
            quoted(&state.to_string_lossy())
        );
        return Err(Error::invalid(
            message,
            "upgrade shutfast; the folder was not changed",
        ));
    }
    if found < MIGRATIONS.len() {
        // Two processes may be the first at once, and only one of them gets to do it.
        let mut attempts = 0..20;
        while let Err(error) = upgrade(writer) {
            attempts.next().ok_or_else(|| unusable(state, error))?;
            std::thread::sleep(Duration::from_millis(25));
        }
    }
    Ok(())
}

fn upgrade(writer: &mut Connection) -> Result<(), rusqlite_migration::Error> {
    // Before the first table, so that expired results give their space back.
    writer.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
    writer.pragma_update(None, "journal_mode", "WAL")?;
    Migrations::from_slice(MIGRATIONS).to_latest(writer)
}

fn unusable(state: &Path, cause: impl Display) -> Error {
    let message = format!(
        "the state folder {} cannot be used: {cause}",
        quoted(&state.to_string_lossy())
    );
    Error::invalid(
        message,
        "give --state the folder that `shutfast serve` uses, and run as its owner",
    )
}

fn unopened(state: &Path, error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => damaged_state(state, error),
        Some(ErrorCode::DiskFull) => unwritable(error),
        _ => unusable(state, error),
    }
}

pub fn damaged_state(state: &Path, cause: impl Display) -> Error {
    let message = format!(
        "the database in {} is damaged: {cause}",
        quoted(&state.to_string_lossy())
    );
    Error::invalid(
        message,
        "move the folder aside and put a backup in its place, or give another --state; nothing was removed",
    )
}

const STORE_REMEDY: &str =
    "the server's operator must check the state folder's disk and permissions";

fn unwritable(cause: impl Display) -> Error {
    Error::new(
        Code::AuditUnavailable,
        format!("the audit log cannot be written: {cause}"),
        STORE_REMEDY,
    )
}

fn unreadable(cause: impl Display) -> Error {
    Error::new(
        Code::AuditUnavailable,
        format!("the server's records cannot be read: {cause}"),
        STORE_REMEDY,
    )
}

/// An id such as `run_` and 24 random hex digits.
pub fn new_id(kind: &str) -> Result<String, Error> {
    Ok(format!("{kind}_{}", random_hex::<12>()?))
}

fn random_hex<const BYTES: usize>() -> Result<String, Error> {
    let mut random = [0; BYTES];
    getrandom::fill(&mut random).map_err(|error| {
        Error::unavailable(
            format_args!("no random numbers: {error}"),
            "allow getrandom",
        )
    })?;
    Ok(hex::encode(random))
}

/// SHA-256, in hex.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes))
}

fn damaged(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> rusqlite::Error {
    rusqlite::Error::ToSqlConversionFailure(error.into())
}
