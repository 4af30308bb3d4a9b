//! Records who has read other tenants' runs.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_store::{Actor, Store, digest};

/// A page that refreshes itself would otherwise fill the audit log.
const REPEAT_INTERVAL: Duration = Duration::from_secs(600);
const MAX_REMEMBERED: usize = 10_000;

/// When each view was last recorded, by its digest.
#[derive(Default)]
pub(crate) struct RecordedViews(Mutex<HashMap<String, Instant>>);

impl RecordedViews {
    /// Adds an audit entry, unless the same one was added lately.
    pub fn record(
        &self,
        store: &Store,
        event: &str,
        actor: Actor,
        details: &Value,
    ) -> Result<(), Error> {
        let key = digest(json!([event, actor.tenant, actor.token, details]).to_string());
        let last = self.0.lock().get(&key).copied();
        if last.is_some_and(|at| at.elapsed() < REPEAT_INTERVAL) {
            return Ok(());
        }
        store.record(event, actor, details)?;
        let mut recorded = self.0.lock();
        if recorded.len() >= MAX_REMEMBERED {
            recorded.clear();
        }
        recorded.insert(key, Instant::now());
        Ok(())
    }
}
