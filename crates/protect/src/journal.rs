//! One folder on disk for each sandbox that has host grants, locked for as long as its owner lives.
//!
//! The baseline in it serves two readers. One finishes the undo if the owner was killed. The other is a sandbox
//! that starts on the same folder meanwhile, which must not take this one's plants for the user's own files.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use shutfast_api::SetAside;

use crate::baseline::Baseline;
use crate::errors::quoted_path;
use crate::private::{self, PrivateFolder};
use crate::processes::SleepingTasks;
use crate::scan::Scanner;
use crate::scope::{GrantedPath, Scope};
use crate::{files, undo};

/// The number changes with the format of a baseline.
const JOURNAL: &str = "journal-1";
/// A record of this name is kept if it is left empty. Removing a folder can take longer than a short run does.
const KEPT_RECORD: &str = "first";
const BASELINE: &str = "baseline";
const ASLEEP: &str = "asleep";
/// What was undone after the last result, until a result has named it.
const UNDONE: &str = "undone";

/// The journal, locked against the user's other processes and threads.
pub(crate) struct Journal {
    private: PrivateFolder,
    path: PathBuf,
    _lock: File,
}

/// A sandbox's own folder. Dropping it removes it, unless a later run has yet to read something in it.
pub(crate) struct JournalRecord {
    path: PathBuf,
    _lock: File,
}

/// The baseline of another sandbox whose changes have not been checked for the last time.
pub(crate) struct Neighbour {
    pub baseline: Baseline,
    /// None of its processes has run since its last check, so it has planted nothing.
    pub is_dormant: bool,
}

impl Journal {
    pub fn lock(private: &PrivateFolder) -> io::Result<Self> {
        let path = private.path().join(JOURNAL);
        private::make_folder(&path)?;
        let lock = File::open(&path)?;
        retry_interrupted(|| lock.lock())?;
        Ok(Self {
            private: private.clone(),
            path,
            _lock: lock,
        })
    }

    pub fn new_record(&self) -> io::Result<JournalRecord> {
        let path = self.path.join(KEPT_RECORD);
        private::make_folder(&path)?;
        // Its last owner may be removing it, which takes no lock on the journal.
        if let Ok(lock) = File::open(&path)
            && lock.try_lock().is_ok()
            && is_kept(&path)
        {
            return Ok(JournalRecord { path, _lock: lock });
        }
        let path = self.path.join(files::random_name()?);
        private::make_folder(&path)?;
        let lock = File::open(&path)?;
        retry_interrupted(|| lock.lock())?;
        Ok(JournalRecord { path, _lock: lock })
    }

    /// The other sandboxes that share a folder with `scope`, oldest first. Those whose owners were killed are
    /// recovered on the way. With no scope, that is done for all.
    pub fn neighbours(
        &self,
        own: Option<&JournalRecord>,
        scope: Option<&Scope>,
    ) -> io::Result<Vec<Neighbour>> {
        let mut neighbours: Vec<Neighbour> = Vec::new();
        for (path, is_abandoned) in self.records()? {
            if own.is_some_and(|own| own.path == path) {
                continue;
            }
            let Some(baseline) = private::load::<Baseline>(&path.join(BASELINE))? else {
                if is_abandoned && !is_kept(&path) && !path.join(UNDONE).exists() {
                    private::remove_all(&path)?;
                }
                continue;
            };
            if scope.is_some_and(|scope| !scope.overlaps(&baseline.scope)) {
                let has_gone =
                    |root: &GrantedPath| root.path.try_exists().is_ok_and(|exists| !exists);
                if is_abandoned
                    && baseline
                        .scope
                        .roots()
                        .filter(|root| root.writable)
                        .all(has_gone)
                {
                    private::remove_all(&path)?;
                }
                continue;
            }
            let processes = baseline.processes.as_ref();
            if is_abandoned && processes.is_none_or(|processes| processes.wait(Duration::ZERO)) {
                if let Err(error) = self.recover(&path, baseline.clone()) {
                    eprintln!("shutfast: could not undo what a killed run left: {error}");
                    neighbours.push(Neighbour {
                        baseline,
                        is_dormant: false,
                    });
                }
                continue;
            }
            let last_seen = private::load::<SleepingTasks>(&path.join(ASLEEP))?;
            let is_dormant = last_seen.is_some()
                && processes.and_then(|processes| processes.asleep()) == last_seen;
            neighbours.push(Neighbour {
                baseline,
                is_dormant,
            });
        }
        neighbours.sort_by_key(|neighbour| neighbour.baseline.taken);
        Ok(neighbours)
    }

    /// The baselines whose owners were killed.
    pub fn abandoned(&self) -> io::Result<Vec<Baseline>> {
        let mut baselines = Vec::new();
        for path in self.abandoned_records()? {
            if let Some(baseline) = private::load::<Baseline>(&path.join(BASELINE))? {
                baselines.push(baseline);
            }
        }
        Ok(baselines)
    }

    /// What ended sandboxes left unreported in the folders that `is_ours` accepts. Each is given out once.
    pub fn take_undone(&self, is_ours: impl Fn(&Path) -> bool) -> io::Result<Vec<SetAside>> {
        let mut all = Vec::new();
        for path in self.abandoned_records()? {
            let Some(undone) = private::load::<Vec<SetAside>>(&path.join(UNDONE))? else {
                continue;
            };
            let places = || {
                undone
                    .iter()
                    .map(|each| Path::new(each.moved_to.as_ref().unwrap_or(&each.path)))
            };
            if !places().any(|place| place.symlink_metadata().is_ok()) {
                private::remove_all(&path)?;
            } else if places().any(&is_ours) {
                private::remove_all(&path)?;
                all.extend(
                    undone
                        .iter()
                        .filter(|each| is_ours(Path::new(&each.path)))
                        .cloned(),
                );
            }
        }
        Ok(all)
    }

    fn abandoned_records(&self) -> io::Result<Vec<PathBuf>> {
        let records = self.records()?.into_iter();
        let abandoned = records.filter(|(_, is_abandoned)| *is_abandoned);
        Ok(abandoned.map(|(path, _)| path).collect())
    }

    /// Each record's folder, and whether its owner has gone.
    fn records(&self) -> io::Result<Vec<(PathBuf, bool)>> {
        let mut records = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            let folder = match File::open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                folder => folder?,
            };
            match folder.try_lock() {
                Ok(()) => records.push((path, true)),
                Err(TryLockError::WouldBlock) => records.push((path, false)),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(records)
    }

    fn recover(&self, record: &Path, mut baseline: Baseline) -> io::Result<()> {
        // A folder that has since been made again at the same path is not the one that the sandbox had.
        let mut kept = Vec::new();
        for grant in baseline.scope.grants {
            if files::identity(&grant.path)?.is_some_and(|now| now.inode == grant.identity.inode) {
                kept.push(grant);
            }
        }
        baseline.scope.grants = kept;
        baseline
            .entries
            .retain(|entry| baseline.scope.writable_root(&entry.path).is_some());
        let outcome = undo::undo(&baseline, &mut Scanner::new(self.private.clone()));
        if let Some(error) = outcome.failure {
            return Err(error);
        }
        if outcome.undone.is_empty() {
            return private::remove_all(record);
        }
        private::save(&record.join(UNDONE), &outcome.undone)?;
        fs::remove_file(record.join(BASELINE))
    }
}

impl JournalRecord {
    pub fn folder(&self) -> &Path {
        &self.path
    }

    pub fn save_baseline(&self, baseline: &Baseline) -> io::Result<()> {
        private::save(&self.path.join(BASELINE), baseline)
    }

    pub fn remove_baseline(&self) -> io::Result<()> {
        fs::remove_file(self.path.join(BASELINE))
    }

    pub fn save_undone(&self, undone: &[SetAside]) -> io::Result<()> {
        private::save(&self.path.join(UNDONE), &undone)
    }

    pub fn save_asleep(&self, asleep: &SleepingTasks) -> io::Result<()> {
        private::save(&self.path.join(ASLEEP), asleep)
    }

    pub fn remove_asleep(&self) -> io::Result<()> {
        fs::remove_file(self.path.join(ASLEEP))
    }
}

impl Drop for JournalRecord {
    fn drop(&mut self) {
        if !is_kept(&self.path)
            && ![BASELINE, UNDONE]
                .iter()
                .any(|name| self.path.join(name).exists())
            && let Err(error) = private::remove_all(&self.path)
        {
            eprintln!(
                "shutfast: could not remove {}: {error}",
                quoted_path(&self.path)
            );
        }
    }
}

/// Moves a granted folder that is about to be removed. The undo for a killed sandbox could otherwise be under
/// way in it, and put its protected files back as they are removed. An undo that comes later passes it by.
pub fn move_from_undo(folder: &Path, to: &Path) -> io::Result<()> {
    let _no_undo = Journal::lock(&PrivateFolder::open()?)?;
    fs::rename(folder, to)
}

/// Whether this is the record that is kept, and is empty.
fn is_kept(record: &Path) -> bool {
    let is_empty = |mut entries: fs::ReadDir| entries.next().is_none();
    record.ends_with(KEPT_RECORD) && fs::read_dir(record).is_ok_and(is_empty)
}

fn retry_interrupted(call: impl Fn() -> io::Result<()>) -> io::Result<()> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

#[test]
fn test_a_record_can_be_made_while_the_last_is_removed() {
    let parent = std::env::temp_dir().join(files::random_name().unwrap());
    fs::create_dir(&parent).unwrap();
    let private = PrivateFolder::open_in(&parent).unwrap();
    let use_records = || {
        for _ in 0..500 {
            let record = Journal::lock(&private).unwrap().new_record().unwrap();
            File::create_new(record.folder().join("stand-in")).unwrap();
        }
    };
    std::thread::scope(|threads| {
        threads.spawn(use_records);
        use_records();
    });
    fs::remove_dir_all(parent).unwrap();
}
