//! One profile's boxes that were built and proved ahead of the request. Each is one tenant's, and is used once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_api::Error;
use shutfast_backends::Company;
use shutfast_policy::Limits;
use shutfast_runtime::instance::Instance;

/// So that a proof is never old, and an idle server holds no boxes.
const LIFETIME: Duration = Duration::from_secs(60);
/// Requests choose their own limits, and each choice needs other boxes.
const MAX_SHELVES_EACH: usize = 4;

/// The device and inode of each granted path.
pub(crate) type GrantIds = Vec<Option<(u64, u64)>>;
type Built = Result<(Arc<Instance>, GrantIds), Error>;

#[derive(Default)]
pub(crate) struct Pools {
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

/// What a box is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// One job that a fork of the Python template can do.
    Python,
    /// Any other single run.
    Other,
    Sandbox,
}

impl Purpose {
    pub fn company(self) -> Option<Company> {
        match self {
            Self::Python => Some(Company::Alone),
            Self::Sandbox => Some(Company::Shared),
            Self::Other => None,
        }
    }
}

/// All that makes one box unfit for another request.
#[derive(Clone, PartialEq)]
pub(crate) struct Kind {
    pub tenant: String,
    pub limits: Limits,
    pub purpose: Purpose,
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
    sandbox: Arc<Instance>,
    built: Instant,
    grants: GrantIds,
}

impl Kind {
    pub fn new(tenant: &str, limits: Limits, purpose: Purpose) -> Self {
        // These two are kept from outside the box.
        let Limits {
            timeout, output, ..
        } = Limits::default();
        Self {
            tenant: tenant.into(),
            limits: Limits {
                timeout,
                output,
                ..limits
            },
            purpose,
        }
    }
}

impl Pools {
    /// A box that still answers and holds today's grants, if one is waiting.
    pub fn take(&self, kind: &Kind, grants: impl Fn() -> GrantIds) -> Option<Arc<Instance>> {
        let next = || {
            let mut state = self.state.lock();
            let shelf = state.shelves.iter_mut().find(|shelf| shelf.kind == *kind)?;
            shelf.wanted += usize::from(shelf.ready.is_empty());
            shelf.ready.pop_front()
        };
        let is_fit = |waiting: &Waiting| {
            waiting.grants == grants()
                && waiting.sandbox.answers()
                && waiting.sandbox.hides_every_secret()
        };
        Some(std::iter::from_fn(next).find(is_fit)?.sandbox)
    }

    /// Starts to fill the shelf for this kind, to at most `most` boxes.
    pub fn refill(
        self: &Arc<Self>,
        kind: &Kind,
        most: usize,
        make: impl Fn(&Kind) -> Built + Send + 'static,
    ) {
        let mut state = self.state.lock();
        if state.is_closed {
            return;
        }
        let known = state
            .shelves
            .iter()
            .position(|shelf| shelf.kind == *kind)
            .map(|at| state.shelves.remove(at));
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
            let (pools, kind) = (self.clone(), kind.clone());
            shelf.has_builder = std::thread::Builder::new()
                .spawn(move || pools.build(&kind, make))
                .is_ok();
            state.builders += usize::from(shelf.has_builder);
        }
        state.shelves.push(shelf);
        let own: Vec<_> = (0..state.shelves.len())
            .filter(|at| state.shelves[*at].kind.tenant == kind.tenant)
            .collect();
        let least_used = (own.len() > MAX_SHELVES_EACH).then(|| state.shelves.remove(own[0]));
        drop(state);
        drop(least_used);
    }

    /// A failure here is met again, and reported, by the request that finds no box.
    fn build(&self, kind: &Kind, make: impl Fn(&Kind) -> Built) {
        loop {
            let mut built = make(kind)
                .map(|(sandbox, grants)| Waiting {
                    sandbox,
                    built: Instant::now(),
                    grants,
                })
                .into_iter();
            let mut state = self.state.lock();
            let Some(shelf) = state.shelves.iter_mut().find(|shelf| shelf.kind == *kind) else {
                break drop(state);
            };
            let before = shelf.ready.len();
            shelf
                .ready
                .extend(built.by_ref().take(shelf.wanted.saturating_sub(before)));
            shelf.has_builder = (before + 1..shelf.wanted).contains(&shelf.ready.len());
            if !shelf.has_builder {
                break drop(state);
            }
        }
        drop(make);
        self.state.lock().builders -= 1;
        self.builder_ended.notify_all();
    }

    /// How many boxes a tenant has waiting or on their way, of other kinds than `except`.
    pub fn count(&self, tenant: &str, except: Option<&Kind>) -> usize {
        let state = self.state.lock();
        let shelves = state
            .shelves
            .iter()
            .filter(|shelf| shelf.kind.tenant == tenant && Some(&shelf.kind) != except);
        shelves
            .map(|shelf| shelf.wanted.max(shelf.ready.len()))
            .sum()
    }

    pub fn empty_for(&self, tenant: &str) {
        let shelves: Vec<_> = self
            .state
            .lock()
            .shelves
            .extract_if(.., |shelf| shelf.kind.tenant == tenant)
            .collect();
        drop(shelves);
    }

    pub fn expire(&self) {
        let mut state = self.state.lock();
        let idle: Vec<_> = state
            .shelves
            .extract_if(.., |shelf| shelf.used.elapsed() > LIFETIME)
            .collect();
        let mut old = Vec::new();
        for shelf in &mut state.shelves {
            while shelf
                .ready
                .front()
                .is_some_and(|waiting| waiting.built.elapsed() > LIFETIME)
            {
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
        self.builder_ended
            .wait_while(&mut state, |state| state.builders > 0);
        drop(state);
        drop(shelves);
    }
}
