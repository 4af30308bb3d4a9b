//! Owns the parts of a server, and hands them out. `startup.rs` wires them, and `shutdown.rs` stops them.

use std::sync::Arc;

use shutfast_backends::Backends;
use shutfast_policy::ServerSettings;
use shutfast_store::Store;

use crate::approvals::Approvals;
use crate::callers::Callers;
use crate::one_shot::OneShotInstances;
use crate::periodic::PeriodicWork;
use crate::profiles::Profiles;
use crate::quota::Quotas;
use crate::reviews::Reviews;
use crate::runs::Runs;
use crate::sandboxes::Sandboxes;
use crate::settings::CurrentSettings;
use crate::snapshots::Snapshots;
use crate::state_folder::StateFolder;
use crate::templates::Templates;
use crate::uploads::Uploads;
use crate::views::RecordedViews;

pub struct Service {
    pub(crate) store: Arc<Store>,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) callers: Callers,
    pub(crate) profiles: Profiles,
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) runs: Runs,
    pub(crate) reviews: Reviews,
    pub(crate) approvals: Arc<Approvals>,
    pub(crate) snapshots: Arc<Snapshots>,
    pub(crate) templates: Templates,
    pub(crate) uploads: Arc<Uploads>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) views: RecordedViews,
    pub(crate) periodic_work: PeriodicWork,
    pub(crate) one_shot: Arc<OneShotInstances>,
    /// This is held so that it is dropped after every instance, whose cgroups are beneath its own.
    pub(crate) _backends: Arc<Backends>,
    pub(crate) folder: Arc<StateFolder>,
}

impl Service {
    pub fn callers(&self) -> &Callers {
        &self.callers
    }

    pub fn profiles(&self) -> &Profiles {
        &self.profiles
    }

    pub fn quotas(&self) -> &Quotas {
        &self.quotas
    }

    pub fn runs(&self) -> &Runs {
        &self.runs
    }

    pub fn reviews(&self) -> &Reviews {
        &self.reviews
    }

    pub fn approvals(&self) -> &Approvals {
        &self.approvals
    }

    pub fn snapshots(&self) -> &Snapshots {
        &self.snapshots
    }

    pub fn templates(&self) -> &Templates {
        &self.templates
    }

    pub fn uploads(&self) -> &Uploads {
        &self.uploads
    }

    pub fn sandboxes(&self) -> &Arc<Sandboxes> {
        &self.sandboxes
    }

    pub fn periodic_work(&self) -> &PeriodicWork {
        &self.periodic_work
    }

    /// The store, for reading the audit log, tokens and history.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The `[server]` keys of the config in force.
    pub fn server_settings(&self) -> ServerSettings {
        self.settings.get().config.server.clone()
    }
}
