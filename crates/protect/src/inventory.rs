//! The paths in the writable folders that a host program would run, or read commands from.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shutfast_launcher::ResolvedPath;

use crate::errors::{DeferredError, unless_unreadable};
use crate::files::{self, InodeKind};
use crate::git::config::{self, GitConfig};
use crate::git::harmless::{self, ConfigLocation};
use crate::git::programs::ExpandedGitConfig;
use crate::git::{self, Repository};
use crate::rules::{self, GIT_POINTER, PROTECTED};
use crate::scan::ScanResult;
use crate::scope::{GrantedPath, Scope};

pub(crate) const AGENT_WORKTREES: &str = "worktrees";
/// What `git worktree add` writes in `commondir`.
pub(crate) const COMMON_FOLDER_OF_WORKTREE: &[u8] = b"../..\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum PathRole {
    /// No new or changed one is harmless.
    Program,
    /// A secret that a read grant shows, inside a writable one.
    ShownSecret,
    GitConfig,
    /// A `.git` file or link.
    GitPointer,
    /// A `commondir` file, which sends git to another folder's config and hooks.
    GitCommonFolder,
    /// A repository's own `hooks` folder.
    GitHooks,
    /// A folder that `core.hooksPath` names, which may hold other files too.
    GitHooksPath,
}

/// A path that need not exist, and may lead through links.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CandidatePath {
    pub path: PathBuf,
    pub role: PathRole,
}

impl CandidatePath {
    pub fn program(path: PathBuf) -> Self {
        Self {
            path,
            role: PathRole::Program,
        }
    }

    /// The links that lead to it and then the file itself, as far as a workload could have written them.
    pub fn links_and_target(&self, scope: &Scope) -> Vec<Self> {
        // Most candidates do not exist, and following a path costs a call for each of its folders.
        if self.path.symlink_metadata().is_err() && !self.has_link_above(scope) {
            return Vec::new();
        }
        let (resolved_path, exists) = ResolvedPath::follow_while_it_exists(&self.path);
        let mut steps: Vec<_> = resolved_path
            .links()
            .map(|link| Self::program(link.to_owned()))
            .collect();
        if exists {
            steps.push(Self {
                path: resolved_path.real,
                role: self.role,
            });
        }
        steps.retain(|step| scope.needs_protection(&step.path));
        steps
    }

    fn has_link_above(&self, scope: &Scope) -> bool {
        self.path
            .ancestors()
            .skip(1)
            .filter(|folder| scope.needs_protection(folder))
            .any(Path::is_symlink)
    }

    /// Whether the file, as it is now, makes git run nothing. A hooks folder is judged by `hooks_in`.
    pub fn is_harmless(&self, scope: &Scope) -> io::Result<bool> {
        let Some(root) = scope.writable_root(&self.path) else {
            return Ok(true);
        };
        let folder = git::parent(&self.path);
        Ok(match self.role {
            PathRole::Program | PathRole::ShownSecret => false,
            PathRole::GitHooks | PathRole::GitHooksPath => {
                files::kind(&self.path)? == Some(InodeKind::Folder)
            }
            PathRole::GitConfig => {
                let location = ConfigLocation {
                    git_folder: folder,
                    root: &root.path,
                };
                let text = files::read_if_readable(&self.path, config::MAX_BYTES)?;
                text.is_some_and(|text| {
                    harmless::is_all_harmless(&GitConfig::parse(&text), location)
                })
            }
            PathRole::GitCommonFolder => {
                let text = files::read_if_readable(&self.path, 16)?;
                git::parent(folder).ends_with("worktrees")
                    && text.is_some_and(|text| text == COMMON_FOLDER_OF_WORKTREE)
            }
            PathRole::GitPointer => is_harmless_pointer(&self.path, root, scope)?,
        })
    }
}

/// Whether a `.git` file names no repository, or one in the same grant, where that repository is checked too.
fn is_harmless_pointer(pointer: &Path, root: &GrantedPath, scope: &Scope) -> io::Result<bool> {
    let Some(target) = unless_unreadable(git::gitfile_target(pointer))? else {
        return Ok(false);
    };
    let Some(target) = target else {
        return Ok(files::read_if_readable(pointer, 4096)?.is_some());
    };
    // A target that leads nowhere now could be made later.
    let Ok(resolved_path) = ResolvedPath::follow(&target) else {
        return Ok(false);
    };
    let holder = scope.writable_root(&resolved_path.real);
    Ok(!resolved_path.has_links()
        && holder.is_some_and(|holder| holder.path == root.path || holder.is_repository))
}

/// The files that say where a repository is and how it is set up.
pub(crate) fn git_settings(
    scope: &Scope,
    found: &ScanResult,
    repositories: &[Repository],
) -> Vec<CandidatePath> {
    let pointers = git::entries_named(GIT_POINTER, scope, found)
        .filter(|path| path.is_symlink() || !path.is_dir());
    let mut all: Vec<_> = pointers
        .map(|path| CandidatePath {
            path: path.into(),
            role: PathRole::GitPointer,
        })
        .collect();
    for repository in repositories {
        let Repository {
            git_folder,
            common_folder,
            ..
        } = repository;
        all.push(CandidatePath {
            path: git_folder.join("commondir"),
            role: PathRole::GitCommonFolder,
        });
        // A git folder's own config counts too: it would apply if `commondir` went.
        for path in [
            git_folder.join("config"),
            common_folder.join("config"),
            git_folder.join("config.worktree"),
        ] {
            all.push(CandidatePath {
                path,
                role: PathRole::GitConfig,
            });
        }
    }
    all.sort();
    all.dedup();
    all
}

/// The hooks, included files and scripts of these repositories. `is_trusted` chooses the config files to read.
pub(crate) fn git_programs(
    repositories: &[Repository],
    is_trusted: impl Fn(&Path) -> bool,
    errors: &mut DeferredError,
) -> Vec<CandidatePath> {
    let of_user = ExpandedGitConfig::of_user(errors);
    let mut all = named_by(&of_user, None);
    for repository in repositories {
        let Repository {
            git_folder,
            common_folder,
            ..
        } = repository;
        let mut settings = of_user.clone();
        for file in [
            common_folder.join("config"),
            git_folder.join("config.worktree"),
        ] {
            if is_trusted(&file) {
                settings.add(&file, errors);
            }
        }
        all.extend(named_by(&settings, Some(repository)));
        all.extend([git_folder, common_folder].map(|folder| CandidatePath {
            path: folder.join("hooks"),
            role: PathRole::GitHooks,
        }));
    }
    all.sort();
    all.dedup();
    all
}

fn named_by(settings: &ExpandedGitConfig, repository: Option<&Repository>) -> Vec<CandidatePath> {
    let files = settings
        .files
        .iter()
        .cloned()
        .chain(settings.scripts(repository));
    let folders = settings.hook_folders(repository).into_iter();
    let folders = folders.map(|path| CandidatePath {
        path,
        role: PathRole::GitHooksPath,
    });
    files.map(CandidatePath::program).chain(folders).collect()
}

/// Whether git or a hook manager could run the entry `name` of a folder that has this role.
pub(crate) fn is_hook(role: PathRole, name: &OsStr, is_folder: bool) -> bool {
    let name = name.as_encoded_bytes();
    match role {
        PathRole::GitHooks => !name.ends_with(b".sample"),
        PathRole::GitHooksPath => !name.contains(&b'.') && !is_folder,
        _ => false,
    }
}

/// The hooks in a folder.
pub(crate) fn hooks_in(folder: &CandidatePath, scope: &Scope) -> io::Result<Vec<CandidatePath>> {
    if !matches!(folder.role, PathRole::GitHooks | PathRole::GitHooksPath) {
        return Ok(Vec::new());
    }
    let Ok(real) = folder.path.canonicalize() else {
        return Ok(Vec::new());
    };
    if scope.is_named_writable(&real) {
        return Ok(Vec::new());
    }
    let hooks = files::names(&real)?
        .into_iter()
        .filter(|(name, kind)| is_hook(folder.role, name, *kind == InodeKind::Folder));
    Ok(hooks
        .map(|(name, _)| CandidatePath::program(real.join(name)))
        .collect())
}

/// What editors, agents and shells run.
pub(crate) fn by_name(scope: &Scope, found: &ScanResult) -> io::Result<Vec<CandidatePath>> {
    let mut paths = Vec::new();
    for (path, _) in named_by_rules(PROTECTED, scope, found) {
        // Agents keep checkouts of the project in their own folders, and those are ordinary files.
        if files::kind(&path.join(AGENT_WORKTREES))? == Some(InodeKind::Folder)
            && !path.is_symlink()
        {
            if !scope.is_named_writable(&path) {
                let others = files::names(&path)?
                    .into_iter()
                    .filter(|(name, _)| name != AGENT_WORKTREES);
                paths.extend(others.map(|(name, _)| path.join(name)));
            }
        } else {
            paths.push(path);
        }
    }
    let mut links = Vec::new();
    for folder in paths.iter().filter(|path| !scope.is_named_writable(path)) {
        links.extend(found.links_in(folder)?);
    }
    // An agent's instructions are often a link to the project's README.
    links.retain(|link| link.extension().is_none_or(|extension| extension != "md"));
    Ok(paths
        .into_iter()
        .chain(links)
        .map(CandidatePath::program)
        .collect())
}

/// The paths that `rules` name, each with its granted folder. A rule may start above that, as in `.config/gh`.
pub(crate) fn named_by_rules<'a>(
    rules: &[&str],
    scope: &'a Scope,
    found: &'a ScanResult,
) -> Vec<(PathBuf, &'a Path)> {
    let mut all = Vec::new();
    for entry in &found.entries {
        if !entry
            .path
            .strip_prefix(&entry.root)
            .is_ok_and(rules::is_in_dependencies)
        {
            all.extend(rules::paths_from(rules, &entry.path).map(|path| (path, &*entry.root)));
        }
    }
    for root in scope.roots().map(|root| &*root.path) {
        let paths = root
            .ancestors()
            .flat_map(|folder| rules::paths_from(rules, folder));
        all.extend(
            paths
                .filter(|path| path.starts_with(root) && path != root)
                .map(|path| (path, root)),
        );
    }
    all
}
