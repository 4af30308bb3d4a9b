//! The host's side of a launch: start the sandbox's first process, supply it, and prove it.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::fs::{FileType, Mode, OFlags};
use serde::de::DeserializeOwned;
use shutfast_api::{Cause, Error, Guarantee};
use shutfast_policy::Policy;
use shutfast_protocol::wire;

use crate::bounds::{self, Bounds};
use crate::cgroup::{Cgroups, Controller, Group, Version};
use crate::disk::DiskMeter;
use crate::grants::ResolvedGrants;
use crate::growth::GrantMeter;
use crate::identity::Identity;
use crate::jail::Jail;
use crate::meter::{IpcTables, Meter, Network, SocketTable};
use crate::plan::{Parts, Plan};
use crate::process::Child;
use crate::process_table::ProcessTable;
use crate::proof::{self, Made, Watch};
use crate::spawn_mode::{Kind, SpawnMode};
use crate::step::{Step, failed};
use crate::warm::{self, Company, Template};
use crate::{network, seccomp, sys};

/// Set-up takes milliseconds, but a grant may be on a slow network file system.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);

/// A sandbox that is still confining itself. Its channel can be had only by proving it.
pub struct Unverified<'a> {
    // Dropped in this order, as in `Jail`.
    init: Child,
    group: Group,
    channel: UnixStream,
    policy: &'a Policy,
    cgroups: &'a Cgroups,
    plan: Plan,
    supplied: Supplied,
    template: Option<&'a Template>,
}

struct Supplied {
    identity: Identity,
    watch: Watch,
    caveats: Vec<String>,
    proxy_listener: Option<OwnedFd>,
}

/// Starts a sandbox whose first process will become the guest.
pub fn launch<'a>(
    policy: &'a Policy,
    visible: &ResolvedGrants,
    cgroups: &'a Cgroups,
    spawn_mode: SpawnMode,
    warm: Option<(&'a Template, Company)>,
) -> Result<Unverified<'a>, Error> {
    let mut plan = Plan {
        warm: warm.map(|(_, company)| company),
        ..plan(policy, visible, cgroups)?
    };
    let template = warm.map(|(template, _)| template);
    let mut group = Group::new();
    group.make(cgroups, Version::V2, policy, 1)?;
    let (init, channel) = match template {
        Some(template) => start(&group, spawn_mode, Kind::Nested, Some(template.users())),
        None => start(&group, spawn_mode, Kind::Namespaced, None),
    }?;
    let supplied = supply(&init, &channel, &mut plan, &mut group, cgroups, policy);
    let supplied = supplied.map_err(|own| explain(&channel, own))?;
    Ok(Unverified {
        init,
        group,
        channel,
        policy,
        cgroups,
        plan,
        supplied,
        template,
    })
}

impl Unverified<'_> {
    /// The socket that listens for the proxy inside, if the policy has an allow-list.
    pub fn take_proxy_listener(&mut self) -> Option<TcpListener> {
        self.supplied.proxy_listener.take().map(Into::into)
    }

    pub fn prove(self, visible: &ResolvedGrants) -> Result<(Jail, UnixStream), Error> {
        // Bound in this order so that, on a refusal, the process goes before its cgroup.
        let Self {
            group,
            init,
            channel,
            policy,
            cgroups,
            plan,
            supplied,
            template,
        } = self;
        let Supplied {
            identity,
            watch,
            caveats,
            ..
        } = supplied;
        let (mounted, table): (Vec<_>, _) = recv_reply(&channel)?;
        proof::confirm_mounts(&mounted, table.into_iter().next())?;
        cgroups.sweep();
        let (confirmed, metered) = recv_reply(&channel)?;
        let made = Made {
            policy,
            plan: &plan,
            identity: &identity,
            group: &group,
            cgroups,
            caveats,
        };
        let proof = watch.prove(made, &confirmed)?;
        let memory_limit = policy.limits.memory.0;
        if let (Some(template), [processes, root, ..]) = (template, &metered[..]) {
            warm::adopt(
                template,
                &channel,
                (&plan, &confirmed),
                &group,
                (processes.as_fd(), root.as_fd()),
            )?;
        }
        let mut meter = meter(metered, plan.private_network)?;
        if plan.filter.count_memfds {
            meter
                .room(memory_limit)
                .step("measure the sandbox's memory")?;
        }
        let disk = plan.measured_workspace.map(|folder| {
            DiskMeter::new(
                vec![folder.into()],
                &visible.writable,
                policy.limits.disk.0,
                Some(&meter),
            )
        });
        let disk = disk.transpose().step("measure the workspace")?;
        let grants = GrantMeter::new(policy, visible).step("measure the granted folders")?;
        let jail = Jail {
            init,
            ward: None,
            group,
            meter,
            disk,
            grants,
            memory_limit,
            memory_kills: 0,
            proof,
        };
        Ok((jail, channel))
    }
}

fn plan(policy: &Policy, visible: &ResolvedGrants, cgroups: &Cgroups) -> Result<Plan, Error> {
    let limits = &policy.limits;
    let pinned_cpus = bounds::pinned_cpus(policy, cgroups)?;
    let measured_workspace = visible
        .lasting_workspace
        .clone()
        .filter(|_| policy.requires(Guarantee::Disk));
    let measured = measured_workspace.is_some();
    let measures_grants = GrantMeter::is_needed(policy, visible);
    let supervises_memory = cgroups.lacks(policy, Guarantee::Memory, Controller::Memory);
    let measures_sockets = policy.requires(Guarantee::Memory)
        && policy.requires(Guarantee::Network)
        && cgroups.offers(Controller::Memory) != Some(Version::V2);
    Ok(Plan {
        measured_workspace,
        measures_grants,
        measures_sockets,
        lasting_workspace: visible.lasting_workspace.clone(),
        grants: visible.grants.clone(),
        links: visible.links.clone(),
        separate_user: false,
        private_network: policy.requires(Guarantee::Network),
        disk_bytes: policy.requires(Guarantee::Disk).then_some(limits.disk.0),
        bounds: Bounds {
            // It would apply in the operator's folders too.
            most_file_bytes: (measured && policy.write.is_empty()).then_some(limits.disk.0),
            // One more for the guest, and another so that a cgroup, which counts refusals, is met first.
            most_tasks: policy.requires(Guarantee::Pids).then_some(
                u64::from(limits.pids.0)
                    + 1
                    + u64::from(cgroups.offers(Controller::Pids).is_some()),
            ),
            pinned_cpus,
            supervised_memory: supervises_memory.then_some(limits.memory.0),
        },
        filter: seccomp::Options {
            allow_list: policy.requires(Guarantee::Syscalls),
            deny_setid_bits: visible.grants.iter().any(|grant| grant.writable),
            deny_reserving: measured || measures_grants,
            deny_affinity: pinned_cpus.is_some(),
            count_memfds: supervises_memory,
            bound_buffers: supervises_memory,
            ward: None,
        },
        warm: None,
    })
}

pub(crate) fn start(
    group: &Group,
    spawn_mode: SpawnMode,
    kind: Kind,
    users: Option<BorrowedFd>,
) -> Result<(Child, UnixStream), Error> {
    let cgroup_fd = group.cgroup_fd().step("open the cgroup")?;
    let refuse = |error| match kind {
        Kind::Namespaced | Kind::Nested => namespaces_denied("make the namespaces", error),
        _ => failed("start the warden", error),
    };
    match (
        spawn_mode.start(kind, cgroup_fd.as_ref().map(AsFd::as_fd), users),
        cgroup_fd,
    ) {
        // Container engines hide clone3.
        (Err(error), Some(folder)) if error.raw_os_error() == Some(libc::ENOSYS) => {
            let (init, channel) = spawn_mode.start(kind, None, users).map_err(refuse)?;
            sys::write_at(
                folder.as_fd(),
                "cgroup.procs",
                &init.id().as_raw_pid().to_string(),
            )
            .step("join the cgroup")?;
            Ok((init, channel))
        }
        (born, _) => born.map_err(refuse),
    }
}

/// Does for the first process what it cannot do, or what can be done meanwhile.
fn supply(
    init: &Child,
    channel: &UnixStream,
    plan: &mut Plan,
    group: &mut Group,
    cgroups: &Cgroups,
    policy: &Policy,
) -> Result<Supplied, Error> {
    let process = format!("/proc/{}", init.id().as_raw_pid());
    let process = rustix::fs::open(process, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let process = process.step("find the sandbox in /proc")?;
    let identity = Identity::choose(init.id()).step("choose the sandbox's user")?;
    if plan.warm.is_none() {
        identity
            .map(process.as_fd())
            .map_err(|error| namespaces_denied("map the sandbox's user", error))?;
    }
    // Once it has changed user, only root could open this.
    let users = rustix::fs::openat(
        &process,
        "ns/user",
        OFlags::RDONLY | OFlags::CLOEXEC,
        Mode::empty(),
    );
    let users = users.step("open the user namespace")?;
    plan.separate_user = identity.is_separate();
    wire::send(channel, plan, &[]).step("send the plan to the sandbox")?;

    let with_proxy = !policy.network.allow.is_empty();
    let network = plan
        .private_network
        .then(|| network::make(users.as_fd(), with_proxy))
        .transpose();
    let (network, proxy_listener) = network
        .map_err(|error| namespaces_denied("make a network namespace", error))?
        .unzip();
    let watch = Watch::open(process.as_fd())?;
    group.make(cgroups, Version::V1, policy, 1)?;
    let mut files = group.doors().step("open the cgroup")?;
    let parts = Parts {
        cgroup_join_fds: files.len(),
    };
    files.extend(network);
    let mut caveats = group.caveats();
    if plan.separate_user {
        files.extend(identity.open_as_owner(&plan.grants, &mut caveats)?);
    }
    let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    wire::send(channel, &parts, &files).step("send the sandbox its parts")?;
    Ok(Supplied {
        identity,
        watch,
        caveats,
        proxy_listener: proxy_listener.flatten(),
    })
}

pub(crate) fn namespaces_denied(action: &str, error: io::Error) -> Error {
    let remedy = "allow unprivileged user namespaces: `shutfast doctor` says how on this host";
    let cause = match error.raw_os_error() {
        Some(libc::ENOSPC) => Cause::NamespacesUsedUp,
        _ => Cause::HostUnsuitable,
    };
    Error::unavailable(format_args!("could not {action}: {error}"), remedy).caused_by(cause)
}

/// The first process's next answer, or its reason for giving up.
pub(crate) fn recv_reply<T: DeserializeOwned>(
    channel: &UnixStream,
) -> Result<(T, Vec<OwnedFd>), Error> {
    let listen = || {
        channel.set_read_timeout(Some(SETUP_TIMEOUT))?;
        let answer: (Result<T, (Cause, Error)>, _) = wire::receive(channel)?;
        channel.set_read_timeout(None).map(|()| answer)
    };
    let (answer, files) = listen().step("hear from the sandbox's first process")?;
    let answer = answer.map_err(|(cause, error)| error.caused_by(cause))?;
    Ok((answer, files))
}

/// If the first process has already given up, its reason is the cause of ours.
pub(crate) fn explain(channel: &UnixStream, own: Error) -> Error {
    let waiting = rustix::io::ioctl_fionread(channel).is_ok_and(|bytes| bytes > 0);
    waiting
        .then(|| recv_reply::<()>(channel).err())
        .flatten()
        .unwrap_or(own)
}

fn meter(files: Vec<OwnedFd>, private_network: bool) -> Result<Meter, Error> {
    let mut files = files.into_iter().peekable();
    let opened = files
        .next()
        .zip(files.next())
        .ok_or(io::ErrorKind::NotFound);
    let (processes, root) = opened.step("open the sandbox's meter")?;
    let is_socket = |file: &OwnedFd| {
        rustix::fs::fstat(file)
            .is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_socket())
    };
    let sockets = files.next_if(is_socket).map(SocketTable);
    let network = if private_network {
        Network::Private(sockets)
    } else {
        Network::Host {
            has_internet_sockets: true,
        }
    };
    let ipc = files.collect::<Vec<_>>().try_into().ok().map(IpcTables);
    Ok(Meter::new(ProcessTable::of(processes), root, ipc, network))
}
