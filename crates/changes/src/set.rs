//! One set of changes on disk, and what can be done with it.
//!
//! | File | What it holds |
//! |---|---|
//! | `record` | Where the folders and the work are, and whose the set is |
//! | `inventory` | The host's folders at the start. A set without one holds no work |
//! | `shown` | The digest of the changes that the command line last showed |
//! | `plan` | The changes of an apply that has begun and not ended |
//! | `in-use` | Locked while a sandbox may write to the work |
//!
//! The set's folder is locked for as long as a [`ChangeSet`] has it open.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shutfast_api::text::quoted;
use shutfast_api::{Changes, Code, Error, SetAside, Time};
use shutfast_backends::remove_tree;
use shutfast_layers::job::run_confined;
use shutfast_policy::Policy;
use shutfast_protect::{ChangeScreen, Guard, Survey, move_from_undo};

use crate::apply::{ApplyJob, ApplyOutcome, ApplyStep};
use crate::change::CollectedChanges;
use crate::collect::CollectJob;
use crate::errors::{failed_to, outdated, quoted_name};
use crate::inventory::Inventory;
use crate::render::{DiffStyle, RenderJob};
use crate::side::{WorkPlace, WorkPlaces};
use crate::store::{self, read_value, remove_if_present, write_value};
use crate::summary::{MAX_LISTED, by_kind, path_text, some_names};

pub(crate) const RECORD: &str = "record";
pub(crate) const INVENTORY: &str = "inventory";
/// An empty file in a folder outside the set's own. It is the oldest there, so a cleaner of /var/tmp removes it first.
pub(crate) const INTACT: &str = "intact";
const SHOWN: &str = "shown";
const PLAN: &str = "plan";
const IN_USE: &str = "in-use";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SetRecord {
    pub created: i64,
    /// Absent for the command line's.
    pub tenant: Option<String>,
    /// The state folder of the shared server that made it.
    pub server_state: Option<OsString>,
    pub places: WorkPlaces,
    /// A folder of the work's that lies outside the set's own.
    pub outside: Option<OsString>,
    /// Why the folder, or some of it, was copied.
    pub copied: Option<String>,
    /// What was protected and hidden at the start.
    pub screen: ChangeScreen,
    /// The policy's grants that lie in the folders, and its patterns. They decide what is protected later.
    pub read: Vec<OsString>,
    pub write: Vec<OsString>,
    pub hide: Vec<String>,
    /// The other host paths that the sandbox saw, from which a new venv may take its interpreter.
    pub seen: Vec<OsString>,
}

impl SetRecord {
    pub fn survey(&self) -> Result<Survey, Error> {
        let existing = |paths: &[OsString]| {
            let paths = paths.iter().map(PathBuf::from);
            paths.filter(|path| path.exists()).collect()
        };
        let workspace = self.places.workspace();
        if workspace.canonicalize().ok().as_deref() != Some(workspace) {
            return Err(Error::new(
                Code::Conflict,
                format!("{} has been moved or removed", quoted_name(workspace)),
                "put the folder back, or discard the changes",
            ));
        }
        let policy = Policy {
            workspace: Some(workspace.into()),
            read: existing(&self.read),
            write: existing(&self.write),
            hide: self.hide.clone(),
            ..Policy::default()
        };
        let survey = Survey::take(&policy, &[]).map_err(|error| Error {
            message: error.reason().into(),
            ..error
        })?;
        Ok(survey.expect("the policy has a workspace"))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum SetStatus {
    /// A sandbox may still add to it.
    InUse,
    Waiting,
    /// An apply was cut short, and the next one finishes it.
    PartlyApplied,
}

pub struct ChangeSet {
    pub(crate) id: String,
    pub(crate) folder: PathBuf,
    pub(crate) record: SetRecord,
    pub(crate) _lock: File,
}

impl ChangeSet {
    /// The id of the set that belongs to this run or sandbox.
    pub fn id_for(owner: &str) -> String {
        let digits = owner.rsplit('_').next().unwrap_or(owner);
        format!("{}{digits}", store::ID_PREFIX)
    }

    /// The ids of all of this user's sets.
    pub fn ids() -> Result<Vec<String>, Error> {
        store::ids(&store::open()?).map_err(failed_to("list the changes"))
    }

    /// Waits until no one else has the set open. `None` if there is no such set.
    pub fn open(id: &str) -> Result<Option<Self>, Error> {
        if !store::is_id(id) {
            return Ok(None);
        }
        let folder = store::open()?.join(id);
        Self::open_at(id, folder).map_err(failed_to("open the changes"))
    }

    fn open_at(id: &str, folder: PathBuf) -> io::Result<Option<Self>> {
        let lock = match File::open(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            lock => lock?,
        };
        lock.lock()?;
        let Some(record) = read_value(&folder.join(RECORD))? else {
            return Ok(None);
        };
        let set = Self {
            id: id.into(),
            folder,
            record,
            _lock: lock,
        };
        // A crash cut short its making or its removal.
        if !set.folder.join(INVENTORY).try_exists()? {
            return set.remove().map(|()| None);
        }
        Ok(Some(set))
    }

    pub fn workspace(&self) -> &Path {
        self.record.places.workspace()
    }

    pub fn tenant(&self) -> Option<&str> {
        self.record.tenant.as_deref()
    }

    /// The state folder whose audit log must have each decision on the set.
    pub fn server_state(&self) -> Option<&Path> {
        self.record.server_state.as_ref().map(Path::new)
    }

    pub fn created(&self) -> Time {
        Time(self.record.created)
    }

    pub fn status(&self) -> Result<SetStatus, Error> {
        if self.folder.join(PLAN).exists() {
            return Ok(SetStatus::PartlyApplied);
        }
        Ok(match self.claim()? {
            Some(_) => SetStatus::Waiting,
            None => SetStatus::InUse,
        })
    }

    /// The lock that a sandbox holds on the work. `None` if one has it.
    pub(crate) fn claim(&self) -> Result<Option<File>, Error> {
        let file = File::create(self.folder.join(IN_USE)).map_err(failed_to("lock the changes"))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(failed_to("lock the changes")(error)),
        }
    }

    fn read<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        read_value(&self.folder.join(name)).map_err(failed_to("read the changes"))
    }

    pub(crate) fn inventory(&self) -> Result<Inventory, Error> {
        Ok(self.read(INVENTORY)?.unwrap_or_default())
    }

    fn update_inventory(&self, mut inventory: Inventory, updates: Inventory) -> Result<(), Error> {
        if updates.is_empty() {
            return Ok(());
        }
        inventory.extend(updates);
        inventory.retain(|_, known| known.host.is_some() || known.work.is_some());
        write_value(&self.folder.join(INVENTORY), &inventory, true)
            .map_err(failed_to("record the changes"))
    }

    pub(crate) fn collect(&self) -> Result<CollectedChanges, Error> {
        // The files that a cleaner has removed would pass for the run's deletions.
        if let Some(outside) = &self.record.outside
            && !Path::new(outside).join(INTACT).exists()
        {
            return Err(Error::new(
                Code::Conflict,
                format!(
                    "the system has removed old files from {}",
                    quoted_name(outside)
                ),
                "take what you need from that folder, and discard the changes",
            ));
        }
        let mut screen = self.record.screen.clone();
        screen.add_later(self.record.survey()?.screen());
        let job = CollectJob {
            places: self.record.places.clone(),
            screen,
            inventory: self.inventory()?,
        };
        let output = run_confined(&job, &job.places.to_read())?;
        self.update_inventory(job.inventory, output.learnt)?;
        Ok(output.collected)
    }

    fn describe(&self, collected: &CollectedChanges) -> Changes {
        let places = &self.record.places;
        let mut lists = by_kind(places, &collected.changes);
        let mut unlisted = 0;
        for list in &mut lists {
            unlisted += list.len().saturating_sub(MAX_LISTED);
            list.truncate(MAX_LISTED);
        }
        let [added, modified, deleted] = lists;
        let texts = |paths: &[OsString]| {
            let first = paths.iter().take(MAX_LISTED);
            first.map(|path| path_text(places, path)).collect()
        };
        Changes {
            id: Some(self.id.clone()),
            added,
            modified,
            deleted,
            unlisted,
            withheld: texts(&collected.withheld),
            conflicts: texts(&collected.conflicts),
            digest: collected.digest(),
            copied: self.record.copied.clone(),
            set_aside: Vec::new(),
        }
    }

    /// The changes as they are now. A set that has none, and that no sandbox is using, is removed.
    pub fn changes(self) -> Result<Changes, Error> {
        let collected = self.collect()?;
        let mut changes = self.describe(&collected);
        if collected.changes.is_empty() && self.status()? == SetStatus::Waiting {
            self.remove()
                .map_err(failed_to("remove the empty changes"))?;
            changes.id = None;
        }
        Ok(changes)
    }

    pub fn diff(&self, style: DiffStyle) -> Result<(String, Changes), Error> {
        let job = RenderJob {
            id: self.id.clone(),
            places: self.record.places.clone(),
            collected: self.collect()?,
            style,
        };
        let text = run_confined(&job, &job.places.to_read())?;
        Ok((text, self.describe(&job.collected)))
    }

    /// Remembers what the command line has shown, so that it applies nothing else.
    pub fn note_shown(&self, changes: &Changes) -> Result<(), Error> {
        write_value(&self.folder.join(SHOWN), &changes.digest, false)
            .map_err(failed_to("record what was shown"))
    }

    pub fn shown(&self) -> Result<Option<String>, Error> {
        self.read(SHOWN)
    }

    /// Applies the changes, if they have the digest `reviewed`, or finishes an apply that was cut short.
    /// `on_start` is told what will be applied, and may refuse it.
    pub fn apply(
        self,
        reviewed: Option<&str>,
        on_start: impl FnOnce(&Changes) -> Result<(), Error>,
    ) -> Result<Changes, Error> {
        let plan = self.folder.join(PLAN);
        let (collected, step) = match self.read::<CollectedChanges>(PLAN)? {
            Some(begun) => (begun, ApplyStep::Resume),
            None => (self.collect()?, ApplyStep::Begin),
        };
        let mut changes = self.describe(&collected);
        if step == ApplyStep::Begin {
            if !collected.conflicts.is_empty() {
                return Err(self.conflict(&collected.conflicts, step));
            }
            if reviewed.is_some_and(|reviewed| reviewed != changes.digest) {
                return Err(outdated());
            }
        }
        on_start(&changes)?;
        if !collected.changes.is_empty() {
            write_value(&plan, &collected, true).map_err(failed_to("record the apply"))?;
            changes.set_aside = self.carry_out(collected, step)?;
        }
        for name in [SHOWN, PLAN] {
            remove_if_present(&self.folder.join(name)).map_err(failed_to("record the apply"))?;
        }
        // A sandbox may have done more since the plan was made.
        if self.status()? == SetStatus::Waiting && self.collect()?.changes.is_empty() {
            self.remove()
                .map_err(failed_to("remove the applied changes"))?;
        }
        Ok(changes)
    }

    /// Runs the job as a run in the folder would be run: whatever it plants for the host's programs is undone.
    fn carry_out(&self, plan: CollectedChanges, step: ApplyStep) -> Result<Vec<SetAside>, Error> {
        let seen: Vec<_> = self.record.seen.iter().map(PathBuf::from).collect();
        let mut guard = Guard::for_screened_changes(self.record.survey()?, &seen)?;
        guard.begin_run()?;
        let outcome = self.run_apply_job(plan, step);
        guard.close()?;
        let refusal = match outcome.map_err(|error| self.unfinished(error))? {
            ApplyOutcome::Applied(applied) => {
                self.update_inventory(self.inventory()?, applied.0)?;
                return Ok(guard.take_findings().undone);
            }
            ApplyOutcome::Conflicts(paths) if step == ApplyStep::Resume => {
                return Err(self.conflict(&paths, step));
            }
            ApplyOutcome::NotStaged(cause) if step == ApplyStep::Resume => {
                let error = failed_to("finish applying the changes")(io::Error::other(cause));
                return Err(self.unfinished(error));
            }
            ApplyOutcome::Conflicts(paths) => self.conflict(&paths, step),
            ApplyOutcome::Outdated => outdated(),
            ApplyOutcome::NotStaged(cause) => {
                failed_to("apply any of the changes")(io::Error::other(cause))
            }
        };
        remove_if_present(&self.folder.join(PLAN)).map_err(failed_to("record the apply"))?;
        Err(refusal)
    }

    fn run_apply_job(
        &self,
        plan: CollectedChanges,
        step: ApplyStep,
    ) -> Result<ApplyOutcome, Error> {
        let job = ApplyJob {
            id: self.id.clone(),
            places: self.record.places.clone(),
            changes: plan.changes,
            step,
        };
        run_confined(&job, &job.access())
    }

    fn unfinished(&self, error: Error) -> Error {
        let remedy = format!(
            "some of the changes may be in place; mend the cause, and `shutfast changes apply {}` applies the rest",
            self.id
        );
        Error { remedy, ..error }
    }

    fn conflict(&self, paths: &[OsString], step: ApplyStep) -> Error {
        let texts: Vec<_> = paths
            .iter()
            .map(|it| path_text(&self.record.places, it))
            .collect();
        let nothing = match step {
            ApplyStep::Begin => "nothing was applied",
            _ => "nothing more was applied",
        };
        Error::new(
            Code::Conflict,
            format!(
                "{nothing}: {} changed on the host meanwhile",
                some_names(&texts)
            ),
            format!(
                "put the host's version back as it was and apply again, or take the parts that you want from `shutfast changes diff {}` with `git apply`",
                self.id
            ),
        )
    }

    /// Removes the set. What an unfinished apply has put in place stays there.
    pub fn discard(self) -> Result<(), Error> {
        if self.claim()?.is_none() {
            return Err(Error::new(
                Code::Conflict,
                format!("a sandbox is still working on {}", quoted(&self.id)),
                "stop or delete that sandbox first",
            ));
        }
        // Without the folder, there is nothing to tidy.
        if let Some(plan) = self.read(PLAN)?.filter(|_| self.workspace().exists()) {
            self.run_apply_job(plan, ApplyStep::Abandon)?;
        }
        self.remove().map_err(failed_to("remove the changes"))
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        remove_if_present(&self.folder.join(INVENTORY))?;
        if let WorkPlace::Copies(copies) = &self.record.places.work
            && let copies = Path::new(copies)
            && copies.try_exists()?
        {
            move_from_undo(copies, &copies.with_extension("removed"))?;
        }
        if let Some(outside) = self.record.outside.as_ref().map(Path::new)
            && outside.try_exists()?
        {
            remove_tree(outside)?;
        }
        // The record goes last, so that a later open finishes a removal that is cut short.
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                remove_tree(&entry.path())?;
            }
        }
        remove_tree(&self.folder)
    }
}
