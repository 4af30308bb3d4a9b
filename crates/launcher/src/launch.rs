//! The launcher's side of a launch: start init, give it what it cannot make itself, and verify it.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::OFlags;
use shutfast_api::Error;
use shutfast_policy::Policy;
use shutfast_protocol::Lifetime;
use shutfast_setup::machine::MachineView;
use shutfast_sys::process::{Child, DetachedMain};
use shutfast_sys::{network, procfs};

use crate::cgroup::{Cgroup, CgroupVersion, HostCgroups};
use crate::grants::ResolvedGrants;
use crate::handshake::{FdName, InitMessage, LauncherMessage};
use crate::identity::Identity;
use crate::inside::PROXY;
use crate::meter_files::MeterFiles;
use crate::overlay::Overlay;
use crate::plan::LaunchPlan;
use crate::resident::{Resident, ResidentRequest};
use crate::shared_root;
use crate::system_entry::SystemEntry;
use crate::verify::{InitObserver, InitReadback, verify_mounts};
use shutfast_setup::error::{SetupContext, namespaces_denied, unexpected_message};
use shutfast_setup::reply::first_error;
use shutfast_setup::spawn::{EntryPoint, SpawnMode, SpawnRequest, Spawned};

/// Init is the only task of shutfast's own in the sandbox's cgroup.
const OWN_TASKS: u64 = 1;

/// The entry point of a sandbox's init. `main` must call `run_init`. Init gets its network and cgroup namespaces later.
pub const fn init_entry_point(main: DetachedMain) -> EntryPoint {
    EntryPoint {
        name: "native",
        namespaces: libc::CLONE_NEWUSER
            | libc::CLONE_NEWNS
            | libc::CLONE_NEWPID
            | libc::CLONE_NEWIPC
            | libc::CLONE_NEWUTS,
        main,
    }
}

pub struct LaunchRequest<'a, 'b> {
    pub policy: &'a Policy,
    pub cgroups: &'a HostCgroups,
    /// The result of [`ResolvedGrants::mounted_natively`].
    pub grants: &'b ResolvedGrants,
    pub machine: &'b MachineView,
    pub system: &'b [SystemEntry],
    pub root_layers: Option<&'b Overlay>,
    pub workspace_layers: Option<&'b Overlay>,
    /// Whether root may make idmapped mounts.
    pub can_idmap: bool,
    /// The uid and gid that root's workload takes in place of its own.
    pub owner: Option<(u32, u32)>,
    pub spawner: Spawner<'b>,
    /// The result of [`init_entry_point`].
    pub entry: EntryPoint,
    /// Whether a template's fork will join the sandbox, and for how long.
    pub warm: Option<Lifetime>,
}

/// Who starts init.
#[derive(Clone, Copy)]
pub enum Spawner<'a> {
    Caller(SpawnMode),
    Resident {
        launcher: &'a Resident,
        /// The network namespace of a sandbox of this launcher's, all of whose processes have ended.
        spare_network: Option<BorrowedFd<'a>>,
    },
}

/// A sandbox that is still confining itself. Only [`Unverified::verify`] gives out its channel.
pub struct Unverified<'a> {
    // Fields are dropped in order, and a cgroup must be empty to be removed.
    init: Child,
    cgroup: Cgroup,
    channel: UnixStream,
    cgroups: &'a HostCgroups,
    plan: LaunchPlan,
    provisioned: Provisioned,
}

/// What the launcher keeps from provisioning init.
struct Provisioned {
    identity: Identity,
    observer: InitObserver,
    caveats: Vec<String>,
    proxy_listener: Option<OwnedFd>,
    reusable_network: Option<OwnedFd>,
}

/// A sandbox that the kernel has shown to be as its plan says. No other crate can make one. Dropping it ends
/// every process in the sandbox and removes its cgroup.
#[non_exhaustive]
pub struct NativeSandbox {
    // Fields are dropped in order, and a cgroup must be empty to be removed.
    /// When init dies, the kernel kills every other process in the sandbox.
    pub init: Child,
    pub cgroup: Cgroup,
    pub channel: UnixStream,
    pub plan: LaunchPlan,
    pub readback: InitReadback,
    pub meter_files: MeterFiles,
    /// A socket that listens at [`PROXY`] inside, if the policy has an allow-list.
    pub proxy_listener: Option<TcpListener>,
    /// Its network namespace, if a resident launcher could give that to a later sandbox.
    pub reusable_network: Option<OwnedFd>,
    pub caveats: Vec<String>,
}

/// Starts a sandbox, and returns without waiting for it to be confined. `cgroup` is new, or else empty.
pub fn launch<'a>(
    request: LaunchRequest<'a, '_>,
    mut cgroup: Cgroup,
) -> Result<Unverified<'a>, Error> {
    let LaunchRequest {
        policy, cgroups, ..
    } = request;
    let mut plan = LaunchPlan::new(
        policy,
        request.grants,
        request.system,
        request.root_layers,
        cgroups,
        request.machine,
        request.warm,
    )?;
    plan.workspace_layers = request.workspace_layers.cloned();
    plan.filter.moves_folders = plan.workspace_layers.is_some() || plan.root_layers.is_some();
    cgroup.create(cgroups, CgroupVersion::V2, policy, OWN_TASKS)?;
    let Spawned {
        process: init,
        channel,
        network,
    } = spawn_in_cgroup(
        &cgroup,
        |folder| spawn_init(&request, &plan, folder),
        |error| namespaces_denied("make the namespaces", error),
    )?;
    let provisioned = provision(&request, &init, &channel, network, &mut plan, &mut cgroup)
        .map_err(|own| first_error(&channel, own))?;
    Ok(Unverified {
        init,
        cgroup,
        channel,
        cgroups,
        plan,
        provisioned,
    })
}

/// Has `spawn` start a process in the v2 folder of `cgroup`, if it has one. `on_error` words a failure to start.
pub fn spawn_in_cgroup(
    cgroup: &Cgroup,
    spawn: impl Fn(Option<BorrowedFd>) -> io::Result<Spawned>,
    on_error: fn(io::Error) -> Error,
) -> Result<Spawned, Error> {
    let Some(folder) = cgroup.open_v2_folder().context("open the cgroup")? else {
        return spawn(None).map_err(on_error);
    };
    match spawn(Some(folder.as_fd())) {
        // Container engines hide clone3, so the process is moved once it has started.
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
            let spawned = spawn(None).map_err(on_error)?;
            let pid = spawned.process.id().as_raw_pid().to_string();
            procfs::write_at(folder.as_fd(), "cgroup.procs", &pid).context("join the cgroup")?;
            Ok(spawned)
        }
        spawned => spawned.map_err(on_error),
    }
}

fn spawn_init(
    request: &LaunchRequest,
    plan: &LaunchPlan,
    cgroup: Option<BorrowedFd>,
) -> io::Result<Spawned> {
    match request.spawner {
        Spawner::Caller(mode) => SpawnRequest::new(mode, request.entry).spawn_into(cgroup),
        Spawner::Resident {
            launcher,
            spare_network,
        } => {
            let order = ResidentRequest {
                entry: request.entry,
                owner: request.owner,
                inside_id: plan.inside_id(),
                // The proxy's socket is made with its namespace.
                wants_network: plan.private_network && request.policy.network.allow.is_empty(),
                spare_network,
            };
            launcher.spawn(order, cgroup)
        }
    }
}

/// Does for init what it cannot do itself, and what can be done while it builds its root.
fn provision(
    request: &LaunchRequest,
    init: &Child,
    channel: &UnixStream,
    reusable_network: Option<OwnedFd>,
    plan: &mut LaunchPlan,
    cgroup: &mut Cgroup,
) -> Result<Provisioned, Error> {
    let path = format!("/proc/{}", init.id().as_raw_pid());
    let process = procfs::open(path, OFlags::PATH).context("find the sandbox in /proc")?;
    let identity = Identity::choose(init.id()).context("choose the sandbox's user")?;
    let identity = identity.or_owner(request.owner);
    let mut shared_namespaces = Vec::new();
    match request.spawner {
        Spawner::Caller(_) => {
            let mapped = identity.map(process.as_fd(), plan.inside_id());
            mapped.map_err(|error| namespaces_denied("map the sandbox's user", error))?;
        }
        Spawner::Resident { launcher, .. } => {
            shared_namespaces.extend(launcher.namespaces);
            plan.shared_root = launcher.shared_root;
        }
    }
    if plan.shared_root.is_some() {
        plan.system = shared_root::entries_within(request.system);
    }
    // Once init has changed its user, only root could open this.
    let mut network_owner = None;
    if plan.private_network && reusable_network.is_none() {
        let opened = procfs::open_at(&process, "ns/user", OFlags::RDONLY);
        network_owner = Some(opened.context("open the user namespace")?);
    }
    plan.receives_network = network_owner.is_some();
    plan.separate_user = identity.is_separate();
    plan.idmaps = plan.separate_user && request.can_idmap;
    let message = LauncherMessage::Plan(Box::new(plan.clone()));
    message
        .send(channel, &[])
        .context("send the plan to the sandbox")?;

    // The network namespace is the slowest thing to make, so it is made here while init builds its root.
    let mut resources = Vec::new();
    let mut proxy_listener = None;
    let mut new_network = None;
    if let Some(owner) = network_owner {
        let has_proxy = !request.policy.network.allow.is_empty();
        let (namespace, listener) =
            network::make_namespace(owner.as_fd(), has_proxy.then_some(PROXY))
                .map_err(|error| namespaces_denied("make a network namespace", error))?;
        new_network = Some(namespace);
        proxy_listener = listener;
    }
    let network = new_network.as_ref().or(reusable_network.as_ref());
    let observer = InitObserver::open(process.as_fd(), shared_namespaces, network)?;
    resources.extend(new_network.map(|namespace| (FdName::NetworkNamespace, namespace)));
    cgroup.create(
        request.cgroups,
        CgroupVersion::V1,
        request.policy,
        OWN_TASKS,
    )?;
    for file in cgroup
        .open_join_files(CgroupVersion::V1)
        .context("open the cgroup")?
    {
        resources.push((FdName::CgroupJoin, file));
    }
    let mut caveats = cgroup.caveats();
    if plan.idmaps {
        for mount in identity.open_as_owner(&plan.host_mounts(), &mut caveats)? {
            resources.push((FdName::GrantMount, mount));
        }
    }
    let fds: Vec<(FdName, BorrowedFd)> = resources
        .iter()
        .map(|(name, fd)| (*name, fd.as_fd()))
        .collect();
    LauncherMessage::Resources
        .send(channel, &fds)
        .context("send the sandbox its parts")?;
    Ok(Provisioned {
        identity,
        observer,
        caveats,
        proxy_listener,
        reusable_network,
    })
}

impl Unverified<'_> {
    /// Waits for init to confine itself, and checks the result against the plan.
    pub fn verify(self) -> Result<NativeSandbox, Error> {
        let (InitMessage::RootBuilt(expected), mut fds) = InitMessage::receive(&self.channel)?
        else {
            return Err(unexpected_message());
        };
        let table = fds
            .take(FdName::MountTable)
            .context("read the sandbox's mounts")?;
        verify_mounts(&expected, table)?;
        // Init is still busy, so this takes no time from the launch.
        self.cgroups.remove_abandoned();

        let (InitMessage::Confined(readback), fds) = InitMessage::receive(&self.channel)? else {
            return Err(unexpected_message());
        };
        let Provisioned {
            identity,
            observer,
            caveats,
            proxy_listener,
            reusable_network,
        } = self.provisioned;
        observer.verify(&self.plan, &identity, &self.cgroup, &readback)?;
        let meter_files = MeterFiles::from_named(fds).context("open the sandbox's meter")?;
        Ok(NativeSandbox {
            init: self.init,
            cgroup: self.cgroup,
            channel: self.channel,
            plan: self.plan,
            readback,
            meter_files,
            proxy_listener: proxy_listener.map(TcpListener::from),
            reusable_network,
            caveats,
        })
    }
}
