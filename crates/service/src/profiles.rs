//! Describes the server's profiles, and replaces them when its config is reloaded.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use shutfast_api::{Cause, Error};
use shutfast_backends::Backends;
use shutfast_policy::{Limits, Role, ServerSettings};
use shutfast_store::{Actor, Store, Token};

use crate::approvals::Approvals;
use crate::errors::log_if_failed;
use crate::outdated_runs::cancel_outdated_runs;
use crate::profile::ProfileInfo;
use crate::sandboxes::Sandboxes;
use crate::settings::{CurrentSettings, RuntimeInfo, VerifiedSettings};
use crate::setup::Setup;
use crate::state_folder::StateFolder;

/// The verified profiles, and the config that they come from.
pub struct Profiles {
    pub(crate) setup: Setup,
    pub(crate) reloading: Mutex<()>,
    pub(crate) store: Arc<Store>,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) approvals: Arc<Approvals>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) backends: Arc<Backends>,
    pub(crate) folder: Arc<StateFolder>,
}

impl Profiles {
    /// The profiles of the token's tenant, or every profile for an admin.
    pub fn list(&self, who: &Token) -> Vec<(String, ProfileInfo)> {
        self.settings.get().profiles_for(who)
    }

    /// What the server offers this token.
    pub fn runtime_info(&self, who: &Token) -> RuntimeInfo {
        self.settings.get().runtime_info(who)
    }

    /// Whether the caller's tenant has a profile of this name.
    pub fn is_allowed(&self, who: &Token, name: &str) -> bool {
        self.settings.get().profile(&who.tenant, Some(name)).is_ok()
    }

    /// The limits of the tenant's default profile.
    pub fn default_limits(&self, who: &Token) -> Result<Limits, Error> {
        Ok(self
            .settings
            .get()
            .profile(&who.tenant, None)?
            .policy
            .limits)
    }

    /// Changes nothing unless `check` accepts the new config, every profile is verified, and the change
    /// is recorded.
    pub fn reload<T>(
        &self,
        who: Option<&Token>,
        check: impl FnOnce(&ServerSettings) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _one_at_a_time = self.reloading.lock();
        let actor = who.map(Token::actor).unwrap_or_default();
        let (settings, checked) = self
            .load_settings(actor, check)
            .inspect_err(|error| self.record_rejection(actor, error))?;
        let old = self.settings.replace(settings);
        for profile in old.all_profiles() {
            profile.close();
        }
        log_if_failed(self.approvals.void_outdated());
        cancel_outdated_runs(&self.sandboxes.runs, &self.settings);
        self.sandboxes.stop_outdated();
        log_if_failed(self.warn_of_overlooked_tenants());
        tracing::info!("reloaded");
        Ok(checked)
    }

    fn load_settings<T>(
        &self,
        actor: Actor,
        check: impl FnOnce(&ServerSettings) -> Result<T, Error>,
    ) -> Result<(VerifiedSettings, T), Error> {
        let (config, config_paths) = self.setup.load_config()?;
        let checked = check(&config.server)?;
        let previous = self.settings.get();
        let settings = VerifiedSettings::verify(
            &self.setup,
            config,
            config_paths,
            &self.backends,
            &self.folder,
            Some(&previous),
        )?;
        self.store
            .record_config(&settings.config.settings(), "reload", actor)?;
        Ok((settings, checked))
    }

    fn record_rejection(&self, actor: Actor, error: &Error) {
        let message = match (error.cause, &self.setup.config) {
            // The error's own message quotes the start of the line, which may be part of a secret.
            (Cause::ConfigSyntax { line }, Some(file)) => {
                format!("{}: line {line}", file.display())
            }
            _ => error.message.clone(),
        };
        tracing::error!("the old config stays: {message}");
        log_if_failed(
            self.store
                .record("config_rejected", actor, &json!({ "message": message })),
        );
    }

    /// A name that is misspelt in the file would leave its tenant with the default profile, unnoticed.
    pub(crate) fn warn_of_overlooked_tenants(&self) -> Result<(), Error> {
        let settings = self.settings.get();
        let tokens = self.store.tokens()?;
        let overlooked: BTreeSet<_> = tokens
            .iter()
            .filter(|token| token.is_valid() && token.role == Role::Run)
            .map(|token| token.tenant.as_str())
            .filter(|tenant| settings.config.omits_tenant(tenant))
            .collect();
        for tenant in overlooked {
            tracing::warn!(
                tenant,
                "this tenant has a token but is not in the config, so it gets the defaults"
            );
        }
        Ok(())
    }
}
