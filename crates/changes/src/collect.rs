//! Compares the work with the inventory and the host's folders.
//!
//! It reads the work itself, and never through a mounted overlay.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_layers::job::Job;
use shutfast_layers::{marks, walk};
use shutfast_protect::ChangeScreen;

use crate::change::{CollectedChanges, ComparedFile, FileChange};
use crate::conflicts::ConflictCheck;
use crate::errors::{about, failed_to};
use crate::inventory::{FileStamp, Inventory, KnownPath};
use crate::outcome::find_unsafe;
use crate::side::{Side, WorkPlaces};

/// The host's file is read, so that it is later known again by its content, if it is no larger than this.
const MAX_REMEMBERED_BYTES: u64 = 16 << 20;
/// The largest text in which paths in a copy become the host's, and the most of such text in all.
const MAX_REWRITTEN_FILE_BYTES: u64 = 16 << 20;
const MAX_REWRITTEN_BYTES: usize = 256 << 20;
/// Two rounds are enough for any changes but those made to need more.
const MAX_SCREEN_ROUNDS: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct CollectJob {
    pub(crate) places: WorkPlaces,
    pub(crate) screen: ChangeScreen,
    pub(crate) inventory: Inventory,
}

#[derive(Serialize, Deserialize)]
pub struct CollectOutput {
    pub(crate) collected: CollectedChanges,
    /// The entries of the inventory that have gained a digest.
    pub(crate) learnt: Inventory,
}

impl Job for CollectJob {
    const NAME: &str = "collect-changes";
    type Output = CollectOutput;

    fn run(self) -> Result<CollectOutput, Error> {
        self.collect().map_err(failed_to("read the changes"))
    }
}

/// What the work holds.
#[derive(Default)]
struct WorkListing {
    entries: BTreeMap<OsString, FileStamp>,
    /// The paths at and beneath which the work hides the host's files.
    covers: BTreeSet<OsString>,
}

impl CollectJob {
    fn collect(&self) -> io::Result<CollectOutput> {
        let host = Side::host(&self.places)?;
        let work = Side::work(&self.places)?;
        let listing = self.list(&work)?;
        let mut changes = Vec::new();
        for (path, stamp) in &listing.entries {
            match self.compare(&host, &work, path.as_ref(), *stamp) {
                // A process that is still running has just removed it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                change => changes.extend(change?),
            }
        }
        for (path, known) in &self.inventory {
            let is_covered = || {
                let mut above = Path::new(path).ancestors();
                above.any(|each| listing.covers.contains(each.as_os_str()))
            };
            if known.host.is_some()
                && !listing.entries.contains_key(path)
                && (known.work.is_some() || is_covered())
                && let Some(now) = host.stamp(path.as_ref())?
            {
                changes.push(FileChange {
                    path: path.clone(),
                    old: self.old_state(&host, path.as_ref(), Some(now), None),
                    new: None,
                    same_file_as: None,
                    rewritten: None,
                });
            }
        }
        changes.sort_by(|a, b| a.path.cmp(&b.path));

        if !self.places.is_overlay() {
            self.rewrite_copy_paths(&work, &mut changes)?;
        }
        let withheld = self.screen_changes(&host, &work, &mut changes)?;
        self.join_hard_links(&mut changes, &listing);
        let conflicts = ConflictCheck::new(&host, &changes, false).find()?;
        let mut learnt = Inventory::new();
        for change in &changes {
            let digest = change.old.and_then(|old| old.digest);
            let known = self.known(change.path());
            if digest != known.digest && digest.is_some() {
                learnt.insert(change.path.clone(), KnownPath { digest, ..known });
            }
        }
        let collected = CollectedChanges {
            changes,
            withheld,
            conflicts,
        };
        Ok(CollectOutput { collected, learnt })
    }

    fn known(&self, path: &Path) -> KnownPath {
        let known = self.inventory.get(path.as_os_str());
        known.copied().unwrap_or_default()
    }

    fn list(&self, work: &Side) -> io::Result<WorkListing> {
        let mut listing = WorkListing::default();
        work.walk(|path, entry| {
            let stamp = FileStamp::of(entry.status);
            let hides_host = !stamp.is_folder()
                || marks::is_opaque(walk::open_folder(entry.parent, entry.name)?)?;
            if hides_host && self.places.is_overlay() {
                listing.covers.insert(path.into());
            }
            // A whiteout is a device. A socket is of no use once its program has ended.
            if matches!(
                stamp.kind(),
                FileType::Directory | FileType::RegularFile | FileType::Symlink | FileType::Fifo
            ) {
                listing.entries.insert(path.into(), stamp);
            }
            Ok(true)
        })?;
        Ok(listing)
    }

    fn compare(
        &self,
        host: &Side,
        work: &Side,
        path: &Path,
        stamp: FileStamp,
    ) -> io::Result<Option<FileChange>> {
        let known = self.known(path);
        let before = known.work.or(known.host);
        let is_untouched = match stamp.is_folder() {
            true => before.is_some_and(|before| before.mode == stamp.mode),
            false => known.work == Some(stamp),
        };
        if is_untouched {
            return Ok(None);
        }
        let new = work.state(path, stamp)?;
        let now = host.stamp(path)?;
        let old = self.old_state(host, path, now, Some(&stamp));
        let is_no_change = match old {
            Some(old) if old.digest.is_some() => old.is_same_as(&new),
            // What the host's file held is no longer known, or it is too large to be the same.
            Some(old) => old.stamp.looks_like(&stamp),
            // The host has made this folder since, and an overlay copies up a folder to write in it.
            None => stamp.is_folder() && now.is_some_and(|now| now.is_folder()),
        };
        let host_has_changed = !known
            .host
            .zip(now)
            .is_some_and(|(a, b)| a.is_same_on_host(&b));
        if is_no_change || (host_has_changed && host.holds(path, &new)?) {
            return Ok(None);
        }
        Ok(Some(FileChange {
            path: path.into(),
            old,
            new: Some(new),
            same_file_as: None,
            rewritten: None,
        }))
    }

    /// The host's file as the inventory has it. `now` is its present stamp, and `new` that of the work's.
    fn old_state(
        &self,
        host: &Side,
        path: &Path,
        now: Option<FileStamp>,
        new: Option<&FileStamp>,
    ) -> Option<ComparedFile> {
        let known = self.known(path);
        let stamp = known.host?;
        let is_unchanged = || now.is_some_and(|now| stamp.is_same_on_host(&now));
        let is_worth_reading =
            stamp.size <= MAX_REMEMBERED_BYTES || new.is_some_and(|new| new.size == stamp.size);
        let mut digest = known.digest;
        if digest.is_none() && (stamp.is_folder() || is_unchanged() && is_worth_reading) {
            // A file that cannot be read is known by its stamp alone, which is stricter.
            digest = host.state(path, stamp).ok().and_then(|read| read.digest);
            let after = host.stamp(path).ok().flatten();
            if !stamp.is_folder() && !after.is_some_and(|after| stamp.is_same_on_host(&after)) {
                digest = None;
            }
        }
        Some(ComparedFile { stamp, digest })
    }

    /// A venv, a build folder and a worktree record where they are, which in a copy is not where they will be.
    fn rewrite_copy_paths(&self, work: &Side, changes: &mut Vec<FileChange>) -> io::Result<()> {
        let mut total = 0;
        for change in changes.iter_mut() {
            let is_small_file = |new: ComparedFile| {
                new.kind().is_file() && new.stamp.size <= MAX_REWRITTEN_FILE_BYTES
            };
            if !change.new.is_some_and(is_small_file) {
                continue;
            }
            let content = work.read_small(change.path(), MAX_REWRITTEN_FILE_BYTES);
            let content = about(&change.path, content)?.unwrap_or_default();
            // A shorter path would shift the offsets in a binary file.
            let text = str::from_utf8(&content).ok();
            let text = text.filter(|text| !text.contains('\0'));
            let Some(text) = text.and_then(|text| self.places.with_originals(text)) else {
                continue;
            };
            total += text.len();
            if total > MAX_REWRITTEN_BYTES {
                break;
            }
            change.rewrite(text.into_bytes());
        }
        changes.retain(|change| !change.is_void());
        Ok(())
    }

    /// Takes out all that a program on the host would run unasked. Returns the paths to name.
    fn screen_changes(
        &self,
        host: &Side,
        work: &Side,
        changes: &mut Vec<FileChange>,
    ) -> io::Result<Vec<OsString>> {
        let mut named = BTreeSet::new();
        let mut refused = BTreeSet::new();
        // To leave out one change can make another unsafe, so what is left is checked again.
        for _ in 0..MAX_SCREEN_ROUNDS {
            named.extend(self.withhold(changes, &refused));
            let found = find_unsafe(host, work, &self.screen, changes)?;
            if found.is_empty() {
                changes.retain(|change| !change.is_void());
                return Ok(named.into_iter().collect());
            }
            for each in found {
                let path = each.path.into_os_string();
                let place = changes.binary_search_by(|change| change.path.cmp(&path));
                if let (Some(content), Ok(place)) = (each.substitute, place) {
                    changes[place].rewrite(content);
                    named.insert(path);
                } else {
                    refused.insert(path);
                }
            }
        }
        Err(io::Error::other(
            "their repositories depend on each other too deeply to be checked",
        ))
    }

    /// Takes out the changes to protected, hidden and `refused` paths, and those that depend on them. Returns the
    /// outermost.
    fn withhold(
        &self,
        changes: &mut Vec<FileChange>,
        refused: &BTreeSet<OsString>,
    ) -> Vec<OsString> {
        let mut named: Vec<OsString> = Vec::new();
        let mut held = BTreeSet::new();
        let mut must_stay: BTreeSet<OsString> = BTreeSet::new();
        for change in changes.iter() {
            let path = change.path();
            let is_link = change.new.is_some_and(|new| new.kind().is_symlink());
            let is_forbidden = (change.new.is_some() && self.screen.forbids(path))
                || (is_link && self.screen.forbids_link(path))
                || refused.contains(&change.path);
            if !is_forbidden && !self.screen.holds(path) {
                continue;
            }
            held.insert(change.path.clone());
            if change.old.is_some() {
                must_stay.extend(path.ancestors().map(Into::into));
            }
            // The undo makes these in a copy, and has already named what it put there.
            if !held.contains(change.parent().as_os_str()) && !ChangeScreen::is_set_aside(path) {
                named.push(change.path.clone());
            }
        }
        let mut unmade = BTreeSet::new();
        changes.retain(|change| {
            let keeps_folder = change.removes_folder() && must_stay.contains(&change.path);
            let is_dropped = held.contains(&change.path)
                || keeps_folder
                || unmade.contains(change.parent().as_os_str());
            if keeps_folder && change.new.is_some() && !held.contains(&change.path) {
                named.push(change.path.clone());
            }
            if is_dropped && change.makes_folder() {
                unmade.insert(change.path.clone());
            }
            !is_dropped
        });
        named
    }

    fn join_hard_links(&self, changes: &mut [FileChange], listing: &WorkListing) {
        let is_linked = |stamp: &FileStamp| stamp.has_other_names && !stamp.is_folder();
        let changed: BTreeSet<_> = changes.iter().map(|change| change.path.clone()).collect();
        let mut first_names: HashMap<_, &OsStr> = HashMap::new();
        for (path, stamp) in listing.entries.iter().filter(|(_, it)| is_linked(it)) {
            // A new name for a protected file would let a later sandbox write to it.
            let is_protected =
                self.screen.holds(path.as_ref()) || self.screen.forbids(path.as_ref());
            if !changed.contains(path) && !is_protected {
                first_names.entry(stamp.inode).or_insert(path);
            }
        }
        for change in changes {
            if let Some((path, stamp)) = listing.entries.get_key_value(&change.path)
                && is_linked(stamp)
            {
                let first = *first_names.entry(stamp.inode).or_insert(path);
                change.same_file_as = (first != path).then(|| first.into());
            }
        }
    }
}
