//! Says, from its path alone, whether a change that is held back for review may ever reach the host.
//!
//! `repository_screen` judges what depends on other files or on content, such as the settings of a new repository.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::errors::DeferredError;
use crate::git::programs::ExpandedGitConfig;
use crate::inspection::Inspection;
use crate::inventory::{self, AGENT_WORKTREES, PathRole};
use crate::rules::{self, PROTECTED, SET_ASIDE_FOLDERS};
use crate::scope::Scope;

#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeScreen {
    pub(crate) scope: Scope,
    /// The protected and hidden paths that exist.
    held: BTreeSet<OsString>,
    /// Those of them that are hidden whole.
    hidden: Vec<OsString>,
    /// Those of them that are environments.
    environments: BTreeSet<OsString>,
    /// Paths that do not exist, but that git would take orders from.
    unborn: BTreeSet<OsString>,
    /// The relative paths in the user's own `core.hooksPath`, which hold in a new repository too.
    pub(crate) user_hook_folders: Vec<OsString>,
}

impl ChangeScreen {
    pub(crate) fn new(scope: &Scope, inspection: &Inspection) -> Self {
        let secrets = &inspection.secrets;
        let protected = inspection.protected.paths.iter().map(|each| &each.path);
        let whole = secrets.hidden.iter();
        let whole = whole.filter(|path| !secrets.cleaned.contains_key(*path));
        let environments = inspection.environments.iter();
        // The inspection has already failed if one of git's files is unreadable.
        let mut errors = DeferredError::default();
        let repositories = &inspection.protected.repositories;
        let mut unborn = inventory::git_programs(repositories, |_| true, &mut errors);
        unborn.retain(|it| it.role != PathRole::GitHooks && it.path.symlink_metadata().is_err());
        let common_folders = repositories
            .iter()
            .map(|it| it.git_folder.join("commondir"));
        let unborn = unborn.into_iter().map(|it| it.path);
        let unborn = unborn.chain(common_folders.filter(|path| !path.exists()));
        let mut user_hooks = ExpandedGitConfig::of_user(&mut errors).hook_folders_from("".as_ref());
        user_hooks.retain(|path| path.is_relative() && !path.iter().any(|name| name == ".."));
        Self {
            user_hook_folders: user_hooks.into_iter().map(Into::into).collect(),
            scope: scope.clone(),
            held: protected.chain(&secrets.hidden).map(Into::into).collect(),
            hidden: whole.map(Into::into).collect(),
            environments: environments.map(|each| each.path.clone().into()).collect(),
            unborn: unborn.map(|it| PathBuf::from_iter(&it).into()).collect(),
        }
    }

    /// Adds what the host has come to protect or hide since. An environment may be the sandbox's own, which an
    /// apply put there, and which it may go on filling.
    pub fn add_later(&mut self, later: Self) {
        let held = later.held.difference(&later.environments);
        self.held.extend(held.cloned());
        self.unborn.extend(later.unborn);
        self.user_hook_folders = later.user_hook_folders;
    }

    pub fn hidden(&self) -> impl Iterator<Item = &Path> {
        self.hidden.iter().map(Path::new)
    }

    /// Whether `path` is, or lies in, a protected or hidden path that exists.
    pub fn holds(&self, path: &Path) -> bool {
        self.guarded(path)
            .any(|each| self.held.contains(each.as_os_str()))
    }

    /// Whether nothing may be made at `path`.
    pub fn forbids(&self, path: &Path) -> bool {
        let Some(root) = self.root_of(path) else {
            return true;
        };
        let is_guarded = |place: &Path| self.guarded(path).any(|each| each == place);
        let is_named_by_rule = |folder: &Path| {
            let is_dependency = folder
                .strip_prefix(root)
                .is_ok_and(rules::is_in_dependencies);
            let mut named = rules::paths_from(PROTECTED, folder).filter(|_| !is_dependency);
            named.any(|it| is_guarded(&it) && !path.starts_with(it.join(AGENT_WORKTREES)))
        };
        let is_unborn = |each: &Path| self.unborn.contains(each.as_os_str());
        path.ancestors().any(is_named_by_rule)
            || self.guarded(path).any(is_unborn)
            || Self::is_set_aside(path)
    }

    /// Whether a link at `path` would lead to a place where nothing may be made, as `.config` does to `.config/fish`.
    pub fn forbids_link(&self, path: &Path) -> bool {
        let inner = self.root_of(path).and_then(|it| path.strip_prefix(it).ok());
        let named = path
            .ancestors()
            .flat_map(|folder| rules::paths_from(PROTECTED, folder));
        let mut places = named.chain(self.unborn.iter().map(PathBuf::from));
        !inner.is_some_and(rules::is_in_dependencies) && places.any(|it| it.starts_with(path))
    }

    pub(crate) fn root_of(&self, path: &Path) -> Option<&Path> {
        Some(&self.scope.writable_root(path)?.path)
    }

    pub fn is_set_aside(path: &Path) -> bool {
        path.iter()
            .any(|name| rules::name_matches(SET_ASIDE_FOLDERS, name))
    }

    /// The path and the folders above it, up to the nearest that the operator made writable by name.
    fn guarded<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        path.ancestors()
            .take_while(|each| !self.scope.is_named_writable(each))
    }
}
