//! What a profile keeps in its pool: an instance, and the means to tell whether it still fits the profile.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use shutfast_backends::Template;
use shutfast_runtime::Instance;

pub(crate) struct PooledInstance {
    pub instance: Arc<Instance>,
    /// As they were just before the instance was built.
    pub grants: GrantIds,
    /// What the image's name meant in the store then. A pull or an import can move the name.
    pub image_id: Option<String>,
    /// The one whose fork waits in the instance, if any does.
    pub template: Option<Weak<Template>>,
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
