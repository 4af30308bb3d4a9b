//! After a run: puts the protected paths back, and sets aside each new one that would run on the host.

use std::io::{self, Write};
use std::path::Path;

use rustix::fs::OFlags;
use shutfast_api::SetAside;
use shutfast_backends::is_system_path;

use crate::baseline::{Baseline, BaselineEntry};
use crate::errors::{DeferredError, quoted_path};
use crate::files::{self, InodeKind};
use crate::git::config::{self, GitConfig};
use crate::git::harmless::{self, ConfigLocation};
use crate::inventory::{self, CandidatePath, PathRole};
use crate::patterns::Patterns;
use crate::quarantine::Quarantine;
use crate::rules::VENV_CONFIG;
use crate::scan::{ScanEntry, ScanOptions, ScanResult, Scanner};
use crate::{git, links, snapshot, venv};

/// What is set aside is checked too, in the next round. Only a running workload or a very deep tree needs many.
const MAX_ROUNDS: usize = 16;

pub(crate) struct UndoOutcome {
    pub undone: Vec<SetAside>,
    /// The first step that failed. The others were still tried.
    pub failure: Option<io::Error>,
    /// The last scan.
    pub found: ScanResult,
}

pub(crate) fn undo(baseline: &Baseline, scanner: &mut Scanner) -> UndoOutcome {
    let mut undo = Undo {
        baseline,
        quarantine: Quarantine::new(&baseline.scope, &baseline.hidden),
        moved: Vec::new(),
        failure: None,
    };
    let mut found = ScanResult::default();
    for _ in 0..MAX_ROUNDS {
        let undone_before = undo.quarantine.undone.len();
        // Each round tries again whatever failed in the one before.
        undo.failure = None;
        if let Err(error) = undo.round(scanner, &mut found) {
            undo.failure.get_or_insert(error);
        }
        if undo.quarantine.undone.len() == undone_before {
            break;
        }
    }
    for (root, _) in found
        .links_changed
        .iter()
        .filter(|(_, changed)| **changed >= baseline.taken)
    {
        undo.attempt(root, |_| {
            links::record_run(&scanner.private, root, baseline.taken)
        });
    }
    UndoOutcome {
        undone: std::mem::take(&mut undo.quarantine.undone),
        failure: undo.failure,
        found,
    }
}

struct Undo<'a> {
    baseline: &'a Baseline,
    quarantine: Quarantine<'a>,
    /// The entries that were found in another place.
    moved: Vec<&'a Path>,
    failure: Option<io::Error>,
}

impl Undo<'_> {
    fn round(&mut self, scanner: &mut Scanner, found: &mut ScanResult) -> io::Result<()> {
        let baseline = self.baseline;
        let scope = &baseline.scope;
        let patterns = Patterns::parse(&scope.hide).map_err(io::Error::other)?;
        let skips = |entry: &ScanEntry| {
            baseline.hidden.contains(&entry.path) && !scope.has_grant_in(&entry.path)
        };
        let options = ScanOptions {
            only_writable: true,
            max_folders: usize::MAX,
            skips: &skips,
        };
        *found = scanner.scan(scope, &patterns, &options, &mut self.quarantine.unlocked)?;

        for folder in &found.too_deep {
            self.attempt(folder, |undo| undo.set_aside(folder));
        }
        for entry in &baseline.entries {
            self.attempt(&entry.path, |undo| undo.put_back(entry, &entry.path));
        }
        // All three are tried, so that a file which makes one fail shields nothing from the others.
        let of_git = self.check_repositories(found);
        let by_name = inventory::by_name(scope, found).map(|candidates| self.check_all(candidates));
        let of_python = self.check_environments(found);
        for entry in &baseline.entries {
            self.attempt(&entry.path, |undo| undo.put_back_if_removed(entry));
        }
        of_git.and(by_name).and(of_python)
    }

    /// Restores an entry that went with its folder, as a mount would have kept it.
    fn put_back_if_removed(&mut self, entry: &BaselineEntry) -> io::Result<()> {
        let folder = git::parent(&entry.path);
        if entry.is_mounted
            || self.moved.contains(&&*entry.path)
            || files::kind(folder)? == Some(InodeKind::Folder)
        {
            return Ok(());
        }
        let (Some(snapshot), Some(root)) =
            (&entry.snapshot, self.baseline.scope.writable_root(folder))
        else {
            return Ok(());
        };
        // Only the host can have removed the grant itself.
        let Some(model) = files::status(&root.path)? else {
            return Ok(());
        };
        let inner: Vec<_> = folder
            .ancestors()
            .take_while(|each| *each != root.path)
            .collect();
        for folder in inner.into_iter().rev() {
            match files::kind(folder)? {
                Some(InodeKind::Folder) => continue,
                Some(_) => self.set_aside(folder)?,
                None => {}
            }
            self.quarantine
                .unlocked
                .allow_changes(git::parent(folder))?;
            // Its old mode is not known, so only its owner may use it.
            files::create_folder(folder)?;
            files::set_owner(folder, &model)?;
        }
        snapshot.put_back(&entry.path, &mut self.quarantine)
    }

    /// Checks git's settings before what they name. Otherwise a planted setting could have any file set aside.
    ///
    /// An unreadable file fails this round. If the workload made it, it is set aside, and the next round passes.
    fn check_repositories(&mut self, found: &ScanResult) -> io::Result<()> {
        let scope = &self.baseline.scope;
        let mut errors = DeferredError::default();
        let mut repositories = git::repositories(scope, found, &mut errors);
        let undone_before = self.quarantine.undone.len();
        self.check_all(inventory::git_settings(scope, found, &repositories));
        if self.quarantine.undone.len() > undone_before {
            repositories = git::repositories(scope, found, &mut errors);
        }
        let is_trusted = |file: &Path| !scope.is_named_writable(file);
        let programs = inventory::git_programs(&repositories, is_trusted, &mut errors);
        self.check_all(programs);
        errors.into_result()
    }

    /// Runs one step. Its failure is kept, and does not stop the other steps.
    fn attempt(&mut self, path: &Path, step: impl FnOnce(&mut Self) -> io::Result<()>) {
        if let Err(error) = step(self) {
            let error = io::Error::new(error.kind(), format!("{}: {error}", quoted_path(path)));
            self.failure.get_or_insert(error);
        }
    }

    fn set_aside(&mut self, path: &Path) -> io::Result<()> {
        match self.quarantine.set_aside(path) {
            // It went with its folder, or another sandbox's check was first.
            Err(_) if files::status(path)?.is_none() => Ok(()),
            moved => moved.map(drop),
        }
    }

    /// Restores an entry. `path` is where it was, or where a move of its folder has taken it.
    fn put_back(&mut self, entry: &BaselineEntry, path: &Path) -> io::Result<()> {
        // Whether its folder was moved or removed is not known yet, but no link may stand in for that.
        if files::open(git::parent(path), OFlags::PATH | OFlags::DIRECTORY)?.is_none() {
            let folders = path
                .ancestors()
                .skip(1)
                .filter(|folder| self.baseline.covers(folder));
            let link = folders.filter(|folder| folder.is_symlink()).last();
            return link.map_or(Ok(()), |link| self.set_aside(link));
        }
        let identity = files::identity(path)?;
        if entry.is_mounted && identity.is_none_or(|now| now.is_same_after_reboot(entry.identity)) {
            return Ok(());
        }
        match &entry.snapshot {
            Some(snapshot)
                if entry.role == PathRole::GitConfig
                    && self.is_harmless_change(entry, snapshot.bytes(), path)? =>
            {
                Ok(())
            }
            Some(snapshot) => snapshot.put_back(path, &mut self.quarantine),
            None => self.set_aside(path),
        }
    }

    fn is_harmless_change(
        &self,
        entry: &BaselineEntry,
        old: Option<&[u8]>,
        path: &Path,
    ) -> io::Result<bool> {
        let new = files::read_if_readable(path, config::MAX_BYTES)?;
        let (Some(old), Some(new)) = (old, new) else {
            return Ok(false);
        };
        let old = GitConfig::parse(old);
        let new = GitConfig::parse(&new);
        // Only the host can have replaced a file that a mount held, and its user may change a preference.
        let may_be_a_workloads = !entry.is_mounted;
        if may_be_a_workloads && !harmless::only_adds(&old, &new) {
            return Ok(false);
        }
        Ok(harmless::is_harmless_change(
            &old,
            &new,
            self.location(path)?,
        ))
    }

    fn location<'p>(&'p self, config: &'p Path) -> io::Result<ConfigLocation<'p>> {
        let root = self
            .baseline
            .scope
            .writable_root(config)
            .ok_or(io::ErrorKind::InvalidInput)?;
        Ok(ConfigLocation {
            git_folder: git::parent(config),
            root: &root.path,
        })
    }

    /// Checks the deepest paths first, so that none is carried off inside another.
    fn check_all(&mut self, mut candidates: Vec<CandidatePath>) {
        candidates.sort();
        for candidate in candidates.iter().rev() {
            self.attempt(&candidate.path, |undo| undo.check(candidate));
        }
    }

    fn check(&mut self, candidate: &CandidatePath) -> io::Result<()> {
        let scope = &self.baseline.scope;
        for step in candidate.links_and_target(scope) {
            if self.baseline.holds(&step.path)
                || self.put_back_if_moved(&step.path)?
                || step.is_harmless(scope)?
                || (step.role == PathRole::Program && self.is_copy_of_the_users(&step.path)?)
            {
                continue;
            }
            // What a new link leads to is left alone.
            return match step.role {
                PathRole::GitConfig => self.keep_harmless_settings(&step.path),
                _ => self.set_aside(&step.path),
            };
        }
        for hook in inventory::hooks_in(candidate, scope)? {
            self.attempt(&hook.path, |undo| undo.check(&hook));
        }
        Ok(())
    }

    /// Returns whether `path` is, or lies in, an entry whose folder was moved.
    fn put_back_if_moved(&mut self, path: &Path) -> io::Result<bool> {
        let baseline = self.baseline;
        for place in path.ancestors().take_while(|place| baseline.covers(place)) {
            let mut namesakes = baseline
                .entries
                .iter()
                .filter(|entry| entry.path.file_name() == place.file_name());
            let identity = files::identity(place)?;
            if let Some(entry) = namesakes.find(|entry| Some(entry.identity) == identity) {
                self.moved.push(&entry.path);
                self.put_back(entry, place)?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether `path` is a copy of one of the project's protected files, as a clone or a worktree has.
    fn is_copy_of_the_users(&self, path: &Path) -> io::Result<bool> {
        let Some(root) = self.baseline.scope.writable_root(path) else {
            return Ok(false);
        };
        for top in path.ancestors().skip(1).take_while(|top| *top != root.path) {
            let original = root
                .path
                .join(path.strip_prefix(top).map_err(io::Error::other)?);
            if self.baseline.holds(&original) && snapshot::is_copy(path, &original)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Sets a config aside and writes one with its harmless settings alone, since a repository needs a config.
    fn keep_harmless_settings(&mut self, path: &Path) -> io::Result<()> {
        let status = files::status(path)?.filter(|status| status.kind == InodeKind::File);
        let text = files::read_if_readable(path, config::MAX_BYTES)?;
        self.set_aside(path)?;
        let (Some(status), Some(text)) = (status, text) else {
            return Ok(());
        };
        let location = self.location(path)?;
        let mut settings = GitConfig::parse(&text).settings;
        settings.retain(|setting| harmless::is_harmless(setting, location));
        files::create(path)?.write_all(&config::write(&settings))?;
        files::set_permissions(path, status.permissions & 0o666)?;
        files::set_owner(path, &status)
    }

    /// Checks where venvs lead. A later sandbox is shown a venv's base, so a workload may not point one at what
    /// it could not see itself.
    fn check_environments(&mut self, found: &ScanResult) -> io::Result<()> {
        let baseline = self.baseline;
        for environment in venv::environments(found)? {
            if !baseline.holds(&environment.path) {
                self.attempt(&environment.path, |undo| {
                    undo.put_back_if_moved(&environment.path).map(drop)
                });
            }
            let before = baseline
                .environments
                .iter()
                .filter(|known| known.path == environment.path);
            let bases_before: Vec<_> = before.flat_map(|known| &known.bases).collect();
            let was_visible = |base: &Path| {
                is_system_path(base)
                    || baseline
                        .visible
                        .iter()
                        .any(|folder| base.starts_with(folder))
            };
            let widens = environment
                .bases
                .iter()
                .any(|base| !was_visible(base) && !bases_before.contains(&base));
            let config = environment.path.join(VENV_CONFIG);
            if widens && baseline.covers(&config) && !baseline.holds(&config) {
                self.attempt(&config, |undo| undo.set_aside(&config));
            }
        }
        Ok(())
    }
}
