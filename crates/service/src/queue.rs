//! Makes runs wait until the server has memory for them, and paced runs until it has a CPU too.
//!
//! `ledger` says what fits, and `waiting` says who is next. One thread keeps the figures fresh, lets waiting runs
//! in as others settle down, and ends a sandbox if those that were let in outgrow the budget.

use std::sync::{Arc, Weak};
use std::thread::Thread;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_backends::{MachineMemory, MemorySupply};
use shutfast_runtime::{Instance, Observer};
use shutfast_store::{Actor, Store};
use tokio::sync::oneshot;

use crate::budget::{MemoryCeiling, margin, memory_budget};
use crate::errors::{log_if_failed, shutting_down};
use crate::handle::RunHandle;
use crate::ledger::{Eviction, LoadLedger, Pace, RunClaim};
use crate::settings::CurrentSettings;
use crate::waiting::{Waiter, WaitingLines};

/// How often the figures are read while runs wait, while anything runs, and otherwise.
const WAITING_INTERVAL: Duration = Duration::from_millis(8);
const ACTIVE_INTERVAL: Duration = Duration::from_millis(25);
const IDLE_INTERVAL: Duration = Duration::from_millis(500);
/// With less room than this, the figures are read as often as while runs wait.
const TIGHT_ROOM_BYTES: u64 = 1 << 30;
/// A smaller fall in the machine's available memory is noise.
const MIN_FALL_BYTES: u64 = 1 << 20;
/// A low guess at how fast the kernel frees an ended sandbox's memory. Until it has, no other is ended in its place.
const FREED_BYTES_PER_MS: u64 = 4 << 20;

pub struct RunQueue {
    state: Arc<Mutex<QueueState>>,
    settings: Arc<CurrentSettings>,
    watcher: Thread,
}

struct QueueState {
    ledger: LoadLedger,
    lines: WaitingLines,
    /// The watcher's present pause.
    interval: Duration,
    waited_runs: u64,
    waited_time: Duration,
    evictions: u64,
}

pub struct QueueStatus {
    pub waiting_runs: usize,
    /// How many runs have had to wait since the server started, and for how long in all.
    pub waited_runs: u64,
    pub waited_time: Duration,
    pub budget_bytes: u64,
    pub used_bytes: u64,
    pub charged_bytes: u64,
    pub evictions: u64,
}

/// A run's place in the queue or in the ledger, which is given back when this is dropped.
pub(crate) struct QueuePlace<'a> {
    queue: &'a RunQueue,
    handle: &'a RunHandle,
}

impl RunQueue {
    pub(crate) fn start(settings: Arc<CurrentSettings>, store: Arc<Store>) -> Result<Self, Error> {
        let machine = MachineMemory::find().map_err(cannot_watch)?;
        let supply = machine.read().map_err(cannot_watch)?;
        let cpus = thread::available_parallelism().map_err(cannot_watch)?;
        let budget = memory_budget(settings.get().config.server.memory_budget, supply, 0);
        let state = Arc::new(Mutex::new(QueueState {
            ledger: LoadLedger::new(budget, cpus.get()),
            lines: WaitingLines::default(),
            interval: IDLE_INTERVAL,
            waited_runs: 0,
            waited_time: Duration::ZERO,
            evictions: 0,
        }));
        let watcher = QueueWatcher {
            state: Arc::downgrade(&state),
            settings: Arc::downgrade(&settings),
            store: Arc::downgrade(&store),
            machine,
            supply,
            ceiling: MemoryCeiling::new(cpus.get()),
            freeing_bytes: 0,
            last_look: Instant::now(),
        };
        let watcher = thread::Builder::new().spawn(|| watcher.run());
        Ok(Self {
            state,
            settings,
            watcher: watcher.map_err(cannot_watch)?.thread().clone(),
        })
    }

    /// Counts a persistent sandbox's instance for as long as it lives.
    pub(crate) fn watch(&self, tenant: &str, sandbox: &str, instance: &Instance) {
        let gauge = instance.gauge();
        self.state.lock().ledger.watch(tenant, sandbox, gauge);
    }

    /// Returns when the run may start or has been cancelled, and holds no thread until then.
    pub(crate) async fn enter<'a>(
        &'a self,
        handle: &'a RunHandle,
        memory_limit: u64,
        pace: Option<Pace>,
        observer: &mut dyn Observer,
    ) -> Result<QueuePlace<'a>, Error> {
        let claim = RunClaim {
            run: handle.id().into(),
            holder: holder_of(handle).into(),
            is_one_shot: handle.summary.sandbox.is_none(),
            memory_limit,
            pace,
            control: handle.control.clone(),
        };
        let since = Instant::now();
        let (answer, mut answered) = oneshot::channel();
        let waiter = Waiter {
            claim,
            since,
            answer,
        };
        self.join(&handle.who.tenant, waiter);
        let place = QueuePlace {
            queue: self,
            handle,
        };
        if let Ok(answer) = answered.try_recv() {
            return answer.map(|()| place);
        }

        handle.set_queued(true);
        observer.queued();
        let answer = tokio::select! {
            answer = answered => answer.unwrap_or_else(|_| Err(shutting_down())),
            // A cancelled run goes on to its result like any other, and its program never starts.
            () = handle.cancelled() => Ok(()),
        };
        handle.set_queued(false);
        let mut state = self.state.lock();
        state.lines.leave(&handle.who.tenant, handle.id());
        state.waited_runs += 1;
        state.waited_time += since.elapsed();
        drop(state);
        answer.map(|()| place)
    }

    fn join(&self, tenant: &str, waiter: Waiter) {
        let timeout = self.settings.get().config.server.queue_timeout.0;
        let mut state = self.state.lock();
        let QueueState { ledger, lines, .. } = &mut *state;
        if waiter.claim.pace.is_none() && ledger.need_of(tenant, &waiter.claim) == 0 {
            // It takes nothing from those that wait, so it need not stand behind them.
            ledger.admit(tenant, waiter.claim);
            drop(waiter.answer.send(Ok(())));
        } else {
            lines.join(tenant, waiter);
            lines.let_in(ledger, timeout);
        }
        let interval = state.wanted_interval();
        if interval < state.interval {
            state.interval = interval;
            self.watcher.unpark();
        }
    }

    pub fn status(&self) -> QueueStatus {
        let state = self.state.lock();
        let totals = state.ledger.totals();
        QueueStatus {
            waiting_runs: state.lines.count(),
            waited_runs: state.waited_runs,
            waited_time: state.waited_time,
            budget_bytes: state.ledger.budget,
            used_bytes: totals.used_bytes,
            charged_bytes: totals.charged_bytes,
            evictions: state.evictions,
        }
    }
}

impl QueueState {
    fn wanted_interval(&self) -> Duration {
        let is_active = self.ledger.is_active();
        let is_tight = self.ledger.totals().used_bytes + TIGHT_ROOM_BYTES > self.ledger.budget;
        if !self.lines.is_empty() || (is_active && is_tight) {
            WAITING_INTERVAL
        } else if is_active {
            ACTIVE_INTERVAL
        } else {
            IDLE_INTERVAL
        }
    }
}

impl Drop for QueuePlace<'_> {
    fn drop(&mut self) {
        let timeout = self.queue.settings.get().config.server.queue_timeout.0;
        let tenant = &self.handle.who.tenant;
        let mut state = self.queue.state.lock();
        let QueueState { ledger, lines, .. } = &mut *state;
        lines.leave(tenant, self.handle.id());
        ledger.release(tenant, holder_of(self.handle), self.handle.id());
        lines.let_in(ledger, timeout);
    }
}

fn holder_of(handle: &RunHandle) -> &str {
    handle.summary.sandbox.as_deref().unwrap_or(handle.id())
}

/// The queue's thread. It keeps nothing of the service alive, and ends when that is gone.
struct QueueWatcher {
    state: Weak<Mutex<QueueState>>,
    settings: Weak<CurrentSettings>,
    store: Weak<Store>,
    machine: MachineMemory,
    supply: MemorySupply,
    ceiling: MemoryCeiling,
    /// What evicted sandboxes may still hold.
    freeing_bytes: u64,
    last_look: Instant,
}

impl QueueWatcher {
    fn run(mut self) {
        while let Some(interval) = self.look() {
            thread::park_timeout(interval);
        }
    }

    /// Returns how long to pause, or `None` if the service has gone.
    fn look(&mut self) -> Option<Duration> {
        let settings = self.settings.upgrade()?.get();
        let configured = settings.config.server.memory_budget;
        let timeout = settings.config.server.queue_timeout;
        drop(settings);
        let available_before = self.supply.available;
        // This fails only while descriptors have run out, when no sandbox can be built either.
        if let Ok(supply) = self.machine.read() {
            self.supply = supply;
        }
        let freed = self.last_look.elapsed().as_millis() as u64 * FREED_BYTES_PER_MS;
        self.freeing_bytes = self.freeing_bytes.saturating_sub(freed);
        self.last_look = Instant::now();

        let shared = self.state.upgrade()?;
        let mut state = shared.lock();
        let QueueState { ledger, lines, .. } = &mut *state;
        ledger.recount();
        let used = ledger.totals().used_bytes + self.freeing_bytes;
        ledger.ceiling = self.ceiling.update(configured, self.supply, used);
        let mut evictions = Vec::new();
        while ledger.totals().used_bytes > ledger.ceiling
            && let Some(eviction) = ledger.evict_largest()
        {
            self.freeing_bytes += eviction.bytes;
            evictions.push(eviction);
        }
        let available = self.supply.available;
        if available < margin(self.supply) && available + MIN_FALL_BYTES < available_before {
            // The next look must know whether it is the sandboxes that are taking the rest.
            ledger.refresh_gauges();
        }
        // What is about to be free is not given away yet.
        ledger.budget = memory_budget(configured, self.supply, ledger.totals().used_bytes);
        let now = Instant::now();
        lines.let_in(ledger, timeout.0);
        lines.refuse_overdue(ledger, timeout, now);
        state.evictions += evictions.len() as u64;
        state.interval = state.wanted_interval();
        let interval = state.interval;
        drop(state);

        for eviction in evictions {
            record_eviction(&*self.store.upgrade()?, &eviction);
        }
        Some(interval)
    }
}

fn record_eviction(store: &Store, eviction: &Eviction) {
    let Eviction {
        tenant,
        holder,
        bytes,
    } = eviction;
    tracing::warn!(
        tenant,
        id = holder,
        bytes,
        "the memory budget was passed, so a sandbox was ended"
    );
    let details = json!({ "id": holder, "memory_bytes": bytes });
    log_if_failed(store.record("sandbox_evicted", Actor::server_for(tenant), &details));
}

fn cannot_watch(error: io::Error) -> Error {
    Error::new(
        Code::Internal,
        format!("the server could not start to watch the machine's memory: {error}"),
        "check that /proc is mounted, and ulimit -u",
    )
}
