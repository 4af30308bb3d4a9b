//! Has the template fork into a verified instance, verifies the fork, and hands it to the guest.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustix::fs::AtFlags;
use rustix::process::Pid;
use shutfast_api::Error;
use shutfast_guest::{GuestContext, WarmChild};
use shutfast_launcher::cgroup::CgroupVersion;
use shutfast_launcher::error::{SetupContext, confirm};
use shutfast_launcher::reply::{recv_reply, send_reply};
use shutfast_launcher::seccomp::{self, FilterOptions, PROBE_ERRNO};
use shutfast_launcher::{INSIDE_ID, NAMESPACES, NativeSandbox, WarmJoin};
use shutfast_policy::Limits;
use shutfast_protocol::{Lifetime, wire};
use shutfast_sys::procfs;
use shutfast_sys::procfs::ids_in;
use shutfast_sys::seccomp::UNASSIGNED_CALL;

use super::opener::IdleOpener;
use super::template::{Template, receive_from_fork};

/// The lines of `status` in which the fork must equal the guest.
const SAME_STATUS: [&str; 12] = [
    "Uid:",
    "Gid:",
    "Groups:",
    "CapInh:",
    "CapPrm:",
    "CapEff:",
    "CapBnd:",
    "CapAmb:",
    "NoNewPrivs:",
    "Seccomp:",
    "Seccomp_filters:",
    "Cpus_allowed:",
];
/// The standard three, and its socket to the guest.
const OPEN_FILES: usize = 4;
/// With this many, a run is unlikely to end with none to spare.
const ROOMY_PIDS: u32 = 32;

/// Runs in the guest, once it is confined. Sends the host what the fork needs, and adds the fork to `context`.
pub(crate) fn await_child(
    channel: &UnixStream,
    join: WarmJoin,
    context: &mut GuestContext,
) -> io::Result<()> {
    let mut files = vec![join.pid_namespace.as_fd()];
    files.extend(join.landlock_rules.as_ref().map(AsFd::as_fd));
    files.extend(join.namespaces.iter().map(AsFd::as_fd));
    send_reply(channel, (), &files)?;
    let (pid, files) = wire::receive(channel)?;
    let mut files = files.into_iter();
    context.warm_child = Some(WarmChild {
        pid: Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidData)?,
        line: files.next().ok_or(io::ErrorKind::InvalidData)?.into(),
        lifetime: join.lifetime,
        rules: join.landlock_rules,
    });
    if let Some(listener) = files.next() {
        context.calls.listen(listener);
        context.calls.opener = files.next().map(UnixStream::from);
    }
    Ok(())
}

/// The request for `Confinement` in `_shutfast_confine.py`: a line of numbers by name, and then the filter.
fn describe_confinement(sandbox: &NativeSandbox, limits: &Limits, cgroups: usize) -> Vec<u8> {
    let NativeSandbox { plan, readback, .. } = sandbox;
    // See `_shutfast_pages.py`.
    let has_room = plan.warm == Some(Lifetime::OneShot) && limits.pids.0 >= ROOMY_PIDS;
    let spare_bytes = if has_room { limits.memory.0 / 8 } else { 0 };
    let settings = [
        ("cgroups", cgroups as i64),
        ("spare_bytes", spare_bytes as i64),
        ("landlock", readback.landlock_abi.is_some().into()),
        ("drop_groups", plan.separate_user.into()),
        ("user", INSIDE_ID.into()),
        ("seccomp", libc::SYS_seccomp),
        ("mknodat", libc::SYS_mknodat),
        ("filter_flags", readback.listener_flags.unwrap_or(0) as i64),
        ("probe_call", UNASSIGNED_CALL),
        ("probe_errno", PROBE_ERRNO.into()),
    ];
    let words = settings.map(|(name, value)| format!("{name}={value}"));
    let mut request = format!("{}\n", words.join(" ")).into_bytes();
    request.extend(filter_bytes(plan.filter, readback.listener_flags.is_some()).iter());
    request
}

/// There are only a few sets of options, so each filter is compiled once.
fn filter_bytes(options: FilterOptions, has_listener: bool) -> Arc<[u8]> {
    type Compiled = HashMap<(FilterOptions, bool), Arc<[u8]>>;
    static COMPILED: LazyLock<Mutex<Compiled>> = LazyLock::new(Mutex::default);
    let compile = || {
        let mut bytes = Vec::new();
        for instruction in seccomp::program(options, has_listener, None) {
            bytes.extend(instruction.code.to_ne_bytes());
            bytes.extend([instruction.jt, instruction.jf]);
            bytes.extend(instruction.k.to_ne_bytes());
        }
        bytes.into()
    };
    let mut compiled = COMPILED.lock();
    let entry = compiled.entry((options, has_listener));
    entry.or_insert_with(compile).clone()
}

/// Runs on the host. Has the template fork into the sandbox, verifies the fork, and hands it to the guest.
pub(crate) fn adopt(
    template: &Template,
    sandbox: &NativeSandbox,
    limits: &Limits,
) -> Result<Option<IdleOpener>, Error> {
    let NativeSandbox {
        channel,
        cgroup,
        readback,
        meter_files,
        ..
    } = sandbox;
    // In the sandbox's /proc, the guest is 1.
    let processes = meter_files.proc.as_fd();
    let root = meter_files.root.as_fd();
    let ((), namespace_fds) = recv_reply(channel)?;
    let mut cgroup_join_fds = Vec::new();
    for version in [CgroupVersion::V1, CgroupVersion::V2] {
        cgroup_join_fds.extend(cgroup.open_join_files(version).context("open the cgroup")?);
    }
    let (socket, theirs) = UnixStream::pair().context("make a line to the forked Python")?;
    let request = describe_confinement(sandbox, limits, cgroup_join_fds.len());
    let (pid_namespace, others) = namespace_fds
        .split_first()
        .ok_or(io::ErrorKind::InvalidData)
        .context("receive the sandbox's namespaces")?;
    let mut files = vec![theirs.as_fd(), pid_namespace.as_fd()];
    files.extend(cgroup_join_fds.iter().chain(others).map(AsFd::as_fd));
    let requested = template.request_fork(&request, &files);
    drop(theirs);
    let answer = requested.and_then(|()| receive_from_fork(&socket));
    if answer
        .as_ref()
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    {
        template
            .discard()
            .context("end a template that does not answer")?;
    }
    let (said, mut listener) = answer.context("hear from the forked Python")?;
    let pid: i32 = said
        .parse()
        .map_err(|_| io::Error::other(said))
        .context("confine the forked Python")?;
    verify_fork(processes, pid)?;
    verify_namespaces_and_root(processes, pid, &readback.namespaces, root)?;
    confirm(
        listener.len() == usize::from(readback.listener_flags.is_some()),
        "the forked Python's memory is counted",
    )?;
    let mut opener = None;
    if !listener.is_empty() {
        let (idle, line) = IdleOpener::new(root).context("serve the forked Python's calls")?;
        opener = Some(idle);
        listener.push(line);
    }
    let files: Vec<_> = [socket.as_fd()]
        .into_iter()
        .chain(listener.iter().map(AsFd::as_fd))
        .collect();
    wire::send(channel, &pid, &files).context("give the guest the forked Python")?;
    Ok(opener)
}

fn verify_fork(processes: BorrowedFd, pid: i32) -> Result<(), Error> {
    confirm(pid > 1, "the forked Python is in the sandbox")?;
    let read = |file: &str| {
        let of = |pid| {
            procfs::read_at(processes, format!("{pid}/{file}"))
                .context(format_args!("read the sandbox's {file}"))
        };
        Ok::<_, Error>((of(1)?, of(pid)?))
    };
    let (guests, status) = read("status")?;
    for key in SAME_STATUS {
        let is_same = procfs::field(&status, key)
            .is_some_and(|value| procfs::field(&guests, key) == Some(value));
        confirm(
            is_same,
            format_args!(
                "the forked Python has the guest's {}",
                key.trim_end_matches(':')
            ),
        )?;
    }
    // Until its first parent has gone, the sandbox holds a process that has the template's memory.
    confirm(
        procfs::number(&status, "PPid:") == Some(1),
        "the forked Python is the guest's child",
    )?;
    confirm(
        procfs::number(&status, "Threads:") == Some(1),
        "the forked Python has one thread",
    )?;
    for file in ["cgroup", "limits"] {
        let (guests, own) = read(file)?;
        confirm(
            guests == own,
            format_args!("the forked Python has the guest's {file}"),
        )?;
    }
    let open = ids_in(processes, &format!("{pid}/fd")).context("list the forked Python's files")?;
    confirm(
        open.len() == OPEN_FILES,
        "the forked Python holds no file of the template's",
    )
}

/// What the guest's own report said is compared here, since its links cannot be read from outside.
fn verify_namespaces_and_root(
    processes: BorrowedFd,
    pid: i32,
    namespaces: &[u64],
    root: BorrowedFd,
) -> Result<(), Error> {
    let identity = |link: &str| {
        let found = rustix::fs::statat(processes, format!("{pid}/{link}"), AtFlags::empty());
        found
            .map(|found| (found.st_dev, found.st_ino))
            .context(format_args!("inspect the forked Python's {link}"))
    };
    for (name, guests) in NAMESPACES.into_iter().zip(namespaces) {
        let is_same = identity(&format!("ns/{name}"))?.1 == *guests;
        confirm(
            is_same,
            format_args!("the forked Python is in the sandbox's {name} namespace"),
        )?;
    }
    let root = rustix::fs::fstat(root).context("inspect the sandbox's root")?;
    let is_inside = [identity("root")?, identity("cwd")?] == [(root.st_dev, root.st_ino); 2];
    confirm(is_inside, "the forked Python has the sandbox's root")
}
