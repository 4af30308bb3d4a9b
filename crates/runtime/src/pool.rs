//! Instances that were built and verified ahead of the requests that will use them. Each is used once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_api::Error;
use shutfast_policy::Limits;

/// After this an instance is dropped, so that a verification is never old and an idle server holds no instances.
const MAX_AGE: Duration = Duration::from_secs(60);
/// A refill begins as a run ends, and would otherwise take the CPU from that run's answer.
const ANSWER_HEAD_START: Duration = Duration::from_micros(700);
/// Requests choose their own limits, and each choice needs other instances.
const MAX_QUEUES_PER_TENANT: usize = 4;

/// All that makes an instance that was built for one request unfit for another.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolKey {
    pub tenant: String,
    pub limits: Limits,
    pub image: Option<String>,
    /// Whether a fork of the Python template is to wait in the instance.
    pub with_fork: bool,
    pub used_for: PooledUse,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PooledUse {
    OneRun,
    /// A persistent sandbox, whose user may have another name.
    Sandbox {
        account: Option<String>,
        with_interpreter: bool,
    },
}

impl PoolKey {
    pub fn new(tenant: &str, mut limits: Limits, with_fork: bool) -> Self {
        // These are held for each run, so any instance can serve any value of them.
        let defaults = Limits::default();
        limits.timeout = defaults.timeout;
        limits.output = defaults.output;
        limits.cpu_time = defaults.cpu_time;
        Self {
            tenant: tenant.into(),
            limits,
            image: None,
            with_fork,
            used_for: PooledUse::OneRun,
        }
    }
}

/// A queue of ready instances for each [`PoolKey`]. `T` is an instance with what its owner needs to check it.
///
/// Dropping an instance blocks until it is gone, so none is dropped while the pool is locked.
pub struct InstancePool<T> {
    state: Mutex<PoolState<T>>,
    builder_ended: Condvar,
}

struct PoolState<T> {
    /// The queue that was used last comes last.
    queues: Vec<ReadyQueue<T>>,
    /// How many threads are building instances.
    builders: usize,
    is_closed: bool,
}

struct ReadyQueue<T> {
    key: PoolKey,
    /// Each instance with the time when it was built, oldest first.
    ready: VecDeque<(T, Instant)>,
    /// How many to keep ready. It grows while requests find none.
    wanted: usize,
    has_builder: bool,
    last_used: Instant,
}

impl<T> Default for InstancePool<T> {
    fn default() -> Self {
        let state = PoolState {
            queues: Vec::new(),
            builders: 0,
            is_closed: false,
        };
        Self {
            state: Mutex::new(state),
            builder_ended: Condvar::new(),
        }
    }
}

impl<T> PoolState<T> {
    fn queue(&mut self, key: &PoolKey) -> Option<&mut ReadyQueue<T>> {
        self.queues.iter_mut().find(|queue| queue.key == *key)
    }

    fn remove_or_make_queue(&mut self, key: &PoolKey) -> ReadyQueue<T> {
        match self.queues.iter().position(|queue| queue.key == *key) {
            Some(index) => self.queues.remove(index),
            None => ReadyQueue {
                key: key.clone(),
                ready: VecDeque::new(),
                wanted: 1,
                has_builder: false,
                last_used: Instant::now(),
            },
        }
    }

    /// Removes the tenant's least recently used queue, if it has too many.
    fn evict_queue(&mut self, tenant: &str) -> Option<ReadyQueue<T>> {
        let is_tenants = |queue: &ReadyQueue<T>| queue.key.tenant == tenant;
        let count = self.queues.iter().filter(|queue| is_tenants(queue)).count();
        if count <= MAX_QUEUES_PER_TENANT {
            return None;
        }
        let least_used = self.queues.iter().position(is_tenants)?;
        Some(self.queues.remove(least_used))
    }
}

impl<T: Send + 'static> InstancePool<T> {
    /// Takes the oldest instance that `is_fit` accepts, and drops those that it rejects.
    pub fn take(&self, key: &PoolKey, is_fit: impl Fn(&T) -> bool) -> Option<T> {
        loop {
            let instance = self.take_oldest(key)?;
            if is_fit(&instance) {
                return Some(instance);
            }
        }
    }

    fn take_oldest(&self, key: &PoolKey) -> Option<T> {
        let mut state = self.state.lock();
        let queue = state.queue(key)?;
        let Some((instance, _)) = queue.ready.pop_front() else {
            queue.wanted += 1;
            return None;
        };
        Some(instance)
    }

    /// Starts to fill the key's queue on another thread, with at most `max_ready` instances.
    pub fn refill(
        self: &Arc<Self>,
        key: &PoolKey,
        max_ready: usize,
        build: impl Fn(&PoolKey) -> Result<T, Error> + Send + 'static,
    ) {
        let mut state = self.state.lock();
        if state.is_closed {
            return;
        }
        let mut queue = state.remove_or_make_queue(key);
        queue.wanted = queue.wanted.max(1).min(max_ready);
        queue.last_used = Instant::now();
        if !queue.has_builder && queue.ready.len() < queue.wanted {
            let pool = self.clone();
            let key = key.clone();
            match std::thread::Builder::new().spawn(move || pool.fill(&key, build)) {
                Ok(_) => {
                    queue.has_builder = true;
                    state.builders += 1;
                }
                Err(error) => tracing::debug!("the pool was not refilled: {error}"),
            }
        }
        state.queues.push(queue);
        let evicted = state.evict_queue(&key.tenant);
        drop(state);
        drop(evicted);
    }

    fn fill(&self, key: &PoolKey, build: impl Fn(&PoolKey) -> Result<T, Error>) {
        std::thread::sleep(ANSWER_HEAD_START);
        loop {
            let wants_more = self.add(key, build(key));
            if !wants_more {
                break;
            }
        }
        // What the closure holds must be gone before `close` returns.
        drop(build);
        self.state.lock().builders -= 1;
        self.builder_ended.notify_all();
    }

    /// Queues what a builder made, if it is still wanted. Returns whether the builder should go on.
    fn add(&self, key: &PoolKey, built: Result<T, Error>) -> bool {
        // An unwanted instance stays in `built`, which is dropped after this lock.
        let mut state = self.state.lock();
        let Some(queue) = state.queue(key) else {
            return false;
        };
        queue.has_builder = false;
        if queue.ready.len() >= queue.wanted {
            return false;
        }
        match built {
            Ok(instance) => {
                queue.ready.push_back((instance, Instant::now()));
                queue.has_builder = queue.ready.len() < queue.wanted;
            }
            // The request that finds no instance meets the same failure, and reports it.
            Err(error) => tracing::debug!(code = %error.code, "the pool was not refilled"),
        }
        queue.has_builder
    }

    pub fn has_ready(&self, key: &PoolKey, is_wanted: impl Fn(&T) -> bool) -> bool {
        let mut state = self.state.lock();
        let queue = state.queue(key);
        queue.is_some_and(|it| it.ready.iter().any(|(instance, _)| is_wanted(instance)))
    }

    /// How many instances a tenant has ready or on their way, under other keys than `except`.
    pub fn count(&self, tenant: &str, except: Option<&PoolKey>) -> usize {
        let state = self.state.lock();
        let queues = state.queues.iter();
        queues
            .filter(|queue| queue.key.tenant == tenant && Some(&queue.key) != except)
            .map(|queue| queue.wanted.max(queue.ready.len()))
            .sum()
    }

    /// Drops all of a tenant's instances.
    pub fn empty_for(&self, tenant: &str) {
        let mut state = self.state.lock();
        let is_tenants = |queue: &mut ReadyQueue<T>| queue.key.tenant == tenant;
        let removed: Vec<_> = state.queues.extract_if(.., is_tenants).collect();
        drop(state);
        drop(removed);
    }

    /// Drops the instances that are too old, and the queues that no request has used for as long.
    pub fn expire(&self, now: Instant) {
        let is_old = |since: Instant| now.saturating_duration_since(since) > MAX_AGE;
        let mut state = self.state.lock();
        let is_unused = |queue: &mut ReadyQueue<T>| is_old(queue.last_used);
        let unused: Vec<_> = state.queues.extract_if(.., is_unused).collect();
        let mut old = Vec::new();
        for queue in &mut state.queues {
            let count = queue.ready.partition_point(|(_, built)| is_old(*built));
            old.extend(queue.ready.drain(..count));
            queue.wanted = queue.wanted.saturating_sub(count);
        }
        drop(state);
        drop(unused);
        drop(old);
    }

    /// Stops all refilling, and returns when none of the pool's instances is left.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let queues = std::mem::take(&mut state.queues);
        self.builder_ended
            .wait_while(&mut state, |state| state.builders > 0);
        drop(state);
        drop(queues);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::sync::mpsc;

    use shutfast_api::{HumanDuration, Size};

    use super::*;

    type NumberPool = Arc<InstancePool<usize>>;

    fn key(tenant: &str) -> PoolKey {
        PoolKey::new(tenant, Limits::default(), false)
    }

    fn wait_for_builders<T>(pool: &InstancePool<T>) {
        let mut state = pool.state.lock();
        pool.builder_ended
            .wait_while(&mut state, |state| state.builders > 0);
    }

    /// Refills with the numbers from 0, and waits until that is done.
    fn refill(pool: &NumberPool, key: &PoolKey, max_ready: usize) {
        let built = AtomicUsize::new(0);
        pool.refill(key, max_ready, move |_| {
            Ok(built.fetch_add(1, Ordering::SeqCst))
        });
        wait_for_builders(pool);
    }

    fn take(pool: &NumberPool, key: &PoolKey) -> Option<usize> {
        pool.take(key, |_| true)
    }

    #[test]
    fn an_instance_is_given_once_and_only_for_its_key() {
        let pool = NumberPool::default();
        refill(&pool, &key("ann"), 4);
        let with_fork = PoolKey::new("ann", Limits::default(), true);
        assert_eq!(take(&pool, &key("bob")), None);
        assert_eq!(take(&pool, &with_fork), None);
        assert_eq!(take(&pool, &key("ann")), Some(0));
        assert_eq!(take(&pool, &key("ann")), None);
    }

    #[test]
    fn only_the_limits_inside_an_instance_are_in_its_key() {
        let mut limits = Limits {
            timeout: HumanDuration(Duration::from_millis(7)),
            output: Size(7),
            ..Limits::default()
        };
        assert_eq!(PoolKey::new("ann", limits, false), key("ann"));
        limits.memory = Size(7);
        assert_ne!(PoolKey::new("ann", limits, false), key("ann"));
    }

    #[test]
    fn misses_grow_a_queue_up_to_its_maximum_and_unfit_instances_are_dropped() {
        let pool = NumberPool::default();
        refill(&pool, &key("ann"), 3);
        for _ in 0..10 {
            take(&pool, &key("ann"));
        }
        refill(&pool, &key("ann"), 3);
        assert_eq!(pool.count("ann", None), 3);
        assert_eq!(pool.count("ann", Some(&key("ann"))), 0);
        assert_eq!(pool.take(&key("ann"), |number| *number == 1), Some(1));
        assert_eq!(take(&pool, &key("ann")), Some(2));
        assert_eq!(take(&pool, &key("ann")), None);
    }

    #[test]
    fn a_failed_build_is_tried_again_at_the_next_refill() {
        let pool = NumberPool::default();
        pool.refill(&key("ann"), 1, |_| Err(Error::invalid("no", "none")));
        wait_for_builders(&pool);
        assert_eq!(take(&pool, &key("ann")), None);
        refill(&pool, &key("ann"), 1);
        assert_eq!(take(&pool, &key("ann")), Some(0));
    }

    #[test]
    fn a_tenant_loses_only_its_own_least_used_queue() {
        let pool = NumberPool::default();
        let sized = |bytes| {
            let limits = Limits {
                memory: Size(bytes),
                ..Limits::default()
            };
            PoolKey::new("ann", limits, false)
        };
        refill(&pool, &key("bob"), 1);
        for bytes in [1, 2, 3, 4, 1, 5] {
            refill(&pool, &sized(bytes), 1);
        }
        assert_eq!(take(&pool, &sized(2)), None);
        assert_eq!(take(&pool, &sized(1)), Some(0));
        pool.empty_for("ann");
        assert_eq!(pool.count("ann", None), 0);
        assert_eq!(take(&pool, &key("bob")), Some(0));
    }

    #[test]
    fn old_instances_expire() {
        let pool = NumberPool::default();
        refill(&pool, &key("ann"), 1);
        pool.expire(Instant::now());
        assert_eq!(pool.state.lock().queues[0].ready.len(), 1);

        let later = Instant::now() + 2 * MAX_AGE;
        pool.state.lock().queues[0].last_used = later;
        pool.expire(later);
        assert_eq!(take(&pool, &key("ann")), None);
        pool.expire(later + 2 * MAX_AGE);
        assert!(pool.state.lock().queues.is_empty());
    }

    #[test]
    fn closing_waits_for_an_instance_that_is_being_built() {
        let pool = Arc::new(InstancePool::default());
        let instance = Arc::new(());
        let (finish_build, build_may_finish) = mpsc::channel();
        let built = instance.clone();
        pool.refill(&key("ann"), 1, move |_| {
            build_may_finish.recv().unwrap();
            Ok(built.clone())
        });
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !pool.state.lock().is_closed {
                    std::thread::yield_now();
                }
                finish_build.send(()).unwrap();
            });
            pool.close();
            assert_eq!(Arc::strong_count(&instance), 1);
        });
        pool.refill(&key("ann"), 1, |_| Ok(Arc::new(())));
        assert_eq!(pool.count("ann", None), 0);
    }
}
