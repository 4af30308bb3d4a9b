//! A cgroup v1 for a server's own threads, which answer every tenant and keep the limits, and so must not wait
//! their turn among busy tenants. Under v2 the leaf that shutfast moves into has that weight.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::CWD;
use shutfast_sys::procfs;

use crate::controller::PREFIX;

/// Ten times a tenant's.
const CPU_SHARES: &str = "10240";

/// Dropping it moves the process back.
#[derive(Debug)]
pub(crate) struct ServerCgroup {
    folder: PathBuf,
}

impl ServerCgroup {
    /// `parent` is this process's cgroup in the hierarchy that has the CPU controller.
    pub fn enter(parent: &Path) -> io::Result<Self> {
        let folder = parent.join(format!("{PREFIX}{}-server", std::process::id()));
        fs::create_dir_all(&folder)?;
        let cgroup = Self { folder };
        procfs::write_at(CWD, cgroup.folder.join("cpu.shares"), CPU_SHARES)?;
        procfs::write_at(CWD, cgroup.folder.join("cgroup.procs"), "0")?;
        Ok(cgroup)
    }
}

impl Drop for ServerCgroup {
    /// A folder that cannot be removed now is left for a later sweep.
    fn drop(&mut self) {
        let _ = procfs::write_at(CWD, self.folder.with_file_name("cgroup.procs"), "0");
        let _ = fs::remove_dir(&self.folder);
    }
}
