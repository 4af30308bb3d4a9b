//! One profile's boxes that were built and proved ahead of the request. Each is one tenant's, and is used once.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_backends::Backends;
use shutfast_policy::{Limits, Policy};

use super::profiles::{Profile, Use};
use crate::sandbox::Sandbox;

/// So that a proof is never old, and an idle server holds no boxes.
const LIFETIME: Duration = Duration::from_secs(60);
/// Requests choose their own limits, and each choice needs other boxes.
const MOST_SHELVES_EACH: usize = 4;

#[derive(Default)]
pub(super) struct Pools {
    state: Mutex<State>,
    builder_ended: Condvar,
}

#[derive(Default)]
struct State {
    /// The one that was used last comes last.
    shelves: Vec<Shelf>,
    builders: usize,
    is_closed: bool,
}

/// All that makes one box unfit for another request.
#[derive(Clone, PartialEq)]
pub(super) struct Kind {
    tenant: String,
    limits: Limits,
    purpose: Use,
}

struct Shelf {
    kind: Kind,
    ready: VecDeque<Waiting>,
    /// It grows while requests find none.
    wanted: usize,
    has_builder: bool,
    used: Instant,
}

struct Waiting {
    sandbox: Arc<Sandbox>,
    built: Instant,
    grants: Vec<Option<(u64, u64)>>,
}

impl Kind {
    pub fn new(tenant: &str, limits: Limits, purpose: Use) -> Self {
        // These two are kept from outside the box.
        let Limits { timeout, output, .. } = Limits::default();
        Self { tenant: tenant.into(), limits: Limits { timeout, output, ..limits }, purpose }
    }
}

impl Profile {
    /// A box holds the folders that it was built with, which the operator may since have moved or replaced.
    fn identify_grants(&self) -> Vec<Option<(u64, u64)>> {
        let Policy { workspace, read, write, .. } = &self.policy;
        let paths = workspace.iter().chain(read).chain(write).chain(&self.tools.implicit_reads);
        paths.map(|path| path.metadata().map_or(None, |found| Some((found.dev(), found.ino())))).collect()
    }

    /// A box that still answers, if one is waiting.
    pub fn take_pooled(&self, kind: &Kind, policy: &Policy) -> Option<Arc<Sandbox>> {
        let next = || {
            let mut state = self.pools.state.lock();
            let shelf = state.shelves.iter_mut().find(|shelf| shelf.kind == *kind)?;
            shelf.wanted += usize::from(shelf.ready.is_empty());
            shelf.ready.pop_front()
        };
        let is_fit =
            |waiting: &Waiting| waiting.grants == self.identify_grants() && waiting.sandbox.answers();
        let mut sandbox = std::iter::from_fn(next).find(is_fit)?.sandbox;
        Arc::get_mut(&mut sandbox)?.enforcement.policy_digest = policy.digest();
        Some(sandbox)
    }

    /// Starts to fill the shelf for this kind, to at most `most` boxes.
    pub fn refill(self: &Arc<Self>, backends: &Arc<Backends>, kind: &Kind, most: usize) {
        let mut state = self.pools.state.lock();
        if state.is_closed {
            return;
        }
        let known =
            state.shelves.iter().position(|shelf| shelf.kind == *kind).map(|at| state.shelves.remove(at));
        let used = Instant::now();
        let mut shelf = known.unwrap_or(Shelf {
            kind: kind.clone(),
            ready: VecDeque::new(),
            wanted: 1,
            has_builder: false,
            used,
        });
        (shelf.wanted, shelf.used) = (shelf.wanted.max(1).min(most), used);
        if !shelf.has_builder && shelf.ready.len() < shelf.wanted {
            let (profile, backends, kind) = (self.clone(), backends.clone(), kind.clone());
            shelf.has_builder =
                std::thread::Builder::new().spawn(move || profile.build(backends, &kind)).is_ok();
            state.builders += usize::from(shelf.has_builder);
        }
        state.shelves.push(shelf);
        let own: Vec<_> =
            (0..state.shelves.len()).filter(|at| state.shelves[*at].kind.tenant == kind.tenant).collect();
        let least_used = (own.len() > MOST_SHELVES_EACH).then(|| state.shelves.remove(own[0]));
        drop(state);
        drop(least_used);
    }

    /// A failure here is met again, and reported, by the request that finds no box.
    fn build(&self, backends: Arc<Backends>, kind: &Kind) {
        loop {
            let grants = self.identify_grants();
            let built = self.open(&backends, &kind.tenant, &self.with(kind.limits), None, kind.purpose);
            let mut built =
                built.map(|sandbox| Waiting { sandbox, built: Instant::now(), grants }).into_iter();
            let mut state = self.pools.state.lock();
            let Some(shelf) = state.shelves.iter_mut().find(|shelf| shelf.kind == *kind) else {
                break drop(state);
            };
            let before = shelf.ready.len();
            shelf.ready.extend(built.by_ref().take(shelf.wanted.saturating_sub(before)));
            shelf.has_builder = (before + 1..shelf.wanted).contains(&shelf.ready.len());
            if !shelf.has_builder {
                break drop(state);
            }
        }
        drop(backends);
        self.pools.state.lock().builders -= 1;
        self.pools.builder_ended.notify_all();
    }
}

impl Pools {
    /// How many boxes a tenant has waiting or on their way, of other kinds than `except`.
    pub fn count(&self, tenant: &str, except: Option<&Kind>) -> usize {
        let state = self.state.lock();
        let shelves =
            state.shelves.iter().filter(|shelf| shelf.kind.tenant == tenant && Some(&shelf.kind) != except);
        shelves.map(|shelf| shelf.wanted.max(shelf.ready.len())).sum()
    }

    pub fn empty_for(&self, tenant: &str) {
        let shelves: Vec<_> =
            self.state.lock().shelves.extract_if(.., |shelf| shelf.kind.tenant == tenant).collect();
        drop(shelves);
    }

    pub fn expire(&self) {
        let mut state = self.state.lock();
        let idle: Vec<_> = state.shelves.extract_if(.., |shelf| shelf.used.elapsed() > LIFETIME).collect();
        let mut old = Vec::new();
        for shelf in &mut state.shelves {
            while shelf.ready.front().is_some_and(|waiting| waiting.built.elapsed() > LIFETIME) {
                old.extend(shelf.ready.pop_front());
                shelf.wanted = shelf.wanted.saturating_sub(1);
            }
        }
        drop(state);
        drop((idle, old));
    }

    /// Returns when none of its boxes is left.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let shelves = std::mem::take(&mut state.shelves);
        self.builder_ended.wait_while(&mut state, |state| state.builders > 0);
        drop(state);
        drop(shelves);
    }
}
