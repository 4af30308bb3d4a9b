//! The parts of a server, and what every request asks of them.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_backends::Backends;
use shutfast_policy::ServerSettings;
use shutfast_runtime::instance::Instance;
use shutfast_store::{Store, Token};

use crate::approvals::Approvals;
use crate::errors::report;
use crate::quota::Quotas;
use crate::run_table::RunTable;
use crate::sandboxes::Sandboxes;
use crate::settings::{CurrentSettings, VerifiedSettings};
use crate::setup::Setup;
use crate::snapshots::Snapshots;
use crate::state::StateFolder;

pub struct Service {
    pub(crate) store: Arc<Store>,
    pub(crate) setup: Setup,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) reloading: Mutex<()>,
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) runs: Arc<RunTable>,
    pub(crate) approvals: Approvals,
    pub(crate) snapshots: Snapshots,
    pub(crate) sandboxes: Arc<Sandboxes>,
    /// One-shot instances whose run has been answered, and which are still being removed.
    pub(crate) spent: Mutex<VecDeque<Arc<Instance>>>,
    // This is dropped after every instance, because their cgroups are beneath its own.
    pub(crate) backends: Arc<Backends>,
    pub(crate) folder: Arc<StateFolder>,
}

impl Service {
    pub(crate) fn settings(&self) -> Arc<VerifiedSettings> {
        self.settings.get()
    }

    pub fn server_settings(&self) -> ServerSettings {
        self.settings().config.server.clone()
    }

    /// The store, for reading the audit log, tokens and history.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// This is quick enough for any thread.
    pub fn authenticate(&self, secret: &str) -> Result<Token, Error> {
        require_valid(self.store.find_token(secret)?)
    }

    /// Checks the token of a request that was authenticated earlier. This is quick enough for any thread.
    pub fn check_still_valid(&self, token_id: &str) -> Result<(), Error> {
        require_valid(self.store.token(token_id)?)?;
        Ok(())
    }

    /// Fails if the server would refuse every run.
    pub fn check_ready(&self) -> Result<(), Error> {
        self.quotas.check_open()?;
        self.sandboxes.check_tenancy_of_profiles()?;
        self.store.check_writable()
    }

    /// The refusal's message is left out, since it may quote what the caller sent.
    pub fn record_refusal(&self, who: Option<&Token>, route: &str, code: Code, skipped: u64) {
        let actor = who.map(Token::actor).unwrap_or_default();
        let details = json!({ "route": route, "code": code, "skipped": skipped });
        report(self.store.record("refused", actor, &details));
    }

    /// The number of runs in progress, and the number of persistent sandboxes.
    pub fn load(&self) -> (usize, usize) {
        let runs = self.runs.lock().len();
        let sandboxes = self.sandboxes.lock().len();
        (runs, sandboxes)
    }
}

fn require_valid(token: Option<Token>) -> Result<Token, Error> {
    token.filter(Token::is_valid).ok_or_else(|| {
        Error::new(
            Code::Unauthorized,
            "the token is unknown, expired or revoked",
            "ask the operator for one: shutfast token create --state DIR --tenant NAME",
        )
    })
}
