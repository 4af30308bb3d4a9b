//! Confines a job with a root that holds only its own paths, and with Landlock. It needs at least one of the two.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus,
};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::process::WaitOptions;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_setup::error::{SetupContext, confirm};
use shutfast_sys::{credentials, mounts, process, procfs};

/// Later ABIs add no right over what files hold.
const NEWEST_ABI: u32 = 3;
/// The new root is put together here, over a folder that is sure to exist and that no job is given.
const STAGE: &str = "/proc";
/// What it takes to copy files whatever their modes and owners.
const FILE_CAPABILITIES: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::LEASE)
    .union(CapabilitySet::CHOWN);

/// The files and folders that a job can reach. Each path is absolute, and has no symbolic link in it.
///
/// A file can be moved or linked only beneath one path.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobAccess {
    paths: Vec<JobPath>,
    needs_host_ids: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct JobPath {
    path: OsString,
    writable: bool,
}

impl JobAccess {
    pub fn read(self, path: impl AsRef<Path>) -> Self {
        self.with(path.as_ref(), false)
    }

    pub fn write(self, path: impl AsRef<Path>) -> Self {
        self.with(path.as_ref(), true)
    }

    /// For a job that names other users or groups, for which an ordinary user's namespace has no ids. Where the host
    /// has Landlock, that alone confines such a user's job.
    pub fn with_host_ids(mut self) -> Self {
        self.needs_host_ids = true;
        self
    }

    fn with(mut self, path: &Path, writable: bool) -> Self {
        self.paths.push(JobPath {
            path: path.into(),
            writable,
        });
        // A folder is mounted before what lies in it.
        self.paths.sort();
        self
    }

    pub(super) fn confine(&self) -> Result<(), Error> {
        let abi = shutfast_sys::landlock::abi_version().context("ask for Landlock's version")?;
        // The first ABI denies every move from one folder to another.
        let abi = abi.filter(|abi| *abi >= 2);
        let keeps_ids =
            self.needs_host_ids && abi.is_some() && !rustix::process::geteuid().is_root();
        let has_own_root =
            !keeps_ids && can_enter_namespaces().context("try to make namespaces")?;
        if has_own_root {
            enter_namespaces().context("make the namespaces")?;
            let device = self.enter_own_root().context("build the job's root")?;
            let top = rustix::fs::stat("/..").context("inspect the job's root")?;
            confirm(top.st_dev == device, "the host's root is out of reach")?;
        }
        drop_privileges().context("drop privileges")?;
        let Some(abi) = abi else {
            return confirm(has_own_root, "namespaces or Landlock confine the job");
        };
        self.apply_landlock(abi)
            .map_err(io::Error::other)
            .context("apply Landlock")?;
        let probe = fs::read_dir("/").err().map(|error| error.kind());
        let is_in_force = probe == Some(io::ErrorKind::PermissionDenied);
        confirm(is_in_force, "Landlock is in force")
    }

    /// Returns the device number of the new root.
    fn enter_own_root(&self) -> io::Result<u64> {
        let mut trees = Vec::new();
        for path in &self.paths {
            trees.push(path.open_mount()?);
        }
        rustix::mount::mount("job", STAGE, "tmpfs", MountFlags::empty(), None)?;
        rustix::process::chdir(STAGE)?;
        let device = rustix::fs::stat(".")?.st_dev;
        // Every place is made before any is covered, so none is made in a folder of the host's.
        for (path, tree) in self.paths.iter().zip(&trees) {
            let place = path.relative()?;
            if is_folder(tree)? {
                fs::create_dir_all(place)?;
            } else {
                fs::create_dir_all(place.parent().unwrap_or(place))?;
                fs::File::create(place)?;
            }
        }
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        rustix::process::chdir("/")?;
        mounts::restrict_mount(CWD, c"/", libc::MOUNT_ATTR_RDONLY, false, None)?;
        for (path, tree) in self.paths.iter().zip(&trees) {
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
            rustix::mount::move_mount(tree, "", CWD, &path.path, flags)?;
        }
        Ok(device)
    }

    fn apply_landlock(&self, abi: u32) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let abi = ABI::from(abi.min(NEWEST_ABI) as i32);
        let mut rules = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_all(abi))?
            .create()?;
        for path in &self.paths {
            let opened = path.open()?;
            let mut rights = AccessFs::ReadFile | AccessFs::ReadDir;
            if path.writable {
                rights |= AccessFs::from_write(abi);
            }
            if !is_folder(&opened)? {
                rights &= AccessFs::from_file(abi);
            }
            rules = rules.add_rule(PathBeneath::new(opened, rights))?;
        }
        if rules.restrict_self()?.ruleset != RulesetStatus::FullyEnforced {
            return Err("the kernel enforced only part of the rules".into());
        }
        Ok(())
    }
}

impl JobPath {
    fn open(&self) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let resolve = ResolveFlags::NO_SYMLINKS;
        let opened = rustix::fs::openat2(CWD, &self.path, flags, Mode::empty(), resolve)?;
        Ok(opened)
    }

    fn open_mount(&self) -> io::Result<OwnedFd> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_EMPTY_PATH;
        let tree = rustix::mount::open_tree(self.open()?, "", flags)?;
        let mut attributes = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
        if !self.writable {
            attributes |= libc::MOUNT_ATTR_RDONLY;
        }
        mounts::restrict_mount(tree.as_fd(), c"", attributes, true, None)?;
        Ok(tree)
    }

    fn relative(&self) -> io::Result<&Path> {
        let path = Path::new(&self.path);
        path.strip_prefix("/").map_err(io::Error::other)
    }
}

fn is_folder(opened: &OwnedFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(opened)?.st_mode).is_dir())
}

/// A child tries first, because some hosts give out a user namespace and then deny its use, and it cannot be left.
fn can_enter_namespaces() -> io::Result<bool> {
    let Some(child) = process::fork(0, None)? else {
        process::exit(i32::from(enter_namespaces().is_err()));
    };
    let ended = rustix::process::waitpid(Some(child), WaitOptions::empty())?;
    Ok(ended.is_some_and(|(_, status)| status.exit_status() == Some(0)))
}

/// Root takes no user namespace, in which it could not read the files of its sandboxes' users.
fn enter_namespaces() -> io::Result<()> {
    let uid = rustix::process::geteuid().as_raw();
    let gid = rustix::process::getegid().as_raw();
    if uid != 0 {
        process::unshare(libc::CLONE_NEWUSER)?;
        procfs::write_at(CWD, "/proc/self/setgroups", "deny")?;
        procfs::write_at(CWD, "/proc/self/uid_map", &format!("{uid} {uid} 1"))?;
        procfs::write_at(CWD, "/proc/self/gid_map", &format!("{gid} {gid} 1"))?;
    }
    process::unshare(libc::CLONE_NEWNS)?;
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    Ok(rustix::mount::mount_change("/", private)?)
}

fn drop_privileges() -> io::Result<()> {
    let kept = rustix::thread::capabilities(None)?.permitted & FILE_CAPABILITIES;
    credentials::drop_capabilities(kept)
}
