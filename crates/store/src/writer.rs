//! Group commit: the writes that are waiting at one moment share a transaction, and so one flush.
//!
//! Each caller makes its own change. It then commits, unless another is waiting to join, in which case it
//! leaves the commit to that one. So a lone write waits for nothing, and no write returns before its commit.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode};
use shutfast_api::Error;

use crate::errors::{QueryResult, unwritable};

/// How long to wait for another process, such as `shutfast token create`.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// This bounds how long the first write of a group waits for the rest.
const MAX_GROUP_SIZE: usize = 64;

/// Whether a write must be on the disk before it returns.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flush {
    Now,
    AtCheckpoint,
}

pub(crate) struct GroupWriter {
    state: Mutex<WriterState>,
    /// How many writes are waiting for the lock. Each of them will commit the open group, or pass that on.
    queued: AtomicUsize,
    /// How many of those need a flush.
    queued_flushes: AtomicUsize,
}

struct WriterState {
    connection: Connection,
    path: PathBuf,
    inode: u64,
    /// What the connection's commits do. SQLite cannot change this during a transaction.
    flush: Flush,
    /// The writes in the open transaction, if there is one.
    group: Option<WriteGroup>,
    /// When a wait for another process's lock last ran out.
    locked_out_at: Option<Instant>,
}

#[derive(Default)]
struct WriteGroup {
    size: usize,
    committed: Arc<OnceLock<Result<(), Error>>>,
}

impl GroupWriter {
    /// `connection` is to the file at `path`, which has this inode, and does not flush its commits.
    pub fn new(connection: Connection, path: PathBuf, inode: u64) -> Self {
        Self {
            state: Mutex::new(WriterState {
                connection,
                path,
                inode,
                flush: Flush::AtCheckpoint,
                group: None,
                locked_out_at: None,
            }),
            queued: AtomicUsize::new(0),
            queued_flushes: AtomicUsize::new(0),
        }
    }

    /// Returns once `change` is committed. An error in it undoes that change alone.
    pub fn write<T>(
        &self,
        flush: Flush,
        change: impl FnOnce(&Connection) -> QueryResult<T>,
    ) -> Result<T, Error> {
        let arrived = Instant::now();
        let flushes = usize::from(flush == Flush::Now);
        self.queued.fetch_add(1, Ordering::SeqCst);
        self.queued_flushes.fetch_add(flushes, Ordering::SeqCst);
        let mut state = self.state.lock();
        self.queued.fetch_sub(1, Ordering::SeqCst);
        let group_flush = match self.queued_flushes.fetch_sub(flushes, Ordering::SeqCst) {
            0 => Flush::AtCheckpoint,
            _ => Flush::Now,
        };

        if flush == Flush::Now && state.flush != Flush::Now {
            state.commit();
        }
        let mut group = match state.group.take() {
            Some(group) => group,
            None => state.begin(group_flush, arrived)?,
        };
        let committed = group.committed.clone();
        // The others in the group wait for its commit, so not even a panic may skip that.
        let changed = catch_unwind(AssertUnwindSafe(|| {
            let pending = PendingChange::begin(&state.connection, group.size == 0)?;
            let value = change(&state.connection)?;
            pending.keep()?;
            QueryResult::Ok(value)
        }));
        group.size += 1;
        let is_alone = group.size == 1;
        let is_last = group.size == MAX_GROUP_SIZE || self.queued.load(Ordering::SeqCst) == 0;
        let was_rolled_back = state.connection.is_autocommit();
        state.group = Some(group);
        if is_last || was_rolled_back {
            state.commit();
        }
        drop(state);

        let changed = changed.unwrap_or_else(|panic| resume_unwind(panic));
        let changed = changed.map_err(|error| error.into_error(unwritable));
        if is_alone && changed.is_err() {
            return changed;
        }
        // A refusal waits too, since it may rest on an earlier change in the group.
        committed.wait().clone()?;
        changed
    }

    /// Runs `work` while no transaction is open. Writes wait for it.
    pub fn pause<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut state = self.state.lock();
        state.commit();
        work()
    }
}

impl WriterState {
    fn begin(&mut self, flush: Flush, arrived: Instant) -> Result<WriteGroup, Error> {
        // Each write in a long queue would otherwise wait out the timeout in its turn.
        if self
            .locked_out_at
            .is_some_and(|when| when >= arrived + LOCK_TIMEOUT)
        {
            return Err(unwritable("another process has locked the database"));
        }
        // SQLite would go on writing to a file that no longer has a name.
        if !fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            return Err(unwritable("the database was removed or replaced"));
        }
        if flush != self.flush {
            let level = match flush {
                Flush::Now => "FULL",
                Flush::AtCheckpoint => "NORMAL",
            };
            self.connection
                .pragma_update(None, "synchronous", level)
                .map_err(unwritable)?;
            self.flush = flush;
        }
        if let Err(error) = execute(&self.connection, "BEGIN IMMEDIATE") {
            if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) {
                self.locked_out_at = Some(Instant::now());
            }
            return Err(unwritable(error));
        }
        Ok(WriteGroup::default())
    }

    /// Ends the open group, if there is one, and tells its writes how that went.
    fn commit(&mut self) {
        let Some(group) = self.group.take() else {
            return;
        };
        let committed = if self.connection.is_autocommit() {
            // SQLite gives up the whole transaction after some failures of the disk.
            Err(unwritable("the database failed, and undid the write"))
        } else {
            execute(&self.connection, "COMMIT").map_err(unwritable)
        };
        roll_back(&self.connection);
        group.committed.get_or_init(|| committed);
    }
}

/// One write's part of a transaction. Dropping it undoes that part.
struct PendingChange<'a> {
    connection: &'a Connection,
    /// The first needs no savepoint, since the transaction holds nothing else.
    is_first: bool,
    is_kept: bool,
}

impl<'a> PendingChange<'a> {
    fn begin(connection: &'a Connection, is_first: bool) -> rusqlite::Result<Self> {
        if !is_first {
            execute(connection, "SAVEPOINT change")?;
        }
        Ok(Self {
            connection,
            is_first,
            is_kept: false,
        })
    }

    fn keep(mut self) -> rusqlite::Result<()> {
        if !self.is_first {
            execute(self.connection, "RELEASE change")?;
        }
        self.is_kept = true;
        Ok(())
    }
}

impl Drop for PendingChange<'_> {
    fn drop(&mut self) {
        if self.is_kept {
            return;
        }
        let undo = "ROLLBACK TO change; RELEASE change";
        if self.is_first || self.connection.execute_batch(undo).is_err() {
            roll_back(self.connection);
        }
    }
}

fn execute(connection: &Connection, sql: &str) -> rusqlite::Result<()> {
    connection.prepare_cached(sql)?.execute([])?;
    Ok(())
}

/// Undoes the open transaction, if there is one.
fn roll_back(connection: &Connection) {
    if !connection.is_autocommit()
        && let Err(error) = execute(connection, "ROLLBACK")
    {
        tracing::error!("a transaction could not be rolled back: {error}");
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    struct Numbers {
        writer: GroupWriter,
        path: PathBuf,
        _folder: tempfile::TempDir,
    }

    impl Numbers {
        fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("db");
            let connection = Connection::open(&path).unwrap();
            let schema = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; \
                          PRAGMA foreign_keys = ON; CREATE TABLE numbers \
                          (n PRIMARY KEY, parent REFERENCES numbers DEFERRABLE INITIALLY DEFERRED)";
            connection.execute_batch(schema).unwrap();
            let inode = fs::metadata(&path).unwrap().ino();
            Self {
                writer: GroupWriter::new(connection, path.clone(), inode),
                path,
                _folder: folder,
            }
        }

        /// What another connection sees.
        fn committed(&self) -> usize {
            let reader = Connection::open(&self.path).unwrap();
            let count = reader.query_row("SELECT count(*) FROM numbers", [], |row| row.get(0));
            count.map(|count: u32| count as usize).unwrap()
        }

        /// Queues `count` calls of `write` before any may begin, and says how many succeeded.
        fn at_once(&self, count: usize, write: impl Fn(usize) -> bool + Sync) -> usize {
            thread::scope(|scope| {
                let write = &write;
                let threads = self.writer.pause(|| {
                    let spawn = |n| scope.spawn(move || write(n));
                    let threads: Vec<_> = (0..count).map(spawn).collect();
                    while self.writer.queued.load(Ordering::SeqCst) < count {
                        thread::yield_now();
                    }
                    threads
                });
                let ended = threads.into_iter().map(|thread| thread.join());
                ended.filter(|ended| matches!(ended, Ok(true))).count()
            })
        }
    }

    fn insert(connection: &Connection, n: usize) -> QueryResult<()> {
        connection.execute("INSERT INTO numbers (n) VALUES (?)", [n as u32])?;
        Ok(())
    }

    #[test]
    fn waiting_writes_share_one_commit_and_return_only_after_it() {
        let numbers = Numbers::new();
        let succeeded = numbers.at_once(20, |n| {
            let written = numbers.writer.write(Flush::Now, |connection| {
                assert_eq!(numbers.committed(), 0);
                insert(connection, n)
            });
            written.is_ok() && numbers.committed() == 20
        });
        assert_eq!(succeeded, 20);
    }

    #[test]
    fn a_write_that_needs_a_flush_is_in_a_group_that_has_one() {
        const FULL: u32 = 2;
        let numbers = Numbers::new();
        let level = |flush| {
            numbers.writer.write(flush, |connection| {
                Ok(connection.pragma_query_value(None, "synchronous", |row| row.get(0))?)
            })
        };
        let succeeded = numbers.at_once(2 * MAX_GROUP_SIZE, |n| match n % 9 {
            8 => level(Flush::Now) == Ok(FULL),
            _ => level(Flush::AtCheckpoint).is_ok(),
        });
        assert_eq!(succeeded, 2 * MAX_GROUP_SIZE);
        assert_ne!(level(Flush::AtCheckpoint), Ok(FULL));
    }

    #[test]
    fn a_write_that_fails_or_panics_is_undone_alone() {
        let numbers = Numbers::new();
        let succeeded = numbers.at_once(30, |n| {
            let written = numbers.writer.write(Flush::AtCheckpoint, |connection| {
                insert(connection, n)?;
                match n % 3 {
                    0 => insert(connection, n),
                    1 => panic!("on purpose"),
                    _ => Ok(()),
                }
            });
            written.is_ok()
        });
        assert_eq!((succeeded, numbers.committed()), (10, 10));
    }

    #[test]
    fn no_write_succeeds_if_its_commit_fails() {
        let numbers = Numbers::new();
        let succeeded = numbers.at_once(10, |n| {
            let written = numbers.writer.write(Flush::AtCheckpoint, |connection| {
                insert(connection, n)?;
                // Only the commit checks this reference.
                Ok(connection.execute("UPDATE numbers SET parent = -1 WHERE n = 5", [])?)
            });
            written.is_ok()
        });
        assert_eq!((succeeded, numbers.committed()), (0, 0));
        let again = |connection: &Connection| insert(connection, 1);
        numbers.writer.write(Flush::AtCheckpoint, again).unwrap();
    }

    #[test]
    fn a_queue_fails_together_while_another_process_has_the_lock() {
        let numbers = Numbers::new();
        let set_timeout = |state: &WriterState| state.connection.busy_timeout(LOCK_TIMEOUT);
        set_timeout(&numbers.writer.state.lock()).unwrap();
        let other = Connection::open(&numbers.path).unwrap();
        other.execute_batch("BEGIN IMMEDIATE").unwrap();
        let write = |n| numbers.writer.write(Flush::Now, |to| insert(to, n));
        let did_not_wait = numbers.at_once(20, |n| {
            write(n).unwrap_err().message.contains("another process")
        });
        assert!(did_not_wait >= 18, "{did_not_wait}");
        drop(other);
        write(1).unwrap();
    }
}
