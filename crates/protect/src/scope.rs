//! The host paths that one sandbox is granted, by their real names.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files::{self, InodeId, InodeKind, raw_path};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct GrantedPath {
    #[serde(with = "raw_path")]
    pub path: PathBuf,
    pub writable: bool,
    pub is_folder: bool,
    pub is_workspace: bool,
    /// It is the repository of a worktree, which came with the workspace.
    pub is_repository: bool,
    pub identity: InodeId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Scope {
    pub grants: Vec<GrantedPath>,
    pub hide: Vec<String>,
    /// A folder that must not be written, with the upper layer that takes its sandbox's writes.
    #[serde(skip)]
    pub layered: Option<(PathBuf, PathBuf)>,
}

impl GrantedPath {
    pub fn new(real: PathBuf, writable: bool) -> io::Result<Self> {
        let status = files::status(&real)?.ok_or(io::ErrorKind::NotFound)?;
        let is_folder = status.kind == InodeKind::Folder;
        Ok(Self {
            path: real,
            writable,
            is_folder,
            is_workspace: false,
            is_repository: false,
            identity: status.identity,
        })
    }
}

impl Scope {
    /// The folders to scan. One that lies in another is left out, unless only the inner one is writable.
    pub fn roots(&self) -> impl Iterator<Item = &GrantedPath> {
        self.grants.iter().enumerate().filter_map(|(place, grant)| {
            let covers = |(other_place, other): (usize, &GrantedPath)| {
                let is_outer = if other.path == grant.path {
                    other_place < place
                } else {
                    true
                };
                is_outer
                    && grant.path.starts_with(&other.path)
                    && (other.writable || !grant.writable)
            };
            (grant.is_folder && !self.grants.iter().enumerate().any(covers)).then_some(grant)
        })
    }

    /// The writable root that holds `path`, or is it.
    pub fn writable_root(&self, path: &Path) -> Option<&GrantedPath> {
        self.roots()
            .find(|root| root.writable && path.starts_with(&root.path))
    }

    pub fn has_writable_folder(&self) -> bool {
        self.grants
            .iter()
            .any(|grant| grant.writable && grant.is_folder)
    }

    pub fn is_visible(&self, path: &Path) -> bool {
        self.grants
            .iter()
            .any(|grant| path.starts_with(&grant.path))
    }

    /// Where the upper layer has a path, if that is in the layered folder.
    pub fn in_upper_layer(&self, path: &Path) -> Option<PathBuf> {
        let (folder, upper) = self.layered.as_ref()?;
        Some(upper.join(path.strip_prefix(folder).ok()?))
    }

    /// Leaves as writable only the grants whose writes reach the host.
    pub fn forget_layered(&mut self) {
        let Some((folder, _)) = self.layered.take() else {
            return;
        };
        for grant in &mut self.grants {
            grant.writable &= !grant.is_repository && !grant.path.starts_with(&folder);
        }
    }

    /// Whether some folder is writable in both scopes.
    pub fn overlaps(&self, other: &Self) -> bool {
        let is_in = |inner: &Self, outer: &Self| {
            inner
                .grants
                .iter()
                .any(|grant| grant.writable && outer.writable_root(&grant.path).is_some())
        };
        is_in(self, other) || is_in(other, self)
    }

    pub fn has_grant_in(&self, folder: &Path) -> bool {
        self.grants
            .iter()
            .any(|grant| grant.path.starts_with(folder))
    }

    /// Whether `path` is itself a grant. That shows it, even if it is a secret.
    pub fn is_named(&self, path: &Path) -> bool {
        self.grants.iter().any(|grant| grant.path == path)
    }

    /// Whether `path` is itself a writable grant. That lifts its protection.
    pub fn is_named_writable(&self, path: &Path) -> bool {
        self.grants
            .iter()
            .any(|grant| grant.writable && grant.path == path)
    }

    /// Whether a workload could write `path`, without the operator having named it.
    pub fn needs_protection(&self, path: &Path) -> bool {
        let around = self
            .grants
            .iter()
            .filter(|grant| path.starts_with(&grant.path));
        let innermost = around.max_by_key(|grant| (grant.path.as_os_str().len(), grant.writable));
        innermost.is_some_and(|grant| grant.writable && grant.path != path)
    }
}
