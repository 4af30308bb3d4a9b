//! Installing packages is an ordinary run of pip or npm, so the gate, the limits and the log all apply.

use serde::Deserialize;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, HumanDuration, PolicyOption, policy_advice};
use shutfast_backends::capabilities_for;
use shutfast_policy::{GateSettings, LimitChanges, PackageManager};
use shutfast_store::Token;
use utoipa::ToSchema;

use crate::request::RunRequest;
use crate::sandboxes::Sandboxes;

const MAX_PACKAGES: usize = 200;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Install {
    /// Names, each with a version if it is wanted, as the manager writes them.
    pub packages: Vec<String>,
    /// pip unless given.
    pub manager: Option<PackageManager>,
    /// Not above the sandbox's.
    pub timeout: Option<HumanDuration>,
    /// A gate that must agree as well as the profile's.
    pub extra_gate: Option<GateSettings>,
}

impl Sandboxes {
    /// The run that installs these packages in a persistent sandbox.
    pub fn plan_install(
        &self,
        who: &Token,
        sandbox: &str,
        install: Install,
    ) -> Result<RunRequest, Error> {
        let Install {
            packages,
            manager,
            timeout,
            extra_gate,
        } = install;
        let (_, policy) = self.find(who, sandbox)?.policy(&self.settings.get())?;
        if !(1..=MAX_PACKAGES).contains(&packages.len()) {
            let message = format!("there are {} `packages`", packages.len());
            return Err(Error::invalid(message, format!("name 1 to {MAX_PACKAGES}")));
        }
        let packages: Vec<&str> = packages.iter().map(|package| package.trim()).collect();
        let is_malformed = |name: &&&str| {
            name.is_empty() || name.starts_with('-') || name.contains(char::is_control)
        };
        if let Some(name) = packages.iter().find(is_malformed) {
            let remedy = "write a name such as requests==2.32.3, with no option";
            return Err(Error::invalid(
                format!("{} is not a package", quoted(name)),
                remedy,
            ));
        }
        if !shutfast_runtime::packages::has_network(&policy) {
            return Err(Error::new(
                Code::Denied,
                format!(
                    "{} was not installed: this sandbox's profile has no network",
                    quoted(packages[0])
                ),
                policy_advice(format_args!(
                    "name the package index's host, and any that it downloads from, in {}",
                    PolicyOption::AllowHost
                )),
            ));
        }
        let python = policy
            .python
            .as_deref()
            .filter(|_| !capabilities_for(&policy).uses_host_programs())
            .and_then(|path| path.to_str());
        let program: &[&str] = match manager.unwrap_or(PackageManager::Pip) {
            PackageManager::Pip => &[python.unwrap_or("python3"), "-m", "pip", "install"],
            PackageManager::Npm => &["npm", "install"],
        };
        Ok(RunRequest {
            command: Some(
                program
                    .iter()
                    .chain(&packages)
                    .map(|word| (*word).into())
                    .collect(),
            ),
            limits: Some(LimitChanges {
                timeout,
                ..LimitChanges::default()
            }),
            extra_gate,
            ..RunRequest::default()
        })
    }
}
