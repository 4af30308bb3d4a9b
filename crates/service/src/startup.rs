//! Starts the service, and takes over what an earlier server left.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use shutfast_api::Error;
use shutfast_backends::Backends;
use shutfast_policy::ServerSettings;
use shutfast_runtime::lost;
use shutfast_store::{Actor, ServerId, Store, damaged_state};

use crate::approvals::Approvals;
use crate::backups;
use crate::callers::Callers;
use crate::descriptors::max_proxy_connections;
use crate::errors::disk_error;
use crate::one_shot::OneShotInstances;
use crate::parts::Parts;
use crate::periodic::PeriodicWork;
use crate::profiles::Profiles;
use crate::queue::RunQueue;
use crate::quota::Quotas;
use crate::reviews::Reviews;
use crate::run_table::RunTable;
use crate::runs::Runs;
use crate::sandboxes::Sandboxes;
use crate::service::Service;
use crate::settings::{CurrentSettings, VerifiedSettings};
use crate::setup::Setup;
use crate::signing_key::SigningKey;
use crate::snapshots::Snapshots;
use crate::state_folder::StateFolder;
use crate::templates::Templates;
use crate::uploads::Uploads;

impl Service {
    /// Fails unless every profile is verified. `check` may refuse the config first.
    pub fn start(
        setup: Setup,
        check: impl FnOnce(&ServerSettings) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let (config, config_paths) = setup.load_config()?;
        check(&config.server)?;
        let store = Store::create(&setup.state)?;
        let folder = StateFolder::claim(&setup.state)?;
        // Whatever the database does not know of is about to be removed, so it must be whole.
        store.check_integrity()?;
        if !store.has_served()? && folder.has_workspaces_or_snapshots()? {
            return Err(damaged_state(
                &setup.state,
                "it is new, but the folder has workspaces or snapshots",
            ));
        }
        backups::restore_marks(&folder)?;
        if !setup.private {
            let state = setup.state.canonicalize();
            shutfast_changes::set_server_state(state.map_err(disk_error("find the state folder"))?);
            shutfast_egress::limit_connections(max_proxy_connections());
        }
        let backends = Arc::new(if setup.private {
            Backends::for_private_server(setup.unsafe_host)
        } else {
            Backends::for_server(setup.unsafe_host)
        });
        let settings =
            VerifiedSettings::verify(&setup, config, config_paths, &backends, &folder, None)?;
        let id = ServerId::random()?;
        let service = Self::assemble(id, setup, store, settings, backends, folder)?;
        service.record_start()?;
        service.recover()?;
        service.sandboxes.check_tenancy_of_profiles()?;
        service.approvals.void_outdated()?;
        service.profiles.warn_of_overlooked_tenants()?;
        Ok(service)
    }

    fn assemble(
        id: ServerId,
        setup: Setup,
        store: Store,
        settings: VerifiedSettings,
        backends: Arc<Backends>,
        folder: StateFolder,
    ) -> Result<Self, Error> {
        let store = Arc::new(store);
        let folder = Arc::new(folder);
        let settings = Arc::new(CurrentSettings::new(settings));
        let quotas = Arc::new(Quotas::new(settings.clone()));
        let queue = Arc::new(RunQueue::start(settings.clone(), store.clone())?);
        let run_table = Arc::new(RunTable::default());
        let parts = Arc::new(Parts::new(store.clone(), folder.clone(), setup.private));
        let snapshots = Arc::new(Snapshots {
            store: store.clone(),
            parts: parts.clone(),
        });
        let sandboxes = Arc::new(Sandboxes {
            by_id: Mutex::default(),
            owner: id,
            store: store.clone(),
            settings: settings.clone(),
            quotas: quotas.clone(),
            queue: queue.clone(),
            runs: run_table.clone(),
            snapshots: snapshots.clone(),
            parts,
            backends: backends.clone(),
            folder: folder.clone(),
        });
        let approvals = Arc::new(Approvals {
            store: store.clone(),
            settings: settings.clone(),
            quotas: quotas.clone(),
            runs: run_table.clone(),
            sandboxes: sandboxes.clone(),
        });
        let one_shot = Arc::new(OneShotInstances {
            spent: Mutex::default(),
            store: store.clone(),
            settings: settings.clone(),
            sandboxes: sandboxes.clone(),
            backends: backends.clone(),
        });
        let runs = Runs {
            table: run_table,
            queue,
            store: store.clone(),
            settings: settings.clone(),
            quotas: quotas.clone(),
            approvals: approvals.clone(),
            sandboxes: sandboxes.clone(),
            one_shot: one_shot.clone(),
        };
        let reviews = Reviews {
            sandboxes: sandboxes.clone(),
            serves_operator: setup.private,
        };
        let profiles = Profiles {
            setup,
            reloading: Mutex::default(),
            store: store.clone(),
            settings: settings.clone(),
            approvals: approvals.clone(),
            sandboxes: sandboxes.clone(),
            backends: backends.clone(),
            folder: folder.clone(),
        };
        let templates = Templates {
            store: store.clone(),
            sandboxes: sandboxes.clone(),
        };
        let uploads = Arc::new(Uploads {
            folder: folder.path.join("uploads"),
            settings: settings.clone(),
            quotas: quotas.clone(),
        });
        let periodic_work = PeriodicWork {
            uploads: uploads.clone(),
            store: store.clone(),
            settings: settings.clone(),
            sandboxes: sandboxes.clone(),
            one_shot: one_shot.clone(),
            trim_failure: Mutex::default(),
        };
        let callers = Callers {
            store: store.clone(),
            signing_key: SigningKey::in_folder(&folder.path),
        };
        Ok(Self {
            store,
            settings,
            callers,
            profiles,
            quotas,
            runs,
            reviews,
            approvals,
            snapshots,
            templates,
            uploads,
            sandboxes,
            views: Default::default(),
            periodic_work,
            one_shot,
            _backends: backends,
            folder,
        })
    }

    fn record_start(&self) -> Result<(), Error> {
        let details =
            json!({ "version": env!("CARGO_PKG_VERSION"), "server": self.sandboxes.owner });
        self.store
            .record("server_started", Actor::default(), &details)?;
        self.store.record_config(
            &self.settings.get().config.settings(),
            "start",
            Actor::default(),
        )
    }

    /// Ends the earlier server's runs, takes over its sandboxes, and removes the files that it left
    /// without a record.
    fn recover(&self) -> Result<(), Error> {
        self.store
            .end_unfinished_runs(&lost("the server stopped during the run"))?;
        self.sandboxes.take_over()?;
        self.templates.end_interrupted_builds()?;
        if let Some(known) = self.store.ids_with_files()? {
            let readable = self.sandboxes.lock().clone();
            self.folder
                .remove_strays(|id, generation| match readable.get(id) {
                    Some(sandbox) => sandbox.files.get().generation == generation,
                    None => known.contains(id),
                })?;
        }
        Ok(())
    }
}
