//! A frozen cgroup v2, which holds a paused sandbox's processes.
//!
//! The v1 freezer is never used: what it holds cannot be killed, and so would outlive a server that crashed. A
//! host with v1 controllers mostly has the v2 hierarchy too, and freezing needs no controller.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, io};

use rustix::fs::CWD;
use shutfast_sys::{mounts, procfs};

use crate::controller::PREFIX;
use crate::host::{remove_abandoned_in, writable_folder};

/// Dropping it moves its processes back, which thaws them.
pub struct Freezer {
    name: String,
    folder: PathBuf,
}

impl Freezer {
    /// Makes it beneath the cgroup of `process`, whose limits thus go on applying. `None` if that is not writable.
    pub fn beneath_cgroup_of(process: i32) -> io::Result<Option<Self>> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let mounts = mounts::open().and_then(mounts::table)?;
        let unified = mounts.iter().filter(|mount| mount.kind == "cgroup2");
        let parent = v2_cgroup_of(process)?.and_then(|own| writable_folder(unified, &own));
        let Some(parent) = parent else {
            return Ok(None);
        };
        remove_abandoned_in(&parent);
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("{PREFIX}{}-paused-{count}", std::process::id());
        let folder = parent.join(&name);
        fs::create_dir_all(&folder)?;
        let freezer = Self { name, folder };
        let control = freezer.folder.join("cgroup.freeze");
        procfs::write_at(CWD, &control, "1")?;
        if procfs::read_at(CWD, &control)?.trim() != "1" {
            return Err(io::Error::other("the kernel did not freeze a cgroup"));
        }
        Ok(Some(freezer))
    }

    /// Moves in the whole process that has this thread.
    pub fn add(&self, thread: i32) -> io::Result<()> {
        procfs::write_at(CWD, self.folder.join("cgroup.procs"), &thread.to_string())
    }

    pub fn has(&self, thread: i32) -> io::Result<bool> {
        let cgroup = v2_cgroup_of(thread)?;
        Ok(cgroup.is_some_and(|path| path.rsplit('/').next() == Some(&self.name)))
    }

    fn move_all_back(&self) -> io::Result<()> {
        let parent = self.folder.with_file_name("cgroup.procs");
        for process in procfs::read_at(CWD, self.folder.join("cgroup.procs"))?.lines() {
            procfs::gone_is_empty(procfs::write_at(CWD, &parent, process))?;
        }
        Ok(())
    }

    fn empty_and_remove(&self) -> io::Result<()> {
        // They leave while it is frozen, since a thawed process could fork and exit faster than it is moved.
        let moved = self.move_all_back();
        procfs::write_at(CWD, self.folder.join("cgroup.freeze"), "0")?;
        moved?;
        // A fork that was under way can still add a process, and one that is ending stays for a moment.
        for attempt in 0..14 {
            self.move_all_back()?;
            match fs::remove_dir(&self.folder) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    std::thread::sleep(Duration::from_micros(50 << attempt));
                }
                removed => return removed,
            }
        }
        Err(io::ErrorKind::ResourceBusy.into())
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        if let Err(error) = self.empty_and_remove() {
            let folder = self.folder.display();
            tracing::error!("could not remove the cgroup {folder}: {error}");
        }
    }
}

fn v2_cgroup_of(task: i32) -> io::Result<Option<String>> {
    let membership = procfs::read_at(CWD, format!("/proc/{task}/cgroup"))?;
    let path = membership.lines().find_map(|line| line.strip_prefix("0::"));
    Ok(path.map(String::from))
}
