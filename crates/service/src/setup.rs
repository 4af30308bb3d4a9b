//! What the operator started the server with.

use std::path::PathBuf;

use shutfast_api::Error;
use shutfast_policy::{Config, Policy};
use shutfast_runtime::Tools;

pub struct Setup {
    /// The state folder.
    pub state: PathBuf,
    pub config: Option<PathBuf>,
    /// Profiles may use the `host` back end, which confines nothing.
    pub unsafe_host: bool,
    /// The server's only tenant is its operator, who may use every profile.
    pub private: bool,
    /// This takes the place of the config's profiles.
    pub only_policy: Option<Policy>,
}

impl Setup {
    /// A shared server shows its tenants nothing of the PATH that it happened to start with.
    pub(crate) fn find_tools(&self, policy: &Policy) -> Result<Tools, Error> {
        if self.private {
            Tools::find_with_callers_path(policy)
        } else {
            Tools::find(policy)
        }
    }

    /// Reads the config. The paths are its file, and each link that leads there.
    pub(crate) fn load_config(&self) -> Result<(Config, Vec<PathBuf>), Error> {
        let (mut config, paths) = match &self.config {
            Some(file) => shutfast_runtime::load_config(file)?,
            None => (Config::default(), Vec::new()),
        };
        if let Some(policy) = &self.only_policy {
            config.keep_only(policy.clone());
        }
        if self.private {
            config.give_every_profile();
            // It has no operator who could read the code.
            config.server.keep_code = false;
        }
        Ok((config, paths))
    }
}
