//! The host paths to give a container engine, and who its workload is.
//!
//! Engines cannot make idmapped mounts. So root makes them, shows them to the engine for as long as the
//! container takes to start, and the workload gets a uid of its own with nothing chowned.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, UnmountFlags};
use rustix::process::Pid;
use shutfast_api::Error;
use shutfast_launcher::ResolvedGrants;
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::identity::Identity;

use super::messages::Bind;

/// Not under /tmp, whose cleaners would descend into what a crash left mounted.
const STAGES: &str = "/run/shutfast-mounts";
/// Above every process id, from which other sandboxes' ids are made.
const FIRST_NUMBER: u32 = 1 << 24;
const NUMBERS: u32 = 7 << 24;

/// Dropping it takes the mounts from the host. A container that has started keeps its own.
pub struct Staged {
    pub uid: u32,
    pub gid: u32,
    pub binds: Vec<Bind>,
    pub caveats: Vec<String>,
    /// The folder that holds the mounts, and the lock that marks it as in use.
    stage: Option<(PathBuf, File)>,
}

impl Staged {
    /// `random` chooses the uid.
    pub fn new(grants: &ResolvedGrants, random: u32) -> Result<Self, Error> {
        let number =
            Pid::from_raw((FIRST_NUMBER + random % NUMBERS) as i32).expect("it is above zero");
        let identity = Identity::choose(number).context("choose the workload's user")?;
        let mut staged = Self {
            uid: identity.uid,
            gid: identity.gid,
            binds: Vec::new(),
            caveats: Vec::new(),
            stage: None,
        };
        let mut sources: Vec<PathBuf> = grants
            .grants
            .iter()
            .map(|grant| grant.source.clone().into())
            .collect();
        if identity.is_separate() && !sources.is_empty() {
            let mounts = identity.open_as_owner(&grants.grants, &mut staged.caveats)?;
            let (folder, _) = staged
                .stage
                .insert(make_stage(identity.uid).context(format_args!("make {STAGES}"))?);
            sources.clear();
            for (index, mount) in mounts.into_iter().enumerate() {
                let place = folder.join(index.to_string());
                sources.push(attach(&mount, place).context("stage a grant")?);
            }
        }
        for (grant, source) in grants.grants.iter().zip(sources) {
            let found =
                rustix::fs::lstat(&source).context(format_args!("inspect {}", grant.name()))?;
            staged.binds.push(Bind {
                source: source.into(),
                target: grant.target.clone(),
                writable: grant.writable,
                identity: (found.st_dev, found.st_ino),
            });
        }
        Ok(staged)
    }
}

fn make_stage(name: u32) -> io::Result<(PathBuf, File)> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(STAGES)?;
    // Held until the new stage has its own lock, so that no other launcher takes it for a stray.
    let all = File::open(STAGES)?;
    all.lock()?;
    for stray in fs::read_dir(STAGES)? {
        let stray = stray?.path();
        let is_unused = File::open(&stray).is_ok_and(|folder| folder.try_lock().is_ok());
        // Its owner may have removed it meanwhile, which is no failure.
        if is_unused
            && let Err(error) = clear(&stray)
            && stray.exists()
        {
            return Err(error);
        }
    }
    let folder = Path::new(STAGES).join(name.to_string());
    fs::create_dir(&folder)?;
    let lock = File::open(&folder)?;
    lock.lock()?;
    Ok((folder, lock))
}

fn attach(mount: &OwnedFd, place: PathBuf) -> io::Result<PathBuf> {
    if FileType::from_raw_mode(rustix::fs::fstat(mount)?.st_mode).is_dir() {
        fs::create_dir(&place)?;
    } else {
        File::create_new(&place)?;
    }
    rustix::mount::move_mount(
        mount,
        "",
        CWD,
        &place,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?;
    // Otherwise, removing this mount would also unmount what lies beneath the grant itself.
    rustix::mount::mount_change(
        &place,
        rustix::mount::MountPropagationFlags::PRIVATE | rustix::mount::MountPropagationFlags::REC,
    )?;
    Ok(place)
}

/// Unmounts and removes a stage. It never recurses, since what is mounted here is the operator's data.
fn clear(stage: &Path) -> io::Result<()> {
    for place in fs::read_dir(stage)? {
        let place = place?.path();
        match rustix::mount::unmount(&place, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            // It was made, but not yet mounted on.
            Err(Errno::INVAL) => {}
            unmounted => unmounted?,
        }
        if place.is_dir() {
            fs::remove_dir(&place)
        } else {
            fs::remove_file(&place)
        }?;
    }
    fs::remove_dir(stage)
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Some((folder, _lock)) = &self.stage
            && let Err(error) = clear(folder)
        {
            eprintln!("shutfast: could not clear {}: {error}", folder.display());
        }
    }
}
