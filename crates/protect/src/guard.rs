//! Watches over one sandbox's grants: a baseline before its work, and an undo after.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shutfast_api::{Error, SetAside};

use crate::baseline::{Baseline, BaselineEntry};
use crate::errors::{failed_undo, refusal};
use crate::files::{self, InodeId, InodeKind, InodeVersion};
use crate::inspection::{Inspection, Inspector};
use crate::inventory::PathRole;
use crate::journal::{Journal, JournalRecord, Neighbour};
use crate::processes::{ProcessTree, SleepingTasks};
use crate::scan::ScanResult;
use crate::snapshot::SnapshotRecorder;
use crate::survey::Survey;
use crate::watchdog::Watchdog;
use crate::{stale, undo, venv};

/// An inspection this recent is used again. A change since then counts as one made during the run.
const MAX_INSPECTION_AGE: Duration = Duration::from_millis(100);

/// How long a run's end waits for the processes that it left to go to sleep.
const SETTLE_TIMEOUT: Duration = Duration::from_millis(250);
/// The least time between two checks of what those processes do.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How the back end applied the overlays.
pub struct Confinement {
    /// The protected paths that read-only mounts hold.
    pub read_only: Vec<PathBuf>,
    /// The host paths that the sandbox sees beyond the system's.
    pub visible: Vec<PathBuf>,
    pub processes: Option<ProcessTree>,
}

/// What the checks found, for the next result to report.
#[derive(Default)]
pub struct Findings {
    pub undone: Vec<SetAside>,
    /// Protected files that git failed to update.
    pub stale: BTreeSet<PathBuf>,
    /// Secrets that appeared during a run, and stay visible for as long as they are unchanged.
    pub visible_secrets: BTreeSet<PathBuf>,
}

/// Undoes one instance's changes to protected paths.
pub struct Guard {
    inspector: Inspector,
    confinement: Confinement,
    latest: Option<Inspection>,
    /// What each mount covered when it was made. The kernel drops a mount if the host replaces that file.
    covered: BTreeMap<PathBuf, InodeId>,
    /// Secrets that appeared while the sandbox was at work, and that it has therefore seen.
    own_secrets: BTreeMap<PathBuf, InodeVersion>,
    /// Venvs that the sandbox made, and may go on filling.
    own_environments: BTreeSet<PathBuf>,
    /// Present from the start of a run until nothing is left that could change a file.
    baseline: Option<Baseline>,
    /// The processes that were left at the last check, if all were asleep.
    asleep: Option<SleepingTasks>,
    /// At the last check some would not sleep, so the next one does not wait for that.
    was_busy: bool,
    next_recheck: Instant,
    active_runs: usize,
    findings: Findings,
    record: Option<JournalRecord>,
    watchdog: Option<Arc<Watchdog>>,
}

impl Guard {
    pub fn new(mut survey: Survey, confinement: Confinement) -> Self {
        survey.inspector.scope.forget_layered();
        Self {
            inspector: survey.inspector,
            confinement,
            latest: survey.inspection.if_reusable(),
            covered: survey.covered.into_iter().collect(),
            own_secrets: BTreeMap::new(),
            own_environments: BTreeSet::new(),
            baseline: None,
            asleep: None,
            was_busy: false,
            next_recheck: Instant::now(),
            active_runs: 0,
            findings: Findings::default(),
            record: survey.record,
            watchdog: survey.watchdog,
        }
    }

    /// For an apply of changes that have passed a [`ChangeScreen`](crate::ChangeScreen). That keeps them from the protected
    /// paths which exist, as mounts would. `seen` are the host paths that the changes' sandbox saw.
    pub fn for_screened_changes(mut survey: Survey, seen: &[PathBuf]) -> Result<Self, Error> {
        let protected = survey.inspection.protected.paths.iter();
        let read_only: Vec<_> = protected.map(|each| each.path.clone()).collect();
        for path in read_only.iter().chain(&survey.inspection.secrets.hidden) {
            if let Some(identity) = files::identity(path).map_err(refusal)? {
                survey.covered.push((path.clone(), identity));
            }
        }
        let mut visible = seen.to_vec();
        visible.extend(
            survey
                .inspector
                .scope
                .grants
                .iter()
                .map(|it| it.path.clone()),
        );
        let confinement = Confinement {
            read_only,
            visible,
            processes: None,
        };
        Ok(Self::new(survey, confinement))
    }

    /// Whether every secret is still hidden. One that the host has added or replaced needs a new instance.
    pub fn hides_every_secret(&mut self) -> Result<bool, Error> {
        self.check_secrets().map_err(refusal)
    }

    fn check_secrets(&mut self) -> io::Result<bool> {
        let inspection = self.inspector.inspect()?;
        for path in &inspection.secrets.hidden {
            let Some(status) = files::status(path)? else {
                continue;
            };
            let is_covered = self.covered.get(path) == Some(&status.identity);
            if !is_covered && self.own_secrets.get(path) != Some(&status.version()) {
                return Ok(false);
            }
        }
        self.latest = inspection.if_reusable();
        Ok(true)
    }

    /// Call before each run that can change files, and [`Self::end_run`] after it.
    pub fn begin_run(&mut self) -> Result<(), Error> {
        if self.inspector.scope.has_writable_folder() {
            self.renew_baseline().map_err(refusal)?;
        }
        self.active_runs += 1;
        Ok(())
    }

    /// Checks the grants after a run. Returns what this check undid, which [`Self::take_findings`] also gives.
    pub fn end_run(&mut self) -> Result<Vec<SetAside>, Error> {
        self.active_runs -= 1;
        let undone_before = self.findings.undone.len();
        let timeout = if self.was_busy {
            Duration::ZERO
        } else {
            SETTLE_TIMEOUT
        };
        if let Some(found) = self.check_between_runs(timeout).map_err(failed_undo)? {
            self.remember_own_secrets(&found).map_err(failed_undo)?;
        }
        Ok(self.findings.undone[undone_before..].to_vec())
    }

    /// Call a few times a second. Undoes what processes that outlived their runs have planted since.
    pub fn recheck(&mut self) -> Result<(), Error> {
        if self.baseline.is_none() || self.active_runs > 0 || Instant::now() < self.next_recheck {
            return Ok(());
        }
        if self.asleep.is_some() && self.now_asleep() == self.asleep {
            self.next_recheck = Instant::now() + RECHECK_INTERVAL;
            return Ok(());
        }
        self.check_between_runs(Duration::ZERO)
            .map(drop)
            .map_err(failed_undo)
    }

    /// Call before the sandbox is told to end, which may wake its processes.
    pub fn prepare_to_close(&mut self) -> Result<(), Error> {
        if self.baseline.is_some() {
            self.renew_baseline().map_err(failed_undo)?;
        }
        Ok(())
    }

    /// Call once every process has ended.
    pub fn close(&mut self) -> Result<(), Error> {
        self.check().map_err(failed_undo)?;
        self.drop_baseline().map_err(failed_undo)
    }

    pub fn take_findings(&mut self) -> Findings {
        std::mem::take(&mut self.findings)
    }

    /// For a sandbox that has closed. Leaves what no result has named for the next run in its folders to name.
    pub fn save_unreported(&mut self) -> io::Result<Vec<SetAside>> {
        let undone = self.take_findings().undone;
        if let Some(record) = self.record.take()
            && !undone.is_empty()
        {
            record.save_undone(&undone)?;
        }
        Ok(undone)
    }

    fn now_asleep(&self) -> Option<SleepingTasks> {
        self.confinement.processes.as_ref()?.asleep()
    }

    fn forget_asleep(&mut self) -> io::Result<Option<SleepingTasks>> {
        if let (Some(_), Some(record)) = (&self.asleep, &self.record) {
            record.remove_asleep()?;
        }
        Ok(self.asleep.take())
    }

    /// Takes a new baseline, unless a process has run since the last check. If none has, every change since then
    /// is the host's, and is accepted.
    fn renew_baseline(&mut self) -> io::Result<()> {
        let was_asleep = self.forget_asleep()?;
        let has_not_run = |guard: &Self| was_asleep.is_some() && guard.now_asleep() == was_asleep;
        if self.baseline.is_some() && !has_not_run(self) {
            return Ok(());
        }
        self.watchdog = Some(Watchdog::get(&self.inspector.private)?);
        let inspection = match self.latest.take() {
            Some(inspection) if inspection.taken.elapsed() < MAX_INSPECTION_AGE => inspection,
            _ => self.inspector.inspect()?,
        };
        let journal = Journal::lock(&self.inspector.private)?;
        let neighbours = journal.neighbours(self.record.as_ref(), Some(&self.inspector.scope))?;
        let scope = &self.inspector.scope;
        self.findings
            .undone
            .extend(journal.take_undone(|path| scope.writable_root(path).is_some())?);
        let baseline = self.take_baseline(inspection, &neighbours)?;
        // A process may have woken while the baseline was being taken.
        if self.baseline.is_some() && !has_not_run(self) {
            return Ok(());
        }
        let record = match self.record.take() {
            Some(record) => record,
            None => journal.new_record()?,
        };
        self.record.insert(record).save_baseline(&baseline)?;
        self.baseline = Some(baseline);
        Ok(())
    }

    /// Records the protected paths. Where another sandbox is running, the files may hold its changes, so its
    /// baseline is used instead.
    fn take_baseline(
        &self,
        inspection: Inspection,
        neighbours: &[Neighbour],
    ) -> io::Result<Baseline> {
        let scope = &self.inspector.scope;
        let active = || {
            neighbours
                .iter()
                .filter(|each| !each.is_dormant)
                .map(|each| &each.baseline)
        };
        let owner = |path: &Path| active().position(|baseline| baseline.covers(path));
        let mut entries = Vec::new();
        let mut environments = inspection.environments;
        environments.retain(|environment| owner(&environment.path).is_none());
        for (place, baseline) in active().enumerate() {
            let is_inherited =
                |path: &Path| scope.needs_protection(path) && owner(path) == Some(place);
            entries.extend(
                baseline
                    .entries
                    .iter()
                    .filter(|entry| is_inherited(&entry.path))
                    .cloned(),
            );
            environments.extend(
                baseline
                    .environments
                    .iter()
                    .filter(|each| owner(&each.path) == Some(place))
                    .cloned(),
            );
        }
        for candidate in inspection.protected.paths {
            let Some(identity) = files::identity(&candidate.path)? else {
                continue;
            };
            if owner(&candidate.path).is_none() && !self.own_environments.contains(&candidate.path)
            {
                entries.push(BaselineEntry {
                    path: candidate.path,
                    role: candidate.role,
                    identity,
                    is_mounted: false,
                    snapshot: None,
                });
            }
        }
        // A workload can neither change nor move a read-only secret, so a change to one is the user's own.
        entries.retain(|entry| {
            entry.role != PathRole::ShownSecret || !self.confinement.read_only.contains(&entry.path)
        });
        for entry in &mut entries {
            let is_shared = neighbours
                .iter()
                .any(|neighbour| neighbour.baseline.holds(&entry.path));
            let is_environment = environments
                .iter()
                .any(|each| entry.path.starts_with(&each.path));
            self.complete(entry, is_environment, is_shared)?;
        }
        Ok(Baseline {
            taken: files::now(),
            scope: scope.clone(),
            entries,
            environments,
            visible: self.confinement.visible.clone(),
            hidden: inspection
                .secrets
                .hidden
                .into_iter()
                .filter(|path| self.covered.contains_key(path))
                .collect(),
            processes: self.confinement.processes.clone(),
        })
    }

    /// Records whether a mount holds the entry, and gives it a snapshot if it needs one.
    fn complete(
        &self,
        entry: &mut BaselineEntry,
        is_environment: bool,
        is_shared: bool,
    ) -> io::Result<()> {
        let has_mount = self.confinement.read_only.contains(&entry.path);
        entry.is_mounted = has_mount && self.covered.get(&entry.path) == Some(&entry.identity);
        let is_mounted_folder =
            entry.is_mounted && files::kind(&entry.path)? == Some(InodeKind::Folder);
        if is_mounted_folder || entry.snapshot.is_some() {
            return Ok(());
        }
        let mut recorder =
            SnapshotRecorder::new(&self.inspector.private, &self.inspector.scope, &entry.path)?;
        recorder.breaks_hard_links = is_environment && !entry.is_mounted;
        let snapshot = recorder.record()?;
        if !is_shared && self.baseline.is_none() {
            recorder.remove_unused_copies()?;
        }
        entry.snapshot = snapshot;
        Ok(())
    }

    fn check_between_runs(&mut self, settle_timeout: Duration) -> io::Result<Option<ScanResult>> {
        if self.baseline.is_none() {
            return Ok(None);
        }
        self.forget_asleep()?;
        // The processes are sampled first, so that whatever those processes did is seen by the check.
        let processes = self
            .confinement
            .processes
            .as_ref()
            .filter(|_| self.active_runs == 0);
        let asleep = processes.and_then(|processes| processes.asleep_within(settle_timeout));
        self.was_busy = asleep.is_none();
        let began = Instant::now();
        let found = self.check();
        // A large project is checked less often, so that checking takes a twentieth of the time at most.
        self.next_recheck = Instant::now() + RECHECK_INTERVAL.max(20 * began.elapsed());
        let (Some(found), Some(baseline)) = (found?, &self.baseline) else {
            return Ok(None);
        };
        let environments = venv::environments(&found)?
            .into_iter()
            .map(|environment| environment.path);
        self.own_environments = environments.filter(|path| !baseline.holds(path)).collect();
        match (asleep, &self.record) {
            (Some(asleep), _) if asleep.is_empty() => self.drop_baseline()?,
            (Some(asleep), Some(record)) => record.save_asleep(self.asleep.insert(asleep))?,
            _ => {}
        }
        Ok(Some(found))
    }

    fn check(&mut self) -> io::Result<Option<ScanResult>> {
        let Some(baseline) = &self.baseline else {
            return Ok(None);
        };
        self.latest = None;
        let outcome = undo::undo(baseline, &mut self.inspector.scanner);
        self.findings.undone.extend(outcome.undone);
        if let Some(error) = outcome.failure {
            return Err(error);
        }
        self.findings.stale.extend(stale::find(baseline)?);
        Ok(Some(outcome.found))
    }

    fn remember_own_secrets(&mut self, found: &ScanResult) -> io::Result<()> {
        let before = std::mem::take(&mut self.own_secrets);
        for path in self.inspector.secrets(found)?.hidden {
            if !self.covered.contains_key(&path)
                && let Some(status) = files::status(&path)?
            {
                if !before.contains_key(&path) {
                    self.findings.visible_secrets.insert(path.clone());
                }
                self.own_secrets.insert(path, status.version());
            }
        }
        Ok(())
    }

    fn drop_baseline(&mut self) -> io::Result<()> {
        match (self.baseline.take(), &self.record) {
            (Some(_), Some(record)) => record.remove_baseline(),
            _ => Ok(()),
        }
    }
}
