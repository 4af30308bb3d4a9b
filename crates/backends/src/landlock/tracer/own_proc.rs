//! The parts of /proc that describe the sandbox's own processes. Landlock's rules are fixed before those exist.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Result;
use rustix::process::Pid;
use shutfast_guest::calls::CallingThread;
use shutfast_sys::errno_of;

use super::tasks::{Tasks, is_our_zombie};
use super::view::View;
use super::zones::inode_of;

/// The entries that tell only of the process. Others, such as `net` and `mountinfo`, tell of the host.
#[rustfmt::skip]
const ENTRIES: [&str; 21] = [
    "auxv", "children", "cmdline", "comm", "environ", "fd", "fdinfo", "io", "limits", "maps", "mem", "oom_score",
    "oom_score_adj", "schedstat", "smaps", "smaps_rollup", "stat", "statm", "status", "task", "wchan",
];

/// Programs reach these from a descriptor of /proc.
const LINKED: [&str; 7] = [
    "cpuinfo", "loadavg", "meminfo", "self", "stat", "sys", "uptime",
];

/// Opens the path for reading. `None` if it is not in /proc, or is not a workload's.
pub(super) fn open(
    path: &[u8],
    thread: &CallingThread,
    tasks: &Tasks,
    view: &View,
) -> Result<Option<OwnedFd>> {
    let path = std::str::from_utf8(path).unwrap_or_default();
    let parts: Vec<_> = path
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect();
    let (owner, rest) = match &parts[..] {
        ["proc"] => {
            return list_processes(tasks, view)
                .map(Some)
                .map_err(|error| errno_of(&error));
        }
        ["proc", "self", rest @ ..] => (Some(thread.process()?), rest),
        ["proc", "thread-self", rest @ ..] => (Some(thread.id), rest),
        ["proc", id, rest @ ..] => (
            id.parse().ok().filter(|id| *id > 0).and_then(Pid::from_raw),
            rest,
        ),
        _ => return Ok(None),
    };
    let is_ended_child = |owner| matches!(rest, ["stat" | "status"]) && has_ended(owner, tasks);
    let is_allowed =
        |owner: &Pid| is_shown(rest) && (is_workload(*owner, tasks) || is_ended_child(*owner));
    let Some(owner) = owner.filter(is_allowed) else {
        return Ok(None);
    };
    let path = format!("/proc/{}/{}", owner.as_raw_pid(), rest.join("/"));
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).map(Some)
}

fn is_shown(parts: &[&str]) -> bool {
    let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    match parts {
        [] => true,
        [name] => ENTRIES.contains(name),
        ["fdinfo", descriptor] => is_number(descriptor),
        ["task", thread, rest @ ..] => is_number(thread) && is_shown(rest),
        _ => false,
    }
}

/// A fork of the guest that has started no program still has shutfast's own memory.
fn is_workload(task: Pid, tasks: &Tasks) -> bool {
    let program = |owner: &str| {
        rustix::fs::stat(format!("/proc/{owner}/exe")).map(|status| inode_of(&status))
    };
    let runs_another_program = match (program(&task.as_raw_pid().to_string()), program("self")) {
        (Ok(theirs), Ok(ours)) => theirs != ours,
        _ => false,
    };
    tasks.holds(task) && runs_another_program
}

/// Whether it is a workload that has ended, and that its parent has not yet waited for.
fn has_ended(task: Pid, tasks: &Tasks) -> bool {
    task != tasks.guest && !tasks.holds(task) && is_our_zombie(task)
}

/// A folder that has an entry for each of the sandbox's processes, and for no other.
fn list_processes(tasks: &Tasks, view: &View) -> io::Result<OwnedFd> {
    let folder = view.own_path("processes");
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    if !folder.exists() {
        fs::create_dir(&folder)?;
        for name in LINKED {
            let path = format!("/proc/{name}").into_bytes();
            let real = view.redirect(&path)?.unwrap_or(path);
            symlink(OsStr::from_bytes(&real), folder.join(name))?;
        }
    }
    let ids: Vec<_> = tasks
        .roster
        .ids()
        .map(|id| id.as_raw_pid().to_string())
        .collect();
    for entry in fs::read_dir(&folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() && !ids.iter().any(|id| entry.file_name() == **id) {
            fs::remove_dir(entry.path())?;
        }
    }
    for id in ids {
        fs::create_dir_all(folder.join(id))?;
    }
    Ok(fs::File::open(folder)?.into())
}

#[test]
fn test_only_what_describes_a_process_is_shown() {
    for shown in [&["status"][..], &["task", "7", "stat"], &["fdinfo", "3"]] {
        assert!(is_shown(shown), "{shown:?}");
    }
    for hidden in [
        &["mountinfo"][..],
        &["net", "tcp"],
        &["fd", "3"],
        &["task", "..", "stat"],
        &["root"],
        &[".."],
    ] {
        assert!(!is_shown(hidden), "{hidden:?}");
    }
}
