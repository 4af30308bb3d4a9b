//! Before a launch: what the project points to, and the mounts that hide and protect parts of the grants.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shutfast_api::{Error, Guarantee, PolicyOption};
use shutfast_backends::capabilities_for;
use shutfast_backends::is_system_path;
use shutfast_launcher::{ResolvedGrants, WORKSPACE};
use shutfast_policy::{Overlays, Policy};

use crate::errors::{quoted_path, refusal};
use crate::files::{self, InodeId};
use crate::git::Repository;
use crate::git_rules::Variables;
use crate::inspection::{Inspection, Inspector};
use crate::journal::{Journal, JournalRecord, Neighbour};
use crate::links::check_links;
use crate::patterns::Patterns;
use crate::private::PrivateFolder;
use crate::scan::Scanner;
use crate::scope::{GrantedPath, Scope};
use crate::screen::ChangeScreen;
use crate::stand_ins::StandIns;
use crate::watchdog::Watchdog;

/// Each venv brings the folders of its base interpreter, which take mounts.
const MAX_VENVS: usize = 8;

/// What to hide and protect in a policy's grants, found before a launch.
pub struct Survey {
    pub(crate) inspector: Inspector,
    pub(crate) inspection: Inspection,
    /// Made once there is something to keep in it.
    pub(crate) record: Option<JournalRecord>,
    /// The files that are to be covered by a mount, as they were before it was made.
    pub(crate) covered: Vec<(PathBuf, InodeId)>,
    pub(crate) watchdog: Option<Arc<Watchdog>>,
    neighbours: Vec<Neighbour>,
    workspace: Option<PathBuf>,
    hides_sockets: bool,
    /// Hidden paths in the system's folders.
    hidden_system: Vec<PathBuf>,
}

impl Survey {
    /// Scans the grants. `None` if the sandbox is given nothing of this host's. No grant may overlap a path in `private`.
    pub fn take(policy: &Policy, private: &[PathBuf]) -> Result<Option<Self>, Error> {
        let patterns = Patterns::parse(&policy.hide)?;
        if !capabilities_for(policy).confines
            && policy.hide.iter().any(|pattern| !pattern.starts_with('!'))
        {
            let remedy = format!(
                "choose another back end, or remove the patterns of {}",
                PolicyOption::Hide
            );
            return Err(Error::invalid(
                "nothing ran: the `host` back end cannot hide a file",
                remedy,
            ));
        }
        let has_grants =
            policy.workspace.is_some() || !policy.read.is_empty() || !policy.write.is_empty();
        let is_on_this_host =
            capabilities_for(policy).confines && capabilities_for(policy).is_local;
        if !is_on_this_host || (!has_grants && patterns.absolute_paths().next().is_none()) {
            return Ok(None);
        }
        // A grant that is refused, such as `/`, is not scanned first.
        ResolvedGrants::resolve(policy, &[], private)?;
        for path in policy
            .workspace
            .iter()
            .chain(&policy.write)
            .chain(&policy.read)
        {
            check_links(path)?;
        }
        Self::scan(policy, patterns).map(Some).map_err(refusal)
    }

    fn scan(policy: &Policy, patterns: Patterns) -> io::Result<Self> {
        let private = PrivateFolder::open()?;
        let mut scope = Scope {
            grants: Vec::new(),
            hide: policy.hide.clone(),
            layered: None,
        };
        if let Some(path) = &policy.workspace {
            scope.grants.push(GrantedPath {
                is_workspace: true,
                ..GrantedPath::new(path.canonicalize()?, true)?
            });
        }
        for path in &policy.write {
            scope
                .grants
                .push(GrantedPath::new(path.canonicalize()?, true)?);
        }
        for path in &policy.read {
            scope
                .grants
                .push(GrantedPath::new(path.canonicalize()?, false)?);
        }
        if scope.has_grant_in(private.path()) {
            let cause = format!(
                "{} is shutfast's own, and cannot be granted",
                quoted_path(private.path())
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        let mut neighbours = Vec::new();
        if scope.has_writable_folder() {
            neighbours = Journal::lock(&private)?.neighbours(None, Some(&scope))?;
            neighbours.retain(|neighbour| !neighbour.is_dormant);
        }
        let workspace = policy
            .workspace
            .as_ref()
            .map(|_| scope.grants[0].path.clone());
        if let Some(workspace) = &workspace
            && let Some(folder) = repository_elsewhere(workspace, &scope)?
        {
            scope.grants.push(GrantedPath {
                is_repository: true,
                ..GrantedPath::new(folder, true)?
            });
        }
        // A path that does not exist needs no hiding.
        let in_system = patterns
            .absolute_paths()
            .filter_map(|path| path.canonicalize().ok())
            .filter(|real| is_system_path(real) || shutfast_system::may_show(real));
        let hidden_system = in_system
            .filter(|real| capabilities_for(policy).uses_host_programs() && !scope.is_visible(real))
            .collect();
        let scanner = Scanner::new(private.clone());
        let mut inspector = Inspector {
            private,
            scope,
            patterns,
            scanner,
        };
        let inspection = inspector.inspect()?;
        Ok(Self {
            inspector,
            inspection,
            record: None,
            watchdog: None,
            covered: Vec::new(),
            neighbours,
            workspace,
            hides_sockets: policy.requires(Guarantee::Network),
            hidden_system,
        })
    }

    /// Starts the watchdog early, so that its start overlaps the launch and not the first run.
    pub fn start_watchdog(&mut self) -> Result<(), Error> {
        if self.inspector.scope.has_writable_folder() {
            self.watchdog = Some(Watchdog::get(&self.inspector.private).map_err(refusal)?);
        }
        Ok(())
    }

    /// Says that the sandbox's writes to `folder` go to `upper`. Nothing is then made or undone in the folder.
    pub fn set_layered(&mut self, folder: &Path, upper: &Path) {
        self.inspector.scope.layered = Some((folder.into(), upper.into()));
    }

    pub fn screen(&self) -> ChangeScreen {
        ChangeScreen::new(&self.inspector.scope, &self.inspection)
    }

    /// The repository of a workspace that is a linked worktree or a submodule.
    pub fn repository(&self) -> Option<&Path> {
        self.inspector
            .scope
            .grants
            .iter()
            .find(|grant| grant.is_repository)
            .map(|grant| &*grant.path)
    }

    /// The workspace's venvs, shallowest first, but for one that a running workload may have just aimed.
    pub fn venvs(&self) -> Vec<&Path> {
        let mut venvs = Vec::new();
        for environment in self
            .inspection
            .environments
            .iter()
            .filter(|each| !each.is_disposable)
        {
            let is_in_workspace = self
                .workspace
                .as_ref()
                .is_some_and(|top| environment.path.starts_with(top));
            let knows_it = |neighbour: &Neighbour| {
                let baseline = &neighbour.baseline;
                baseline.scope.writable_root(&environment.path).is_none()
                    || baseline.environments.contains(environment)
            };
            if is_in_workspace && self.neighbours.iter().all(knows_it) {
                venvs.push(&*environment.path);
            }
        }
        venvs.sort_by_key(|path| path.components().count());
        venvs.truncate(MAX_VENVS);
        venvs
    }

    /// Makes the overlays, and the variables that workloads need. `implicit_reads` are the interpreters' folders.
    pub fn overlays(&mut self, implicit_reads: &[PathBuf]) -> Result<(Overlays, Variables), Error> {
        self.make_overlays(implicit_reads).map_err(refusal)
    }

    fn make_overlays(&mut self, implicit_reads: &[PathBuf]) -> io::Result<(Overlays, Variables)> {
        let Inspection {
            secrets, protected, ..
        } = &self.inspection;
        let scope = &self.inspector.scope;
        let hidden: Vec<_> = secrets
            .hidden
            .iter()
            .chain(&self.hidden_system)
            .cloned()
            .collect();
        let mut overlays = Overlays {
            protected: protected
                .paths
                .iter()
                .map(|each| each.path.clone())
                .collect(),
            pinned: protected.pinned.clone(),
            worktree_pointers: protected.worktree_pointers.clone(),
            needs_real_path: self.needs_real_path(),
            hidden,
            ..Overlays::default()
        };
        // A neighbour's check may remove what its workload has just made, and a mount needs its source.
        for Neighbour { baseline, .. } in &self.neighbours {
            overlays
                .protected
                .retain(|path| !baseline.covers(path) || baseline.holds(path));
        }
        for path in overlays.hidden.iter().chain(&overlays.protected) {
            if let Some(identity) = files::identity(path)? {
                self.covered.push((path.clone(), identity));
            }
        }
        // A mount would land on what a link leads to.
        let can_be_mounted = |path: &&PathBuf| {
            path.symlink_metadata()
                .is_ok_and(|found| !found.is_symlink())
        };
        overlays.read_only = overlays
            .protected
            .iter()
            .filter(can_be_mounted)
            .cloned()
            .collect();
        let covers_alias = overlays.needs_real_path && self.is_beneath_alias();
        // Landlock keeps a workload from these only from its ABI 9.
        let sockets: Vec<_> = secrets
            .sockets
            .iter()
            .filter(|_| self.hides_sockets)
            .collect();
        if overlays.hidden.is_empty() && sockets.is_empty() && !covers_alias {
            return Ok((overlays, Vec::new()));
        }
        let record = self
            .record
            .insert(Journal::lock(&self.inspector.private)?.new_record()?);
        let mut mount_points: Vec<_> = scope
            .grants
            .iter()
            .map(|grant| grant.path.clone())
            .collect();
        // A path that does not exist gets no mount.
        mount_points.extend(
            implicit_reads
                .iter()
                .filter_map(|path| path.canonicalize().ok()),
        );
        mount_points.extend(overlays.worktree_pointers.iter().cloned());
        let mut stand_ins = StandIns::new(record.folder(), scope, &mount_points);
        for path in &overlays.hidden {
            match secrets.cleaned.get(path) {
                Some(text) => stand_ins.replace(path, text)?,
                None => stand_ins.hide(path)?,
            }
        }
        for socket in sockets {
            stand_ins.hide(socket)?;
        }
        if covers_alias {
            // It cannot lead to the project, so a file that is written there must fail and not be lost.
            stand_ins.empty_folder(Path::new(WORKSPACE))?;
        }
        let (mounts, env) = stand_ins.finish()?;
        overlays.stand_ins = mounts;
        Ok((overlays, env))
    }

    fn is_beneath_alias(&self) -> bool {
        self.workspace
            .as_ref()
            .is_some_and(|path| path.starts_with(WORKSPACE) && path != Path::new(WORKSPACE))
    }

    /// Whether files in the project hold its absolute path.
    fn needs_real_path(&self) -> bool {
        let has_worktrees = !self.inspection.protected.worktree_pointers.is_empty();
        has_worktrees || self.repository().is_some() || !self.venvs().is_empty()
    }
}

fn repository_elsewhere(workspace: &Path, scope: &Scope) -> io::Result<Option<PathBuf>> {
    let Some(repository) = Repository::of(workspace)? else {
        return Ok(None);
    };
    // A workload that could once write a folder above the workspace could have made that look like a repository.
    let is_named_as_one = repository.common_folder.iter().any(|name| {
        let name = name.as_encoded_bytes();
        name.ends_with(b".git") || name == b".bare"
    });
    let holds_the_workspace = workspace.starts_with(&repository.common_folder);
    let is_needed =
        !scope.is_visible(&repository.common_folder) && (is_named_as_one || !holds_the_workspace);
    Ok((is_needed && repository.points_back()?).then_some(repository.common_folder))
}
