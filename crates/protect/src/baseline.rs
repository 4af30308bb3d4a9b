//! The protected paths as they were before a run: what the host's user, and not a workload, put there.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::errors::DeferredError;
use crate::files::{self, InodeId, InodeKind, raw_path, raw_paths};
use crate::git::{self, Repository};
use crate::inventory::{self, CandidatePath, PathRole};
use crate::processes::ProcessTree;
use crate::rules::{GIT_POINTER, SET_ASIDE_FOLDERS};
use crate::scan::ScanResult;
use crate::scope::Scope;
use crate::secrets::SecretPaths;
use crate::snapshot::FileSnapshot;
use crate::venv::{self, PackageEnvironment};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Baseline {
    /// By the clock that stamps files.
    pub taken: Duration,
    pub scope: Scope,
    pub entries: Vec<BaselineEntry>,
    /// Every Python environment, protected or not.
    pub environments: Vec<PackageEnvironment>,
    /// The host paths that the sandbox sees beyond the system's.
    #[serde(with = "raw_paths")]
    pub visible: Vec<PathBuf>,
    #[serde(with = "raw_paths")]
    pub hidden: Vec<PathBuf>,
    pub processes: Option<ProcessTree>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BaselineEntry {
    #[serde(with = "raw_path")]
    pub path: PathBuf,
    pub role: PathRole,
    pub identity: InodeId,
    /// A read-only mount holds it, so only the host can have changed it while it has the same identity.
    pub is_mounted: bool,
    /// A mounted folder needs none.
    pub snapshot: Option<FileSnapshot>,
}

impl Baseline {
    /// Whether this baseline's sandbox could have planted something at `path`.
    pub fn covers(&self, path: &Path) -> bool {
        self.scope.needs_protection(path)
    }

    /// Whether `path` is an entry, or lies in one.
    pub fn holds(&self, path: &Path) -> bool {
        self.entries
            .iter()
            .any(|entry| path.starts_with(&entry.path))
    }
}

/// What there is to protect now. All paths are real, and none lies in another.
#[derive(Default)]
pub(crate) struct ProtectedPaths {
    /// The shallowest come first, since there may not be a mount for all.
    pub paths: Vec<CandidatePath>,
    /// Git folders that must keep their names.
    pub pinned: Vec<PathBuf>,
    /// The `.git` files of worktrees elsewhere. git unregisters a worktree whose file it cannot see.
    pub worktree_pointers: Vec<PathBuf>,
    pub repositories: Vec<Repository>,
}

impl ProtectedPaths {
    pub fn find(
        scope: &Scope,
        found: &ScanResult,
        secrets: &SecretPaths,
        environments: &[PackageEnvironment],
    ) -> io::Result<Self> {
        let mut protected = Self::default();
        if !scope.has_writable_folder() {
            return Ok(protected);
        }
        let mut errors = DeferredError::default();
        let repositories = git::repositories(scope, found, &mut errors);
        let mut candidates = inventory::by_name(scope, found)?;
        let of_python = venv::protected_paths(environments, scope, found);
        candidates.extend(of_python.into_iter().map(CandidatePath::program));
        for repository in &repositories {
            candidates.extend(protected.add_repository(repository, scope)?);
        }
        let mut of_git = inventory::git_settings(scope, found, &repositories);
        of_git.extend(inventory::git_programs(
            &repositories,
            |_| true,
            &mut errors,
        ));
        // What an unreadable file names is not known, and so could not be protected.
        errors.into_result()?;
        for candidate in of_git {
            // A hook is often a link to a script among the project's files.
            let hooks = inventory::hooks_in(&candidate, scope)?;
            if !hooks.is_empty() || needs_protection(&candidate, scope)? {
                candidates.push(candidate);
            }
            candidates.extend(hooks.into_iter().filter(|hook| hook.path.is_symlink()));
        }
        let mut paths: Vec<_> = candidates
            .iter()
            .flat_map(|candidate| candidate.links_and_target(scope))
            .collect();
        let links = secrets
            .links
            .iter()
            .filter(|link| scope.needs_protection(link));
        let shown = secrets
            .shown
            .iter()
            .filter(|path| scope.writable_root(path).is_some());
        paths.extend(links.cloned().map(CandidatePath::program));
        paths.extend(shown.map(|path| CandidatePath {
            path: path.clone(),
            role: PathRole::ShownSecret,
        }));
        // These may hold the only copy of an edit that the user made during a run.
        let set_aside: Vec<_> = git::entries_named(SET_ASIDE_FOLDERS, scope, found).collect();
        paths.extend(
            set_aside
                .iter()
                .map(|path| CandidatePath::program(path.into())),
        );
        paths.sort();
        paths.dedup_by(|inner, outer| inner.path.starts_with(&outer.path));
        paths.sort_by_key(|each| {
            (
                set_aside.contains(&&*each.path),
                each.path.components().count(),
            )
        });
        protected.paths = paths;
        protected.repositories = repositories;
        protected.worktree_pointers = BTreeSet::from_iter(protected.worktree_pointers)
            .into_iter()
            .collect();
        Ok(protected)
    }

    /// Returns the files that tie a linked worktree to its repository, where they must be kept.
    fn add_repository(
        &mut self,
        repository: &Repository,
        scope: &Scope,
    ) -> io::Result<Vec<CandidatePath>> {
        let git_folder = &repository.git_folder;
        if scope.writable_root(git_folder).is_none() {
            return Ok(Vec::new());
        }
        if repository
            .work_tree
            .as_ref()
            .is_some_and(|work_tree| scope.is_named(work_tree))
            && scope.needs_protection(git_folder)
            && *git_folder == repository.common_folder
        {
            self.pinned.push(git_folder.clone());
        }
        let Some(pointer) = git::worktree_pointer(git_folder)? else {
            return Ok(Vec::new());
        };
        // A worktree inside the project is the workload's to remove.
        if scope.needs_protection(git::parent(&pointer)) {
            return Ok(Vec::new());
        }
        if !scope.is_visible(&pointer) {
            self.worktree_pointers.push(pointer);
        }
        Ok(["gitdir", "commondir"]
            .map(|name| CandidatePath::program(git_folder.join(name)))
            .into())
    }
}

/// Whether one of git's files is protected. A plain clone beneath the project is not, so that a workload can
/// remove it. It is checked after each run as a new one would be.
fn needs_protection(candidate: &CandidatePath, scope: &Scope) -> io::Result<bool> {
    let Some(kind) = files::kind(&candidate.path)? else {
        return Ok(true);
    };
    let Some(root) = scope.writable_root(&candidate.path) else {
        return Ok(true);
    };
    let is_the_projects_own = match candidate.role {
        PathRole::GitPointer => {
            let target = git::gitfile_target(&candidate.path)?;
            let is_submodule =
                target.is_some_and(|target| target.iter().any(|name| name == "modules"));
            is_submodule || scope.is_named(git::parent(&candidate.path))
        }
        PathRole::GitCommonFolder => false,
        PathRole::GitHooksPath => true,
        _ => root.is_repository || is_in_own_git_folder(&candidate.path, scope),
    };
    Ok(is_the_projects_own || kind == InodeKind::Link || !candidate.is_harmless(scope)?)
}

/// Whether `path` is beneath a granted folder's `.git`, or directly in a granted bare repository.
fn is_in_own_git_folder(path: &Path, scope: &Scope) -> bool {
    let is_own =
        |folder: &Path| folder.ends_with(GIT_POINTER) && scope.is_named(git::parent(folder));
    scope.is_named(git::parent(path)) || path.ancestors().any(is_own)
}
