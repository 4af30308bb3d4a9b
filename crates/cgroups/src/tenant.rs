//! A cgroup for one tenant. Its sandboxes' cgroups are made beneath it, so the kernel shares the CPUs among
//! tenants first, and then among each one's sandboxes.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io};

use crate::controller::{CgroupVersion, Controller, PREFIX};
use crate::host::{HostCgroups, set_subtree_control};

/// It is in the hierarchy that has the CPU controller. Dropping it removes it, so it must outlive its sandboxes.
#[derive(Debug)]
pub struct TenantCgroup {
    folder: PathBuf,
    version: CgroupVersion,
    controllers: Vec<Controller>,
}

impl TenantCgroup {
    /// Chooses a name, and makes no folder yet. `None` if no cgroup can have the CPU controller.
    pub fn with_unique_name(cgroups: &HostCgroups) -> Option<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let parent = cgroups.parent_with(Controller::Cpu)?;
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("{PREFIX}{}-tenant-{count}", std::process::id());
        Some(Self {
            folder: parent.folder.join(name),
            version: parent.version,
            controllers: parent.controllers.clone(),
        })
    }

    /// Makes the folder, unless it is there. An empty one may have been removed as abandoned, by a shutfast in
    /// another PID namespace.
    pub fn ensure(&self) -> io::Result<()> {
        if self.folder.exists() {
            return Ok(());
        }
        fs::create_dir(&self.folder)?;
        if self.version == CgroupVersion::V2
            && let Err(error) = set_subtree_control(&self.folder, &self.controllers, '+')
        {
            fs::remove_dir(&self.folder)?;
            return Err(error);
        }
        Ok(())
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn version(&self) -> CgroupVersion {
        self.version
    }
}

impl Drop for TenantCgroup {
    /// A folder that cannot be removed now is left for [`HostCgroups::remove_abandoned`].
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.folder);
    }
}
