//! Makes the changes in the host's folders.
//!
//! Every new file is first written under a temporary name and checked against the digest that was reviewed. Only
//! then is anything replaced, each file by one rename. Each step is skipped if it has been done, so an apply that
//! was cut short is finished by running the job again.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Access, AtFlags, FileType, Gid, Mode, RenameFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_layers::file_copy::{copy_content, copy_metadata};
use shutfast_layers::job::{Job, JobAccess};

use crate::change::{ComparedFile, FileChange};
use crate::conflicts::{ConflictCheck, HostState};
use crate::digest;
use crate::errors::{about, failed_to};
use crate::inventory::{Inventory, KnownPath};
use crate::prepare::create_file;
use crate::side::{Side, WorkPlaces};

/// Past this many changes, one flush of the whole disk is quicker than one for each file.
const MAX_SINGLE_FLUSHES: usize = 200;
const ACL: &str = "system.posix_acl_access";

#[derive(Serialize, Deserialize)]
pub struct ApplyJob {
    pub(crate) id: String,
    pub(crate) places: WorkPlaces,
    pub(crate) changes: Vec<FileChange>,
    pub(crate) step: ApplyStep,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum ApplyStep {
    Begin,
    Resume,
    /// Only remove the temporary files of an apply that was cut short.
    Abandon,
}

/// In all but the first, this run of the job has changed nothing. An error means that it may have.
#[derive(Serialize, Deserialize)]
pub enum ApplyOutcome {
    Applied(AppliedPaths),
    Conflicts(Vec<OsString>),
    /// A file of the work is not the one that was reviewed.
    Outdated,
    NotStaged(String),
}

/// The new entries of the inventory.
#[derive(Serialize, Deserialize)]
pub struct AppliedPaths(pub(crate) Inventory);

impl Job for ApplyJob {
    const NAME: &str = "apply-changes";
    type Output = ApplyOutcome;

    fn run(self) -> Result<ApplyOutcome, Error> {
        let applied = Side::host(&self.places).and_then(|host| {
            let work = Side::work(&self.places)?;
            let is_resumed = self.step == ApplyStep::Resume;
            let application = Application {
                job: &self,
                host: &host,
                work: &work,
                check: ConflictCheck::new(&host, &self.changes, is_resumed),
            };
            application.run()
        });
        applied.map_err(failed_to("finish applying the changes"))
    }
}

impl ApplyJob {
    pub(crate) fn access(&self) -> JobAccess {
        let access = self.places.to_write_host();
        match self.changes.iter().any(names_other_ids) {
            true => access.with_host_ids(),
            false => access,
        }
    }
}

/// Whether the change replaces a file whose group or ACL a user namespace has no ids for.
fn names_other_ids(change: &FileChange) -> bool {
    let is_file = |state: Option<ComparedFile>| state.is_some_and(|it| it.kind().is_file());
    if !is_file(change.old) || !is_file(change.new) {
        return false;
    }
    let own_group = rustix::process::getegid().as_raw();
    let acl = rustix::fs::lgetxattr(change.path(), ACL, &mut [0u8; 0]);
    acl.is_ok() || change.old.is_some_and(|old| old.stamp.owner.1 != own_group)
}

fn acl_size(file: &std::fs::File) -> Option<usize> {
    rustix::fs::fgetxattr(file, ACL, &mut [0u8; 0]).ok()
}

struct Application<'a> {
    job: &'a ApplyJob,
    host: &'a Side<'a>,
    work: &'a Side<'a>,
    check: ConflictCheck<'a>,
}

/// A change that is still to be made, with its place in the list.
type Pending<'a> = (usize, &'a FileChange);

impl<'a> Application<'a> {
    fn run(&self) -> io::Result<ApplyOutcome> {
        if self.job.step != ApplyStep::Begin {
            self.remove_temporary_files()?;
        }
        if self.job.step == ApplyStep::Abandon {
            return Ok(ApplyOutcome::Outdated);
        }
        let staged = self.stage_all();
        let staged = staged.unwrap_or_else(|error| Err(ApplyOutcome::NotStaged(error.to_string())));
        let pending = match staged {
            Ok(pending) => pending,
            Err(refusal) => return self.remove_temporary_files().map(|()| refusal),
        };
        if let Err(error) = self.commit(&pending) {
            self.remove_temporary_files()?;
            return Err(error);
        }
        let mut applied = Inventory::new();
        for change in &self.job.changes {
            let mut known = KnownPath::default();
            if let Some(new) = change.new {
                // An edit on the host in this very moment must not pass for the applied file.
                let mut stamp = self.host.stamp(change.path())?;
                if !self.host.holds(change.path(), &new).unwrap_or(false) {
                    stamp = Some(new.stamp);
                }
                known = KnownPath {
                    host: stamp,
                    digest: new.digest,
                    work: change.work_stamp(),
                };
            }
            applied.insert(change.path.clone(), known);
        }
        Ok(ApplyOutcome::Applied(AppliedPaths(applied)))
    }

    /// Checks everything, and writes each new file under its temporary name.
    fn stage_all(&self) -> io::Result<Result<Vec<Pending<'a>>, ApplyOutcome>> {
        let conflicts = self.check.find()?;
        if !conflicts.is_empty() {
            return Ok(Err(ApplyOutcome::Conflicts(conflicts)));
        }
        let mut pending = Vec::new();
        for (number, change) in self.job.changes.iter().enumerate() {
            if self.check.state(change)? != HostState::Done {
                about(&change.path, self.check_allowed(change))?;
                pending.push((number, change));
            }
        }
        let mut staged = HashMap::new();
        for &(number, change) in &pending {
            let Some(new) = change.new.filter(|new| !new.is_folder()) else {
                continue;
            };
            let is_as_reviewed = match self.stage(number, change, &new, &staged) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => false,
                staged => about(&change.path, staged)?,
            };
            if !is_as_reviewed {
                return Ok(Err(ApplyOutcome::Outdated));
            }
            staged.insert(&*change.path, (number, change));
        }
        self.flush_disks_if_many()?;
        // Staging may have taken a while.
        let conflicts = self.check.find()?;
        if !conflicts.is_empty() {
            return Ok(Err(ApplyOutcome::Conflicts(conflicts)));
        }
        Ok(Ok(pending))
    }

    /// Fails if this user may not make the change, so that the apply does not stop halfway.
    fn check_allowed(&self, change: &FileChange) -> io::Result<()> {
        let user = rustix::process::geteuid();
        if change.was_folder() && change.is_folder() {
            let owner = change.old.map(|old| old.stamp.owner.0);
            let is_allowed = user.is_root() || owner == Some(user.as_raw());
            return Ok(is_allowed.then_some(()).ok_or(Errno::PERM)?);
        }
        let folder = self.host.folder(self.lasting_folder(change))?;
        let rights = Access::WRITE_OK | Access::EXEC_OK;
        rustix::fs::accessat(folder, c".", rights, AtFlags::EACCESS)?;
        if change.new.is_none() {
            let folder = self.host.folder(change.parent())?;
            rustix::fs::accessat(folder, c".", rights, AtFlags::EACCESS)?;
        }
        Ok(())
    }

    /// The nearest folder above the change that the apply neither makes nor removes.
    fn lasting_folder(&self, change: &'a FileChange) -> &'a Path {
        let is_lasting = |folder: &&Path| {
            let change = self.check.change_at(folder);
            change.is_none_or(|it| it.was_folder() && it.is_folder())
        };
        let mut above = change.parent().ancestors();
        above.find(is_lasting).unwrap_or(change.parent())
    }

    fn temporary(&self, number: usize, change: &'a FileChange) -> io::Result<(OwnedFd, OsString)> {
        let name = format!(".shutfast-{}-{number}", self.job.id);
        Ok((self.host.folder(self.lasting_folder(change))?, name.into()))
    }

    fn remove_temporary_files(&self) -> io::Result<()> {
        for (number, change) in self.job.changes.iter().enumerate() {
            // A folder that the host has since removed took the file with it.
            if change.new.is_some()
                && let Ok((folder, name)) = self.temporary(number, change)
                && shutfast_layers::walk::status(&folder, &name)?.is_some()
            {
                rustix::fs::unlinkat(folder, name, AtFlags::empty())?;
            }
        }
        Ok(())
    }

    /// Returns false if the work's file is not the one that was reviewed.
    fn stage(
        &self,
        number: usize,
        change: &'a FileChange,
        new: &ComparedFile,
        staged: &HashMap<&OsStr, Pending<'a>>,
    ) -> io::Result<bool> {
        let path = change.path();
        let (folder, name) = self.temporary(number, change)?;
        if let Some((other_folder, other)) = self.other_name(change, new, staged)? {
            match rustix::fs::linkat(other_folder, other, &folder, &name, AtFlags::empty()) {
                // The names are on two mounts, or the file is another user's. It is copied instead.
                Err(Errno::XDEV | Errno::PERM) => {}
                linked => return Ok(linked.map(|()| true)?),
            }
        }
        match new.kind() {
            FileType::RegularFile => {
                let copy = create_file(&folder, &name)?;
                match &change.rewritten {
                    Some(rewritten) => (&copy).write_all(&rewritten.content)?,
                    None => copy_content(&self.work.open_file(path)?, &copy, new.stamp.size)?,
                }
                if Some(digest::of_file(path, &copy)?) != new.digest {
                    return Ok(false);
                }
                self.keep_attributes(change, &copy)?;
                self.set_owner(change, &folder, &name)?;
                rustix::fs::fchmod(&copy, Mode::from(new.permissions()))?;
                self.set_time(new, &folder, &name)?;
                if self.job.changes.len() <= MAX_SINGLE_FLUSHES {
                    copy.sync_all()?;
                }
                return Ok(true);
            }
            FileType::Symlink => {
                let target = self.work.read_link(path)?;
                if Some(digest::of_bytes(path, &target)) != new.digest {
                    return Ok(false);
                }
                rustix::fs::symlinkat(target, &folder, &name)?;
            }
            _ => {
                let umask = rustix::process::umask(Mode::empty());
                let made = rustix::fs::mkfifoat(&folder, &name, Mode::from(new.permissions()));
                rustix::process::umask(umask);
                made?;
            }
        }
        self.set_owner(change, &folder, &name)?;
        self.set_time(new, &folder, &name)?;
        Ok(true)
    }

    /// Where the file that this change is another name of can be linked from.
    fn other_name(
        &self,
        change: &FileChange,
        new: &ComparedFile,
        staged: &HashMap<&OsStr, Pending<'a>>,
    ) -> io::Result<Option<(OwnedFd, OsString)>> {
        let Some(other) = &change.same_file_as else {
            return Ok(None);
        };
        if let Some(&(number, first)) = staged.get(&**other) {
            let is_same = first.new.is_some_and(|first| first.is_same_as(new));
            return is_same.then(|| self.temporary(number, first)).transpose();
        }
        if !self.host.holds(other.as_ref(), new)? {
            return Ok(None);
        }
        let (folder, name) = self.host.entry(other.as_ref())?;
        Ok(Some((folder, name.into())))
    }

    /// A file that is replaced keeps its attributes and ACL, and its group where this user may give that.
    fn keep_attributes(&self, change: &FileChange, copy: &std::fs::File) -> io::Result<()> {
        if !change.old.is_some_and(|old| old.kind().is_file()) {
            return Ok(());
        }
        let old = match self.host.open_file(change.path()) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(()),
            old => old?,
        };
        let mut status = rustix::fs::fstat(&old)?;
        status.st_mode &= !0o6000;
        copy_metadata(&old, &status, copy)?;
        // A user who may not keep the owner may still keep the group.
        let group = Gid::from_raw(status.st_gid);
        let has_group = rustix::fs::fstat(copy)?.st_gid == status.st_gid
            || match rustix::fs::fchown(copy, None, Some(group)) {
                Ok(()) | Err(Errno::PERM) => true,
                Err(Errno::INVAL) => false,
                Err(errno) => return Err(errno.into()),
            };
        // Its mode would otherwise open the file to other users than before.
        if !has_group || acl_size(&old) != acl_size(copy) {
            let cause = "its group or its ACL can be kept only on a host that has Landlock";
            return Err(io::Error::other(cause));
        }
        Ok(())
    }

    /// Root gives a file to the owner of the one that it replaces, or else to the owner of the folder under review.
    fn set_owner(&self, change: &FileChange, folder: &OwnedFd, name: &OsStr) -> io::Result<()> {
        if !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        let top = rustix::fs::fstat(self.host.top_of(change.path())?.0)?;
        let parent = rustix::fs::fstat(folder)?;
        let passes_on_group = Mode::from_raw_mode(parent.st_mode).contains(Mode::SGID);
        let group = if passes_on_group { &parent } else { &top }.st_gid;
        let (uid, gid) = change.old.map_or((top.st_uid, group), |it| it.stamp.owner);
        let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
        Ok(rustix::fs::chownat(
            folder,
            name,
            uid,
            gid,
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// Build tools compare the times of the files that a run made.
    fn set_time(&self, new: &ComparedFile, folder: &OwnedFd, name: &OsStr) -> io::Result<()> {
        let (tv_sec, tv_nsec) = new.stamp.modified;
        let time = Timespec { tv_sec, tv_nsec };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        Ok(rustix::fs::utimensat(
            folder,
            name,
            &times,
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// The order keeps a repository sound at every step: objects come before what names them, and go after.
    fn commit(&self, pending: &[Pending<'a>]) -> io::Result<()> {
        let is_in_the_way = |change: &FileChange| {
            let mut above = change
                .path()
                .ancestors()
                .filter_map(|it| self.check.change_at(it));
            change.old.is_some() && above.any(FileChange::swaps_folder)
        };
        let changes = || pending.iter().map(|(_, change)| *change);
        for change in changes().rev().filter(|change| is_in_the_way(change)) {
            about(&change.path, self.remove(change))?;
        }
        for change in changes().filter(|change| change.makes_folder()) {
            about(&change.path, self.make_folder(change))?;
        }
        let mut files = pending.to_vec();
        files.retain(|(_, change)| change.new.is_some() && !change.is_folder());
        files.sort_by_cached_key(|(_, change)| !change.path().iter().any(|it| it == "objects"));
        for (number, change) in files {
            about(&change.path, self.put_in_place(number, change))?;
        }
        for change in changes().rev() {
            if change.new.is_none() && !is_in_the_way(change) {
                about(&change.path, self.remove(change))?;
            }
        }
        self.flush_folders(pending)?;
        for change in changes().rev() {
            if let Some(new) = change.new.filter(ComparedFile::is_folder) {
                let folder = about(&change.path, self.host.folder(change.path()))?;
                rustix::fs::fchmod(folder, Mode::from(new.permissions()))?;
            }
        }
        Ok(())
    }

    /// The last look before a file of the host's goes.
    fn confirm_ready(&self, change: &FileChange) -> io::Result<()> {
        match self.check.state(change)? {
            HostState::Conflict => Err(io::Error::other("it has just changed on the host")),
            HostState::Ready | HostState::Done => Ok(()),
        }
    }

    fn remove(&self, change: &FileChange) -> io::Result<()> {
        let now = self.host.stamp(change.path())?;
        if now.is_none_or(|now| now.is_folder() && change.makes_folder()) {
            return Ok(());
        }
        self.confirm_ready(change)?;
        let (folder, name) = self.host.entry(change.path())?;
        let flags = match change.was_folder() {
            true => AtFlags::REMOVEDIR,
            false => AtFlags::empty(),
        };
        Ok(rustix::fs::unlinkat(folder, name, flags)?)
    }

    fn make_folder(&self, change: &FileChange) -> io::Result<()> {
        let (parent, name) = self.host.entry(change.path())?;
        match rustix::fs::mkdirat(&parent, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => self.set_owner(change, &parent, name),
            Err(errno) => Err(errno.into()),
        }
    }

    fn put_in_place(&self, number: usize, change: &'a FileChange) -> io::Result<()> {
        let (from, temporary) = self.temporary(number, change)?;
        let (to, name) = self.host.entry(change.path())?;
        if change.old.is_some() && !change.swaps_folder() {
            self.confirm_ready(change)?;
            return Ok(rustix::fs::renameat(from, temporary, to, name)?);
        }
        match rustix::fs::renameat_with(&from, &temporary, &to, name, RenameFlags::NOREPLACE) {
            // NFS has no such flag.
            Err(Errno::INVAL) if self.host.stamp(change.path())?.is_none() => {
                Ok(rustix::fs::renameat(from, temporary, to, name)?)
            }
            renamed => Ok(renamed?),
        }
    }

    fn flush_disks_if_many(&self) -> io::Result<()> {
        if self.job.changes.len() > MAX_SINGLE_FLUSHES {
            self.host.tops().iter().try_for_each(rustix::fs::syncfs)?;
        }
        Ok(())
    }

    /// The work is removed after an apply, so the host's names must be on the disk by then.
    fn flush_folders(&self, pending: &[Pending]) -> io::Result<()> {
        if self.job.changes.len() > MAX_SINGLE_FLUSHES {
            return self.flush_disks_if_many();
        }
        let written = pending.iter().filter(|(_, change)| change.new.is_some());
        for folder in BTreeSet::from_iter(written.map(|(_, change)| change.parent())) {
            rustix::fs::fsync(self.host.folder(folder)?)?;
        }
        Ok(())
    }
}
