//! What a server does, apart from speaking HTTP: tenants' runs, lasting sandboxes and their records.
//! Every call blocks, and may be made from any thread.

mod approvals;
mod calls;
mod drive;
mod fresh;
mod handle;
mod installs;
mod lasting;
mod lifetimes;
mod planning;
mod pools;
mod profiles;
mod quota;
mod request;
mod runs;
mod sandboxes;
mod sessions;
mod settings;
mod snapshots;
mod state;
mod templates;
mod tenancy;
mod turns;

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use approvals::Due;
pub use calls::{check_path, parse_mode};
pub use drive::Observer;
pub use handle::{PendingRun, RunHandle, RunSummary};
pub use installs::Install;
pub use lifetimes::SandboxExtension;
use parking_lot::{Mutex, RwLock};
pub use profiles::ProfileInfo;
pub use quota::Permit;
pub use request::{NewFile, NewSandbox, RunRequest};
pub use runs::{Ended, Executed, Lookup};
pub use sandboxes::SandboxInfo;
use serde_json::json;
pub use settings::Runtime;
use shutfast_api::{Code, Error};
use shutfast_backends::Backends;
use shutfast_policy::{Config, Policy, ServerSettings};
pub use shutfast_runtime::call::Source;
use shutfast_runtime::instance::Instance;
use shutfast_store::{Actor, Store, Token, damaged_state};

use self::lasting::Sandbox;
use self::quota::{Quotas, Use};
use self::settings::Settings;
use self::state::StateFolder;

/// What the operator started the server with.
pub struct Setup {
    pub state: PathBuf,
    pub config: Option<PathBuf>,
    pub unsafe_host: bool,
    /// Its only tenant is its operator, who may use every profile.
    pub private: bool,
    /// Takes the place of the config's profiles.
    pub only_policy: Option<Policy>,
}

impl Setup {
    fn load(&self) -> Result<(Config, Vec<PathBuf>), Error> {
        let (mut config, ways) = self
            .config
            .as_deref()
            .map(shutfast_runtime::load_config)
            .transpose()?
            .unwrap_or_default();
        if let Some(policy) = &self.only_policy {
            config.keep_only(policy.clone());
        }
        if self.private {
            config.give_every_profile();
        }
        Ok((config, ways))
    }
}

pub struct Service {
    store: Arc<Store>,
    setup: Setup,
    settings: RwLock<Arc<Settings>>,
    reloading: Mutex<()>,
    quotas: Arc<Quotas>,
    runs: Mutex<HashMap<String, Arc<RunHandle>>>,
    sandboxes: Mutex<HashMap<String, Arc<Sandbox>>>,
    /// Boxes whose one run has been answered, and which are being removed.
    spent: Mutex<VecDeque<Arc<Instance>>>,
    draining: AtomicBool,
    // After the sandboxes, whose cgroups are beneath its own.
    backends: Arc<Backends>,
    state: StateFolder,
}

impl Service {
    /// Refuses unless every profile is proved. `check` may refuse the config first.
    pub fn start(
        setup: Setup,
        check: impl FnOnce(&ServerSettings) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let (config, private) = setup.load()?;
        check(&config.server)?;
        let store = Arc::new(Store::create(&setup.state)?);
        let state = StateFolder::claim(&setup.state)?;
        // Whatever the database does not know of is about to be removed.
        store.check_whole()?;
        if !store.has_served()? && state.is_in_use()? {
            return Err(damaged_state(
                &setup.state,
                "it is new, but the folder has workspaces or snapshots",
            ));
        }
        let backends = Arc::new(Backends::for_server(setup.unsafe_host));
        let settings = Settings::prove(config, private, &backends, &state, None)?;
        store.record(
            "server_started",
            Actor::default(),
            &json!({ "version": env!("CARGO_PKG_VERSION") }),
        )?;
        store.record_config(&settings.config.settings(), "start", Actor::default())?;
        store.end_unfinished_runs(&shutfast_runtime::job::lost(
            "the server stopped during the run",
        ))?;
        let restored = store.sandboxes()?.into_iter().map(|(record, lifetime)| {
            (
                record.id.clone(),
                Arc::new(Sandbox::restored(record, lifetime)),
            )
        });
        let sandboxes: HashMap<_, _> = restored.collect();
        if let Some(known) = store.ids_with_files()? {
            state.remove_strays(|id| known.contains(id))?;
        }
        let service = Self {
            store,
            setup,
            settings: RwLock::new(Arc::new(settings)),
            reloading: Mutex::new(()),
            quotas: Arc::default(),
            runs: Mutex::default(),
            sandboxes: Mutex::new(sandboxes),
            spent: Mutex::default(),
            draining: AtomicBool::new(false),
            backends,
            state,
        };
        service
            .settings()
            .enforcements()
            .try_for_each(|enforcement| service.check_tenancy(enforcement))?;
        service
            .void_outdated_approvals()
            .and_then(|()| service.warn_of_overlooked_tenants())
            .map(|()| service)
    }

    fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }

    pub fn server_settings(&self) -> ServerSettings {
        self.settings().config.server.clone()
    }

    /// For reading the audit log, and for tokens.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Quick enough for any thread.
    pub fn authenticate(&self, secret: &str) -> Result<Token, Error> {
        valid(self.store.find_token(secret)?)
    }

    /// For a request that was authenticated earlier. Quick enough for any thread.
    pub fn check_still_valid(&self, token_id: &str) -> Result<(), Error> {
        valid(self.store.token(token_id)?)?;
        Ok(())
    }

    /// Counts a request against its tenant's rate, and against its open requests until the permit is dropped.
    pub fn admit(&self, who: &Token) -> Result<Permit, Error> {
        self.quotas.take(
            &who.tenant,
            self.settings().config.tenant(&who.tenant),
            Use::Request,
        )
    }

    fn begin_work(&self, who: &Token) -> Result<Permit, Error> {
        self.check_open()?;
        self.quotas.take(
            &who.tenant,
            self.settings().config.tenant(&who.tenant),
            Use::Work,
        )
    }

    fn check_open(&self) -> Result<(), Error> {
        if self.draining.load(Ordering::SeqCst) {
            return Err(Error::new(
                Code::ShuttingDown,
                "nothing ran: the server is shutting down",
                "try again shortly",
            ));
        }
        Ok(())
    }

    pub fn check_ready(&self) -> Result<(), Error> {
        self.check_open()?;
        self.settings()
            .enforcements()
            .try_for_each(|enforcement| self.check_tenancy(enforcement))?;
        self.store.check_writable()
    }

    /// Whether a refusal is to be written to the audit log, and if so how many were only counted before it.
    pub fn refusal_is_due(&self, who: Option<&Token>) -> Option<u64> {
        self.quotas.refusal_is_due(who.map(|who| &*who.tenant))
    }

    /// The message is left out, since it may quote what the caller sent.
    pub fn record_refusal(&self, who: Option<&Token>, route: &str, code: Code, skipped: u64) {
        let details = json!({ "route": route, "code": code, "skipped": skipped });
        report(self.store.record(
            "refused",
            who.map(Token::actor).unwrap_or_default(),
            &details,
        ));
    }

    /// Runs in progress, and lasting sandboxes.
    pub fn load(&self) -> (usize, usize) {
        let runs = self.runs.lock().len();
        (runs, self.sandboxes.lock().len())
    }

    /// Call a few times a second: it bounds what a power cut can lose.
    pub fn flush(&self) {
        report(self.store.checkpoint());
    }

    /// Call every few seconds.
    pub fn expire_results(&self) {
        let server = self.server_settings();
        report(
            self.store
                .expire_runs(server.result_retention, server.result_storage.0),
        );
    }

    /// Refuses new work, and stops every sandbox. `with_grace` gives what is in progress time to end.
    pub fn shut_down(&self, with_grace: bool) {
        self.draining.store(true, Ordering::SeqCst);
        let wait = |timeout: Duration, cancel: fn(&RunHandle) -> bool| {
            let deadline = Instant::now() + timeout;
            while self.quotas.work_in_progress() > 0 && Instant::now() < deadline {
                self.runs
                    .lock()
                    .values()
                    .filter(|run| cancel(run))
                    .for_each(|run| run.cancel());
                std::thread::sleep(Duration::from_millis(10));
            }
        };
        if with_grace {
            wait(
                self.server_settings().shutdown_grace.0,
                RunHandle::is_background,
            );
        }
        wait(Duration::from_secs(3), |_| true);
        // All are told first, so that they end together.
        let stopping: Vec<_> = self
            .lasting()
            .iter()
            .filter_map(|sandbox| sandbox.stop("the server stopped"))
            .collect();
        self.close_pools();
        stopping.iter().for_each(|sandbox| sandbox.close());
        report(
            self.store
                .record("server_stopped", Actor::default(), &json!({}))
                .and_then(|()| self.store.checkpoint()),
        );
    }

    /// For a state folder that is about to be thrown away, after [`Self::shut_down`]. A plain recursive
    /// removal could not remove all that workloads can leave.
    pub fn remove_workspaces(&self) -> Result<(), Error> {
        self.state.remove_strays(|_| false)
    }

    /// Before a box's first workload: puts its proxy's decisions in the audit log, under a run's or a sandbox's id.
    fn record_network(&self, sandbox: &Instance, tenant: &str, owner: &'static str, id: &str) {
        let Some(proxy) = &sandbox.proxy else { return };
        let (store, tenant, id) = (self.store.clone(), tenant.to_owned(), id.to_owned());
        proxy.report_to(Arc::new(move |decision| {
            let mut details = json!(decision);
            details[owner] = id.clone().into();
            let event = if decision.allowed {
                "network_allowed"
            } else {
                "network_blocked"
            };
            store.record(
                event,
                Actor {
                    tenant: Some(&tenant),
                    token: None,
                },
                &details,
            )
        }));
    }

    fn lasting(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.lock().values().cloned().collect()
    }
}

fn valid(token: Option<Token>) -> Result<Token, Error> {
    token.filter(Token::is_valid).ok_or_else(|| {
        let remedy = "ask the operator for one: shutfast token create --state DIR --tenant NAME";
        Error::new(
            Code::Unauthorized,
            "the token is unknown, expired or revoked",
            remedy,
        )
    })
}

/// For a failure that no caller is waiting to hear of.
fn report(result: Result<(), Error>) {
    if let Err(refusal) = result {
        tracing::error!(code = %refusal.code, "{refusal}");
    }
}

/// The same answer whether it never was, or is another tenant's.
fn not_found(noun: &str) -> Error {
    Error::new(
        Code::NotFound,
        format!("there is no such {noun}"),
        "check the id; it may have expired or been removed",
    )
}
