//! The sandbox's first process confines itself, top to bottom, and then becomes the guest.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::process::DumpableBehavior;
use rustix::thread::LinkNameSpaceType;
use shutfast_api::Error;
use shutfast_protocol::wire;

use crate::landlock::Leeway;
use crate::meter::{IpcTables, SocketTable};
use crate::plan::{Grant, HOME, INSIDE_ID, Parts, Plan, WORKSPACE};
use crate::process::{Guest, GuestContext};
use crate::rootfs::{HOSTNAME, Root};
use crate::step::{Step, confirm};
use crate::warm::{self, Company};
use crate::{ProcessTable, identity, landlock, mounts, proof, seccomp, sys};

/// Called in new user, mount, PID, IPC and UTS namespaces.
pub(crate) fn run(channel: UnixStream, guest: Guest) -> ! {
    match confine(&channel) {
        Ok(context) => sys::exit(guest(channel, context)),
        Err(refusal) => give_up(&channel, refusal),
    }
}

pub(crate) fn give_up(channel: &UnixStream, refusal: Error) -> ! {
    let told = wire::send(channel, &Err::<(), _>((refusal.cause, refusal)), &[]);
    sys::exit(if told.is_ok() { 1 } else { 2 })
}

fn confine(channel: &UnixStream) -> Result<GuestContext, Error> {
    crate::process::leave_caller(channel).step("let go of the caller's files and terminal")?;
    let (plan, _): (Plan, _) = wire::receive(channel).step("receive the plan")?;
    // Capabilities in the new namespace survive this, because it has no root to change from.
    identity::become_user(INSIDE_ID, INSIDE_ID, plan.separate_user).step("change user")?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    let own_grants = plan.grants.iter().filter(|_| !plan.separate_user);
    let mut grant_mounts = own_grants.map(open_grant).collect::<Result<Vec<_>, _>>()?;
    let processes = mount_unhidden_proc().step("mount a private /proc")?;
    let root = Root::enter(plan.disk_bytes, plan.private_network, None)?;
    let filter = seccomp::Filter::compile(plan.filter);

    let (Parts { cgroup_join_fds }, parts) =
        wire::receive(channel).step("receive the sandbox's parts")?;
    let mut parts = parts.into_iter();
    for door in parts.by_ref().take(cgroup_join_fds) {
        rustix::io::write(door, b"0").step("join the cgroup")?;
    }
    sys::unshare(libc::CLONE_NEWCGROUP).step("make a cgroup namespace")?;
    for network in parts.by_ref().take(plan.private_network.into()) {
        rustix::thread::move_into_link_name_space(
            network.as_fd(),
            Some(LinkNameSpaceType::Network),
        )
        .step("enter the network namespace")?;
    }
    grant_mounts.extend(parts);
    confirm(
        grant_mounts.len() == plan.grants.len(),
        "every grant was opened",
    )?;
    let mounted = root.finish(&plan.grants, &plan.links, grant_mounts)?;
    let table = mounts::open().step("open the table of mounts")?;
    wire::send(channel, &Ok::<_, Error>(mounted), &[table.as_fd()])
        .step("report to the launcher")?;
    let metered = open_for_meter(&plan).step("open the sandbox's meter")?;
    plan.bounds.set().step("set resource limits")?;
    shed_privileges().step("drop privileges")?;
    let landlock_abi = sys::landlock_abi().step("ask for Landlock's version")?;
    let namespace_fds = plan
        .warm
        .map(|_| warm::namespace_fds(plan.private_network))
        .transpose()
        .step("open the namespaces")?;
    let forks_rules = landlock_abi
        .map(|abi| apply_landlock(abi, &plan, &processes))
        .transpose()
        .step("apply Landlock")?;
    // Last, so that the filter need not allow what set-up uses.
    let mut memfd_requests =
        Vec::from_iter(filter.install().step("install the system-call filter")?);
    let confirmed = proof::confirm_inside(&plan, landlock_abi, !memfd_requests.is_empty())?;
    let files: Vec<_> = [&processes]
        .into_iter()
        .chain(&metered)
        .map(AsFd::as_fd)
        .collect();
    wire::send(channel, &Ok::<_, Error>(confirmed), &files).step("report to the launcher")?;
    let own_binary_exposed = landlock_abi.is_none();
    let adopted = plan
        .warm
        .zip(namespace_fds)
        .map(|(company, namespace_fds)| {
            warm::await_child(channel, company, namespace_fds, forks_rules.flatten())
        });
    let (warm_child, its_requests) = adopted
        .transpose()
        .step("receive the forked Python")?
        .unzip();
    memfd_requests.extend(its_requests.flatten());
    Ok(GuestContext {
        memfd_requests,
        warm_child,
        own_binary_exposed,
        ..GuestContext::new(ProcessTable::of(processes))
    })
}

/// Returns the rules for a template's fork, if one is to come.
fn apply_landlock(abi: u32, plan: &Plan, processes: &OwnedFd) -> io::Result<Option<OwnedFd>> {
    let is_the_hosts = |folder: &str| {
        let mut grants = plan
            .grants
            .iter()
            .filter(|grant| Some(&grant.source) != plan.lasting_workspace.as_ref());
        grants.any(|grant| {
            Path::new(&grant.target).starts_with(folder)
                || Path::new(folder).starts_with(&grant.target)
        })
    };
    let private = ["/tmp", "/var/tmp", "/dev/shm", "/run", HOME, WORKSPACE].into_iter();
    let private: Vec<_> = private
        .filter(|folder| plan.warm.is_some() && !is_the_hosts(folder))
        .collect();
    let (own, forks) = match plan.warm {
        None => (Leeway::default(), None),
        Some(Company::Alone) => (
            Leeway {
                signals: true,
                sockets: None,
            },
            Some(Leeway::default()),
        ),
        Some(Company::Shared) => {
            let both = Leeway {
                signals: true,
                sockets: Some(&private),
            };
            (both, Some(both))
        }
    };
    let rules =
        forks.map(|leeway| landlock::rules(abi, plan.private_network, processes.as_fd(), leeway));
    landlock::enforce(abi, plan.private_network, processes.as_fd(), own)?;
    Ok(rules.transpose()?.and_then(Into::into))
}

pub(crate) fn open_grant(grant: &Grant) -> Result<OwnedFd, Error> {
    let mount = grant.open().step(format_args!("open {}", grant.name()))?;
    sys::restrict_mount(mount.as_fd(), c"", grant.attributes(), true, None)
        .step(format_args!("restrict the mount of {}", grant.name()))?;
    Ok(mount)
}

/// A workload can hide from the /proc that it sees. This one is for the guest and the meter.
fn mount_unhidden_proc() -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_set_string(&context, "subset", "pid")?;
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC
        | crate::rootfs::proc_access_times()?.1;
    let mount = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    if rustix::fs::readlinkat(&mount, "self", Vec::new())?.as_bytes() != b"1" {
        return Err(io::Error::other(
            "it shows other processes than the sandbox's",
        ));
    }
    Ok(mount)
}

/// The root, then the table of sockets and the IPC tables if they are needed and the kernel has them.
fn open_for_meter(plan: &Plan) -> io::Result<Vec<OwnedFd>> {
    let mut files = vec![rustix::fs::open(
        "/",
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?];
    if plan.measures_sockets
        && let Some(SocketTable(socket)) = SocketTable::open()?
    {
        files.push(socket);
    }
    if plan.bounds.supervised_memory.is_some()
        && let Some(IpcTables(tables)) = IpcTables::open()?
    {
        files.extend(tables);
    }
    Ok(files)
}

fn shed_privileges() -> io::Result<()> {
    sys::drop_bounding_set()?;
    identity::shed_capabilities()?;
    Ok(rustix::process::set_dumpable_behavior(
        DumpableBehavior::NotDumpable,
    )?)
}
