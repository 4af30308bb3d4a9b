//! What a tenant's new sandbox has, for a client that describes it to a model.

use std::collections::BTreeSet;

use shutfast_api::{Enforcement, Error, HumanDuration, Language};
use shutfast_backends::capabilities_for;
use shutfast_store::Token;

use crate::profiles::Profiles;

pub struct SandboxContents {
    pub enforcement: Enforcement,
    pub timeout: HumanDuration,
    /// Absent if the programs are an image's or another server's, which this host cannot look into.
    pub programs: Option<InstalledPrograms>,
}

pub struct InstalledPrograms {
    pub languages: Vec<Language>,
    pub python_packages: BTreeSet<String>,
}

impl Profiles {
    /// Describes a persistent sandbox of the tenant's default profile.
    pub fn default_contents(&self, who: &Token) -> Result<SandboxContents, Error> {
        let profile = self.settings.get().profile(&who.tenant, None)?;
        let find_programs = || InstalledPrograms {
            languages: profile.tools.languages(),
            python_packages: profile
                .tools
                .for_language(Language::Python)
                .map(|python| python.python_distributions())
                .unwrap_or_default(),
        };
        let uses_host_programs = capabilities_for(&profile.policy).uses_host_programs();
        Ok(SandboxContents {
            enforcement: profile.info.sandbox_enforcement.clone(),
            timeout: profile.policy.limits.timeout,
            programs: uses_host_programs.then(find_programs),
        })
    }
}
