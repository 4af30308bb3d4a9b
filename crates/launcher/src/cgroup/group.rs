//! One sandbox's cgroup: a folder in each hierarchy that holds one of its limits.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use shutfast_api::Error;
use shutfast_policy::Policy;
use shutfast_sys::procfs;

use super::controller::{CgroupVersion, Controller, PREFIX};
use super::home::HostCgroups;
use crate::error::{SetupContext, confirm};

const CPU_PERIOD_US: u64 = 100_000;

pub struct Cgroup {
    name: String,
    parts: Vec<Part>,
    /// The kernel does not account swap to cgroups.
    swap_uncounted: bool,
}

struct Part {
    folder: PathBuf,
    version: CgroupVersion,
    controllers: Vec<Controller>,
}

impl Cgroup {
    pub fn with_unique_name() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let name = format!(
            "{PREFIX}{}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        Self {
            name,
            parts: Vec::new(),
            swap_uncounted: false,
        }
    }

    /// Makes the folders of one cgroup version, sets the policy's limits and reads each back.
    /// `own_tasks` are those of shutfast that will be in them.
    pub fn create(
        &mut self,
        cgroups: &HostCgroups,
        version: CgroupVersion,
        policy: &Policy,
        own_tasks: u64,
    ) -> Result<(), Error> {
        for home in cgroups.homes.iter().filter(|home| home.version == version) {
            let controllers: Vec<_> = home
                .controllers
                .iter()
                .copied()
                .filter(|c| policy.requires(c.guarantee()))
                .collect();
            if controllers.is_empty() {
                continue;
            }
            let folder = home.folder.join(&self.name);
            let create = || rustix::fs::mkdir(&folder, Mode::from(0o755));
            match create() {
                // Left by a killed launcher that had our process id.
                Err(Errno::EXIST) => rustix::fs::rmdir(&folder).and_then(|()| create()),
                result => result,
            }
            .context(format_args!("make the cgroup {}", folder.display()))?;
            let part = Part {
                folder,
                version,
                controllers,
            };
            let limited = part.limit(policy, own_tasks);
            self.parts.push(part);
            self.swap_uncounted |= !limited?;
        }
        Ok(())
    }

    pub fn caveats(&self) -> Vec<String> {
        let applies = self.swap_uncounted && rustix::system::sysinfo().totalswap > 0;
        Vec::from_iter(
            applies.then(|| {
                "this kernel does not count swapped-out pages toward the memory limit".into()
            }),
        )
    }

    /// The v2 folder, for a process to be born in.
    pub(crate) fn open_v2_folder(&self) -> io::Result<Option<OwnedFd>> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let part = self
            .parts
            .iter()
            .find(|part| part.version == CgroupVersion::V2);
        Ok(part
            .map(|part| rustix::fs::open(&part.folder, flags, Mode::empty()))
            .transpose()?)
    }

    /// Opens the files through which a process can [`join`] the folders of one version.
    pub fn open_join_files(&self, version: CgroupVersion) -> io::Result<Vec<OwnedFd>> {
        let name = match version {
            // Unlike `cgroup.procs`, this takes no global lock.
            CgroupVersion::V1 => "tasks",
            CgroupVersion::V2 => "cgroup.procs",
        };
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        let mut files = Vec::new();
        for part in self.parts.iter().filter(|part| part.version == version) {
            files.push(rustix::fs::open(
                part.folder.join(name),
                flags,
                Mode::empty(),
            )?);
        }
        Ok(files)
    }

    /// The folder that holds a controller's limit and counters, if there is one.
    pub fn folder_of(&self, controller: Controller) -> Option<(&Path, CgroupVersion)> {
        let part = self
            .parts
            .iter()
            .find(|part| part.controllers.contains(&controller))?;
        Some((&part.folder, part.version))
    }

    /// `membership` is the `cgroup` file of a process in /proc.
    pub fn verify_member(&self, membership: BorrowedFd) -> Result<(), Error> {
        if self.parts.is_empty() {
            return Ok(());
        }
        let membership = procfs::reread(membership).context("read the sandbox's cgroups")?;
        let joined = membership
            .lines()
            .filter(|line| line.rsplit('/').next() == Some(&self.name))
            .count();
        confirm(joined == self.parts.len(), "the sandbox is in its cgroup")
    }
}

/// Moves the calling thread into the cgroups whose join files these are.
pub fn join(files: &[OwnedFd]) -> Result<(), Error> {
    for file in files {
        rustix::io::write(file, b"0").context("join the cgroup")?;
    }
    Ok(())
}

impl Part {
    /// Returns false if memory is limited but swap could not be.
    fn limit(&self, policy: &Policy, own_tasks: u64) -> Result<bool, Error> {
        let limits = &policy.limits;
        let (memory, mut swap_counted) = (limits.memory.0, true);
        let quota = limits
            .cpus
            .map_or(0, |cpus| u64::from(cpus.0) * CPU_PERIOD_US / 1000);
        for controller in &self.controllers {
            match (controller, self.version) {
                (Controller::Memory, version) => {
                    let (limit, swap, swap_limit) = match version {
                        CgroupVersion::V1 => (
                            "memory.limit_in_bytes",
                            "memory.memsw.limit_in_bytes",
                            memory,
                        ),
                        CgroupVersion::V2 => ("memory.max", "memory.swap.max", 0),
                    };
                    self.set(limit, memory)?;
                    swap_counted = self.folder.join(swap).exists();
                    if swap_counted {
                        self.set(swap, swap_limit)?;
                    } else if version == CgroupVersion::V1 {
                        self.set("memory.swappiness", 0)?;
                    }
                }
                (Controller::Pids, _) => {
                    self.set("pids.max", u64::from(limits.pids.0) + own_tasks)?
                }
                // A new cgroup has the default period.
                (Controller::Cpu, CgroupVersion::V1) => self.set("cpu.cfs_quota_us", quota)?,
                (Controller::Cpu, CgroupVersion::V2) => self.set("cpu.max", quota)?,
            }
        }
        Ok(swap_counted)
    }

    fn set(&self, file: &str, most: u64) -> Result<(), Error> {
        let write_and_read = || {
            let control = rustix::fs::open(
                self.folder.join(file),
                OFlags::RDWR | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            rustix::io::write(&control, most.to_string().as_bytes())?;
            procfs::reread(control.as_fd())
        };
        let held = write_and_read().context(format_args!("set the cgroup's {file} to {most}"))?;
        let held = held.split_whitespace().next().map(str::parse::<u64>);
        confirm(
            matches!(held, Some(Ok(held)) if held <= most),
            format_args!("the cgroup's {file} is set"),
        )
    }
}

impl Drop for Part {
    /// What cannot be removed now is swept by a later run.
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
