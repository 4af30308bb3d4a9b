//! Several connections for reading, so that a long read does not hold up the others.

use parking_lot::{Condvar, Mutex};
use rusqlite::Connection;

pub(crate) struct ReaderPool {
    /// The one that was used last comes last, and is used next, since its cache is warm.
    idle: Mutex<Vec<Connection>>,
    returned: Condvar,
}

/// Gives its connection back when it is dropped.
struct BorrowedReader<'a> {
    pool: &'a ReaderPool,
    connection: Option<Connection>,
}

impl ReaderPool {
    pub fn new(connections: Vec<Connection>) -> Self {
        Self {
            idle: Mutex::new(connections),
            returned: Condvar::new(),
        }
    }

    /// Waits only while every connection is in use.
    pub fn with<T>(&self, query: impl FnOnce(&Connection) -> T) -> T {
        let mut idle = self.idle.lock();
        self.returned.wait_while(&mut idle, |idle| idle.is_empty());
        let borrowed = BorrowedReader {
            pool: self,
            connection: idle.pop(),
        };
        drop(idle);
        query(borrowed.connection.as_ref().expect("one was idle"))
    }
}

impl Drop for BorrowedReader<'_> {
    fn drop(&mut self) {
        self.pool.idle.lock().extend(self.connection.take());
        self.pool.returned.notify_one();
    }
}
