//! What becomes of grants where there are no mounts.

use std::path::{Path, PathBuf};

use shutfast_launcher::{ResolvedGrants, WORKSPACE};

/// The host folder that is the workspace, if one is.
pub(super) fn workspace(resolved: &ResolvedGrants) -> Option<&Path> {
    resolved
        .grants
        .iter()
        .find(|grant| grant.target == WORKSPACE)
        .map(|grant| Path::new(&grant.source))
}

/// Read grants inside a writable one, and whether the operator named each. Only a mount can protect them.
pub(super) fn nested_reads(resolved: &ResolvedGrants) -> impl Iterator<Item = (&Path, bool)> {
    let is_nested = |path: &Path| {
        let mut writable = resolved.grants.iter().filter(|grant| grant.writable);
        writable.any(|outer| path.starts_with(&outer.source) && path != outer.source)
    };
    resolved
        .reads
        .iter()
        .map(|(path, asked)| (&**path, *asked))
        .filter(move |(path, _)| is_nested(path))
}

/// These read grants are put back after each run, and need no mount.
pub(super) fn without_reads_in(
    mut resolved: ResolvedGrants,
    protected: &[PathBuf],
) -> ResolvedGrants {
    resolved
        .reads
        .retain(|(path, _)| !protected.iter().any(|folder| path.starts_with(folder)));
    resolved
}
