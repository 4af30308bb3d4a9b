//! Counts the memory and CPUs that each tenant's sandboxes take, and judges whether one more run fits.
//!
//! A sandbox is charged what it really uses. While a run in it has just started or is still growing, it is
//! charged its whole memory limit instead, because nothing says yet where it will stop.

use std::collections::HashMap;
use std::ops::{AddAssign, SubAssign};
use std::time::{Duration, Instant};

use shutfast_runtime::{Demand, DemandGauge, RunControl};

/// CPUs are counted in halves.
const ONE_CPU: u64 = 2;
/// A tenant that holds much leaves one part in this many of the budget for the others.
const SPARE_PARTS: u64 = 8;
/// A tenant holds next to nothing if it has less than one part in this many.
const LIGHT_PARTS: u64 = 16;
/// Ending a smaller sandbox would lose its work and free too little to matter.
const MIN_EVICTED_BYTES: u64 = 16 << 20;
/// A run that lasts longer is not one of the very short ones that may share a CPU.
const MAX_SHARING_TIME: Duration = Duration::from_millis(100);

/// How much of a CPU a paced run waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pace {
    /// Half of one at first, and then as `Whole`. This keeps the CPUs busy between very short runs.
    Shared,
    /// One, while it is not asleep.
    #[default]
    Whole,
    /// One, even while it and the other paced runs are asleep.
    Reserved,
}

/// What a run asks for.
pub(crate) struct RunClaim {
    pub run: String,
    /// The persistent sandbox's id, or else the run's. Runs in one sandbox share its memory limit.
    pub holder: String,
    pub is_one_shot: bool,
    pub memory_limit: u64,
    pub pace: Option<Pace>,
    pub control: RunControl,
}

/// The sums for one sandbox, or for all of a tenant's.
#[derive(Clone, Copy, Default)]
pub(crate) struct LedgerTotals {
    pub used_bytes: u64,
    pub charged_bytes: u64,
    cpu_halves: u64,
    /// The part of `cpu_halves` that paced runs take.
    paced_cpu_halves: u64,
    paced_runs: u64,
    runs: u64,
}

/// A sandbox, and the runs that were let into it.
#[derive(Default)]
struct Holder {
    gauge: Option<DemandGauge>,
    claims: Vec<RunClaim>,
    last_admitted: Option<Instant>,
    totals: LedgerTotals,
}

#[derive(Default)]
struct TenantLedger {
    holders: HashMap<String, Holder>,
    totals: LedgerTotals,
}

pub(crate) struct LoadLedger {
    pub budget: u64,
    /// The use above which a sandbox is ended. It is at least the budget.
    pub ceiling: u64,
    cpu_halves: u64,
    tenants: HashMap<String, TenantLedger>,
}

/// A sandbox that was ended to bring the server back within its budget.
pub(crate) struct Eviction {
    pub tenant: String,
    pub holder: String,
    pub bytes: u64,
}

impl Holder {
    fn count(&mut self, budget: u64) -> LedgerTotals {
        if self.gauge.is_none() {
            let one_shot = self.claims.iter().find(|claim| claim.is_one_shot);
            self.gauge = one_shot.and_then(|claim| claim.control.gauge());
        }
        let measured = self.gauge.as_ref().and_then(DemandGauge::read);
        if measured.is_none() {
            self.gauge = None;
        }
        let demand = measured.unwrap_or(Demand::STARTING);
        let is_starting = self.claims.iter().any(|claim| !claim.control.has_started());
        let mut totals = LedgerTotals {
            used_bytes: demand.memory_bytes,
            charged_bytes: demand.memory_bytes,
            runs: self.claims.len() as u64,
            ..LedgerTotals::default()
        };
        // A run whose instance has ended may still be waiting for a slow reader.
        let is_active = is_starting || measured.is_some();
        if is_active && (is_starting || demand.may_grow) {
            for claim in &self.claims {
                totals.charged_bytes = totals.charged_bytes.max(claim.reservation(budget));
            }
        }
        let busy_threads = match is_active {
            true => u64::from(demand.busy_threads.max(is_starting.into())),
            false => 0,
        };
        let pace = self.claims.iter().find_map(|claim| claim.pace);
        let is_young = |admitted: Instant| admitted.elapsed() < MAX_SHARING_TIME;
        totals.cpu_halves = match pace {
            Some(Pace::Shared) if self.last_admitted.is_some_and(is_young) => busy_threads,
            Some(Pace::Reserved) => busy_threads.max(1) * ONE_CPU,
            Some(Pace::Shared | Pace::Whole) | None => busy_threads * ONE_CPU,
        };
        if pace.is_some() {
            totals.paced_cpu_halves = totals.cpu_halves;
            totals.paced_runs = 1;
        }
        totals
    }

    /// Counts again, and corrects `sum`. Returns whether there is anything left to count.
    fn recount(&mut self, sum: &mut LedgerTotals, budget: u64) -> bool {
        *sum -= self.totals;
        self.totals = self.count(budget);
        *sum += self.totals;
        self.gauge.is_some() || !self.claims.is_empty()
    }
}

impl RunClaim {
    /// A limit near the whole budget would otherwise keep the run out for as long as anything else exists.
    fn reservation(&self, budget: u64) -> u64 {
        self.memory_limit.min(budget / 2)
    }
}

impl LoadLedger {
    pub fn new(budget: u64, cpus: usize) -> Self {
        Self {
            budget,
            ceiling: budget,
            cpu_halves: cpus as u64 * ONE_CPU,
            tenants: HashMap::new(),
        }
    }

    /// Counts a persistent sandbox's instance for as long as it lives.
    pub fn watch(&mut self, tenant: &str, sandbox: &str, gauge: DemandGauge) {
        self.change(tenant, sandbox, |holder| holder.gauge = Some(gauge));
    }

    pub fn admit(&mut self, tenant: &str, claim: RunClaim) {
        let id = claim.holder.clone();
        self.change(tenant, &id, |holder| {
            holder.claims.push(claim);
            holder.last_admitted = Some(Instant::now());
        });
    }

    pub fn release(&mut self, tenant: &str, holder: &str, run: &str) {
        let is_one_shot = holder == run;
        self.change(tenant, holder, |holder| {
            holder.claims.retain(|claim| claim.run != run);
            if is_one_shot {
                holder.gauge = None;
            }
        });
    }

    fn change(&mut self, tenant: &str, id: &str, change: impl FnOnce(&mut Holder)) {
        let ledger = self.tenants.entry(tenant.into()).or_default();
        let holder = ledger.holders.entry(id.into()).or_default();
        change(holder);
        if !holder.recount(&mut ledger.totals, self.budget) {
            ledger.holders.remove(id);
        }
    }

    /// Reads every gauge.
    pub fn recount(&mut self) {
        let budget = self.budget;
        self.tenants.retain(|_, TenantLedger { holders, totals }| {
            holders.retain(|_, holder| holder.recount(totals, budget));
            !holders.is_empty()
        });
    }

    /// Has each sandbox that has a run measured again at once.
    pub fn refresh_gauges(&self) {
        let holders = self
            .tenants
            .values()
            .flat_map(|ledger| ledger.holders.values());
        for holder in holders.filter(|holder| !holder.claims.is_empty()) {
            if let Some(gauge) = &holder.gauge {
                gauge.refresh();
            }
        }
    }

    pub fn totals(&self) -> LedgerTotals {
        let mut sum = LedgerTotals::default();
        for ledger in self.tenants.values() {
            sum += ledger.totals;
        }
        sum
    }

    pub fn totals_of(&self, tenant: &str) -> LedgerTotals {
        let ledger = self.tenants.get(tenant);
        ledger.map(|ledger| ledger.totals).unwrap_or_default()
    }

    /// Whether anything is running, so that the figures can change soon.
    pub fn is_active(&self) -> bool {
        let totals = self.totals();
        totals.runs + totals.cpu_halves > 0
    }

    /// How much more its sandbox would be charged with this run in it.
    pub fn need_of(&self, tenant: &str, claim: &RunClaim) -> u64 {
        let ledger = self.tenants.get(tenant);
        let holder = ledger.and_then(|ledger| ledger.holders.get(&claim.holder));
        let charged = holder.map_or(0, |holder| holder.totals.charged_bytes);
        claim.reservation(self.budget).saturating_sub(charged)
    }

    /// A tenant must leave as much free as it holds itself, up to a bound, so that another always finds room.
    pub fn has_memory_for(&self, tenant: &str, claim: &RunClaim) -> bool {
        let need = self.need_of(tenant, claim);
        let max_spare = claim
            .reservation(self.budget)
            .max(self.budget / SPARE_PARTS);
        let spare = self.totals_of(tenant).charged_bytes.min(max_spare);
        need == 0 || self.totals().charged_bytes + need + spare <= self.budget
    }

    /// Whether a tenant that holds next to nothing is kept out by one whose sandboxes grew after they were let in.
    /// Its run may then pass the budget. If the memory is really used, the other tenant loses a sandbox.
    pub fn is_shut_out(&self, tenant: &str, claim: &RunClaim) -> bool {
        let own = self.totals_of(tenant).charged_bytes;
        let wanted = own + claim.reservation(self.budget);
        let holds_more = |other: &TenantLedger| other.totals.used_bytes > wanted;
        own <= self.budget / LIGHT_PARTS
            && self.totals().charged_bytes <= self.ceiling
            && self.tenants.values().any(holds_more)
    }

    /// A tenant may use the CPUs that others leave idle, and its equal share in any case.
    pub fn has_cpu_for(&self, tenant: &str, pace: Pace) -> bool {
        let own = self.totals_of(tenant);
        let mut busy_tenants = 1;
        let mut idle = self.cpu_halves;
        for (name, other) in &self.tenants {
            if name != tenant && other.totals.cpu_halves > 0 {
                busy_tenants += 1;
                idle = idle.saturating_sub(other.totals.cpu_halves);
            }
        }
        let share = idle.max(self.cpu_halves / busy_tenants);
        match pace {
            Pace::Shared => own.paced_cpu_halves == 0 || own.cpu_halves < share,
            Pace::Whole => own.paced_cpu_halves == 0 || own.cpu_halves + ONE_CPU <= share,
            Pace::Reserved => {
                let taken = own.cpu_halves.max(own.paced_runs * ONE_CPU);
                own.paced_runs == 0 || taken + ONE_CPU <= share
            }
        }
    }

    /// Ends the largest sandbox of the tenant that uses most, if it is large enough to matter.
    pub fn evict_largest(&mut self) -> Option<Eviction> {
        let (tenant, ledger) = self
            .tenants
            .iter_mut()
            .max_by_key(|(_, ledger)| ledger.totals.used_bytes)?;
        let (id, holder) = ledger
            .holders
            .iter_mut()
            .max_by_key(|(_, holder)| holder.totals.used_bytes)?;
        let bytes = holder.totals.used_bytes;
        if bytes < MIN_EVICTED_BYTES {
            return None;
        }
        holder.gauge.as_ref()?.evict();
        holder.recount(&mut ledger.totals, self.budget);
        Some(Eviction {
            tenant: tenant.clone(),
            holder: id.clone(),
            bytes,
        })
    }
}

impl AddAssign for LedgerTotals {
    fn add_assign(&mut self, other: Self) {
        self.used_bytes += other.used_bytes;
        self.charged_bytes += other.charged_bytes;
        self.cpu_halves += other.cpu_halves;
        self.paced_cpu_halves += other.paced_cpu_halves;
        self.paced_runs += other.paced_runs;
        self.runs += other.runs;
    }
}

impl SubAssign for LedgerTotals {
    fn sub_assign(&mut self, other: Self) {
        self.used_bytes -= other.used_bytes;
        self.charged_bytes -= other.charged_bytes;
        self.cpu_halves -= other.cpu_halves;
        self.paced_cpu_halves -= other.paced_cpu_halves;
        self.paced_runs -= other.paced_runs;
        self.runs -= other.runs;
    }
}
