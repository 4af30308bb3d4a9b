//! How much each tenant has in use, and how fast it is asking.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use shutfast_api::{Code, Error};
use shutfast_policy::Tenant;

/// So that a flood of bad requests cannot fill the disk through the audit log.
const RECORDED_REFUSALS_A_SECOND: u32 = 20;
const REFUSAL_BURST: u32 = 200;
/// Room to cancel or look at runs while every run is waited for.
const SPARE_REQUESTS: u64 = 64;

#[derive(Clone, Copy)]
pub(crate) enum Use {
    Request,
    /// A run, a file call, or the making of a sandbox.
    Work,
}

/// By tenant. Callers without a valid token share the empty name, which no tenant can have.
#[derive(Default)]
pub(crate) struct Quotas(Mutex<HashMap<String, Account>>);

#[derive(Default)]
struct Account {
    in_use: [u64; 2],
    requests: Bucket,
    refusals: Bucket,
    skipped_refusals: u64,
    denials: Bucket,
}

/// A leaky bucket.
#[derive(Default)]
struct Bucket {
    level: f64,
    last_filled: Option<Instant>,
}

impl Bucket {
    fn admits(&mut self, rate: u32, burst: u32) -> bool {
        let since = self
            .last_filled
            .replace(Instant::now())
            .map_or(0.0, |last| last.elapsed().as_secs_f64());
        self.level = (self.level - since * f64::from(rate)).max(0.0);
        let admits = self.level + 1.0 <= f64::from(burst);
        self.level += f64::from(admits);
        admits
    }
}

/// Given back when dropped.
pub struct Permit {
    quotas: Arc<Quotas>,
    tenant: String,
    kind: Use,
}

impl Quotas {
    pub fn take(
        self: &Arc<Self>,
        tenant: &str,
        allowed: &Tenant,
        kind: Use,
    ) -> Result<Permit, Error> {
        let mut accounts = self.0.lock();
        let account = accounts.entry(tenant.into()).or_default();
        let (runs, rate) = (
            u64::from(allowed.concurrent_runs.0),
            allowed.requests_per_second.0,
        );
        let (most, what) = match kind {
            Use::Request if !account.requests.admits(rate, rate) => {
                return Err(exceeded(rate.into(), "requests a second", "slow down"));
            }
            Use::Request => (4 * runs + SPARE_REQUESTS, "open requests"),
            Use::Work => (runs, "concurrent runs"),
        };
        if account.in_use[kind as usize] >= most {
            return Err(exceeded(most, what, "wait for one to end"));
        }
        account.in_use[kind as usize] += 1;
        Ok(Permit {
            quotas: self.clone(),
            tenant: tenant.into(),
            kind,
        })
    }

    pub fn work_in_progress(&self) -> u64 {
        self.0
            .lock()
            .values()
            .map(|account| account.in_use[Use::Work as usize])
            .sum()
    }

    /// Whether to record why the gate denied a run. That it did is a refusal like any other.
    pub fn denial_is_due(&self, tenant: &str) -> bool {
        self.0
            .lock()
            .entry(tenant.into())
            .or_default()
            .denials
            .admits(RECORDED_REFUSALS_A_SECOND, REFUSAL_BURST)
    }

    pub fn refusal_is_due(&self, tenant: Option<&str>) -> Option<u64> {
        let mut accounts = self.0.lock();
        let account = accounts
            .entry(tenant.unwrap_or_default().into())
            .or_default();
        if account
            .refusals
            .admits(RECORDED_REFUSALS_A_SECOND, REFUSAL_BURST)
        {
            return Some(std::mem::take(&mut account.skipped_refusals));
        }
        account.skipped_refusals += 1;
        None
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(account) = self.quotas.0.lock().get_mut(&self.tenant) {
            account.in_use[self.kind as usize] -= 1;
        }
    }
}

pub(crate) fn exceeded(most: u64, what: &str, remedy: &str) -> Error {
    let message = format!("this tenant is at its quota of {most} {what}");
    Error::new(
        Code::QuotaExceeded,
        message,
        format!("{remedy}, or ask the operator to raise it"),
    )
}
