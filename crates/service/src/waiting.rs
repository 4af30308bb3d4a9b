//! The runs that wait for memory or a CPU, and the order in which they are let in.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use shutfast_api::{Code, Error, HumanDuration, Size};
use tokio::sync::oneshot;

use crate::ledger::{LoadLedger, RunClaim};

/// How long a tenant that is shut out waits before its run may pass the budget. Most shortages end sooner.
const OVERDRAFT_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Waiter {
    pub claim: RunClaim,
    pub since: Instant,
    pub answer: oneshot::Sender<Result<(), Error>>,
}

/// One tenant's waiting runs, oldest first.
struct WaitingLine {
    waiters: VecDeque<Waiter>,
    last_moved: Instant,
}

/// Only tenants that have a waiting run have a line.
#[derive(Default)]
pub(crate) struct WaitingLines(HashMap<String, WaitingLine>);

impl WaitingLine {
    /// A batch queues many runs at once, so a paced run's time counts from when the line last moved.
    fn waited(&self, waiter: &Waiter, now: Instant) -> Duration {
        let since = match waiter.claim.pace {
            Some(_) => waiter.since.max(self.last_moved),
            None => waiter.since,
        };
        now.saturating_duration_since(since)
    }

    /// The place of the run that may start now. Only a run that waits for a CPU can be overtaken.
    fn next(&self, tenant: &str, ledger: &LoadLedger, timeout: Duration) -> Option<usize> {
        let now = Instant::now();
        let mut index = 0;
        let first = self.waiters.front()?;
        // A CPU is worth waiting for, but its lack is no reason to refuse a run.
        if let Some(pace) = first.claim.pace
            && !ledger.has_cpu_for(tenant, pace)
            && self.waited(first, now) < timeout
        {
            let is_unpaced = |waiter: &Waiter| waiter.claim.pace.is_none();
            index = self.waiters.iter().position(is_unpaced)?;
        }
        let Waiter { claim, since, .. } = &self.waiters[index];
        let may_overdraw = now - *since >= OVERDRAFT_DELAY.min(timeout / 2);
        let fits = ledger.has_memory_for(tenant, claim)
            || (may_overdraw && ledger.is_shut_out(tenant, claim));
        fits.then_some(index)
    }
}

impl WaitingLines {
    pub fn count(&self) -> usize {
        self.0.values().map(|line| line.waiters.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn join(&mut self, tenant: &str, waiter: Waiter) {
        let line = self.0.entry(tenant.into()).or_insert_with(|| WaitingLine {
            waiters: VecDeque::new(),
            last_moved: waiter.since,
        });
        line.waiters.push_back(waiter);
    }

    pub fn leave(&mut self, tenant: &str, run: &str) {
        if let Some(line) = self.0.get_mut(tenant) {
            line.waiters.retain(|waiter| waiter.claim.run != run);
        }
        self.0.retain(|_, line| !line.waiters.is_empty());
    }

    /// Lets in every run that fits. The tenant that is charged least goes first.
    pub fn let_in(&mut self, ledger: &mut LoadLedger, timeout: Duration) {
        loop {
            let ready = self.0.iter_mut().filter_map(|(tenant, line)| {
                let index = line.next(tenant, ledger, timeout)?;
                Some((tenant, line, index))
            });
            let fairest = ready.min_by_key(|(tenant, line, index)| {
                let charged = ledger.totals_of(tenant).charged_bytes;
                (charged, line.waiters[*index].since)
            });
            let Some((tenant, line, index)) = fairest else {
                break;
            };
            let waiter = line.waiters.remove(index).expect("it was just found");
            line.last_moved = Instant::now();
            ledger.admit(tenant, waiter.claim);
            // A run that no longer listens is about to give its place back.
            drop(waiter.answer.send(Ok(())));
        }
        self.0.retain(|_, line| !line.waiters.is_empty());
    }

    /// Refuses the runs that have waited for `timeout`. Call [`Self::let_in`] first.
    pub fn refuse_overdue(&mut self, ledger: &LoadLedger, timeout: HumanDuration, now: Instant) {
        for (tenant, line) in &mut self.0 {
            let is_overdue = |waiter: &Waiter| line.waited(waiter, now) >= timeout.0;
            if !line.waiters.iter().any(is_overdue) {
                continue;
            }
            for waiter in std::mem::take(&mut line.waiters) {
                if line.waited(&waiter, now) < timeout.0 {
                    line.waiters.push_back(waiter);
                } else {
                    // The run may have been cancelled at this very moment.
                    drop(waiter.answer.send(Err(no_memory(ledger, tenant, timeout))));
                }
            }
        }
        self.0.retain(|_, line| !line.waiters.is_empty());
    }
}

fn no_memory(ledger: &LoadLedger, tenant: &str, timeout: HumanDuration) -> Error {
    let whole_megabytes = |bytes: u64| Size(bytes >> 20 << 20);
    let budget = whole_megabytes(ledger.budget);
    let own = whole_megabytes(ledger.totals_of(tenant).charged_bytes);
    Error::new(
        Code::ServerBusy,
        format!(
            "nothing ran: it waited {timeout} for memory, and the server's budget of {budget} still has no room for it; this tenant holds {own}"
        ),
        "end some runs or sandboxes, ask for a lower memory limit, or have the operator raise server.memory_budget or server.queue_timeout",
    )
}
