//! Starts a process with given namespaces and a given main function. The launcher reads back what it was given.
//!
//! A process with threads cannot safely fork, and its memory holds other tenants' data. Such a process
//! executes a fresh copy of its own binary, the helper, which forks a sibling and exits.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::fs::FileType;
use rustix::process::Pid;
use shutfast_sys::process::{Child, DetachedMain, fork_detached};
use shutfast_sys::signals;

/// The first argument with which the binary must call [`launcher_main`].
pub const LAUNCHER_COMMAND: &str = "__launcher";

/// What a new process is given, and what it runs.
#[derive(Clone, Copy)]
pub struct EntryPoint {
    /// The helper finds the entry point again by this name.
    pub name: &'static str,
    /// The `CLONE_NEW*` flags.
    pub namespaces: i32,
    pub main: DetachedMain,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SpawnMode {
    /// Fork this process, which must have one thread.
    Fork,
    /// Execute the helper.
    Exec,
}

/// A process to start.
#[derive(Clone, Copy)]
pub struct SpawnRequest {
    mode: SpawnMode,
    entry: EntryPoint,
}

/// A process that has started.
pub struct Spawned {
    pub process: Child,
    pub channel: UnixStream,
    /// The network namespace that a resident launcher started it in.
    pub network: Option<OwnedFd>,
}

impl SpawnRequest {
    pub fn new(mode: SpawnMode, entry: EntryPoint) -> Self {
        Self { mode, entry }
    }

    /// Starts the process in the caller's cgroup. Returns it with the channel to it.
    pub fn spawn(self) -> io::Result<(Child, UnixStream)> {
        let spawned = self.spawn_into(None)?;
        Ok((spawned.process, spawned.channel))
    }

    /// Starts the process, in the cgroup v2 folder `cgroup` if one is given.
    pub fn spawn_into(self, cgroup: Option<BorrowedFd>) -> io::Result<Spawned> {
        // If SIGCHLD were ignored, the child's id could be reused before the child is killed.
        signals::restore_default(libc::SIGCHLD);
        let (channel, child_end) = UnixStream::pair()?;
        let pid = if self.mode == SpawnMode::Fork {
            fork_detached(self.entry.namespaces, cgroup, child_end, self.entry.main)?
        } else {
            self.run_helper(cgroup, child_end)?
        };
        Ok(Spawned {
            process: Child::own(pid),
            channel,
            network: None,
        })
    }

    /// The helper's standard input is the channel, and its standard error is the cgroup. It prints the new
    /// process's id, or a negated errno.
    fn run_helper(self, cgroup: Option<BorrowedFd>, channel: UnixStream) -> io::Result<Pid> {
        let cgroup = match cgroup {
            Some(folder) => Stdio::from(folder.try_clone_to_owned()?),
            None => Stdio::null(),
        };
        let mut helper = Command::new("/proc/self/exe");
        helper.arg0("shutfast").env_clear();
        helper.args([LAUNCHER_COMMAND, self.entry.name]);
        helper.stdin(OwnedFd::from(channel)).stderr(cgroup);
        let no_answer = || io::Error::other("the launcher gave no answer");
        let answer = helper.output()?.stdout;
        match i32::from_ne_bytes(answer.try_into().map_err(|_| no_answer())?) {
            errno @ ..0 => Err(io::Error::from_raw_os_error(-errno)),
            pid => Pid::from_raw(pid).ok_or_else(no_answer),
        }
    }
}

/// The helper's main function. It forks the entry point that its arguments name, as a child of its own parent.
pub fn launcher_main(entry_points: &[EntryPoint]) -> io::Result<()> {
    let name = std::env::args_os().nth(2).unwrap_or_default();
    let entry = entry_points.iter().find(|entry| name == entry.name);
    let entry = entry.ok_or(io::ErrorKind::InvalidInput)?;

    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stderr = rustix::stdio::stderr();
    let is_folder = FileType::from_raw_mode(rustix::fs::fstat(stderr)?.st_mode).is_dir();
    let cgroup = is_folder.then_some(stderr);
    rustix::thread::set_name(c"shutfast-guest")?;
    let flags = entry.namespaces | libc::CLONE_PARENT;
    let answer = match fork_detached(flags, cgroup, channel, entry.main) {
        Ok(pid) => pid.as_raw_pid(),
        Err(error) => -error.raw_os_error().unwrap_or(libc::EIO),
    };
    io::stdout().write_all(&answer.to_ne_bytes())?;
    io::stdout().flush()
}
