//! Templates, which give names to snapshots that were built from a list of steps.
//!
//! The store keeps their records. This has the changes that may also leave a snapshot's files unused.

use std::sync::Arc;

use shutfast_api::text::quoted;
use shutfast_api::{Error, Time};
use shutfast_store::{BuildFailure, SandboxExpiry, Store, TemplateBuild, Token};

use crate::errors::not_found;
use crate::sandboxes::Sandboxes;

/// The protocol in the label of a sandbox in which a template is being built.
pub const BUILD_LABEL: &str = "template-build";

/// The templates of all tenants.
pub struct Templates {
    pub(crate) store: Arc<Store>,
    pub(crate) sandboxes: Arc<Sandboxes>,
}

impl Templates {
    /// The steps would change a host folder, and no sandbox of that profile could be made from their snapshot.
    pub fn check_can_build_in(&self, who: &Token, sandbox: &str) -> Result<(), Error> {
        let settings = self.sandboxes.settings.get();
        let (profile, policy) = self.sandboxes.find(who, sandbox)?.policy(&settings)?;
        if policy.workspace.is_none() {
            return Ok(());
        }
        Err(Error::invalid(
            format!(
                "nothing ran: the workspace of the profile {} is a host folder, which no template can hold",
                quoted(&profile.name)
            ),
            "build from a profile that has no `filesystem.workspace`",
        ))
    }

    /// `outcome` has the tags of a build that succeeded.
    pub fn finish_build(
        &self,
        who: &Token,
        build: &TemplateBuild,
        outcome: Result<&[String], &BuildFailure>,
    ) -> Result<(), Error> {
        self.store.finish_build(build, outcome, who.actor())?;
        self.sandboxes.parts.note_released();
        Ok(())
    }

    pub fn assign_tags(
        &self,
        who: &Token,
        build: &TemplateBuild,
        tags: &[String],
    ) -> Result<(), Error> {
        self.store
            .assign_tags(&build.template, &build.id, tags, who.actor())?;
        self.sandboxes.parts.note_released();
        Ok(())
    }

    pub fn remove_tags(&self, who: &Token, template: &str, tags: &[String]) -> Result<(), Error> {
        self.store.remove_tags(template, tags, who.actor())?;
        self.sandboxes.parts.note_released();
        Ok(())
    }

    /// Sandboxes that were made from the template are not affected.
    pub fn remove(&self, who: &Token, template: &str) -> Result<(), Error> {
        if !self.store.remove_template(template, who.actor())? {
            return Err(not_found("template"));
        }
        self.sandboxes.parts.note_released();
        Ok(())
    }

    /// Fails the builds that an earlier server left, and has their sandboxes expire.
    pub(crate) fn end_interrupted_builds(&self) -> Result<(), Error> {
        self.store.fail_unfinished_builds(&BuildFailure {
            message: "the server stopped during the build; build it again".into(),
            step: None,
        })?;
        let left = self.sandboxes.matching(|sandbox| {
            let label = sandbox.record.label.as_ref();
            label.is_some_and(|label| label.protocol == BUILD_LABEL)
        });
        for sandbox in left {
            sandbox.set_lifetime(SandboxExpiry {
                expires: Time::now(),
                ..sandbox.lifetime()
            });
        }
        Ok(())
    }
}
