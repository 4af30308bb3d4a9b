//! Starts a sandbox's first process. A process with threads cannot safely fork, and its memory holds
//! other tenants' data, so it has a fresh copy of its own binary do the forking.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use rustix::process::Pid;
use rustix::thread::LinkNameSpaceType;
use shutfast_protocol::wire;

use crate::identity::Identity;
use crate::process::{Child, Guest, GuestContext, leave_caller};
use crate::process_table::ProcessTable;
use crate::{enter, signals, sys, ward, warm};

/// The first argument with which the binary must call [`launcher_main`].
pub const LAUNCHER_COMMAND: &str = "__midwife";
const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS;

/// What the new process becomes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Namespaced,
    Warded,
    Unconfined,
    /// Namespaced, beneath a template's user namespace, which comes first on the channel.
    Nested,
    Template,
}

impl Kind {
    /// The midwife's second argument.
    fn word(self) -> &'static str {
        match self {
            Self::Namespaced => "namespaced",
            Self::Warded => "warded",
            Self::Unconfined => "unconfined",
            Self::Nested => "nested",
            Self::Template => "template",
        }
    }

    fn namespaces(self) -> i32 {
        match self {
            Self::Namespaced | Self::Nested => NAMESPACES,
            Self::Template => NAMESPACES & !libc::CLONE_NEWPID,
            Self::Warded | Self::Unconfined => 0,
        }
    }
}

#[derive(Clone, Copy)]
pub enum SpawnMode {
    /// For a process with one thread.
    Fork(Guest),
    Exec,
}

impl SpawnMode {
    /// Starts a guest with no confinement at all. It ends its workloads when the channel closes.
    pub fn unconfined(self) -> io::Result<(Child, UnixStream)> {
        self.start(Kind::Unconfined, None, None)
    }

    /// With `cgroup`, the process starts in that cgroup v2 folder. `Nested` needs `users`, and a midwife.
    pub(crate) fn start(
        self,
        kind: Kind,
        cgroup: Option<BorrowedFd>,
        users: Option<BorrowedFd>,
    ) -> io::Result<(Child, UnixStream)> {
        // Were it ignored, the child's id could be reused before it is killed.
        signals::restore_default(libc::SIGCHLD);
        let (channel, theirs) = UnixStream::pair()?;
        users
            .map(|users| wire::send(&channel, &(), &[users]))
            .transpose()?;
        let pid = match self {
            Self::Fork(guest) if users.is_none() => fork(kind, 0, cgroup, theirs, guest)?,
            _ => spawn_through_launcher(kind, cgroup, theirs)?,
        };
        Ok((Child::own(pid), channel))
    }
}

fn fork(
    kind: Kind,
    flags: i32,
    cgroup: Option<BorrowedFd>,
    channel: UnixStream,
    guest: Guest,
) -> io::Result<Pid> {
    match sys::fork(flags | kind.namespaces(), cgroup)? {
        Some(pid) => Ok(pid),
        None if kind.namespaces() == NAMESPACES => enter::run(channel, guest),
        None if kind == Kind::Template => warm::view::run(channel),
        None if kind == Kind::Warded => ward::run(channel, guest),
        None => {
            sys::exit(unconfined_context(&channel).map_or(1, |context| guest(channel, context)))
        }
    }
}

fn unconfined_context(channel: &UnixStream) -> io::Result<GuestContext> {
    leave_caller(channel)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    ProcessTable::on_host(None).map(GuestContext::new)
}

/// Its standard input is the channel and its standard error the cgroup. It prints an id, or minus an errno.
fn spawn_through_launcher(
    kind: Kind,
    cgroup: Option<BorrowedFd>,
    channel: UnixStream,
) -> io::Result<Pid> {
    let cgroup = cgroup
        .map(|folder| folder.try_clone_to_owned())
        .transpose()?;
    let mut command = Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut command, "shutfast");
    command.arg(LAUNCHER_COMMAND).arg(kind.word()).env_clear();
    let answer = command
        .stdin(OwnedFd::from(channel))
        .stderr(cgroup.map_or(Stdio::null(), Stdio::from))
        .output()?;
    match answer.stdout.try_into().map(i32::from_ne_bytes) {
        Ok(errno @ ..0) => Err(io::Error::from_raw_os_error(-errno)),
        pid => pid
            .map_or(None, Pid::from_raw)
            .ok_or_else(|| io::Error::other("the launcher gave no answer")),
    }
}

/// Only a process in the namespace above can map the new one's user, so that is done here.
fn fork_nested(cgroup: Option<BorrowedFd>, channel: UnixStream, guest: Guest) -> io::Result<Pid> {
    let ((), users) = wire::receive(&channel)?;
    let users = users.first().ok_or(rustix::io::Errno::BADF)?;
    rustix::thread::move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
    let pid = fork(Kind::Nested, libc::CLONE_PARENT, cgroup, channel, guest)?;
    let map =
        || Identity::choose(pid)?.map(File::open(format!("/proc/{}", pid.as_raw_pid()))?.as_fd());
    // Its parent must be told of it, to reap it. Unmapped, it cannot change user, and says so.
    drop(map());
    Ok(pid)
}

/// Forks a sibling for the process that started this one.
pub fn launcher_main(guest: Guest) -> io::Result<()> {
    let named = |kind: &Kind| {
        std::env::args_os()
            .nth(2)
            .is_some_and(|word| word == kind.word())
    };
    let kind = [Kind::Warded, Kind::Unconfined, Kind::Nested, Kind::Template]
        .into_iter()
        .find(named)
        .unwrap_or(Kind::Namespaced);
    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let cgroup = rustix::stdio::stderr();
    let is_folder =
        rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(cgroup)?.st_mode).is_dir();
    rustix::thread::set_name(c"shutfast-guest")?;
    let cgroup = is_folder.then_some(cgroup);
    let born = if kind == Kind::Nested {
        fork_nested(cgroup, channel, guest)
    } else {
        fork(kind, libc::CLONE_PARENT, cgroup, channel, guest)
    };
    let answer = match born {
        Ok(pid) => pid.as_raw_pid(),
        Err(error) => -error.raw_os_error().unwrap_or(libc::EIO),
    };
    io::stdout()
        .write_all(&answer.to_ne_bytes())
        .and_then(|()| io::stdout().flush())
}
