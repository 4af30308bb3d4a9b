//! What the proxy decided: for the audit log, and for a run's result.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use shutfast_api::{BlockedHost, Error};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Each decision is an audit entry, so a box gets 200 a second once it has used its burst.
const TURN: Duration = Duration::from_millis(5);
const BURST: Duration = Duration::from_secs(10);
/// A decision has a thread while its name is looked up, and the threads are every box's.
const MAX_AT_ONCE: usize = 8;
const MAX_REMEMBERED: usize = 32;

/// It holds no path, query or header of the request.
#[derive(Serialize)]
pub struct Decision {
    pub host: String,
    pub port: u16,
    pub allowed: bool,
    /// Why it was blocked.
    pub reason: Option<String>,
    /// Those that may be dialled.
    pub addresses: Vec<IpAddr>,
    /// The names of those that the connection may carry.
    pub secrets: Vec<String>,
}

/// It may block.
pub type Recorder = Arc<dyn Fn(&Decision) -> Result<(), Error> + Send + Sync>;

impl From<&BlockedHost> for Decision {
    fn from(
        BlockedHost {
            host, port, reason, ..
        }: &BlockedHost,
    ) -> Self {
        let (host, reason) = (host.clone(), Some(reason.clone()));
        Self {
            host,
            port: *port,
            allowed: false,
            reason,
            addresses: Vec::new(),
            secrets: Vec::new(),
        }
    }
}

pub(crate) struct Decisions {
    at_once: Arc<Semaphore>,
    recorder: Mutex<Option<Recorder>>,
    booked_until: Mutex<Option<Instant>>,
    /// How many requests have been blocked, and the latest that differ, each with that count at the time.
    blocked: Mutex<(u64, VecDeque<(u64, BlockedHost)>)>,
}

impl Decisions {
    pub fn new() -> Self {
        let at_once = Arc::new(Semaphore::new(MAX_AT_ONCE));
        Self {
            at_once,
            recorder: Mutex::default(),
            booked_until: Mutex::default(),
            blocked: Mutex::default(),
        }
    }

    pub fn report_to(&self, recorder: Recorder) {
        *self.recorder.lock() = Some(recorder);
    }

    pub async fn await_turn(&self) -> OwnedSemaphorePermit {
        let now = Instant::now();
        let turn = {
            let mut booked = self.booked_until.lock();
            let turn = booked.map_or(now, |until| until.max(now)) + TURN;
            *booked.insert(turn)
        };
        if let Some(pause) = (turn - now).checked_sub(BURST) {
            tokio::time::sleep(pause).await;
        }
        self.at_once
            .clone()
            .acquire_owned()
            .await
            .expect("it is never closed")
    }

    /// It blocks.
    pub fn record(&self, decision: &Decision) -> Result<(), Error> {
        let recorder = self.recorder.lock().clone();
        recorder.map_or(Ok(()), |record| record(decision))
    }

    /// Says whether it differs from those that are remembered.
    pub fn remember(&self, blocked: BlockedHost) -> bool {
        let (count, latest) = &mut *self.blocked.lock();
        *count += 1;
        let is_new = !latest.iter().any(|(_, earlier)| *earlier == blocked);
        latest.retain(|(_, earlier)| *earlier != blocked);
        latest.push_back((*count, blocked));
        if latest.len() > MAX_REMEMBERED {
            latest.pop_front();
        }
        is_new
    }

    pub fn mark(&self) -> u64 {
        self.blocked.lock().0
    }

    pub fn blocked_since(&self, mark: u64) -> Vec<BlockedHost> {
        let (_, latest) = &*self.blocked.lock();
        latest
            .iter()
            .filter(|(count, _)| *count > mark)
            .map(|(_, blocked)| blocked.clone())
            .collect()
    }
}
