//! What the proxy decided: for the audit log, and for a run's result.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use shutfast_api::{BlockedHost, Error};
use shutfast_policy::Destination;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Each decision is an audit entry, so an instance gets 200 a second once it has used its burst.
const DECISION_INTERVAL: Duration = Duration::from_millis(5);
/// How far an instance may get ahead of that rate.
const MAX_BURST: Duration = Duration::from_secs(10);
/// A decision holds a thread while its name is looked up, and all instances share the threads.
const MAX_CONCURRENT_DECISIONS: usize = 8;
const MAX_REMEMBERED: usize = 32;

/// The audit record of one request. It holds no path, query or header.
#[derive(Serialize)]
pub struct ProxyDecision {
    pub host: String,
    pub port: u16,
    pub allowed: bool,
    /// Why the request was blocked.
    pub reason: Option<String>,
    /// The addresses that may be dialled.
    pub addresses: Vec<IpAddr>,
    /// The names of the secrets that the connection may carry.
    pub secrets: Vec<String>,
}

/// Writes a decision to the audit log. It may block.
pub type DecisionRecorder = Arc<dyn Fn(&ProxyDecision) -> Result<(), Error> + Send + Sync>;

impl From<&BlockedHost> for ProxyDecision {
    fn from(blocked: &BlockedHost) -> Self {
        Self {
            host: blocked.host.clone(),
            port: blocked.port,
            allowed: false,
            reason: Some(blocked.reason.clone()),
            addresses: Vec::new(),
            secrets: Vec::new(),
        }
    }
}

/// A blocked request that no entry of the allow-list would let through.
pub(crate) fn blocked(destination: &Destination, reason: impl Into<String>) -> BlockedHost {
    BlockedHost {
        host: destination.host.to_string(),
        port: destination.port,
        reason: reason.into(),
        grant: None,
    }
}

/// Paces one proxy's decisions, records them, and remembers the latest blocked requests.
pub(crate) struct DecisionLog {
    concurrent: Arc<Semaphore>,
    recorder: Mutex<Option<DecisionRecorder>>,
    /// When the decisions so far would be over, at one for each [`DECISION_INTERVAL`].
    booked_until: Mutex<Instant>,
    history: Mutex<BlockedHistory>,
}

#[derive(Default)]
struct BlockedHistory {
    /// How many requests have been blocked in all.
    count: u64,
    /// The latest distinct ones, each with the value of `count` when it last happened.
    latest: VecDeque<(u64, BlockedHost)>,
}

impl DecisionLog {
    pub fn new() -> Self {
        Self {
            concurrent: Arc::new(Semaphore::new(MAX_CONCURRENT_DECISIONS)),
            recorder: Mutex::default(),
            booked_until: Mutex::new(Instant::now()),
            history: Mutex::default(),
        }
    }

    pub fn report_to(&self, recorder: DecisionRecorder) {
        *self.recorder.lock() = Some(recorder);
    }

    /// Waits until the rate and concurrency limits allow another decision. Hold the permit while making it.
    pub async fn wait_for_turn(&self) -> OwnedSemaphorePermit {
        let now = Instant::now();
        let lead = {
            let mut booked_until = self.booked_until.lock();
            *booked_until = now.max(*booked_until) + DECISION_INTERVAL;
            *booked_until - now
        };
        if let Some(pause) = lead.checked_sub(MAX_BURST) {
            tokio::time::sleep(pause).await;
        }
        let permit = self.concurrent.clone().acquire_owned().await;
        permit.expect("the semaphore is never closed")
    }

    /// Passes the decision to the recorder, if there is one. This blocks.
    pub fn record(&self, decision: &ProxyDecision) -> Result<(), Error> {
        let recorder = self.recorder.lock().clone();
        match recorder {
            Some(record) => record(decision),
            None => Ok(()),
        }
    }

    /// Keeps a blocked request for the run's result. Returns whether it differs from those already kept.
    pub fn remember(&self, blocked: BlockedHost) -> bool {
        let BlockedHistory { count, latest } = &mut *self.history.lock();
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
        self.history.lock().count
    }

    pub fn blocked_since(&self, mark: u64) -> Vec<BlockedHost> {
        let history = self.history.lock();
        let recent = history.latest.iter().filter(|(count, _)| *count > mark);
        recent.map(|(_, blocked)| blocked.clone()).collect()
    }
}
