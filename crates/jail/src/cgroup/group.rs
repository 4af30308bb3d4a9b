//! One sandbox's cgroup: a folder in each hierarchy that holds one of its limits.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use shutfast_api::{Error, Guarantee};
use shutfast_policy::Policy;

use super::{Cgroups, Controller, PREFIX, Version};
use crate::step::{Step, confirm};
use crate::sys;

const CPU_PERIOD_US: u64 = 100_000;

pub(crate) struct Group {
    name: String,
    parts: Vec<Part>,
    /// The kernel does not account swap to cgroups.
    swap_uncounted: bool,
}

struct Part {
    folder: PathBuf,
    version: Version,
    controllers: Vec<Controller>,
}

impl Group {
    pub fn new() -> Self {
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
    pub fn make(
        &mut self,
        cgroups: &Cgroups,
        version: Version,
        policy: &Policy,
        own_tasks: u64,
    ) -> Result<(), Error> {
        for home in cgroups.homes.iter().filter(|home| home.version == version) {
            let controllers: Vec<_> = home
                .controllers
                .iter()
                .copied()
                .filter(|c| is_needed(*c, policy))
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
            .step(format_args!("make the cgroup {}", folder.display()))?;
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
    pub fn cgroup_fd(&self) -> io::Result<Option<OwnedFd>> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let part = self.parts.iter().find(|part| part.version == Version::V2);
        Ok(part
            .map(|part| rustix::fs::open(&part.folder, flags, Mode::empty()))
            .transpose()?)
    }

    /// The v1 files that a process joins by, writing 0. Unlike `cgroup.procs`, these take no global lock.
    pub fn doors(&self) -> io::Result<Vec<OwnedFd>> {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        let parts = self.parts.iter().filter(|part| part.version == Version::V1);
        parts
            .map(|part| {
                Ok(rustix::fs::open(
                    part.folder.join("tasks"),
                    flags,
                    Mode::empty(),
                )?)
            })
            .collect()
    }

    /// The same, for a process that was born elsewhere and so must also join under v2.
    pub fn doors_for_latecomer(&self) -> io::Result<Vec<OwnedFd>> {
        let mut doors = self.doors()?;
        for part in self.parts.iter().filter(|part| part.version == Version::V2) {
            let flags = OFlags::WRONLY | OFlags::CLOEXEC;
            doors.push(rustix::fs::open(
                part.folder.join("cgroup.procs"),
                flags,
                Mode::empty(),
            )?);
        }
        Ok(doors)
    }

    /// `membership` is the `cgroup` file of a process in /proc.
    pub fn confirm_holds(&self, membership: BorrowedFd) -> Result<(), Error> {
        if self.parts.is_empty() {
            return Ok(());
        }
        let membership = sys::reread(membership).step("read the sandbox's cgroups")?;
        let joined = membership
            .lines()
            .filter(|line| line.rsplit('/').next() == Some(&self.name))
            .count();
        confirm(joined == self.parts.len(), "the sandbox is in its cgroup")
    }

    fn part(&self, controller: Controller) -> Option<&Part> {
        self.parts
            .iter()
            .find(|part| part.controllers.contains(&controller))
    }

    /// How many processes the kernel has killed for want of memory.
    pub fn memory_kills(&self) -> io::Result<u64> {
        let Some(part) = self.part(Controller::Memory) else {
            return Ok(0);
        };
        let file = if part.version == Version::V1 {
            "memory.oom_control"
        } else {
            "memory.events"
        };
        part.counter(file, "oom_kill")
    }

    /// The memory that the cgroup is charged for and cannot give back. Only for v1.
    pub fn resident_bytes(&self) -> io::Result<u64> {
        let Some(part) = self.part(Controller::Memory) else {
            return Ok(0);
        };
        Ok(part.counter("memory.stat", "rss")? + part.counter("memory.stat", "shmem")?)
    }

    /// How many forks the kernel has refused.
    pub fn refused_forks(&self) -> io::Result<u64> {
        self.part(Controller::Pids)
            .map_or(Ok(0), |part| part.counter("pids.events", "max"))
    }
}

fn is_needed(controller: Controller, policy: &Policy) -> bool {
    policy.requires(match controller {
        Controller::Memory => Guarantee::Memory,
        Controller::Pids => Guarantee::Pids,
        Controller::Cpu => Guarantee::Cpu,
    })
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
                        Version::V1 => (
                            "memory.limit_in_bytes",
                            "memory.memsw.limit_in_bytes",
                            memory,
                        ),
                        Version::V2 => ("memory.max", "memory.swap.max", 0),
                    };
                    self.set(limit, memory)?;
                    swap_counted = self.folder.join(swap).exists();
                    if swap_counted {
                        self.set(swap, swap_limit)?;
                    } else if version == Version::V1 {
                        self.set("memory.swappiness", 0)?;
                    }
                }
                (Controller::Pids, _) => {
                    self.set("pids.max", u64::from(limits.pids.0) + own_tasks)?
                }
                // A new cgroup has the default period.
                (Controller::Cpu, Version::V1) => self.set("cpu.cfs_quota_us", quota)?,
                (Controller::Cpu, Version::V2) => self.set("cpu.max", quota)?,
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
            sys::reread(control.as_fd())
        };
        let held = write_and_read().step(format_args!("set the cgroup's {file} to {most}"))?;
        let held = held.split_whitespace().next().map(str::parse::<u64>);
        confirm(
            matches!(held, Some(Ok(held)) if held <= most),
            format_args!("the cgroup's {file} is set"),
        )
    }

    fn counter(&self, file: &str, key: &str) -> io::Result<u64> {
        let text = sys::read_at(CWD, self.folder.join(file))?;
        sys::number(&text, key).ok_or_else(|| io::Error::other(format!("{file} has no {key}")))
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
