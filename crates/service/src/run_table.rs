//! The runs that are in progress on this server.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::handle::RunHandle;

#[derive(Default)]
pub(crate) struct RunTable(Mutex<HashMap<String, Arc<RunHandle>>>);

impl RunTable {
    /// The runs by id.
    pub fn lock(&self) -> MutexGuard<'_, HashMap<String, Arc<RunHandle>>> {
        self.0.lock()
    }

    /// The table is not locked while the caller acts on these.
    pub fn matching(&self, is_wanted: impl Fn(&RunHandle) -> bool) -> Vec<Arc<RunHandle>> {
        self.lock()
            .values()
            .filter(|run| is_wanted(run))
            .cloned()
            .collect()
    }
}
