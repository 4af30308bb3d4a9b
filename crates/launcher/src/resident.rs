//! A launcher that stays, so that a server need not execute its binary for each sandbox.
//!
//! It has a user namespace and a PID namespace of its own, and makes each sandbox's beneath those. It is told
//! only which entry point to start and with which ids, so it never holds a plan or a request. What it starts is
//! a child of the server, and is verified as any other sandbox is.
//!
//! ```text
//! server ─┬─ pause       process 1 of the PID namespace, which ends with it
//!         ├─ launcher    forks on request
//!         └─ init ...    each in namespaces of its own
//! ```

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::process::{Pid, PidfdFlags};
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_protocol::wire;
use shutfast_sys::process::{self, Child, DetachedMain, fork_detached};
use shutfast_sys::{errno_of, is_ready, procfs, signals};

use crate::handshake::{FdName, NamedFds};
use crate::identity::{self, Identity};
use crate::network_reuse::NetworkReuse;
use shutfast_setup::error::{SetupContext, namespaces_denied};
use shutfast_setup::spawn::{EntryPoint, SpawnMode, SpawnRequest, Spawned};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The entry point of a resident launcher. `main` must call [`run_resident`].
pub const fn resident_entry_point(main: DetachedMain) -> EntryPoint {
    EntryPoint {
        name: "resident",
        namespaces: libc::CLONE_NEWUSER,
        main,
    }
}

/// The server's handle on a resident launcher. Drop it only after every process that it started.
pub struct Resident {
    launcher: Child,
    channel: UnixStream,
    /// This is held from an order until its answer.
    order_lock: Mutex<()>,
    /// The inodes of its user, PID, mount and IPC namespaces, which no sandbox may share.
    pub(crate) namespaces: [u64; 4],
    /// The device of its root, if that is not the host's.
    pub(crate) shared_root: Option<u64>,
    _pause: Option<PauseProcess>,
}

/// A process for a resident launcher to start.
#[derive(Clone, Copy)]
pub struct ResidentRequest<'a> {
    pub entry: EntryPoint,
    /// The ids to map in a new user namespace, in place of the sandbox's own.
    pub owner: Option<(u32, u32)>,
    /// Whether the process is to start in a network namespace that has only loopback.
    pub wants_network: bool,
    /// One that an earlier sandbox had. It is used only if it is found untouched.
    pub spare_network: Option<BorrowedFd<'a>>,
}

impl ResidentRequest<'_> {
    /// For a process that keeps the launcher's user namespace.
    pub fn plain(entry: EntryPoint) -> Self {
        Self {
            entry,
            owner: None,
            wants_network: false,
            spare_network: None,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct SpawnOrder {
    entry: String,
    owner: Option<(u32, u32)>,
    wants_network: bool,
}

/// A process's id on the host, or an errno.
type SpawnAnswer = Result<i32, i32>;

struct PauseProcess {
    process: Option<Child>,
    /// The process ends when this closes, even if the server was killed.
    lifeline: Option<OwnedFd>,
}

impl Resident {
    /// `entry` is the result of [`resident_entry_point`].
    pub fn start(entry: EntryPoint) -> Result<Self, Error> {
        let denied = |error| namespaces_denied("make the namespaces", error);
        let first = SpawnRequest::new(SpawnMode::Exec, entry).spawn();
        let (_first, channel) = first.map_err(denied)?;
        channel
            .set_read_timeout(Some(ANSWER_TIMEOUT))
            .context("hear from the launcher")?;
        let (process, lifeline) = receive_child(&channel).flatten().map_err(denied)?;
        let pause = PauseProcess {
            process: Some(process),
            lifeline,
        };
        let (launcher, _) = receive_child(&channel).flatten().map_err(denied)?;
        let path = format!("/proc/{}", launcher.id().as_raw_pid());
        let folder = procfs::open(path, OFlags::PATH).context("find the launcher in /proc")?;
        identity::map_unchanged(folder.as_fd()).map_err(mapping_denied)?;
        Self::new(launcher, channel, None, Some(pause)).context("inspect the launcher")
    }

    /// The handle on a launcher that another has started, and whose root has this device.
    pub(crate) fn with_root(spawned: Spawned, root: u64) -> io::Result<Self> {
        spawned.channel.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        Self::new(spawned.process, spawned.channel, Some(root), None)
    }

    fn new(
        launcher: Child,
        channel: UnixStream,
        shared_root: Option<u64>,
        pause: Option<PauseProcess>,
    ) -> io::Result<Self> {
        let mut namespaces = [0; 4];
        for (inode, name) in namespaces.iter_mut().zip(["user", "pid", "mnt", "ipc"]) {
            let path = format!("/proc/{}/ns/{name}", launcher.id().as_raw_pid());
            *inode = rustix::fs::stat(path)?.st_ino;
        }
        Ok(Self {
            launcher,
            channel,
            order_lock: Mutex::default(),
            namespaces,
            shared_root,
            _pause: pause,
        })
    }

    pub fn is_alive(&self) -> bool {
        let hung_up = is_ready(&self.channel, PollFlags::RDHUP, Duration::ZERO);
        matches!(hung_up, Ok(false)) && !self.order_lock.is_poisoned()
    }

    /// Starts a process, in the cgroup v2 folder `cgroup` if one is given. Its ids are mapped on return.
    pub fn spawn(
        &self,
        request: ResidentRequest,
        cgroup: Option<BorrowedFd>,
    ) -> io::Result<Spawned> {
        let (channel, child_end) = UnixStream::pair()?;
        let order = SpawnOrder {
            entry: request.entry.name.into(),
            owner: request.owner,
            wants_network: request.wants_network,
        };
        let mut named = vec![(FdName::Channel, child_end.as_fd())];
        named.extend(cgroup.map(|folder| (FdName::CgroupJoin, folder)));
        named.extend(
            request
                .spare_network
                .map(|fd| (FdName::NetworkNamespace, fd)),
        );
        let (names, fds): (Vec<_>, Vec<_>) = named.into_iter().unzip();

        let _guard = self.order_lock.lock().or(Err(io::ErrorKind::BrokenPipe))?;
        let line = &self.channel;
        let answered = wire::send(line, &(order, names), &fds).and_then(|()| receive_child(line));
        if answered.is_err() {
            // A late answer would be taken for that of the next order.
            self.launcher.kill()?;
            line.shutdown(std::net::Shutdown::Both)?;
        }
        let (process, network) = answered.flatten()?;
        Ok(Spawned {
            process,
            channel,
            network,
        })
    }
}

fn mapping_denied(error: io::Error) -> Error {
    let mut refusal = namespaces_denied("map the launcher's user", error);
    if rustix::process::geteuid().is_root() {
        refusal.remedy = "give root CAP_SETFCAP, which mapping uid 0 needs".into();
    }
    refusal
}

/// The outer error is a failure to hear the answer, and the inner one a failure to fork.
fn receive_child(channel: &UnixStream) -> io::Result<io::Result<(Child, Option<OwnedFd>)>> {
    let (answer, mut fds): (SpawnAnswer, _) = wire::receive(channel)?;
    match answer.map(Pid::from_raw) {
        Ok(Some(pid)) => Ok(Ok((Child::own(pid), fds.pop()))),
        Ok(None) => Err(io::ErrorKind::InvalidData.into()),
        Err(errno) => Ok(Err(io::Error::from_raw_os_error(errno))),
    }
}

impl Drop for PauseProcess {
    /// It cannot finish while its namespace has a zombie. One is left if the launcher was killed before it could
    /// name a child, so the wait is bounded.
    fn drop(&mut self) {
        drop(self.lifeline.take());
        if let Some(process) = self.process.take()
            && !matches!(process.ends_within(PAUSE_EXIT_TIMEOUT), Ok(true))
        {
            process.kill_without_reaping();
        }
    }
}

/// Forks the pause process and the launcher. The first two arguments are those of a [`DetachedMain`].
pub fn run_resident(channel: UnixStream, detached: io::Result<()>, entries: &[EntryPoint]) -> i32 {
    let served = detached.and_then(|()| fork_and_serve(&channel, entries));
    let answered = served.or_else(|error| answer(&channel, Err(error)));
    i32::from(answered.is_err())
}

fn fork_and_serve(channel: &UnixStream, entries: &[EntryPoint]) -> io::Result<()> {
    process::unshare(libc::CLONE_NEWPID)?;
    let (lifeline, pause_end) = UnixStream::pair()?;
    let pause = fork_detached(libc::CLONE_PARENT, None, pause_end, wait_for_hang_up)?;
    answer(channel, Ok((pause, Some(lifeline.into()))))?;
    if let Some(launcher) = process::fork(libc::CLONE_PARENT, None)? {
        return answer(channel, Ok((launcher, None)));
    }
    serve(channel, procfs::open("/proc", OFlags::PATH)?, entries)
}

/// Obeys orders until the channel closes.
pub(crate) fn serve(
    channel: &UnixStream,
    hosts_proc: OwnedFd,
    entries: &[EntryPoint],
) -> io::Result<()> {
    rustix::thread::set_name(c"shutfast-launch")?;
    let mut networks = NetworkReuse::default();
    loop {
        let ((order, names), fds) = wire::receive(channel)?;
        let fds = NamedFds::new(names, fds)?;
        answer(
            channel,
            obey(&order, fds, hosts_proc.as_fd(), entries, &mut networks),
        )?;
    }
}

fn wait_for_hang_up(mut lifeline: UnixStream, detached: io::Result<()>) -> i32 {
    // It inherits the child of a template that dies. As a zombie, that would keep a sandbox from ending.
    signals::leave_no_zombies();
    let named = detached.and_then(|()| Ok(rustix::thread::set_name(c"shutfast-pause")?));
    let waited = named.and_then(|()| lifeline.read_to_end(&mut Vec::new()));
    i32::from(waited.is_err())
}

fn answer(channel: &UnixStream, forked: io::Result<(Pid, Option<OwnedFd>)>) -> io::Result<()> {
    let (answer, fd): (SpawnAnswer, _) = match forked {
        Ok((pid, fd)) => (Ok(pid.as_raw_pid()), fd),
        Err(error) => (Err(errno_of(&error).raw_os_error()), None),
    };
    wire::send(channel, &answer, fd.as_ref().map(AsFd::as_fd).as_slice())
}

/// Returns the new process's id on the host, and its network namespace if one was wanted.
fn obey(
    order: &SpawnOrder,
    mut fds: NamedFds,
    hosts_proc: BorrowedFd,
    entries: &[EntryPoint],
    networks: &mut NetworkReuse,
) -> io::Result<(Pid, Option<OwnedFd>)> {
    let entry = entries.iter().find(|entry| entry.name == order.entry);
    let entry = entry.ok_or(io::ErrorKind::InvalidInput)?;
    let mut network = None;
    if order.wants_network {
        network = Some(networks.enter(fds.take_all(FdName::NetworkNamespace).pop())?);
    }
    let channel = fds.take(FdName::Channel)?.into();
    let cgroup = fds.take_all(FdName::CgroupJoin).pop();
    let cgroup = cgroup.as_ref().map(AsFd::as_fd);
    let flags = entry.namespaces | libc::CLONE_PARENT;
    let pid = id_on_host(
        hosts_proc,
        fork_detached(flags, cgroup, channel, entry.main)?,
    )?;
    if entry.namespaces & libc::CLONE_NEWUSER != 0 {
        // Only a process in the user namespace above can map the ids. The server must get the id even after a
        // failure, to reap the process. The failure is not lost: with no map, the process cannot change its user.
        drop(map_ids(hosts_proc, pid, order.owner));
    }
    Ok((pid, network))
}

/// The host's /proc describes a pidfd by the host's numbers.
fn id_on_host(hosts_proc: BorrowedFd, pid: Pid) -> io::Result<Pid> {
    let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    let text = procfs::read_at(hosts_proc, format!("self/fdinfo/{}", handle.as_raw_fd()))?;
    let id = procfs::number(&text, "Pid:").and_then(|id| Pid::from_raw(id as i32));
    id.ok_or(io::ErrorKind::InvalidData.into())
}

fn map_ids(hosts_proc: BorrowedFd, pid: Pid, owner: Option<(u32, u32)>) -> io::Result<()> {
    let process = procfs::open_at(hosts_proc, pid.as_raw_pid().to_string(), OFlags::PATH)?;
    Identity::choose(pid)?.or_owner(owner).map(process.as_fd())
}
