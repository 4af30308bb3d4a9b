//! A server's resident launcher for one tenant and policy, with what its sandboxes share or hand on.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::Error;
use shutfast_launcher::cgroup::Cgroup;
use shutfast_launcher::{
    EntryPoint, Grant, Resident, ResolvedGrants, Symlink, start_with_shared_root,
};
use shutfast_meter::cgroup_counters;
use shutfast_policy::Limits;
use shutfast_system::{CHECK_INTERVAL, SystemView};

/// The kernel frees some of what a sandbox had a little after its end, and until then its parts look touched.
const REST: Duration = Duration::from_millis(40);
const MAX_SPARES: usize = 32;
/// The most that a spare cgroup may be charged for. It must also be a small part of the limit.
const MAX_LEFTOVER_BYTES: u64 = 4 << 20;
const MIN_LIMIT_PER_LEFTOVER: u64 = 32;

/// Each sandbox that it has started holds it, since they would end with it.
pub struct ResidentLauncher {
    // Fields are dropped in order, and the first launcher must outlast the second.
    shared_root: Mutex<Option<SharedRoot>>,
    pub(crate) process: Resident,
    /// Oldest first, each with the time when its sandbox ended.
    spares: Mutex<VecDeque<(SpareParts, Instant)>>,
    system_view: Mutex<Option<RecentView>>,
}

/// What a sandbox leaves for a later one, once all its processes have ended.
#[derive(Default)]
pub(crate) struct SpareParts {
    pub network: Option<OwnedFd>,
    /// With the limits that it was made for.
    pub cgroup: Option<(Cgroup, Limits)>,
}

/// A second launcher, whose root already has the system's files.
struct SharedRoot {
    /// `None` if it could not be started. It is not tried again for the same view.
    launcher: Option<Arc<Resident>>,
    view: Arc<SystemView>,
}

impl SharedRoot {
    fn start(parent: &Resident, entry: EntryPoint, view: &Arc<SystemView>) -> Self {
        let started = start_with_shared_root(parent, entry, &view.entries);
        if let Err(error) = &started {
            tracing::warn!("each sandbox builds its whole root: {}", error.reason());
        }
        Self {
            launcher: started.ok().map(Arc::new),
            view: view.clone(),
        }
    }

    fn serves(&self, view: &Arc<SystemView>) -> bool {
        let is_same = Arc::ptr_eq(&self.view, view)
            || self.view.entries == view.entries && self.view.covers_hold();
        is_same && self.launcher.as_deref().is_none_or(Resident::is_alive)
    }
}

struct RecentView {
    view: Arc<SystemView>,
    made: Instant,
    grants: Vec<Grant>,
    links: Vec<Symlink>,
}

impl ResidentLauncher {
    pub(crate) fn start(entry: EntryPoint) -> Result<Self, Error> {
        Ok(Self {
            process: Resident::start(entry)?,
            shared_root: Mutex::default(),
            spares: Mutex::default(),
            system_view: Mutex::default(),
        })
    }

    pub fn is_alive(&self) -> bool {
        self.process.is_alive()
    }

    /// The cgroup is there only if it is untouched and has these limits. The launcher itself checks the network.
    pub(crate) fn take_spare(&self, limits: &Limits) -> SpareParts {
        let mut spares = self.spares.lock();
        let has_rested = spares
            .front()
            .is_some_and(|(_, ended)| ended.elapsed() >= REST);
        let oldest = if has_rested { spares.pop_front() } else { None };
        drop(spares);
        let (mut spare, _) = oldest.unwrap_or((SpareParts::default(), Instant::now()));
        let max_bytes = MAX_LEFTOVER_BYTES.min(limits.memory.0 / MIN_LIMIT_PER_LEFTOVER);
        spare.cgroup = spare.cgroup.filter(|(cgroup, own)| {
            (own.memory, own.pids, own.cpus) == (limits.memory, limits.pids, limits.cpus)
                && matches!(cgroup_counters::is_untouched(cgroup, max_bytes), Ok(true))
        });
        spare
    }

    pub(crate) fn keep_spare(&self, spare: SpareParts) {
        let mut spares = self.spares.lock();
        if spares.len() < MAX_SPARES {
            spares.push_back((spare, Instant::now()));
        }
    }

    /// The launcher whose root has this view of the system, which is started if there is none.
    pub(crate) fn with_shared_root(
        &self,
        entry: EntryPoint,
        view: &Arc<SystemView>,
    ) -> Option<Arc<Resident>> {
        let mut shared = self.shared_root.lock();
        shared.take_if(|shared| !shared.serves(view));
        let shared = shared.get_or_insert_with(|| SharedRoot::start(&self.process, entry, view));
        shared.view = view.clone();
        shared.launcher.clone()
    }

    pub(crate) fn system_view(
        &self,
        grants: &ResolvedGrants,
        private_network: bool,
    ) -> io::Result<Arc<SystemView>> {
        if let Some(recent) = &*self.system_view.lock()
            && recent.made.elapsed() < CHECK_INTERVAL
            && recent.view.covers_hold()
            && (&recent.grants, &recent.links) == (&grants.grants, &grants.links)
        {
            return Ok(recent.view.clone());
        }
        let made = Instant::now();
        let view = Arc::new(SystemView::new(grants, private_network)?);
        *self.system_view.lock() = Some(RecentView {
            view: view.clone(),
            made,
            grants: grants.grants.clone(),
            links: grants.links.clone(),
        });
        Ok(view)
    }
}
