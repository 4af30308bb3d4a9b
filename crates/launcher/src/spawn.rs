//! Starts a process with given namespaces and a given main function.
//!
//! A process with threads cannot safely fork, and its memory holds other tenants' data. Such a process
//! executes a fresh copy of its own binary, the helper, which forks a sibling and exits.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::LinkNameSpaceType;
use shutfast_api::Error;
use shutfast_protocol::wire;
use shutfast_sys::process::{Child, DetachedMain, fork_detached};
use shutfast_sys::{procfs, signals};

use crate::cgroup::Cgroup;
use crate::error::SetupContext;
use crate::identity::Identity;

/// The first argument with which the binary must call [`launcher_main`].
pub const LAUNCHER_COMMAND: &str = "__launcher";
/// The helper's third argument when a user namespace to start beneath comes first on the channel.
const NESTED: &str = "nested";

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
pub struct SpawnRequest<'a> {
    pub mode: SpawnMode,
    pub entry: EntryPoint,
    /// The new user namespace is made beneath this one, and its ids are mapped before `spawn` returns.
    pub parent_user_namespace: Option<BorrowedFd<'a>>,
    /// The ids to map there, in place of the sandbox's own.
    pub owner: Option<(u32, u32)>,
}

impl SpawnRequest<'_> {
    pub fn new(mode: SpawnMode, entry: EntryPoint) -> Self {
        Self {
            mode,
            entry,
            parent_user_namespace: None,
            owner: None,
        }
    }

    /// Starts the process in the caller's cgroup. Returns it with the channel to it.
    pub fn spawn(self) -> io::Result<(Child, UnixStream)> {
        self.spawn_into(None)
    }

    /// Starts the process in the v2 folder of `cgroup`, if it has one. `on_error` words a failure to start.
    pub fn spawn_in_cgroup(
        self,
        cgroup: &Cgroup,
        on_error: fn(io::Error) -> Error,
    ) -> Result<(Child, UnixStream), Error> {
        let Some(folder) = cgroup.open_v2_folder().context("open the cgroup")? else {
            return self.spawn().map_err(on_error);
        };
        match self.spawn_into(Some(folder.as_fd())) {
            // Container engines hide clone3, so the process is moved once it has started.
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
                let (child, channel) = self.spawn().map_err(on_error)?;
                let pid = child.id().as_raw_pid().to_string();
                procfs::write_at(folder.as_fd(), "cgroup.procs", &pid)
                    .context("join the cgroup")?;
                Ok((child, channel))
            }
            spawned => spawned.map_err(on_error),
        }
    }

    fn spawn_into(self, cgroup: Option<BorrowedFd>) -> io::Result<(Child, UnixStream)> {
        // If SIGCHLD were ignored, the child's id could be reused before the child is killed.
        signals::restore_default(libc::SIGCHLD);
        let (channel, child_end) = UnixStream::pair()?;
        if let Some(namespace) = self.parent_user_namespace {
            wire::send(&channel, &self.owner, &[namespace])?;
        }
        let pid = if self.mode == SpawnMode::Fork && self.parent_user_namespace.is_none() {
            fork_detached(self.entry.namespaces, cgroup, child_end, self.entry.main)?
        } else {
            self.run_helper(cgroup, child_end)?
        };
        Ok((Child::own(pid), channel))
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
        if self.parent_user_namespace.is_some() {
            helper.arg(NESTED);
        }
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
    let mut arguments = std::env::args_os().skip(2);
    let name = arguments.next().unwrap_or_default();
    let entry = entry_points.iter().find(|entry| name == entry.name);
    let entry = entry.ok_or(io::ErrorKind::InvalidInput)?;
    let is_nested = arguments.next().is_some_and(|word| word == NESTED);

    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stderr = rustix::stdio::stderr();
    let is_folder = FileType::from_raw_mode(rustix::fs::fstat(stderr)?.st_mode).is_dir();
    let cgroup = is_folder.then_some(stderr);
    rustix::thread::set_name(c"shutfast-guest")?;
    let forked = if is_nested {
        fork_nested_sibling(entry, cgroup, channel)
    } else {
        fork_sibling(entry, cgroup, channel)
    };
    let answer = match forked {
        Ok(pid) => pid.as_raw_pid(),
        Err(error) => -error.raw_os_error().unwrap_or(libc::EIO),
    };
    io::stdout().write_all(&answer.to_ne_bytes())?;
    io::stdout().flush()
}

fn fork_sibling(
    entry: &EntryPoint,
    cgroup: Option<BorrowedFd>,
    channel: UnixStream,
) -> io::Result<Pid> {
    let flags = entry.namespaces | libc::CLONE_PARENT;
    fork_detached(flags, cgroup, channel, entry.main)
}

/// Only a process in the user namespace above can map the new one's ids, so the helper does that too.
fn fork_nested_sibling(
    entry: &EntryPoint,
    cgroup: Option<BorrowedFd>,
    channel: UnixStream,
) -> io::Result<Pid> {
    let (owner, files) = wire::receive(&channel)?;
    let parent = files.first().ok_or(Errno::BADF)?;
    rustix::thread::move_into_link_name_space(parent.as_fd(), Some(LinkNameSpaceType::User))?;
    let pid = fork_sibling(entry, cgroup, channel)?;
    let mapped = Identity::choose(pid).and_then(|identity| {
        let process = File::open(format!("/proc/{}", pid.as_raw_pid()))?;
        identity.or_owner(owner).map(process.as_fd())
    });
    // The parent must get the id even after a failure, to reap the process. The failure is not lost: with no
    // map, the process cannot change its user, and reports that.
    drop(mapped);
    Ok(pid)
}
