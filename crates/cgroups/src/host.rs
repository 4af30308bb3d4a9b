//! Finds out where, if anywhere, this process may make cgroups.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;
use rustix::process::Pid;
use shutfast_policy::Policy;
use shutfast_sys::mounts::{self, MountEntry};
use shutfast_sys::procfs;

use crate::controller::{CgroupVersion, Controller, PREFIX};
use crate::server::ServerCgroup;
use crate::{delegation, scope};

/// Under v2 a cgroup has either processes or children with limits, so shutfast moves into this child.
const OWN_LEAF: &str = "shutfast-host";
/// Ten times that of a tenant or a sandbox, so that the threads which keep their limits are not starved by them.
const OWN_CPU_WEIGHT: &str = "1000";
/// A sweep lists every sandbox's cgroup, so a server does not make one at each launch.
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// This process's own cgroup in one hierarchy.
#[derive(Debug)]
pub struct ParentCgroup {
    pub folder: PathBuf,
    pub version: CgroupVersion,
    pub controllers: Vec<Controller>,
    /// This process has moved into [`OWN_LEAF`], and must move back.
    moved_to_leaf: bool,
}

/// The cgroups that sandboxes can be made beneath. Dropping it undoes what finding them changed.
#[derive(Debug)]
pub struct HostCgroups {
    parents: Vec<ParentCgroup>,
    last_sweep: Mutex<Option<Instant>>,
    _server: Option<ServerCgroup>,
}

impl HostCgroups {
    /// Under cgroup v2 this may move the process into a child of its own cgroup.
    pub fn find() -> io::Result<Self> {
        let membership = match procfs::read_at(CWD, "/proc/self/cgroup") {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            text => text?,
        };
        let mounts = mounts::open().and_then(mounts::table)?;
        let has_v1_memory = membership.contains(":memory:");
        let mut parents = Vec::new();
        // Each line is `id:controllers:path`. The v2 hierarchy has no controllers on its line.
        for line in membership.lines() {
            let mut fields = line.splitn(3, ':').skip(1);
            let (Some(names), Some(path)) = (fields.next(), fields.next()) else {
                continue;
            };
            let parent = if !names.is_empty() {
                ParentCgroup::v1(&mounts, names, path)
            } else if has_v1_memory {
                None
            } else {
                ParentCgroup::v2(&mounts, path)?
            };
            if let Some(parent) = parent {
                parents.push(parent);
            }
        }
        Ok(Self {
            parents,
            last_sweep: Mutex::new(None),
            _server: None,
        })
    }

    /// As [`Self::find`], but the process gets more weight than a tenant, and an ordinary user who has no cgroup
    /// asks systemd for one.
    pub fn find_for_shared_server() -> io::Result<Self> {
        let mut found = Self::find()?;
        if let Some(parent) = found.parent_with(Controller::Cpu)
            && parent.version == CgroupVersion::V1
        {
            found._server = Some(ServerCgroup::enter(&parent.folder)?);
        }
        if !found.parents.is_empty() {
            return Ok(found);
        }
        match scope::enter_delegated_scope() {
            Ok(false) => return Ok(found),
            Ok(true) => tracing::info!("the server has moved to a delegated scope of systemd's"),
            Err(error) => tracing::warn!("systemd gave the server no delegated scope: {error}"),
        }
        Self::find()
    }

    /// One for each hierarchy.
    pub fn parents(&self) -> &[ParentCgroup] {
        &self.parents
    }

    /// The version of the hierarchy in which this controller can be used, if there is one.
    pub fn offers(&self, controller: Controller) -> Option<CgroupVersion> {
        self.parent_with(controller).map(|parent| parent.version)
    }

    pub(crate) fn parent_with(&self, controller: Controller) -> Option<&ParentCgroup> {
        let mut parents = self.parents.iter();
        parents.find(|parent| parent.controllers.contains(&controller))
    }

    /// Whether the policy requires this controller's limit, and something other than a cgroup must hold it.
    pub fn lacks(&self, policy: &Policy, controller: Controller) -> bool {
        policy.requires(controller.guarantee()) && self.offers(controller).is_none()
    }

    /// Removes the empty cgroups of launchers that were killed before they could. No guarantee rests on this,
    /// and a later launch tries again, so errors are passed over.
    pub fn remove_abandoned(&self) {
        let Ok(mut last_sweep) = self.last_sweep.try_lock() else {
            return;
        };
        if last_sweep.is_some_and(|last| last.elapsed() < SWEEP_INTERVAL) {
            return;
        }
        *last_sweep = Some(Instant::now());
        for parent in &self.parents {
            remove_abandoned_in(&parent.folder);
        }
    }
}

pub(crate) fn remove_abandoned_in(folder: &Path) {
    let Ok(entries) = fs::read_dir(folder) else {
        return;
    };
    for entry in entries {
        if let Ok(entry) = entry
            && let Some(pid) = launcher_of(&entry.file_name())
            && rustix::process::test_kill_process(pid) == Err(Errno::SRCH)
        {
            // A tenant's cgroup has its sandboxes' beneath it.
            remove_abandoned_in(&entry.path());
            // This fails while the cgroup still has a process.
            let _ = fs::remove_dir(entry.path());
        }
    }
}

/// Turns the controllers on (`+`) or off (`-`) for the children of a v2 cgroup.
pub(crate) fn set_subtree_control(
    folder: &Path,
    controllers: &[Controller],
    sign: char,
) -> io::Result<()> {
    let changes: String = controllers
        .iter()
        .map(|each| format!("{sign}{} ", each.name()))
        .collect();
    procfs::write_at(CWD, folder.join("cgroup.subtree_control"), &changes)
}

/// The process that made the cgroup of this name, or `None` if the name is not one of ours.
fn launcher_of(name: &OsStr) -> Option<Pid> {
    let (pid, _count) = name.to_str()?.strip_prefix(PREFIX)?.split_once('-')?;
    Pid::from_raw(pid.parse::<i32>().ok()?.max(0))
}

fn controllers_in(names: &str) -> Vec<Controller> {
    let has = |controller: &Controller| {
        names
            .split_whitespace()
            .any(|name| name == controller.name())
    };
    Controller::ALL.into_iter().filter(has).collect()
}

pub(crate) fn writable_folder<'a>(
    mounts: impl Iterator<Item = &'a MountEntry>,
    cgroup: &str,
) -> Option<PathBuf> {
    // A cgroup outside our cgroup namespace is written with `..`, and is not ours.
    let cgroup = Path::new(cgroup);
    if cgroup.starts_with("/..") {
        return None;
    }
    // A mount that shows another part of the hierarchy is passed over.
    mounts
        .filter_map(|mount| Some(mount.path.join(cgroup.strip_prefix(&mount.root).ok()?)))
        .find(|folder| {
            rustix::fs::accessat(CWD, folder, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
        })
}

impl ParentCgroup {
    fn v1(mounts: &[MountEntry], names: &str, cgroup: &str) -> Option<Self> {
        let controllers = controllers_in(&names.replace(',', " "));
        let name = controllers.first()?.name();
        let is_hierarchy = |mount: &&MountEntry| mount.kind == "cgroup" && mount.kind_has(name);
        Some(Self {
            folder: writable_folder(mounts.iter().filter(is_hierarchy), cgroup)?,
            version: CgroupVersion::V1,
            controllers,
            moved_to_leaf: false,
        })
    }

    fn v2(mounts: &[MountEntry], cgroup: &str) -> io::Result<Option<Self>> {
        let unified = mounts.iter().filter(|mount| mount.kind == "cgroup2");
        let Some(folder) = writable_folder(unified, cgroup) else {
            return Ok(None);
        };
        let name = folder.display().to_string();
        Self::prepare_v2(folder, Path::new(cgroup))
            .map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))
    }

    /// A v2 cgroup is usable if it is delegated, and its children already get the memory controller or we are alone in it.
    fn prepare_v2(folder: PathBuf, cgroup: &Path) -> io::Result<Option<Self>> {
        let read = |name| procfs::read_at(CWD, folder.join(name));
        let mut controllers = controllers_in(&read("cgroup.subtree_control")?);
        let moved_to_leaf = !controllers.contains(&Controller::Memory);
        if moved_to_leaf {
            controllers = controllers_in(&read("cgroup.controllers")?);
            // Only the machine's root cgroup has no type, and its settings are not ours to change.
            if !controllers.contains(&Controller::Memory)
                || !folder.join("cgroup.type").exists()
                || read("cgroup.procs")?.trim() != std::process::id().to_string()
            {
                return Ok(None);
            }
        }
        if !delegation::is_delegated(&folder, cgroup) {
            return Ok(None);
        }
        let parent = Self {
            folder,
            version: CgroupVersion::V2,
            controllers,
            moved_to_leaf,
        };
        if moved_to_leaf {
            fs::create_dir_all(parent.folder.join(OWN_LEAF))?;
            procfs::write_at(CWD, parent.folder.join(OWN_LEAF).join("cgroup.procs"), "0")?;
            set_subtree_control(&parent.folder, &parent.controllers, '+')?;
            if parent.controllers.contains(&Controller::Cpu) {
                let weight = parent.folder.join(OWN_LEAF).join("cpu.weight");
                procfs::write_at(CWD, weight, OWN_CPU_WEIGHT)?;
            }
        }
        Ok(Some(parent))
    }

    fn leave_leaf(&self) -> io::Result<()> {
        set_subtree_control(&self.folder, &self.controllers, '-')?;
        procfs::write_at(CWD, self.folder.join("cgroup.procs"), "0")?;
        fs::remove_dir(self.folder.join(OWN_LEAF))
    }
}

impl Drop for ParentCgroup {
    fn drop(&mut self) {
        if self.moved_to_leaf
            && let Err(error) = self.leave_leaf()
        {
            eprintln!(
                "shutfast: could not restore the cgroup {}: {error}",
                self.folder.display()
            );
        }
    }
}
