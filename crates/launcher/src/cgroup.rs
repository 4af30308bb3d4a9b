//! One sandbox's cgroup: a folder in each hierarchy that holds one of its limits.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use shutfast_api::Error;
use shutfast_cgroups::PREFIX;
pub use shutfast_cgroups::{CgroupVersion, Controller, HostCgroups, TenantCgroup};
use shutfast_policy::Policy;
use shutfast_sys::procfs;

use shutfast_setup::error::{SetupContext, confirm};

const CPU_PERIOD_US: u64 = 100_000;

/// Dropping it removes its folders, which must by then be empty.
pub struct Cgroup {
    name: String,
    folders: Vec<CgroupFolder>,
    /// The parent of the folder that has the CPU controller. It is dropped after that folder.
    tenant: Option<Arc<TenantCgroup>>,
    /// The kernel does not account swap to cgroups.
    swap_uncounted: bool,
}

/// The cgroup's folder in one hierarchy.
struct CgroupFolder {
    folder: PathBuf,
    version: CgroupVersion,
    controllers: Vec<Controller>,
}

impl Cgroup {
    /// Chooses a name, and makes no folder yet.
    pub fn with_unique_name(tenant: Option<Arc<TenantCgroup>>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let name = format!(
            "{PREFIX}{}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        Self {
            name,
            folders: Vec::new(),
            tenant,
            swap_uncounted: false,
        }
    }

    /// Makes any missing folder of one cgroup version, sets the policy's limits and reads each back.
    /// `own_tasks` is how many of shutfast's own tasks will be in them.
    pub fn create(
        &mut self,
        cgroups: &HostCgroups,
        version: CgroupVersion,
        policy: &Policy,
        own_tasks: u64,
    ) -> Result<(), Error> {
        for parent in cgroups.parents() {
            let mut controllers = parent.controllers.clone();
            controllers.retain(|controller| policy.requires(controller.guarantee()));
            // A tenant's sandbox needs a folder here for its share of the CPUs, even with no limit.
            let has_cpu = parent.controllers.contains(&Controller::Cpu);
            let tenant = self.tenant.as_deref().filter(|_| has_cpu);
            if parent.version != version || controllers.is_empty() && tenant.is_none() {
                continue;
            }
            let above = tenant.map_or(&*parent.folder, TenantCgroup::folder);
            let folder = above.join(&self.name);
            let known = self.folders.iter().position(|each| each.folder == folder);
            if known.is_none() {
                let action = format!("make the cgroup {}", folder.display());
                make_folder(&folder).context(action)?;
                self.folders.push(CgroupFolder {
                    folder,
                    version,
                    controllers,
                });
            }
            let folder = &self.folders[known.unwrap_or(self.folders.len() - 1)];
            self.swap_uncounted |= !folder.set_limits(policy, own_tasks)?;
        }
        Ok(())
    }

    pub fn caveats(&self) -> Vec<String> {
        if !self.swap_uncounted || rustix::system::sysinfo().totalswap == 0 {
            return Vec::new();
        }
        vec!["this kernel does not count swapped-out pages toward the memory limit".into()]
    }

    /// Opens the v2 folder, if there is one, for a process to start in.
    pub(crate) fn open_v2_folder(&self) -> io::Result<Option<OwnedFd>> {
        let is_v2 = |each: &&CgroupFolder| each.version == CgroupVersion::V2;
        match self.folders.iter().find(is_v2) {
            Some(each) => procfs::open(&each.folder, OFlags::DIRECTORY).map(Some),
            None => Ok(None),
        }
    }

    /// Opens the files through which a process can [`join`] the folders of one version.
    pub fn open_join_files(&self, version: CgroupVersion) -> io::Result<Vec<OwnedFd>> {
        let name = match version {
            // Unlike `cgroup.procs`, this takes no global lock.
            CgroupVersion::V1 => "tasks",
            CgroupVersion::V2 => "cgroup.procs",
        };
        let folders = self.folders.iter().filter(|each| each.version == version);
        folders
            .map(|each| procfs::open(each.folder.join(name), OFlags::WRONLY))
            .collect()
    }

    /// The folder that holds a controller's limit and counters, if there is one.
    pub fn folder_of(&self, controller: Controller) -> Option<(&Path, CgroupVersion)> {
        let found = self
            .folders
            .iter()
            .find(|each| each.controllers.contains(&controller))?;
        Some((&found.folder, found.version))
    }

    /// Whether no task is in any of its folders.
    pub fn is_empty(&self) -> io::Result<bool> {
        for each in &self.folders {
            if !procfs::read_at(CWD, each.folder.join("cgroup.procs"))?.is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Checks that a process is in every folder. `membership` is its `cgroup` file in /proc.
    pub fn verify_member(&self, membership: BorrowedFd) -> Result<(), Error> {
        if self.folders.is_empty() {
            return Ok(());
        }
        let membership = procfs::reread(membership).context("read the sandbox's cgroups")?;
        let joined = membership
            .lines()
            .filter(|line| line.rsplit('/').next() == Some(&self.name))
            .count();
        confirm(joined == self.folders.len(), "the sandbox is in its cgroup")
    }
}

/// Moves the calling thread into the cgroups whose join files these are.
pub fn join(files: &[OwnedFd]) -> Result<(), Error> {
    for file in files {
        rustix::io::write(file, b"0").context("join the cgroup")?;
    }
    Ok(())
}

fn make_folder(folder: &Path) -> Result<(), Errno> {
    match rustix::fs::mkdir(folder, Mode::from(0o755)) {
        // A launcher that was killed, and had our process id, has left it.
        Err(Errno::EXIST) => {
            rustix::fs::rmdir(folder)?;
            rustix::fs::mkdir(folder, Mode::from(0o755))
        }
        result => result,
    }
}

impl CgroupFolder {
    /// Returns false if memory is limited but swap could not be.
    fn set_limits(&self, policy: &Policy, own_tasks: u64) -> Result<bool, Error> {
        let limits = &policy.limits;
        let max_tasks = u64::from(limits.pids.0) + own_tasks;
        let thousandths = limits.cpus.map_or(0, |cpus| u64::from(cpus.0));
        let quota = thousandths * CPU_PERIOD_US / 1000;
        let mut is_swap_counted = true;
        for controller in &self.controllers {
            match (controller, self.version) {
                (Controller::Memory, _) => is_swap_counted = self.limit_memory(limits.memory.0)?,
                (Controller::Pids, _) => self.set("pids.max", max_tasks)?,
                // A new cgroup has the default period.
                (Controller::Cpu, CgroupVersion::V1) => self.set("cpu.cfs_quota_us", quota)?,
                (Controller::Cpu, CgroupVersion::V2) => self.set("cpu.max", quota)?,
            }
        }
        Ok(is_swap_counted)
    }

    /// Returns whether swap could be limited too. The v1 file counts memory and swap together.
    fn limit_memory(&self, max: u64) -> Result<bool, Error> {
        let (memory_file, swap_file, max_swap) = match self.version {
            CgroupVersion::V1 => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", max),
            CgroupVersion::V2 => ("memory.max", "memory.swap.max", 0),
        };
        self.set(memory_file, max)?;
        let is_swap_counted = self.folder.join(swap_file).exists();
        if is_swap_counted {
            self.set(swap_file, max_swap)?;
        } else if self.version == CgroupVersion::V1 {
            self.set("memory.swappiness", 0)?;
        }
        Ok(is_swap_counted)
    }

    /// Writes a limit and reads it back. The kernel may round it down.
    fn set(&self, file: &str, max: u64) -> Result<(), Error> {
        let write_and_read = || {
            let control = procfs::open(self.folder.join(file), OFlags::RDWR)?;
            rustix::io::write(&control, max.to_string().as_bytes())?;
            procfs::reread(control.as_fd())
        };
        let text = write_and_read().context(format_args!("set the cgroup's {file} to {max}"))?;
        let held = text.split_whitespace().next().map(str::parse::<u64>);
        let is_set = matches!(held, Some(Ok(held)) if held <= max);
        confirm(is_set, format_args!("the cgroup's {file} is set"))
    }
}

impl Drop for CgroupFolder {
    /// A folder that cannot be removed now is left for [`HostCgroups::remove_abandoned`].
    fn drop(&mut self) {
        // A process that was reaped can stay in its cgroup for a moment more.
        for pause in (0..12).map(|attempt| Duration::from_micros(50 << attempt)) {
            if rustix::fs::rmdir(&self.folder) != Err(Errno::BUSY) {
                break;
            }
            std::thread::sleep(pause);
        }
    }
}
