//! Pods that were proved ahead of the request. Each is used once; with none ready, one is started cold.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_policy::{Limits, Policy};

use super::{Place, Ready};

/// So that a proof is never old, and an idle server holds no pods.
const LIFETIME: Duration = Duration::from_secs(300);
/// Requests choose their own limits, and each choice would get a pool.
const MAX_POOLS: usize = 8;

#[derive(Default)]
pub(super) struct Pools(Mutex<Vec<Arc<Pool>>>);

struct Pool {
    shape: Policy,
    /// Oldest first, with how many more are on their way.
    pods: Mutex<(Vec<(Instant, Ready)>, usize)>,
}

/// The policy without what has no bearing on a pod.
fn shape(policy: &Policy) -> Policy {
    let usual = Policy::default();
    let limits = Limits {
        timeout: usual.limits.timeout,
        output: usual.limits.output,
        ..policy.limits
    };
    Policy {
        limits,
        env: usual.env,
        gate: usual.gate,
        python: None,
        preload: Vec::new(),
        ..policy.clone()
    }
}

impl Pools {
    pub fn take(&self, policy: &Policy) -> Option<Ready> {
        let shape = shape(policy);
        let pool = self
            .0
            .lock()
            .iter()
            .find(|pool| pool.shape == shape)?
            .clone();
        let next = || {
            Some(&mut pool.pods.lock().0)
                .filter(|ready| !ready.is_empty())
                .map(|ready| ready.remove(0).1)
        };
        std::iter::from_fn(next).find(|ready| ready.pod.is_connected())
    }

    pub fn empty(&self) {
        let pools = std::mem::take(&mut *self.0.lock());
        drop(pools);
    }

    pub fn refill(&self, place: &Arc<Place>, policy: &Policy) {
        let (shape, mut pools) = (shape(policy), self.0.lock());
        let known = pools
            .iter()
            .position(|pool| pool.shape == shape)
            .map(|place| pools.remove(place));
        let pool = known.unwrap_or_else(|| {
            Arc::new(Pool {
                shape,
                pods: Mutex::default(),
            })
        });
        pools.push(pool.clone());
        let _least_used = (pools.len() > MAX_POOLS).then(|| pools.remove(0));
        drop(pools);
        let (ready, coming) = &mut *pool.pods.lock();
        for _ in ready.len() + *coming..policy.kubernetes.pool.into() {
            let (place, shape, pool) = (place.clone(), pool.shape.clone(), Arc::downgrade(&pool));
            *coming += usize::from(
                std::thread::Builder::new()
                    .spawn(move || keep_one(&place, &shape, &pool))
                    .is_ok(),
            );
        }
    }
}

/// A failure here is met again, and reported, by the request that finds the pool empty.
fn keep_one(place: &Place, shape: &Policy, pool: &Weak<Pool>) {
    let proved = place.prove(shape);
    let Some(held) = pool.upgrade() else { return };
    let mut pods = held.pods.lock();
    pods.1 -= 1;
    pods.0.extend(proved.map(|ready| (Instant::now(), ready)));
    drop(pods);
    drop(held);
    std::thread::sleep(LIFETIME);
    if let Some(pool) = pool.upgrade() {
        let expired: Vec<_> = pool
            .pods
            .lock()
            .0
            .extract_if(.., |(proved, _)| proved.elapsed() >= LIFETIME)
            .collect();
        drop(expired);
    }
}
