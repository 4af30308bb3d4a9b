//! The tracer and the guest set themselves up, top to bottom, and the guest tests each restriction.

use std::ffi::OsString;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{DumpableBehavior, Pid, Signal};
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_guest::GuestContext;
use shutfast_launcher::error::{SetupContext, confirm};
use shutfast_launcher::reply::{exit_with_error, send_reply};
use shutfast_launcher::resource_limits::ResourceLimits;
use shutfast_launcher::{EntryPoint, Grant, PROXY, cgroup, seccomp};
use shutfast_meter::{ProcessTable, Roster, tree};
use shutfast_protocol::wire;
use shutfast_sys::signals::Signals;
use shutfast_sys::{process, procfs, ptrace};

use super::filter::{self, TracedCallOptions};
use super::tracer::{
    Events, Files, MachineAnswers, Services, Sockets, Tasks, Tracer, View, Zone, Zones,
};
use super::user::{self, ROOT_USER_REMEDY, User};

/// The host's first message to the tracer.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct TracerPlan {
    pub user: User,
    pub grants: Vec<Grant>,
    /// The read grants that the workload need not be able to use.
    pub optional_reads: Vec<OsString>,
    /// The private folder, which the tracer removes at the end.
    pub scratch: OsString,
    pub home: OsString,
    /// The paths that must not be readable.
    pub hidden: Vec<OsString>,
    pub has_proxy: bool,
    /// The room for the tracer's copies of programs.
    pub max_copied_bytes: u64,
    pub rlimits: ResourceLimits,
    /// The limit on tasks, if no cgroup holds it.
    pub max_tasks: Option<usize>,
    /// The bytes of memory that `sysinfo` reports, if not the host's.
    pub memory: Option<u64>,
    pub filter: seccomp::FilterOptions,
    pub traced_calls: TracedCallOptions,
}

/// The guest's answer. It comes with the list of processes and, if there is a proxy, the socket for it.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct GuestReadback {
    pub guest: i32,
    pub is_host_root: bool,
}

/// The second message. It comes with the ruleset, the files to join cgroups by, and the stand-ins.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct TracerResources {
    pub cgroup_join_fds: usize,
    pub view: View,
    pub zones: Vec<Zone>,
    pub split_folders: Vec<OsString>,
    /// The folder for sockets, unless the sandbox is on the host's network.
    pub sockets: Option<OsString>,
}

pub(crate) const ENTRY_POINT: EntryPoint = EntryPoint {
    name: "landlock",
    namespaces: 0,
    main: run,
};

/// Called in a fresh fork, which becomes the tracer.
fn run(channel: UnixStream, detached: io::Result<()>) -> i32 {
    let plan =
        receive_plan(&channel, detached).unwrap_or_else(|error| exit_with_error(&channel, error));
    let mut tracer =
        start_guest(&channel, &plan).unwrap_or_else(|error| exit_with_error(&channel, error));
    let watched = tracer.watch();
    let ended = tracer
        .end_everything()
        .and_then(|()| tree::remove_tree(Path::new(&plan.scratch)));
    process::exit(watched.and(ended).is_err().into())
}

fn receive_plan(channel: &UnixStream, detached: io::Result<()>) -> Result<TracerPlan, Error> {
    detached.context("let go of the caller's files and terminal")?;
    rustix::process::chdir("/").context("leave the caller's folder")?;
    Ok(wire::receive(channel).context("receive the plan")?.0)
}

fn start_guest(channel: &UnixStream, plan: &TracerPlan) -> Result<Tracer, Error> {
    plan.user.assume().map_err(|error| {
        Error::unavailable(
            format_args!("could not drop privileges: {error}"),
            ROOT_USER_REMEDY,
        )
        .caused_by(shutfast_api::Cause::NeedsRoot)
    })?;
    adopt_orphans()?;
    let tracer_rlimits = ResourceLimits {
        max_file_bytes: None,
        ..plan.rlimits.clone()
    };
    tracer_rlimits
        .apply()
        .context("set the warden's limits")
        .and_then(|()| tracer_rlimits.verify())?;
    let roster = Roster::new().context("make the list of processes")?;
    let (guest_socket, tracer_socket) =
        UnixStream::pair().context("connect the warden and the guest")?;
    // A change of user has made this process undumpable, and a fork of it could not be traced.
    set_dumpable(DumpableBehavior::Dumpable)?;
    let Some(pid) = process::fork(0, None).context("start the guest")? else {
        drop(guest_socket);
        // The socket stays open until any error has been sent, since closing it has the tracer give up.
        let (own_channel, processes) = confine(channel, plan, &tracer_socket, roster)
            .unwrap_or_else(|error| exit_with_error(channel, error));
        drop(tracer_socket);
        process::exit(shutfast_guest::serve(
            own_channel,
            GuestContext::new(processes),
        ))
    };
    drop(tracer_socket);
    let children = Signals::catch(&[Signal::CHILD]).context("watch the guest")?;
    // This comes before the guest is traced, when a signal would stop it until the tracer's loop begins.
    let ((), listener) = wire::receive(&guest_socket).context("receive the filter's listener")?;
    let listener = listener
        .into_iter()
        .next()
        .ok_or(Errno::BADF)
        .context("receive the filter's listener")?;
    ptrace::seize(pid).map_err(|error| {
        Error::unavailable(
            format_args!("could not trace the sandbox: {error}"),
            "allow ptrace of a child (kernel.yama.ptrace_scope at most 1), and run shutfast outside any debugger",
        )
    })?;
    confirm(
        ptrace::is_ours(pid) && ptrace::is_thread_of(pid, pid),
        "the warden knows its processes",
    )?;
    let guest_memory = procfs::open(format!("/proc/{}/mem", pid.as_raw_pid()), OFlags::RDWR)
        .context("open the guest's memory")?;
    set_dumpable(DumpableBehavior::NotDumpable)?;
    let (parts, mut files): (TracerResources, _) =
        wire::receive(channel).context("receive the sandbox's parts")?;
    let stand_ins = files.split_off(files.len().min(1 + parts.cgroup_join_fds));
    cgroup::join(files.get(1..).unwrap_or_default())?;
    let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    wire::send(&guest_socket, &(), &files).context("send the guest its parts")?;
    let open_sockets = |folder| {
        Sockets::new(rustix::fs::open(
            folder,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    };
    let sockets = parts.sockets.map(open_sockets).transpose();
    let zones = Zones::new(&parts.zones, &parts.split_folders, stand_ins)
        .context("open the granted and hidden paths")?;
    let services = Services {
        tasks: Tasks::new(pid, roster, plan.max_tasks),
        files: Files::new(parts.view, zones, plan.max_copied_bytes),
        sockets: sockets.map_err(cannot_use_private_folder)?,
        machine: MachineAnswers {
            memory: plan.memory,
            is_pinned: plan.filter.deny_affinity,
        },
    };
    Ok(Tracer::new(
        Events::new(
            children,
            listener,
            channel.try_clone().context("keep the channel")?,
        ),
        services,
        guest_memory,
    ))
}

fn cannot_use_private_folder(errno: Errno) -> Error {
    Error::unavailable(
        format_args!(
            "the sandbox cannot use its private folder: {}",
            io::Error::from(errno)
        ),
        "set TMPDIR to a folder that every user can enter",
    )
}

fn adopt_orphans() -> Result<(), Error> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
        .context("adopt orphans")?;
    confirm(
        rustix::process::child_subreaper().is_ok_and(|set| set.is_some()),
        "orphans are adopted",
    )
}

fn set_dumpable(behavior: DumpableBehavior) -> Result<(), Error> {
    rustix::process::set_dumpable_behavior(behavior)
        .context("set who may read the sandbox's memory")?;
    confirm(
        rustix::process::dumpable_behavior() == Ok(behavior),
        "the guest's memory has the right readers",
    )
}

fn confine(
    channel: &UnixStream,
    plan: &TracerPlan,
    tracer_socket: &UnixStream,
    roster: Roster,
) -> Result<(UnixStream, ProcessTable), Error> {
    adopt_orphans()?;
    plan.rlimits.apply().context("set resource limits")?;
    // The filter goes on early, while the host makes the rules.
    let listener = filter::install(plan.filter, plan.traced_calls)
        .context("install the system-call filter")?;
    wire::send(tracer_socket, &(), &[listener.as_fd()])
        .context("give the warden the filter's listener")?;
    drop(listener);
    // If the tracer has given up, it reports the reason itself.
    let Ok(((), parts)) = wire::receive(tracer_socket) else {
        process::exit(1)
    };
    let (ruleset, cgroup_join_fds) = parts
        .split_first()
        .ok_or(Errno::BADF)
        .context("receive Landlock's rules")?;
    cgroup::join(cgroup_join_fds)?;
    shutfast_sys::keyed::restrict_self(ruleset.as_fd()).context("apply Landlock")?;
    let roster = roster
        .as_fd()
        .try_clone_to_owned()
        .context("open the list of processes")?;
    let confirmed = probe_confinement(plan, &roster)?;
    set_dumpable(DumpableBehavior::NotDumpable)?;
    let processes = ProcessTable::on_host(Some(
        roster.try_clone().context("open the list of processes")?,
    ));
    let processes = processes.context("open /proc")?;
    let own_channel = channel.try_clone().context("keep the channel")?;
    let proxy = plan
        .has_proxy
        .then(|| TcpListener::bind(PROXY))
        .transpose()
        .context("open the proxy's port")?;
    let mut files = vec![roster.as_fd()];
    files.extend(proxy.as_ref().map(AsFd::as_fd));
    send_reply(channel, confirmed, &files).context("report to the launcher")?;
    Ok((own_channel, processes))
}

/// Tries what must be denied. `canary` is a file that the guest owns, outside every writable place.
fn probe_confinement(plan: &TracerPlan, canary: &OwnedFd) -> Result<GuestReadback, Error> {
    // This comes first, since the probes below are harmless only under it.
    confirm(seccomp::is_in_force(), "the system-call filter is in force")?;
    plan.rlimits.verify()?;
    if plan.user.changed {
        let is_required = |grant: &&Grant| !plan.optional_reads.contains(&grant.source);
        for grant in plan.grants.iter().filter(is_required) {
            user::check_usable(grant)?;
        }
    }
    let list = |path: &Path| {
        rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).map(drop)
    };
    list(Path::new(&plan.home)).map_err(cannot_use_private_folder)?;
    confirm(
        list(Path::new("/dev")) == Err(Errno::ACCESS),
        "Landlock is in force",
    )?;
    confirm(
        rustix::fs::fchmod(canary, Mode::RUSR) == Err(Errno::PERM),
        "the warden guards files",
    )?;
    // The kernel would say that it exists, or that Landlock denies it.
    let hidden = |tracer: Pid| rustix::process::test_kill_process(tracer) == Err(Errno::SRCH);
    confirm(
        rustix::process::getppid().is_some_and(hidden),
        "the warden guards processes",
    )?;
    for path in &plan.hidden {
        confirm(!opens_itself(Path::new(path)), "hidden files are closed")?;
    }
    if !plan.traced_calls.open_network {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None);
        let family = socket.and_then(rustix::net::sockopt::socket_domain);
        confirm(
            family == Ok(AddressFamily::UNIX),
            "no socket can reach a network",
        )?;
    }
    let is_host_root = user::is_host_root().context("find out who the host's root is")?;
    Ok(GuestReadback {
        guest: rustix::process::getpid().as_raw_pid(),
        is_host_root,
    })
}

/// Whether to open this path for reading gives the file that is there, and not a stand-in or an error.
fn opens_itself(path: &Path) -> bool {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let opened = rustix::fs::open(path, flags, Mode::empty()).and_then(rustix::fs::fstat);
    // The tracer would give the stand-in's status for the path, but it leaves this kind of open to the kernel.
    let named =
        rustix::fs::open(path, flags | OFlags::PATH, Mode::empty()).and_then(rustix::fs::fstat);
    match (opened, named) {
        (Ok(opened), Ok(named)) => (opened.st_dev, opened.st_ino) == (named.st_dev, named.st_ino),
        _ => false,
    }
}
