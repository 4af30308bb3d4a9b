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

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_protocol::wire;
use shutfast_sys::process::{self, Child, DetachedMain, fork_detached};
use shutfast_sys::{is_ready, procfs};

use crate::handshake::{FdName, NamedFds};
use crate::identity::{self, Identity};
use crate::inside::INSIDE_ID;
use crate::network_reuse::NetworkReuse;
use shutfast_setup::error::{SetupContext, mapping_denied, namespaces_denied};
use shutfast_setup::siblings::{PauseProcess, answer, id_on_host, receive_child, wait_for_hang_up};
use shutfast_setup::spawn::{EntryPoint, SpawnMode, SpawnRequest, Spawned};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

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
    /// What those ids are mapped to.
    pub inside_id: u32,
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
            inside_id: INSIDE_ID,
            wants_network: false,
            spare_network: None,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct SpawnOrder {
    entry: String,
    owner: Option<(u32, u32)>,
    inside_id: u32,
    wants_network: bool,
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
        let pause = PauseProcess::new(process, lifeline);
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
            inside_id: request.inside_id,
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
        drop(map_ids(hosts_proc, pid, order));
    }
    Ok((pid, network))
}

fn map_ids(hosts_proc: BorrowedFd, pid: Pid, order: &SpawnOrder) -> io::Result<()> {
    let process = procfs::open_at(hosts_proc, pid.as_raw_pid().to_string(), OFlags::PATH)?;
    let identity = Identity::choose(pid)?.or_owner(order.owner);
    identity.map(process.as_fd(), order.inside_id)
}
