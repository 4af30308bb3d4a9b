//! Has the template fork into a proved sandbox, proves the fork, and hands it to the guest.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::process::Pid;
use shutfast_api::Error;
use shutfast_protocol::wire;

use super::template::listen_to_fork;
use super::{Company, Template, WarmChild};
use crate::cgroup::Group;
use crate::plan::{Confirmed, INSIDE_ID, Plan};
use crate::process::ids_in;
use crate::proof::NAMESPACES;
use crate::step::{Step, confirm};
use crate::{MemfdRequests, seccomp, sys};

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
/// The standard three, and its line to the guest.
const OPEN_FILES: usize = 4;

/// In the guest, before it is sealed: the namespaces that a fork must join.
pub(crate) fn namespace_fds(private_network: bool) -> io::Result<Vec<OwnedFd>> {
    let names = NAMESPACES
        .into_iter()
        .filter(|name| *name != "net" || private_network);
    let open = |name| {
        rustix::fs::open(
            format!("/proc/self/ns/{name}"),
            OFlags::CLOEXEC,
            Mode::empty(),
        )
    };
    Ok(names.map(open).collect::<Result<_, _>>()?)
}

/// In the guest, once it is sealed. `namespace_fds` are its namespaces.
pub(crate) fn await_child(
    channel: &UnixStream,
    company: Company,
    namespace_fds: Vec<OwnedFd>,
    rules: Option<OwnedFd>,
) -> io::Result<(WarmChild, Option<MemfdRequests>)> {
    let files: Vec<_> = rules
        .iter()
        .chain(&namespace_fds)
        .map(AsFd::as_fd)
        .collect();
    wire::send(channel, &Ok::<_, Error>(()), &files)?;
    let (pid, files) = wire::receive(channel)?;
    let mut files = files.into_iter();
    let (pid, line) = Pid::from_raw(pid)
        .zip(files.next())
        .ok_or(io::ErrorKind::InvalidData)?;
    Ok((
        WarmChild {
            pid,
            line: line.into(),
            company,
            rules,
        },
        files.next().map(MemfdRequests::new),
    ))
}

/// In the launcher. `processes` is the sandbox's /proc, in which the guest is 1.
pub(crate) fn adopt(
    template: &Template,
    channel: &UnixStream,
    (plan, confirmed): (&Plan, &Confirmed),
    group: &Group,
    (processes, root): (BorrowedFd, BorrowedFd),
) -> Result<(), Error> {
    let ((), namespace_fds) = crate::launch::recv_reply(channel)?;
    let doors = group.doors_for_latecomer().step("open the cgroup")?;
    let (line, theirs) = UnixStream::pair().step("make a line to the forked Python")?;
    let order = format!(
        r#"{{"doors": {}, "landlock": {}, "drop_groups": {}, "user": {INSIDE_ID}, {}}}"#,
        doors.len(),
        confirmed.landlock_abi.is_some(),
        plan.separate_user,
        seccomp::describe_for_fork(plan.filter, confirmed.answers_memfds),
    );
    let files: Vec<_> = [theirs.as_fd()]
        .into_iter()
        .chain(doors.iter().chain(&namespace_fds).map(AsFd::as_fd))
        .collect();
    let ordered = template.order_fork(&order, &files);
    drop(theirs);
    let answer = ordered.and_then(|()| listen_to_fork(&line));
    if answer
        .as_ref()
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    {
        template
            .discard()
            .step("end a template that does not answer")?;
    }
    let (said, listener) = answer.step("hear from the forked Python")?;
    let pid: i32 = said
        .parse()
        .map_err(|_| io::Error::other(said))
        .step("confine the forked Python")?;
    prove(processes, pid)?;
    prove_place(processes, pid, &confirmed.namespaces, root)?;
    confirm(
        listener.len() == usize::from(confirmed.answers_memfds),
        "the forked Python's memory is counted",
    )?;
    let files: Vec<_> = [line.as_fd()]
        .into_iter()
        .chain(listener.iter().map(AsFd::as_fd))
        .collect();
    wire::send(channel, &pid, &files).step("give the guest the forked Python")
}

fn prove(processes: BorrowedFd, pid: i32) -> Result<(), Error> {
    confirm(pid > 1, "the forked Python is in the sandbox")?;
    let read = |file: &str| {
        let of = |pid| {
            sys::read_at(processes, format!("{pid}/{file}"))
                .step(format_args!("read the sandbox's {file}"))
        };
        Ok::<_, Error>((of(1)?, of(pid)?))
    };
    let (guests, status) = read("status")?;
    for key in SAME_STATUS {
        let is_same =
            sys::field(&status, key).is_some_and(|value| sys::field(&guests, key) == Some(value));
        confirm(
            is_same,
            format_args!(
                "the forked Python has the guest's {}",
                key.trim_end_matches(':')
            ),
        )?;
    }
    confirm(
        sys::number(&status, "Threads:") == Some(1),
        "the forked Python has one thread",
    )?;
    for file in ["cgroup", "limits"] {
        let (guests, own) = read(file)?;
        confirm(
            guests == own,
            format_args!("the forked Python has the guest's {file}"),
        )?;
    }
    let open = ids_in(processes, &format!("{pid}/fd")).step("list the forked Python's files")?;
    confirm(
        open.len() == OPEN_FILES,
        "the forked Python holds no file of the template's",
    )
}

/// What the guest's own report said is compared here, since its links cannot be read from outside.
fn prove_place(
    processes: BorrowedFd,
    pid: i32,
    namespaces: &[u64],
    root: BorrowedFd,
) -> Result<(), Error> {
    let identity = |link: &str| {
        let found = rustix::fs::statat(processes, format!("{pid}/{link}"), AtFlags::empty());
        found
            .map(|found| (found.st_dev, found.st_ino))
            .step(format_args!("inspect the forked Python's {link}"))
    };
    for (name, guests) in NAMESPACES.into_iter().zip(namespaces) {
        let is_same = identity(&format!("ns/{name}"))?.1 == *guests;
        confirm(
            is_same,
            format_args!("the forked Python is in the sandbox's {name} namespace"),
        )?;
    }
    let root = rustix::fs::fstat(root).step("inspect the sandbox's root")?;
    let is_inside = [identity("root")?, identity("cwd")?] == [(root.st_dev, root.st_ino); 2];
    confirm(is_inside, "the forked Python has the sandbox's root")
}
