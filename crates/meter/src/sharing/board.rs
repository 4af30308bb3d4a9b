//! What the sandboxes of one server have lately wanted of the CPUs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::division::CpuClaim;

/// A claim counts for this long, which covers the gaps between one tenant's short runs.
const CLAIM_LIFETIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct CpuBoard(Mutex<Postings>);

#[derive(Default)]
struct Postings {
    /// By sandbox.
    measured: HashMap<u64, Posting>,
    /// The sandbox in which each tenant last began some work. Short work ends before it can be measured.
    begun: HashMap<Arc<str>, (u64, Instant)>,
}

#[derive(Clone)]
pub(super) struct Posting {
    pub claim: CpuClaim,
    /// The CPUs that the sandbox would use, or `None` if they are not known.
    pub cpus: Option<Arc<[usize]>>,
    at: Instant,
}

impl CpuBoard {
    fn lock(&self) -> MutexGuard<'_, Postings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_beginning(&self, tenant: &Arc<str>, sandbox: u64) {
        self.lock()
            .begun
            .insert(tenant.clone(), (sandbox, Instant::now()));
    }

    pub(super) fn post(&self, claim: CpuClaim, cpus: Arc<[usize]>) {
        let posting = Posting {
            claim,
            cpus: Some(cpus),
            at: Instant::now(),
        };
        self.lock().measured.insert(posting.claim.sandbox, posting);
    }

    pub(super) fn withdraw(&self, sandbox: u64) {
        self.lock().measured.remove(&sandbox);
    }

    /// The present claims of every other sandbox.
    pub(super) fn rivals_of(&self, own: u64) -> Vec<Posting> {
        let now = Instant::now();
        let is_fresh = |at: Instant| now.saturating_duration_since(at) < CLAIM_LIFETIME;
        let mut postings = self.lock();
        postings.measured.retain(|_, posting| is_fresh(posting.at));
        postings.begun.retain(|_, (_, at)| is_fresh(*at));
        let mut rivals: Vec<_> = postings.measured.values().cloned().collect();
        for (tenant, &(sandbox, at)) in &postings.begun {
            if !postings.measured.contains_key(&sandbox) {
                let claim = CpuClaim {
                    tenant: tenant.clone(),
                    sandbox,
                    runnable: 1,
                };
                rivals.push(Posting {
                    claim,
                    cpus: None,
                    at,
                });
            }
        }
        rivals.retain(|rival| rival.claim.sandbox != own);
        rivals
    }
}
