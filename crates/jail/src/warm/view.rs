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
use shutfast_api::Error;
use shutfast_protocol::wire;

use crate::bounds::Bounds;
use crate::enter::{give_up, open_grant};
use crate::plan::{Grant, Link, SCRIPTS, WORKSPACE};
use crate::rootfs::{HOSTNAME, Root};
use crate::step::{Step, failed};
use crate::{identity, sys};

const TEMPLATE: (&str, &str) = ("template.py", include_str!("template.py"));
const JOB: (&str, &str) = ("_shutfast_job.py", include_str!("_shutfast_job.py"));
/// For the caches that imports write.
const DISK_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub grants: Vec<Grant>,
    pub links: Vec<Link>,
    pub private_network: bool,
    /// The launcher is root: it opens the grants, and the template gets this uid, which nothing else has.
    pub own_user: Option<u32>,
    /// So that numerical libraries count the CPUs that a sandbox will have.
    pub bounds: Bounds,
    pub python: OsString,
    pub modules: Vec<String>,
    pub env: Vec<(String, String)>,
}

/// Called in new user, mount, IPC and UTS namespaces.
pub(crate) fn run(channel: UnixStream) -> ! {
    let Err(refusal) = become_python(&channel);
    give_up(&channel, refusal)
}

fn become_python(channel: &UnixStream) -> Result<Infallible, Error> {
    crate::process::leave_caller(channel).step("let go of the caller's files and terminal")?;
    let (orders, mut mounts): (Orders, _) =
        wire::receive(channel).step("receive the template's orders")?;
    if orders.private_network {
        sys::unshare(libc::CLONE_NEWNET).step("make a network namespace")?;
    }
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    match orders.own_user {
        Some(id) => change_user(id).step("change user")?,
        None => {
            mounts = orders
                .grants
                .iter()
                .map(open_grant)
                .collect::<Result<_, _>>()?
        }
    }
    orders.bounds.set().step("set resource limits")?;
    // It stays in the host's PID namespace, which alone is above every sandbox's.
    let copy = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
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
    wire::send(channel, &Ok::<_, Error>(()), &[]).step("report to the launcher")?;
    let mut python = Command::new(&orders.python);
    python
        .arg(Path::new(SCRIPTS).join(TEMPLATE.0))
        .args(orders.modules)
        .current_dir(WORKSPACE)
        .env_clear()
        .envs(orders.env);
    Err(failed("start Python", python.exec()))
}

/// Capabilities last until Python starts, which gets only the one.
fn change_user(id: u32) -> io::Result<()> {
    let sets = rustix::thread::capabilities(None)?;
    rustix::thread::set_keep_capabilities(true)?;
    identity::become_user(id, id, true)?;
    Ok(rustix::thread::set_capabilities(None, sets)?)
}

fn keep_capability() -> io::Result<()> {
    let mut sets = rustix::thread::capabilities(None)?;
    sets.inheritable = CapabilitySet::SYS_ADMIN;
    rustix::thread::set_capabilities(None, sets)?;
    rustix::thread::set_no_new_privs(true)?;
    Ok(rustix::thread::configure_capability_in_ambient_set(
        CapabilitySet::SYS_ADMIN,
        true,
    )?)
}
