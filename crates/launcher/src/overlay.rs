//! Mounts layers of files as one folder. Init does this after the pivot and as the workload's user, so overlayfs
//! acts with that user's rights, and no path in a layer can lead to the host.

use std::ffi::{CString, OsString};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use crate::grants::{Grant, open_without_links};

/// Where an overlay is during set-up.
pub(crate) const MERGED: &str = "/run/shutfast/merged";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Overlay {
    /// The host path whose place it takes. Every grant at or beneath that path comes from the overlay.
    pub replaces: OsString,
    /// The host folders that hold the layers. Their targets are used only during set-up, and hold the paths below.
    pub folders: Vec<Grant>,
    /// The topmost is first.
    pub lower: Vec<OsString>,
    pub upper: OsString,
    pub work: OsString,
    /// Nothing is flushed to the disk, so the upper layer may not survive a crash of the host.
    pub volatile: bool,
}

impl Overlay {
    /// The grant with its source in the mounted overlay, if it comes from there.
    pub(crate) fn redirect(&self, grant: &Grant) -> Option<Grant> {
        let rest = Path::new(&grant.source).strip_prefix(&self.replaces).ok()?;
        Some(Grant {
            source: Path::new(MERGED).join(rest).into(),
            ..grant.clone()
        })
    }

    /// Mounts it at [`MERGED`]. It takes a detached mount of each of its folders, and leaves none attached.
    pub(crate) fn mount(&self, mounts: &mut impl Iterator<Item = OwnedFd>) -> io::Result<()> {
        // Kernels before 6.15 take only attached mounts as layers.
        for (folder, mount) in self.folders.iter().zip(mounts) {
            fs::create_dir(&folder.target)?;
            attach_mount(&mount, folder.target.as_ref())?;
        }
        let paths = [&self.upper, &self.work].into_iter().chain(&self.lower);
        let opened = paths.map(open_without_links);
        let opened = opened.collect::<io::Result<Vec<_>>>()?;
        let names: Vec<_> = opened.iter().map(|fd| fd.as_raw_fd().to_string()).collect();
        let (upper, work, lower) = (&names[0], &names[1], names[2..].join(":"));
        // With `xino` all its files have one device number, by which the meter knows them.
        let mut options =
            format!("userxattr,xino=on,upperdir={upper},workdir={work},lowerdir={lower}");
        if self.volatile {
            options += ",volatile";
        }
        // Named by descriptor, the layers fit in one page of options, and the table of mounts shows no host path.
        rustix::process::chdir("/proc/self/fd")?;
        fs::create_dir(MERGED)?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV;
        rustix::mount::mount(
            "shutfast",
            MERGED,
            "overlay",
            flags,
            &*CString::new(options)?,
        )?;
        rustix::process::chdir("/")?;
        for folder in &self.folders {
            detach_mount(folder.target.as_ref())?;
        }
        Ok(())
    }
}

pub(crate) fn attach_mount(mount: &OwnedFd, place: &Path) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    Ok(rustix::mount::move_mount(mount, "", CWD, place, flags)?)
}

/// Detaches a mount, and removes the folder that it was on.
pub(crate) fn detach_mount(place: &Path) -> io::Result<()> {
    rustix::mount::unmount(place, UnmountFlags::DETACH)?;
    fs::remove_dir(place)
}
