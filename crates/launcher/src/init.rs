//! Init, the sandbox's first process, confines itself. `confine` lists the steps in the order in which they happen.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::process::DumpableBehavior;
use rustix::thread::{CapabilitySet, LinkNameSpaceType};
use shutfast_api::Error;
use shutfast_sys::{credentials, mounts, process};

use crate::handshake::{FdName, InitMessage, LauncherMessage, NamedFds};
use crate::inside::HOSTNAME;
use crate::landlock::ScopeExceptions;
use crate::meter_files::MeterFiles;
use crate::plan::LaunchPlan;
use crate::rootfs::{self, RootBuilder};
use crate::seccomp::SyscallFilter;
use crate::system_entry::OpenedSystem;
use crate::verify::verify_inside;
use crate::warm::WarmJoin;
use crate::{cgroup, identity, landlock};
use shutfast_setup::error::{SetupContext, confirm, unexpected_message};
use shutfast_setup::reply::exit_with_error;

/// What init holds once it is confined.
#[non_exhaustive]
pub struct ConfinedInit {
    /// A /proc of the sandbox that is mounted nowhere, and from which no workload can hide.
    pub proc: OwnedFd,
    /// The seccomp listener, if the filter passes calls to the guest.
    pub listener: Option<OwnedFd>,
    pub plan: Box<LaunchPlan>,
    pub has_landlock: bool,
    pub warm: Option<WarmJoin>,
}

/// Confines this process, and then calls `guest_main`, whose result is the exit status. The first two
/// arguments are those of a [`process::DetachedMain`].
pub fn run_init(
    channel: UnixStream,
    detached: io::Result<()>,
    guest_main: fn(UnixStream, ConfinedInit) -> i32,
) -> i32 {
    match confine(&channel, detached) {
        Ok(confined) => guest_main(channel, confined),
        Err(error) => exit_with_error(&channel, error),
    }
}

fn confine(channel: &UnixStream, detached: io::Result<()>) -> Result<ConfinedInit, Error> {
    detached.context("let go of the caller's files and terminal")?;
    rustix::thread::set_name(c"shutfast-guest").context("name the first process")?;
    let (message, _) = LauncherMessage::receive(channel).context("receive the plan")?;
    let LauncherMessage::Plan(plan) = message else {
        return Err(unexpected_message());
    };

    let mut system = OpenedSystem::open(&plan.system)?;
    system.shows_host = plan.root_layers.is_none();
    // Grants are opened with the launcher's ids, while the host's files are in reach.
    let host_mounts = plan.host_mounts();
    let mut grant_mounts = Vec::new();
    if !plan.idmaps {
        for grant in &host_mounts {
            grant_mounts.push(grant.open_restricted_mount()?);
        }
    }
    // Capabilities in the new user namespace survive this, because it is no change away from that namespace's root.
    let id = plan.inside_id();
    identity::become_user(id, id, plan.separate_user).context("change user")?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).context("set the host name")?;
    let proc = rootfs::mount_unhidden_proc(&plan).context("mount a private /proc")?;
    let mut root = RootBuilder::enter(plan.disk_bytes, system, &plan.machine, plan.shared_root)?;
    // The launcher is still making the network namespace, so this takes no time from the launch.
    let filter = SyscallFilter::compile(plan.filter).context("make the system-call filter")?;

    let (message, mut resources) =
        LauncherMessage::receive(channel).context("receive the sandbox's parts")?;
    let LauncherMessage::Resources = message else {
        return Err(unexpected_message());
    };
    join_cgroup_and_network(&plan, &mut resources)?;
    grant_mounts.extend(resources.take_all(FdName::GrantMount));
    confirm(
        grant_mounts.len() == host_mounts.len(),
        "every grant was opened",
    )?;
    let grant_mounts = root.mount_layers(&plan, grant_mounts)?;
    let expected = root.finish(&plan.grants, &plan.links, grant_mounts)?;
    let table = mounts::open().context("open the table of mounts")?;
    InitMessage::RootBuilt(expected).send(channel, &[(FdName::MountTable, table.as_fd())])?;

    let meter_files = MeterFiles::open(&plan, proc).context("open the sandbox's meter")?;
    let proc = meter_files.proc.as_fd();
    plan.limits.apply().context("set resource limits")?;
    drop_privileges(plan.kept_capabilities()).context("drop privileges")?;
    let landlock_abi =
        shutfast_sys::landlock::abi_version().context("ask for Landlock's version")?;
    let warm = WarmJoin::prepare(&plan, landlock_abi, proc)?;
    if let Some(abi) = landlock_abi {
        let exceptions = match &warm {
            Some(warm) => warm.init_exceptions(&plan),
            None => ScopeExceptions::default(),
        };
        landlock::enforce(abi, plan.private_network, proc, &exceptions)
            .context("apply Landlock")?;
    }
    // The filter comes last, so that it need not allow the calls that set-up makes.
    let installed = filter.install().context("install the system-call filter")?;
    let (listener, listener_flags) = installed.unzip();

    let readback = verify_inside(&plan, landlock_abi, listener_flags)?;
    InitMessage::Confined(readback).send(channel, &meter_files.named())?;
    Ok(ConfinedInit {
        proc: meter_files.proc,
        listener,
        plan,
        has_landlock: landlock_abi.is_some(),
        warm,
    })
}

fn join_cgroup_and_network(plan: &LaunchPlan, resources: &mut NamedFds) -> Result<(), Error> {
    cgroup::join(&resources.take_all(FdName::CgroupJoin))?;
    // A cgroup namespace is rooted at the cgroups that its maker is in, so it is made after joining them.
    process::unshare(libc::CLONE_NEWCGROUP).context("make a cgroup namespace")?;
    if plan.receives_network {
        let action = "enter the network namespace";
        let network = resources.take(FdName::NetworkNamespace).context(action)?;
        let kind = Some(LinkNameSpaceType::Network);
        rustix::thread::move_into_link_name_space(network.as_fd(), kind).context(action)?;
    }
    Ok(())
}

fn drop_privileges(kept: CapabilitySet) -> io::Result<()> {
    credentials::drop_bounding_set(kept)?;
    credentials::drop_capabilities(kept)?;
    // A workload has the same uid, and could otherwise read or trace init.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(())
}
