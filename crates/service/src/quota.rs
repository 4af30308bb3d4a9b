//! Admits requests and work, by how much each tenant has in use and how fast it is asking.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use shutfast_api::{Code, Error};
use shutfast_store::Token;
use tokio::sync::Notify;

use crate::descriptors::{max_port_connections, max_requests_per_tenant};
use crate::errors::shutting_down;
use crate::settings::CurrentSettings;

/// This keeps a flood of bad requests from filling the disk through the audit log.
const MAX_RECORDED_REFUSALS_PER_SECOND: u32 = 20;
const REFUSAL_BURST: u32 = 200;
/// This leaves room to cancel or look at runs while every run is waited for.
const SPARE_REQUESTS: u64 = 64;
/// A quarter of the server's connections.
const MAX_PATIENT_REQUESTS: u64 = 2048;

/// What each tenant has in use.
pub struct Quotas {
    settings: Arc<CurrentSettings>,
    accounts: Arc<TenantAccounts>,
    is_draining: AtomicBool,
}

/// Callers without a valid token share the empty name, which no tenant can have.
type TenantAccounts = Mutex<HashMap<String, Account>>;

#[derive(Default)]
struct Account {
    open_requests: u64,
    patient_requests: u64,
    port_connections: u64,
    runs: u64,
    run_ended: Arc<Notify>,
    file_calls: u64,
    requests: LeakyBucket,
    port_requests: LeakyBucket,
    refusals: LeakyBucket,
    denials: LeakyBucket,
    unrecorded_refusals: u64,
}

#[derive(Default)]
struct LeakyBucket {
    level: f64,
    last_checked: Option<Instant>,
}

/// A share of a tenant's quota, which is given back when this is dropped.
pub struct Permit {
    accounts: Arc<TenantAccounts>,
    tenant: String,
    kind: PermitKind,
}

#[derive(Clone, Copy)]
enum PermitKind {
    Request,
    PatientRequest,
    PortConnection,
    Run,
    FileCall,
}

impl Account {
    fn count_of(&mut self, kind: PermitKind) -> &mut u64 {
        match kind {
            PermitKind::Request => &mut self.open_requests,
            PermitKind::PatientRequest => &mut self.patient_requests,
            PermitKind::PortConnection => &mut self.port_connections,
            PermitKind::Run => &mut self.runs,
            PermitKind::FileCall => &mut self.file_calls,
        }
    }
}

impl LeakyBucket {
    fn admit(&mut self, rate: u32, burst: u32) -> bool {
        let now = Instant::now();
        if let Some(last_checked) = self.last_checked {
            let leaked = (now - last_checked).as_secs_f64() * f64::from(rate);
            self.level = (self.level - leaked).max(0.0);
        }
        self.last_checked = Some(now);
        let has_room = self.level + 1.0 <= f64::from(burst);
        if has_room {
            self.level += 1.0;
        }
        has_room
    }
}

impl Quotas {
    pub(crate) fn new(settings: Arc<CurrentSettings>) -> Self {
        Self {
            settings,
            accounts: Arc::default(),
            is_draining: AtomicBool::new(false),
        }
    }

    /// Counts a request against its tenant's rate, and against its open requests.
    pub fn admit_request(&self, who: &Token) -> Result<Permit, Error> {
        let settings = self.settings.get();
        let allowed = settings.config.tenant(&who.tenant);
        let max_open = 4 * u64::from(allowed.concurrent_runs.0) + SPARE_REQUESTS;
        self.check_rate(who, |account| &mut account.requests)?;
        self.open_request(who, PermitKind::Request, max_open)
    }

    fn check_rate(
        &self,
        who: &Token,
        bucket: fn(&mut Account) -> &mut LeakyBucket,
    ) -> Result<(), Error> {
        let settings = self.settings.get();
        let rate = settings.config.tenant(&who.tenant).requests_per_second.0;
        if !self.with_account(&who.tenant, |account| bucket(account).admit(rate, rate)) {
            return Err(exceeded(rate.into(), "requests a second", "slow down"));
        }
        Ok(())
    }

    /// Connections to ports have a count and a rate of their own, so that they cannot keep their tenant from the API.
    pub fn admit_port_connection(&self, who: &Token) -> Result<Permit, Error> {
        self.check_rate(who, |account| &mut account.port_requests)?;
        let permit = self.open_request(who, PermitKind::PortConnection, self.port_share())?;
        let accounts = self.accounts.lock();
        let open: u64 = accounts.values().map(|each| each.port_connections).sum();
        drop(accounts);
        if open > max_port_connections() {
            let message = "the server has as many connections to ports as it can hold";
            return Err(Error::new(Code::ServerBusy, message, "try again"));
        }
        Ok(permit)
    }

    /// Fails if a tenant that has this many URLs for ports may not have another.
    pub fn check_port_urls(&self, count: usize) -> Result<(), Error> {
        let max = self.port_share();
        if count as u64 >= max {
            return Err(exceeded(
                max,
                "URLs for ports",
                "delete a sandbox that has some",
            ));
        }
        Ok(())
    }

    /// Fails if a server that listens at this many URLs' addresses, for all tenants, may not listen at another.
    pub fn check_port_listeners(&self, count: usize) -> Result<(), Error> {
        if count as u64 >= max_port_connections() {
            let message = "the server has as many URLs for ports as it can listen at";
            let remedy = "try again, or have the operator set `sandbox_domain` under [server]";
            return Err(Error::new(Code::ServerBusy, message, remedy));
        }
        Ok(())
    }

    fn port_share(&self) -> u64 {
        let is_shared = self.settings.get().descriptor_shares.is_some();
        max_port_connections() / if is_shared { 2 } else { 1 }
    }

    /// Counts a request that will wait for its turn to run. Waiting holds its rate down.
    pub fn admit_patient_request(&self, who: &Token) -> Result<Permit, Error> {
        self.open_request(who, PermitKind::PatientRequest, MAX_PATIENT_REQUESTS)
    }

    /// On a shared server, requests of every kind must also fit in the tenant's share of the connections.
    fn open_request(&self, who: &Token, kind: PermitKind, max: u64) -> Result<Permit, Error> {
        let what = match kind {
            PermitKind::PortConnection => "connections to ports",
            _ => "open requests",
        };
        let permit = self.take(who, kind, max, what)?;
        if self.settings.get().descriptor_shares.is_some() {
            let share = max_requests_per_tenant();
            let open = self.with_account(&who.tenant, |account| {
                account.open_requests + account.patient_requests + account.port_connections
            });
            if open > share {
                return Err(exceeded(share, "open requests", "wait for one to end"));
            }
        }
        Ok(permit)
    }

    /// Waits for a place among the tenant's concurrent runs. This never blocks, and has no time limit.
    pub async fn wait_for_work(&self, who: &Token) -> Result<Permit, Error> {
        let run_ended = self.with_account(&who.tenant, |account| account.run_ended.clone());
        loop {
            let mut ended = pin!(run_ended.notified());
            ended.as_mut().enable();
            match self.begin_work(who) {
                Err(error) if error.code == Code::QuotaExceeded => ended.await,
                begun => return begun,
            }
        }
    }

    /// Counts a run, or the creation of a sandbox, against its tenant's concurrent runs.
    pub fn begin_work(&self, who: &Token) -> Result<Permit, Error> {
        self.begin(who, PermitKind::Run, "concurrent runs")
    }

    /// File calls have a count of their own, so that a tenant can read what its background runs write.
    pub(crate) fn begin_file_call(&self, who: &Token) -> Result<Permit, Error> {
        self.begin(who, PermitKind::FileCall, "concurrent file calls")
    }

    fn begin(&self, who: &Token, kind: PermitKind, what: &str) -> Result<Permit, Error> {
        self.check_open()?;
        let settings = self.settings.get();
        let max = u64::from(settings.config.tenant(&who.tenant).concurrent_runs.0);
        self.take(who, kind, max, what)
    }

    fn take(&self, who: &Token, kind: PermitKind, max: u64, what: &str) -> Result<Permit, Error> {
        self.with_account(&who.tenant, |account| {
            let count = account.count_of(kind);
            if *count >= max {
                return Err(exceeded(max, what, "wait for one to end"));
            }
            *count += 1;
            Ok(())
        })?;
        Ok(self.permit(who, kind))
    }

    /// Refuses all work from now on.
    pub(crate) fn start_draining(&self) {
        self.is_draining.store(true, Ordering::SeqCst);
        for account in self.accounts.lock().values() {
            account.run_ended.notify_waiters();
        }
    }

    pub(crate) fn check_open(&self) -> Result<(), Error> {
        if self.is_draining.load(Ordering::SeqCst) {
            return Err(shutting_down());
        }
        Ok(())
    }

    pub(crate) fn has_work_in_progress(&self) -> bool {
        self.accounts
            .lock()
            .values()
            .any(|account| account.runs + account.file_calls > 0)
    }

    /// Whether to record why the gate denied a run. That it did so is recorded like any other refusal.
    pub(crate) fn denial_is_due(&self, tenant: &str) -> bool {
        self.with_account(tenant, |account| {
            account
                .denials
                .admit(MAX_RECORDED_REFUSALS_PER_SECOND, REFUSAL_BURST)
        })
    }

    /// If a refusal is to be recorded, this gives the number that were only counted since the last one.
    pub fn refusal_is_due(&self, tenant: Option<&str>) -> Option<u64> {
        self.with_account(tenant.unwrap_or_default(), |account| {
            if account
                .refusals
                .admit(MAX_RECORDED_REFUSALS_PER_SECOND, REFUSAL_BURST)
            {
                return Some(std::mem::take(&mut account.unrecorded_refusals));
            }
            account.unrecorded_refusals += 1;
            None
        })
    }

    fn with_account<T>(&self, tenant: &str, change: impl FnOnce(&mut Account) -> T) -> T {
        change(self.accounts.lock().entry(tenant.into()).or_default())
    }

    fn permit(&self, who: &Token, kind: PermitKind) -> Permit {
        Permit {
            accounts: self.accounts.clone(),
            tenant: who.tenant.clone(),
            kind,
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(account) = self.accounts.lock().get_mut(&self.tenant) {
            *account.count_of(self.kind) -= 1;
            if matches!(self.kind, PermitKind::Run) {
                account.run_ended.notify_one();
            }
        }
    }
}

pub(crate) fn exceeded(quota: u64, what: &str, remedy: &str) -> Error {
    Error::new(
        Code::QuotaExceeded,
        format!("this tenant is at its quota of {quota} {what}"),
        format!("{remedy}, or ask the operator to raise it"),
    )
}
