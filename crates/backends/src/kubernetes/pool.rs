//! Pods that a server verifies ahead of requests. Each is used once.
//!
//! Dropping a pod calls the cluster, so pods are taken out from under a lock before they are dropped.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_policy::{Limits, Policy};

use super::verify::{PodFactory, ReadyPod};

/// A pod is deleted after this, so that a verification is never old and an idle server holds no pods.
const MAX_POD_AGE: Duration = Duration::from_secs(300);
/// Requests choose their own limits, and each choice gets a pool.
const MAX_POOLS: usize = 8;

/// The pools, with the least recently used first.
#[derive(Default)]
pub(super) struct PodPools(Mutex<Vec<Arc<PodPool>>>);

struct PodPool {
    key: Policy,
    stock: Mutex<PodStock>,
}

#[derive(Default)]
struct PodStock {
    /// The oldest is first.
    ready: VecDeque<PooledPod>,
    starting: usize,
}

struct PooledPod {
    pod: ReadyPod,
    verified_at: Instant,
}

/// The policy with everything reset that has no bearing on a pod.
fn pool_key(policy: &Policy) -> Policy {
    let default = Policy::default();
    let limits = Limits {
        timeout: default.limits.timeout,
        output: default.limits.output,
        cpu_time: default.limits.cpu_time,
        ..policy.limits
    };
    Policy {
        limits,
        env: default.env,
        gate: default.gate,
        python: None,
        preload: Vec::new(),
        ..policy.clone()
    }
}

impl PodPools {
    /// Takes the oldest pod for this policy whose guest is still connected.
    pub fn take(&self, policy: &Policy) -> Option<ReadyPod> {
        let key = pool_key(policy);
        let pool = self.0.lock().iter().find(|pool| pool.key == key)?.clone();
        loop {
            let pooled = pool.stock.lock().ready.pop_front()?;
            if pooled.pod.handle.is_connected() {
                return Some(pooled.pod);
            }
        }
    }

    pub fn clear(&self) {
        let pools = std::mem::take(&mut *self.0.lock());
        drop(pools);
    }

    /// Starts as many pods as this policy's pool lacks, each on a thread of its own.
    pub fn refill(&self, factory: &Arc<PodFactory>, policy: &Policy) {
        let key = pool_key(policy);
        let mut pools = self.0.lock();
        let pool = match pools.iter().position(|pool| pool.key == key) {
            Some(index) => pools.remove(index),
            None => Arc::new(PodPool {
                key,
                stock: Mutex::default(),
            }),
        };
        pools.push(pool.clone());
        let evicted = (pools.len() > MAX_POOLS).then(|| pools.remove(0));
        drop(pools);

        let mut stock = pool.stock.lock();
        for _ in stock.ready.len() + stock.starting..policy.kubernetes.pool.into() {
            let factory = factory.clone();
            let key = pool.key.clone();
            let pool = Arc::downgrade(&pool);
            match std::thread::Builder::new().spawn(move || keep_one_pod(&factory, &key, &pool)) {
                Ok(_) => stock.starting += 1,
                Err(error) => tracing::debug!(%error, "a pod for the pool was not started"),
            }
        }
        drop(stock);
        drop(evicted);
    }
}

/// Adds a pod to the pool, and later deletes those that are too old. It does not keep the pool alive meanwhile.
fn keep_one_pod(factory: &PodFactory, key: &Policy, pool: &Weak<PodPool>) {
    let verified = factory.verified_pod(key);
    let Some(live_pool) = pool.upgrade() else {
        return;
    };
    let mut stock = live_pool.stock.lock();
    stock.starting -= 1;
    match verified {
        Ok(pod) => stock.ready.push_back(PooledPod {
            pod,
            verified_at: Instant::now(),
        }),
        // The request that finds the pool empty meets the same failure, and reports it.
        Err(error) => tracing::debug!(%error, "a pod for the pool did not start"),
    }
    drop(stock);
    drop(live_pool);

    std::thread::sleep(MAX_POD_AGE);
    if let Some(pool) = pool.upgrade() {
        let mut stock = pool.stock.lock();
        let count = stock
            .ready
            .partition_point(|pooled| pooled.verified_at.elapsed() >= MAX_POD_AGE);
        let expired: Vec<_> = stock.ready.drain(..count).collect();
        drop(stock);
        drop(expired);
    }
}
