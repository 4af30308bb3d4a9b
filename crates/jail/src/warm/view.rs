//! The template's first steps. It gets the files that a sandbox would see, less the writable ones, so that its
//! imports find what a cold start's would and leave nothing on the host. That is not containment: it keeps the
//! capability to join sandboxes.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{fs, io};

use rustix::fs::CWD;
use rustix::mount::OpenTreeFlags;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use shutfast_policy::Refusal;

use crate::enter::{give_up, open_grant};
use crate::plan::{Grant, Link, SCRIPTS};
use crate::rootfs::{HOSTNAME, Root};
use crate::step::{Step, failed};
use crate::{sys, wire};

const TEMPLATE: (&str, &str) = ("template.py", include_str!("template.py"));
const JOB: (&str, &str) = ("_shutfast_job.py", include_str!("_shutfast_job.py"));
/// For the caches that imports write.
const DISK_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub grants: Vec<Grant>,
    pub links: Vec<Link>,
    pub private_network: bool,
    pub python: OsString,
    pub modules: Vec<String>,
    pub env: Vec<(String, String)>,
}

/// Called in new user, mount, IPC and UTS namespaces.
pub(crate) fn run(channel: UnixStream) -> ! {
    let Err(refusal) = become_python(&channel);
    give_up(&channel, refusal)
}

fn become_python(channel: &UnixStream) -> Result<Infallible, Refusal> {
    crate::process::leave_caller(channel).step("let go of the caller's files and terminal")?;
    let (orders, _): (Orders, _) = wire::receive(channel).step("receive the template's orders")?;
    if orders.private_network {
        sys::unshare(libc::CLONE_NEWNET).step("make a network namespace")?;
    }
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    let mounts = orders.grants.iter().map(open_grant).collect::<Result<Vec<_>, _>>()?;
    // It stays in the host's PID namespace, which alone is above every sandbox's.
    let copy =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let processes = rustix::mount::open_tree(CWD, "/proc", copy).step("open /proc")?;
    Root::enter(Some(DISK_BYTES), orders.private_network, Some(processes))?.finish(
        &orders.grants,
        &orders.links,
        mounts,
    )?;
    for (name, source) in [TEMPLATE, JOB] {
        fs::write(Path::new(SCRIPTS).join(name), source).step("write the template's code")?;
    }
    keep_capability().step("keep the capability to join sandboxes")?;
    rustix::stdio::dup2_stdin(channel.as_fd()).step("pass on the channel")?;
    wire::send(channel, &Ok::<_, Refusal>(()), &[]).step("report to the launcher")?;
    let mut python = Command::new(&orders.python);
    python.arg(Path::new(SCRIPTS).join(TEMPLATE.0)).args(orders.modules).env_clear().envs(orders.env);
    Err(failed("start Python", python.exec()))
}

fn keep_capability() -> io::Result<()> {
    let mut sets = rustix::thread::capabilities(None)?;
    sets.inheritable = CapabilitySet::SYS_ADMIN;
    rustix::thread::set_capabilities(None, sets)?;
    rustix::thread::set_no_new_privs(true)?;
    Ok(rustix::thread::configure_capability_in_ambient_set(CapabilitySet::SYS_ADMIN, true)?)
}
