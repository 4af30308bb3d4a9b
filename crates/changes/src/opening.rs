//! Puts a sandbox's workspace under review: makes or reopens its set of changes, and says where the sandbox works.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use shutfast_api::{Changes, Code, Error, PolicyOption, Time, policy_advice};
use shutfast_backends::{Backends, SandboxSpec, capabilities_for};
use shutfast_layers::job::run_confined;
use shutfast_layers::{LayerStack, UpperLayer, marks};
use shutfast_policy::Policy;
use shutfast_protect::Survey;

use crate::errors::{failed_to, quoted_name};
use crate::inventory::Inventory;
use crate::prepare::PrepareJob;
use crate::set::{ChangeSet, INTACT, INVENTORY, RECORD, SetRecord, SetStatus};
use crate::side::{Side, WorkPlace, WorkPlaces};
use crate::store::{self, make_folders, read_value, write_value};

/// The most sets that one tenant, or the command line, may leave waiting. None expires.
const MAX_SETS: usize = 200;
const LAYER: &str = "layer";

static SERVER_STATE: OnceLock<PathBuf> = OnceLock::new();

/// Says that this process is a shared server, whose audit log is in this folder.
pub fn set_server_state(folder: PathBuf) {
    SERVER_STATE.get_or_init(|| folder);
}

/// A set of changes that a sandbox is working on.
pub struct Review {
    id: String,
    record: SetRecord,
    folder: PathBuf,
    in_use: File,
}

/// Refuses a policy under which the workspace could change with no review.
pub fn check_policy(policy: &Policy) -> Result<(), Error> {
    let review = PolicyOption::Review;
    let Some(workspace) = &policy.workspace else {
        return Err(Error::invalid(
            format!("nothing ran: {review} needs a folder whose changes it holds back"),
            format!("name one with {}", PolicyOption::Workspace),
        ));
    };
    if !capabilities_for(policy).confines {
        return Err(Error::invalid(
            "nothing ran: the `host` back end cannot keep code from the folder under review",
            format!("choose another back end, or remove {review}"),
        ));
    }
    // A path that cannot be resolved is refused with the other grants.
    let Ok(workspace) = workspace.canonicalize() else {
        return Ok(());
    };
    for path in policy.write.iter().flat_map(|path| path.canonicalize()) {
        if workspace.starts_with(&path) && workspace != path {
            return Err(Error::invalid(
                format!(
                    "nothing ran: the writable path {} holds the workspace, so code could change that with no review",
                    quoted_name(&path)
                ),
                format!(
                    "make that folder the workspace, or name only paths beside it in {}",
                    PolicyOption::Write
                ),
            ));
        }
    }
    Ok(())
}

impl Review {
    /// Goes on with the set `id` if it holds changes, and otherwise starts it afresh.
    pub fn open(id: &str, spec: &SandboxSpec, backends: &Backends) -> Result<Self, Error> {
        let SandboxSpec { policy, tenant, .. } = *spec;
        // This also refuses the grants that must not be given, before anything is read or copied.
        let survey = Survey::take(policy, spec.private)?;
        let (Some(survey), Some(workspace)) = (survey, &policy.workspace) else {
            return Err(Error::invalid(
                "nothing ran: only a back end on this machine can hold back changes to its folders",
                format!(
                    "choose another back end, or remove {}",
                    PolicyOption::Review
                ),
            ));
        };
        let workspace = workspace.canonicalize().map_err(cannot_prepare)?;
        if let Some(set) = ChangeSet::open(id)? {
            if set.status()? != SetStatus::Waiting || !set.collect()?.changes.is_empty() {
                return Self::resume(set, &workspace);
            }
            set.remove().map_err(cannot_prepare)?;
        }
        let store = store::open()?;
        check_room(&store, tenant)?;
        let folder = store.join(id);
        let mut folders: Vec<OsString> = vec![workspace.clone().into()];
        folders.extend(survey.repository().map(Into::into));
        check_apart(&store, &folders, policy)?;

        let overlay = match survey.repository() {
            Some(_) => Err("its repository lies in another folder".into()),
            None => backends.can_overlay(policy, &workspace, &store),
        };
        // Root's workloads run as other users, who cannot pass through root's home.
        let outside = (overlay.is_err() && rustix::process::geteuid().is_root())
            .then(|| copies_for_root(id))
            .transpose()?;
        let work = match (&overlay, &outside) {
            (Ok(()), _) => WorkPlace::Layer(UpperLayer(folder.join(LAYER)).files().into()),
            (Err(_), Some((_, copies))) => WorkPlace::Copies(copies.into()),
            (Err(_), None) => WorkPlace::Copies(folder.join("copy").into()),
        };
        let within = |paths: &[PathBuf]| {
            let real = paths.iter().flat_map(|path| path.canonicalize());
            let inner = real.filter(|path| folders.iter().any(|top| path.starts_with(top)));
            inner.map(Into::into).collect()
        };
        let seen = policy
            .read
            .iter()
            .chain(&policy.write)
            .chain(spec.implicit_reads);
        let record = SetRecord {
            seen: seen
                .flat_map(|path| path.canonicalize())
                .map(Into::into)
                .collect(),
            created: Time::now().0,
            tenant: tenant.map(Into::into),
            server_state: SERVER_STATE.get().map(Into::into),
            outside: outside.map(|(top, _)| top.into()),
            copied: overlay
                .err()
                .map(|cause| format!("the workspace was copied, because {cause}")),
            screen: survey.screen(),
            read: within(&policy.read),
            write: within(&policy.write),
            hide: policy.hide.clone(),
            places: WorkPlaces { folders, work },
        };
        let mut set = create(id, folder, record).map_err(cannot_prepare)?;
        if let Err(error) = fill(&mut set) {
            set.remove().map_err(cannot_prepare)?;
            return Err(error);
        }
        Self::using(set)
    }

    fn resume(set: ChangeSet, workspace: &Path) -> Result<Self, Error> {
        if set.workspace() != workspace {
            return Err(Error::new(
                Code::Conflict,
                format!(
                    "nothing ran: the sandbox has unapplied changes to another folder, as {}",
                    set.id
                ),
                "discard them, or use a new sandbox",
            ));
        }
        let inventory = set.inventory()?;
        let review = Self::using(set)?;
        if review.record.places.is_overlay() {
            hide_removed(&review.record.places, &inventory).map_err(cannot_prepare)?;
        }
        Ok(review)
    }

    fn using(set: ChangeSet) -> Result<Self, Error> {
        let in_use = set.claim()?.ok_or_else(|| {
            let message = "nothing ran: another sandbox is working on these changes";
            Error::new(Code::Conflict, message, "try again when it has stopped")
        })?;
        Ok(Self {
            id: set.id,
            record: set.record,
            folder: set.folder,
            in_use,
        })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn workspace(&self) -> &Path {
        self.record.places.workspace()
    }

    /// Why the folder, or some of it, was copied.
    pub fn copied(&self) -> Option<&str> {
        self.record.copied.as_deref()
    }

    /// `None` if the sandbox works in a copy.
    pub fn layers(&self) -> Option<LayerStack> {
        self.record.places.is_overlay().then(|| LayerStack {
            lower: vec![self.workspace().into()],
            upper: UpperLayer(self.folder.join(LAYER)),
        })
    }

    /// Each folder that was copied, with its copy.
    pub fn copies(&self) -> Vec<(PathBuf, PathBuf)> {
        let places = &self.record.places;
        let folders = places.folders.iter().filter(|_| !places.is_overlay());
        let with_copy =
            |folder: &OsString| Some((folder.into(), places.work_path(folder.as_ref())?));
        folders.filter_map(with_copy).collect()
    }

    /// The path that a user knows one in the copies by. `None` if it is not in them.
    pub fn name_of_copy(&self, copy: &Path) -> Option<PathBuf> {
        let places = &self.record.places;
        Some(places.relative(&places.original_of(copy)?).into())
    }

    /// The error, with each path in the copies named as the user knows it.
    pub fn name_originals(&self, error: Error) -> Error {
        let named = |text: &str| {
            self.record
                .places
                .with_originals(text)
                .unwrap_or(text.into())
        };
        Error {
            message: named(&error.message),
            remedy: named(&error.remedy),
            ..error
        }
    }

    /// The policy that the sandbox is built with. Where it works in a copy, that takes the folder's place.
    pub fn policy_for(&self, policy: &Policy) -> Result<Policy, Error> {
        let places = &self.record.places;
        let mut moved = policy.clone();
        if places.is_overlay() {
            return Ok(moved);
        }
        let grants = moved.read.iter_mut().chain(&mut moved.write);
        for path in grants.chain(&mut moved.workspace) {
            let real = path.canonicalize().map_err(cannot_prepare)?;
            *path = places.work_path(&real).unwrap_or(path.clone());
        }
        // An absolute pattern names the original, and so may a link by which a secret was found.
        let escaped = |path: &Path| {
            let text = path.to_str().ok_or_else(|| {
                let cause = format!(
                    "{} cannot be hidden in a copy, since it is not UTF-8",
                    quoted_name(path)
                );
                Error::unavailable(cause, "rename it")
            })?;
            Ok::<_, Error>(glob::Pattern::escape(text))
        };
        moved.hide.clear();
        for pattern in &policy.hide {
            moved.hide.push(pattern.clone());
            let (sign, text) = pattern.split_at(usize::from(pattern.starts_with('!')));
            if let (WorkPlace::Copies(root), true) = (&places.work, text.starts_with('/')) {
                moved
                    .hide
                    .push(format!("{sign}{}{text}", escaped(root.as_ref())?));
            }
        }
        let hidden = self.record.screen.hidden();
        for copy in hidden.filter_map(|path| places.work_path(path)) {
            moved.hide.push(escaped(&copy)?);
        }
        Ok(moved)
    }

    /// What a user must know of the grants that are not held back.
    pub fn unreviewed_note(&self, policy: &Policy) -> Option<String> {
        let mut real = policy.write.iter().flat_map(|path| path.canonicalize());
        let first = real.find(|path| self.record.places.work_path(path).is_none())?;
        Some(format!(
            "only the workspace is under review, so what is written to {} reaches the host at once",
            quoted_name(first)
        ))
    }

    /// Call once the sandbox has ended. The set is removed if it holds no change.
    pub fn finish(&self) -> Result<Changes, Error> {
        let set = ChangeSet::open(&self.id)?;
        // A fork of this process may still have the file open.
        self.in_use
            .unlock()
            .map_err(failed_to("unlock the changes"))?;
        set.map_or_else(|| Ok(Changes::default()), ChangeSet::changes)
    }
}

fn cannot_prepare(error: io::Error) -> Error {
    Error::unavailable(
        format_args!("could not make a place for the changes: {error}"),
        "check the free space in XDG_STATE_HOME, which is ~/.local/state unless it is set",
    )
}

fn check_room(store: &Path, tenant: Option<&str>) -> Result<(), Error> {
    let mut ids = store::ids(store).map_err(cannot_prepare)?;
    if ids.len() >= MAX_SETS {
        ids.retain(|id| {
            let record = read_value::<SetRecord>(&store.join(id).join(RECORD));
            matches!(record, Ok(Some(record)) if record.tenant.as_deref() == tenant)
        });
    }
    if ids.len() < MAX_SETS {
        return Ok(());
    }
    Err(Error::new(
        Code::QuotaExceeded,
        format!("nothing ran: {MAX_SETS} sets of changes are already waiting for review"),
        policy_advice("apply or discard some of those in `shutfast changes list`"),
    ))
}

fn check_apart(store: &Path, folders: &[OsString], policy: &Policy) -> Result<(), Error> {
    let written = policy.write.iter().flat_map(|path| path.canonicalize());
    let mut writable = folders.iter().map(PathBuf::from).chain(written);
    match writable.find(|path| store.starts_with(path) || path.starts_with(store)) {
        None => Ok(()),
        Some(path) => Err(Error::invalid(
            format!(
                "nothing ran: {} overlaps {}, where changes are kept",
                quoted_name(path),
                quoted_name(store)
            ),
            "grant a narrower folder, or set XDG_STATE_HOME to a folder outside it",
        )),
    }
}

/// A folder in /var/tmp, and the one inside it that takes the copies. No other user can learn the second's name.
fn copies_for_root(id: &str) -> Result<(PathBuf, PathBuf), Error> {
    let mut random = [0; 16];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::rand::getrandom(&mut random, flags).map_err(|errno| cannot_prepare(errno.into()))?;
    let parent = Path::new("/var/tmp")
        .canonicalize()
        .map_err(cannot_prepare)?;
    let top = parent.join(format!("shutfast-{id}"));
    let copies = top.join(hex::encode(random));
    Ok((top, copies))
}

fn create(id: &str, folder: PathBuf, record: SetRecord) -> io::Result<ChangeSet> {
    make_folders(&folder)?;
    let lock = File::open(&folder)?;
    lock.lock()?;
    write_value(&folder.join(RECORD), &record, false)?;
    Ok(ChangeSet {
        id: id.into(),
        folder,
        record,
        _lock: lock,
    })
}

/// Makes the work, and takes the inventory.
fn fill(set: &mut ChangeSet) -> Result<(), Error> {
    make_tops(&set.record).map_err(cannot_prepare)?;
    let job = PrepareJob {
        places: set.record.places.clone(),
        screen: set.record.screen.clone(),
    };
    let prepared = run_confined(&job, &job.places.to_write_work())?;
    if job.places.is_overlay() && prepared.copied_up > 0 {
        set.record.copied = Some(format!(
            "{} file(s) of the workspace were copied, because they are hard links, or have another owner or group than yours",
            prepared.copied_up
        ));
        write_value(&set.folder.join(RECORD), &set.record, false).map_err(cannot_prepare)?;
    }
    write_value(&set.folder.join(INVENTORY), &prepared.inventory, false).map_err(cannot_prepare)
}

fn make_tops(record: &SetRecord) -> io::Result<()> {
    let places = &record.places;
    if let Some(outside) = &record.outside {
        // This fails if another user has taken the name.
        DirBuilder::new().mode(0o700).create(outside)?;
        File::create_new(Path::new(outside).join(INTACT))?;
    }
    let folders = places.folders.iter();
    for top in folders.filter_map(|folder| places.work_path(folder.as_ref())) {
        make_folders(&top)?;
        let Some(outside) = &record.outside else {
            continue;
        };
        for above in top.ancestors().skip(1).take_while(|it| it != outside) {
            fs::set_permissions(above, Permissions::from_mode(0o711))?;
        }
    }
    let Some(outside) = &record.outside else {
        return Ok(());
    };
    // Only the workspace's owner needs to pass. That user may not be in the workspace's group.
    let owner = fs::metadata(places.workspace())?;
    let mode = if owner.gid() == 0 { 0o711 } else { 0o710 };
    chown(outside, None, Some(owner.gid()))?;
    fs::set_permissions(outside, Permissions::from_mode(mode))
}

/// After an apply, the host has files that an overlay which was mounted earlier knew only from its upper layer. It
/// makes no whiteout when one of those is removed, so the next mount would show the host's file again.
fn hide_removed(places: &WorkPlaces, inventory: &Inventory) -> io::Result<()> {
    let work = Side::work(places)?;
    for (path, known) in inventory {
        if known.host.is_some()
            && known.work.is_some()
            && work.stamp(path.as_ref())?.is_none()
            // Otherwise its folder is gone too, and has been hidden.
            && let Ok((folder, name)) = work.entry(path.as_ref())
        {
            marks::make_whiteout_in_layer(folder, name)?;
        }
    }
    Ok(())
}
