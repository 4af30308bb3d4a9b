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

use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_launcher::error::{SetupContext, setup_error};
use shutfast_launcher::reply::{exit_with_error, send_reply};
use shutfast_launcher::resource_limits::ResourceLimits;
use shutfast_launcher::{
    EntryPoint, Grant, HOSTNAME, MachineView, OpenedSystem, RootBuilder, SCRIPTS, Symlink,
    SystemEntry, WORKSPACE, identity,
};
use shutfast_protocol::wire;
use shutfast_sys::process;

/// The first is the script, and imports the others.
const SOURCES: [(&str, &str); 7] = [
    ("template.py", include_str!("template.py")),
    ("rehearsal.py", include_str!("rehearsal.py")),
    ("_shutfast_confine.py", include_str!("_shutfast_confine.py")),
    ("_shutfast_depth.py", include_str!("_shutfast_depth.py")),
    ("_shutfast_pages.py", include_str!("_shutfast_pages.py")),
    ("_shutfast_fork.py", include_str!("_shutfast_fork.py")),
    ("_shutfast_job.py", include_str!("_shutfast_job.py")),
];
const TUNABLES: &str = "GLIBC_TUNABLES";
/// For the caches that imports write.
const DISK_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct TemplatePlan {
    pub grants: Vec<Grant>,
    pub links: Vec<Symlink>,
    pub system: Vec<SystemEntry>,
    pub private_network: bool,
    /// The launcher is root, so the template gets this uid, which nothing else has.
    pub own_user: Option<u32>,
    /// Libraries size themselves as they are imported, so the template has a sandbox's size.
    pub machine: MachineView,
    pub python: OsString,
    pub modules: Vec<String>,
    pub env: Vec<(String, String)>,
}

/// The template stays in its launcher's user and PID namespaces, which are above those of its sandboxes.
pub(crate) const ENTRY_POINT: EntryPoint = EntryPoint {
    name: "template",
    namespaces: libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS,
    main: run,
};

fn run(channel: UnixStream, detached: io::Result<()>) -> i32 {
    let Err(error) = become_python(&channel, detached);
    exit_with_error(&channel, error)
}

fn become_python(channel: &UnixStream, detached: io::Result<()>) -> Result<Infallible, Error> {
    detached.context("let go of the caller's files and terminal")?;
    let (plan, mut mounts): (TemplatePlan, _) =
        wire::receive(channel).context("receive the template's orders")?;
    if plan.private_network {
        process::unshare(libc::CLONE_NEWNET).context("make a network namespace")?;
    }
    rustix::system::sethostname(HOSTNAME.as_bytes()).context("set the host name")?;
    let system = OpenedSystem::open(&plan.system)?;
    // The launcher sends the grants only if it has idmapped them.
    if mounts.is_empty() {
        for grant in &plan.grants {
            mounts.push(grant.open_restricted_mount()?);
        }
    }
    if let Some(id) = plan.own_user {
        change_user(id).context("change user")?;
    }
    let pinning = ResourceLimits {
        cpus: plan.machine.cpus.clone(),
        ..ResourceLimits::default()
    };
    pinning.apply().context("set resource limits")?;
    RootBuilder::enter(Some(DISK_BYTES), system, &plan.machine, None)?.finish(
        &plan.grants,
        &plan.links,
        mounts,
    )?;
    for (name, source) in SOURCES {
        fs::write(Path::new(SCRIPTS).join(name), source).context("write the template's code")?;
    }
    keep_capability().context("keep the capability to join sandboxes")?;
    rustix::stdio::dup2_stdin(channel.as_fd()).context("pass on the channel")?;
    send_reply(channel, (), &[]).context("report to the launcher")?;
    let tunables = tunables(&plan.env);
    let mut python = Command::new(&plan.python);
    python
        .arg(Path::new(SCRIPTS).join(SOURCES[0].0))
        .args(plan.modules)
        .current_dir(WORKSPACE)
        .env_clear()
        .envs(plan.env)
        .env(TUNABLES, tunables);
    Err(setup_error("start Python", python.exec()))
}

/// The kernel forgets a fork's restartable sequences, since its parent only borrows the template's memory. glibc
/// would not know, so it is told to register none.
fn tunables(env: &[(String, String)]) -> String {
    let own = "glibc.pthread.rseq=0";
    match env.iter().find(|(name, _)| name == TUNABLES) {
        Some((_, operators)) => format!("{operators}:{own}"),
        None => own.into(),
    }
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
