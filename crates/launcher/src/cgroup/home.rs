//! Finds out where, if anywhere, this process may make cgroups.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;
use rustix::process::Pid;
use shutfast_api::Error;
use shutfast_policy::Policy;
use shutfast_sys::mounts::{self, MountEntry};
use shutfast_sys::procfs;

use super::controller::{CgroupVersion, Controller, PREFIX};
use super::delegation;
use crate::error::SetupContext;

/// Under v2 a cgroup has either processes or children with limits, so shutfast steps down into this.
const OWN_LEAF: &str = "shutfast-host";

#[derive(Debug)]
pub(super) struct Home {
    pub folder: PathBuf,
    pub version: CgroupVersion,
    pub controllers: Vec<Controller>,
    stepped_down: bool,
}

/// The cgroups that sandboxes can be made beneath. Dropping it undoes what finding them changed.
#[derive(Debug)]
pub struct HostCgroups {
    pub(super) homes: Vec<Home>,
}

impl HostCgroups {
    pub fn find() -> Result<Self, Error> {
        let membership = match procfs::read_at(CWD, "/proc/self/cgroup") {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            text => text.context("read /proc/self/cgroup")?,
        };
        let mounts = mounts::open()
            .and_then(mounts::table)
            .context("read the host's mounts")?;
        let mut homes = Vec::new();
        for line in membership.lines() {
            let mut fields = line.splitn(3, ':').skip(1);
            let (Some(names), Some(path)) = (fields.next(), fields.next()) else {
                continue;
            };
            let controllers = listed(&names.replace(',', " "));
            if let Some(first) = controllers.first() {
                let shows =
                    |mount: &&MountEntry| mount.kind == "cgroup" && mount.kind_has(first.name());
                let home = |folder| Home {
                    folder,
                    version: CgroupVersion::V1,
                    controllers: controllers.clone(),
                    stepped_down: false,
                };
                homes.extend(writable_folder(mounts.iter().filter(shows), path).map(home));
            } else if names.is_empty()
                && !membership.contains(":memory:")
                && let Some(folder) =
                    writable_folder(mounts.iter().filter(|m| m.kind == "cgroup2"), path)
            {
                let action = format!("prepare the cgroup {}", folder.display());
                homes.extend(Home::unified(folder, Path::new(path)).context(action)?);
            }
        }
        Ok(Self { homes })
    }

    pub fn offers(&self, controller: Controller) -> Option<CgroupVersion> {
        self.homes
            .iter()
            .find(|home| home.controllers.contains(&controller))
            .map(|home| home.version)
    }

    /// The policy sets a limit that something other than a cgroup must hold.
    pub fn lacks(&self, policy: &Policy, controller: Controller) -> bool {
        policy.requires(controller.guarantee()) && self.offers(controller).is_none()
    }

    /// Removes the empty cgroups of launchers that were killed before they could.
    pub fn remove_abandoned(&self) {
        let entries = self
            .homes
            .iter()
            .flat_map(|home| fs::read_dir(&home.folder))
            .flatten()
            .flatten();
        for entry in entries {
            let name = entry.file_name();
            let launcher = name
                .to_str()
                .and_then(|name| name.strip_prefix(PREFIX)?.split_once('-'));
            let launcher =
                launcher.and_then(|(pid, _)| Pid::from_raw(pid.parse::<i32>().ok()?.max(0)));
            if launcher
                .is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(Errno::SRCH))
            {
                // One that is still busy is tried again by the next run.
                drop(fs::remove_dir(entry.path()));
            }
        }
    }
}

fn listed(names: &str) -> Vec<Controller> {
    let has = |controller: &Controller| {
        names
            .split_whitespace()
            .any(|name| name == controller.name())
    };
    Controller::ALL.into_iter().filter(has).collect()
}

fn writable_folder<'a>(
    mounts: impl Iterator<Item = &'a MountEntry>,
    cgroup: &str,
) -> Option<PathBuf> {
    // A cgroup outside our cgroup namespace is written with `..`, and is not ours.
    let cgroup = Some(Path::new(cgroup)).filter(|path| !path.starts_with("/.."))?;
    mounts
        .filter_map(|mount| Some(mount.path.join(cgroup.strip_prefix(&mount.root).ok()?)))
        .find(|folder| {
            rustix::fs::accessat(CWD, folder, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
        })
}

impl Home {
    /// Usable if it is delegated, and its children already get the memory controller or we are alone in it.
    fn unified(folder: PathBuf, cgroup: &Path) -> io::Result<Option<Self>> {
        let read = |name| procfs::read_at(CWD, folder.join(name));
        let mut controllers = listed(&read("cgroup.subtree_control")?);
        let stepped_down = !controllers.contains(&Controller::Memory);
        if stepped_down {
            controllers = listed(&read("cgroup.controllers")?);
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
        let home = Self {
            folder,
            version: CgroupVersion::V2,
            controllers,
            stepped_down,
        };
        if stepped_down {
            fs::create_dir_all(home.folder.join(OWN_LEAF))?;
            procfs::write_at(CWD, home.folder.join(OWN_LEAF).join("cgroup.procs"), "0")?;
            home.hand_down('+')?;
        }
        Ok(Some(home))
    }

    fn hand_down(&self, sign: char) -> io::Result<()> {
        let changes: String = self
            .controllers
            .iter()
            .map(|each| format!("{sign}{} ", each.name()))
            .collect();
        procfs::write_at(CWD, self.folder.join("cgroup.subtree_control"), &changes)
    }

    fn step_back(&self) -> io::Result<()> {
        self.hand_down('-')?;
        procfs::write_at(CWD, self.folder.join("cgroup.procs"), "0")?;
        fs::remove_dir(self.folder.join(OWN_LEAF))
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if self.stepped_down
            && let Err(error) = self.step_back()
        {
            eprintln!(
                "shutfast: could not restore the cgroup {}: {error}",
                self.folder.display()
            );
        }
    }
}
