//! What a profile keeps in its pool: an instance, and the means to tell whether it still fits the profile.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use shutfast_runtime::Instance;

pub(crate) struct PooledInstance {
    pub instance: Arc<Instance>,
    /// As they were just before the instance was built.
    pub grants: GrantIds,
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
    /// Whether the instance holds today's grants, still answers, and hides every secret in them.
    pub fn is_fit(&self, current: &GrantIds) -> bool {
        self.grants == *current && self.instance.answers() && self.instance.hides_every_secret()
    }
}
