//! What a profile keeps in its pool: an instance, and the means to tell whether it still fits the profile.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use shutfast_api::Error;
use shutfast_backends::Template;
use shutfast_policy::Policy;
use shutfast_runtime::Instance;

use crate::errors::log_if_failed;
use crate::sandbox_files::{InstanceFolders, WorkspaceFolders};
use crate::state_folder::{SandboxFolders, StateFolder, ready_workspace};

pub(crate) struct PooledInstance {
    pub instance: Arc<Instance>,
    /// As they were just before the instance was built.
    pub grants: GrantIds,
    /// What the image's name meant in the store then. A pull or an import can move the name.
    pub image_id: Option<String>,
    /// The one whose fork waits in the instance, if any does.
    pub template: Option<Weak<Template>>,
    /// Present if it is to be a persistent sandbox. It comes after the instance, which must end first.
    pub workspace: Option<SpareWorkspace>,
}

/// The workspace of a persistent sandbox that no one has created yet. It is removed unless it is adopted.
pub(crate) struct SpareWorkspace {
    /// The id that the sandbox will have.
    pub sandbox: String,
    /// What its instance was built under.
    pub policy: Policy,
    pub folders: InstanceFolders,
    to_remove: Option<SandboxFolders>,
}

impl SpareWorkspace {
    pub fn new(
        state: &StateFolder,
        sandbox: &str,
        policy: &Policy,
        is_temporary: bool,
    ) -> Result<Self, Error> {
        let own = state.of_sandbox(sandbox, 0);
        let folders = InstanceFolders {
            workspace: WorkspaceFolders::Plain(ready_workspace(own.plain())?),
            root: None,
            lower_bytes: 0,
            is_temporary,
        };
        Ok(Self {
            sandbox: sandbox.into(),
            policy: policy.clone(),
            folders,
            to_remove: Some(own),
        })
    }
}

impl Drop for SpareWorkspace {
    fn drop(&mut self) {
        if let Some(folders) = &self.to_remove {
            log_if_failed(folders.remove());
        }
    }
}

/// The device and inode of each granted path, or `None` for one that cannot be found. An instance holds the
/// folders that it was built with, which the operator may since have moved or replaced.
#[derive(PartialEq)]
pub(crate) struct GrantIds(Vec<Option<(u64, u64)>>);

impl GrantIds {
    pub fn of<'a>(paths: impl Iterator<Item = &'a Path>) -> Self {
        let identify = |path: &Path| match path.metadata() {
            Ok(found) => Some((found.dev(), found.ino())),
            Err(_) => None,
        };
        Self(paths.map(identify).collect())
    }
}

impl PooledInstance {
    /// Hands a spare's instance and folders to its sandbox, unless a reload has changed the policy.
    pub fn adopt(mut self, policy: &Policy) -> Option<(Arc<Instance>, InstanceFolders)> {
        let workspace = self.workspace.as_mut().filter(|it| it.policy == *policy)?;
        workspace.to_remove = None;
        Some((self.instance, workspace.folders.clone()))
    }

    /// Whether the instance holds today's grants and packages, still answers, and hides every secret in them.
    pub fn is_fit(&self, current: &GrantIds) -> bool {
        let is_current =
            |template: &Weak<Template>| template.upgrade().is_some_and(|it| it.is_current());
        self.template.as_ref().is_none_or(is_current)
            && self.grants == *current
            && self.instance.shows_current_system()
            && self.instance.answers()
            && self.instance.hides_every_secret()
    }
}
