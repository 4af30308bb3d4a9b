//! The warden and the guest set themselves up, top to bottom, and the guest tries each wall.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, Signal};
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_protocol::wire;

use super::tasks::Tasks;
use super::tracee;
use super::user::{self, ROOTS_REMEDY, User};
use super::warden::Warden;
use crate::bounds::Bounds;
use crate::enter::give_up;
use crate::plan::{Grant, Parts};
use crate::process::{Guest, GuestContext};
use crate::process_table::{ProcessTable, Roster};
use crate::signals::Signals;
use crate::step::{Step, confirm};
use crate::terminals::Terminals;
use crate::{seccomp, sys, tree};

/// The first message. The second is [`Parts`], with the ruleset, the cgroup's doors and the writable places.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Plan {
    pub user: User,
    pub grants: Vec<Grant>,
    pub scratch: OsString,
    pub bounds: Bounds,
    /// Where no cgroup holds the limit.
    pub most_tasks: Option<usize>,
    pub filter: seccomp::Options,
}

/// The guest's answer. Comes with the roster.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Confirmed {
    pub guest: i32,
    pub is_hosts_root: bool,
}

/// Called in a fresh fork, which becomes the warden.
pub(crate) fn run(channel: UnixStream, guest: Guest) -> ! {
    let plan = receive_plan(&channel).unwrap_or_else(|refusal| give_up(&channel, refusal));
    let mut warden =
        start_guest(&channel, &plan, guest).unwrap_or_else(|refusal| give_up(&channel, refusal));
    let watched = warden.watch(&channel);
    let ended = warden
        .end_everything()
        .and_then(|()| tree::remove_tree(Path::new(&plan.scratch)));
    sys::exit(watched.and(ended).is_err().into())
}

fn receive_plan(channel: &UnixStream) -> Result<Plan, Error> {
    crate::process::leave_caller(channel).step("let go of the caller's files and terminal")?;
    rustix::process::chdir("/").step("leave the caller's folder")?;
    Ok(wire::receive(channel).step("receive the plan")?.0)
}

fn start_guest(channel: &UnixStream, plan: &Plan, guest: Guest) -> Result<Warden, Error> {
    plan.user.assume().map_err(|error| {
        Error::unavailable(
            format_args!("could not drop privileges: {error}"),
            ROOTS_REMEDY,
        )
    })?;
    adopt_orphans()?;
    let own_bounds = Bounds {
        most_file_bytes: None,
        ..plan.bounds
    };
    own_bounds
        .set()
        .step("set the warden's limits")
        .and_then(|()| own_bounds.confirm())?;
    let roster = Roster::new().step("make the list of processes")?;
    let (guest_line, warden_line) = UnixStream::pair().step("connect the warden and the guest")?;
    // A change of user has made this process undumpable, and a fork of it could not be traced.
    set_dumpable(DumpableBehavior::Dumpable)?;
    let Some(pid) = sys::fork(0, None).step("start the guest")? else {
        drop(guest_line);
        // The line stays open until a refusal has been sent, since closing it has the warden kill us.
        let (own_channel, processes) = confine(channel, plan, &warden_line, roster)
            .unwrap_or_else(|refusal| give_up(channel, refusal));
        let terminals = Terminals {
            warden: Some(warden_line),
        };
        let context = GuestContext {
            terminals,
            ..GuestContext::new(processes)
        };
        sys::exit(guest(own_channel, context))
    };
    drop(warden_line);
    let children = Signals::catch(&[Signal::CHILD]).step("watch the guest")?;
    tracee::seize(pid).map_err(|error| {
        Error::unavailable(
            format_args!("could not trace the sandbox: {error}"),
            "allow ptrace of a child (kernel.yama.ptrace_scope at most 1), and run shutfast outside any debugger",
        )
    })?;
    confirm(
        tracee::is_ours(pid) && tracee::is_thread_of(pid, pid),
        "the warden knows its processes",
    )?;
    set_dumpable(DumpableBehavior::NotDumpable)?;
    let (parts, mut files): (Parts, _) =
        wire::receive(channel).step("receive the sandbox's parts")?;
    let writable = files.split_off(files.len().min(1 + parts.cgroup_join_fds));
    join_cgroups(files.get(1..).unwrap_or_default())?;
    let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    wire::send(&guest_line, &(), &files).step("send the guest its parts")?;
    Ok(Warden {
        tasks: Tasks::new(pid, roster, plan.most_tasks),
        writable,
        guest_line,
        children,
    })
}

fn join_cgroups(doors: &[OwnedFd]) -> Result<(), Error> {
    doors
        .iter()
        .try_for_each(|door| rustix::io::write(door, b"0").map(drop))
        .step("join the cgroup")
}

fn adopt_orphans() -> Result<(), Error> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).step("adopt orphans")?;
    confirm(
        rustix::process::child_subreaper().is_ok_and(|set| set.is_some()),
        "orphans are adopted",
    )
}

fn set_dumpable(behavior: DumpableBehavior) -> Result<(), Error> {
    rustix::process::set_dumpable_behavior(behavior)
        .step("set who may read the sandbox's memory")?;
    confirm(
        rustix::process::dumpable_behavior() == Ok(behavior),
        "the guest's memory is private",
    )
}

fn confine(
    channel: &UnixStream,
    plan: &Plan,
    warden_line: &UnixStream,
    roster: Roster,
) -> Result<(UnixStream, ProcessTable), Error> {
    adopt_orphans()?;
    plan.bounds.set().step("set resource limits")?;
    // Early, while the launcher makes the rules.
    seccomp::Filter::compile(plan.filter)
        .install()
        .step("install the system-call filter")?;
    // If the warden has given up, the reason is its to tell.
    let Ok(((), parts)) = wire::receive(warden_line) else {
        sys::exit(1)
    };
    let (ruleset, doors) = parts
        .split_first()
        .ok_or(Errno::BADF)
        .step("receive Landlock's rules")?;
    join_cgroups(doors)?;
    sys::landlock_restrict(ruleset.as_fd()).step("apply Landlock")?;
    let roster = roster
        .as_fd()
        .try_clone_to_owned()
        .step("open the list of processes")?;
    let confirmed = try_walls(plan, &roster)?;
    set_dumpable(DumpableBehavior::NotDumpable)?;
    let processes =
        ProcessTable::on_host(Some(roster.try_clone().step("open the list of processes")?));
    let processes = processes.step("open /proc")?;
    let own_channel = channel.try_clone().step("keep the channel")?;
    wire::send(channel, &Ok::<_, Error>(confirmed), &[roster.as_fd()])
        .step("report to the launcher")?;
    Ok((own_channel, processes))
}

/// `canary` is a file of ours in no writable place.
fn try_walls(plan: &Plan, canary: &OwnedFd) -> Result<Confirmed, Error> {
    // First, since the probes below are harmless only under it.
    confirm(seccomp::is_in_force(), "the system-call filter is in force")?;
    plan.bounds.confirm()?;
    plan.grants
        .iter()
        .filter(|_| plan.user.changed)
        .try_for_each(user::check_usable)?;
    let list = |path: &Path| {
        rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).map(drop)
    };
    if let Err(errno) = list(Path::new(&plan.scratch)) {
        let cause = format!(
            "the sandbox cannot use its private folder: {}",
            io::Error::from(errno)
        );
        return Err(Error::unavailable(
            cause,
            "set TMPDIR to a folder that every user can enter",
        ));
    }
    confirm(
        list(Path::new("/")) == Err(Errno::ACCESS),
        "Landlock is in force",
    )?;
    confirm(
        rustix::fs::fchmod(canary, Mode::RUSR) == Err(Errno::PERM),
        "the warden guards files",
    )?;
    // The kernel would say that it exists, or that Landlock denies it.
    let hidden = |warden: Pid| rustix::process::test_kill_process(warden) == Err(Errno::SRCH);
    confirm(
        rustix::process::getppid().is_some_and(hidden),
        "the warden guards processes",
    )?;
    let is_hosts_root = user::is_hosts_root().step("find out who the host's root is")?;
    Ok(Confirmed {
        guest: rustix::process::getpid().as_raw_pid(),
        is_hosts_root,
    })
}
