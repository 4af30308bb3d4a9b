//! Namespaces, a fresh root, Landlock, seccomp and no capabilities, on the host's own kernel.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::process::Pid;
use shutfast_api::{BackendName, Error, Feature, Guarantee, Held, Mechanism};
use shutfast_guest::GuestContext;
use shutfast_launcher::cgroup::{Cgroup, Controller, HostCgroups};
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::reply::exit_with_error;
use shutfast_launcher::{
    ConfinedInit, EntryPoint, HOME, LaunchRequest, MeterFiles, NativeSandbox, PRIVATE_BIN,
    ResolvedGrants, SCRIPTS, Spawner, Unverified, WORKSPACE, init_entry_point,
    resident_entry_point, run_init, run_resident, run_shared_root, shared_root_entry_point,
};
use shutfast_meter::{IpcTables, Meter, ProcessTable, SocketScope, SocketTable};
use shutfast_policy::{Limits, Policy};
use shutfast_protocol::Lifetime;
use shutfast_sys::process::Child;
use shutfast_sys::procfs;
use shutfast_system::{SystemView, user_files};

use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::confined_process;
use crate::confined_process::{FirstProcess, LimitMechanism, MeteredInstance, VerifiedConfinement};
use crate::cpu_sharing::CpuSharing;
use crate::disk_meters::{self, OverlayDevices};
use crate::grant_access::GrantAccess;
use crate::image_root::{self, ImageRoot};
use crate::journal_folders::JournalFolder;
use crate::layered;
use crate::leading_folders::{deny_writes, open_if_made};
use crate::machine::{self, MachineSize};
use crate::resident::{ResidentLauncher, SpareParts};
use crate::sanitizers;
use crate::spec::SandboxSpec;
use crate::verified::{Layout, Verified};
use crate::warm;

const SIGNAL_SCOPE_ABI: u32 = 6;
const UNIX_SOCKET_ABI: u32 = 9;

pub(crate) const ENTRY_POINT: EntryPoint =
    init_entry_point(|channel, detached| run_init(channel, detached, become_guest));

pub(crate) const RESIDENT_ENTRY_POINT: EntryPoint = resident_entry_point(|channel, detached| {
    run_resident(
        channel,
        detached,
        &[ENTRY_POINT, SHARED_ROOT_ENTRY_POINT, warm::ENTRY_POINT],
    )
});
const SHARED_ROOT_ENTRY_POINT: EntryPoint =
    shared_root_entry_point(|channel, detached| run_shared_root(channel, detached, &[ENTRY_POINT]));

pub(crate) struct Native;

/// A sandbox's init, which has the copy of /etc mounted for as long as it lives.
struct NativeInit {
    // Fields are dropped in order, and a launcher must outlast what it has started.
    process: Child,
    reusable_network: Option<OwnedFd>,
    launcher: Option<Arc<ResidentLauncher>>,
    limits: Limits,
    root: NativeRoot,
}

/// What a sandbox's root is made of.
struct NativeRoot {
    system: Arc<SystemView>,
    image: Option<ImageRoot>,
}

/// The kernel kills every other process in a PID namespace when the first one dies.
impl FirstProcess for NativeInit {
    fn id(&self) -> Pid {
        self.process.id()
    }

    fn kill_all(&self) -> io::Result<()> {
        self.process.kill()
    }

    fn system_view(&self) -> Option<Arc<SystemView>> {
        Some(self.root.system.clone())
    }

    fn hand_on(&mut self, cgroup: &mut Cgroup) {
        // Init ends last. If it cannot be seen to have ended, nothing is handed on.
        if let Some(launcher) = &self.launcher
            && self.process.kill_and_wait().is_ok()
        {
            let cgroup = std::mem::replace(cgroup, Cgroup::with_unique_name(None));
            launcher.keep_spare(SpareParts {
                network: self.reusable_network.take(),
                cgroup: Some((cgroup, self.limits)),
            });
        }
    }
}

impl Backend for Native {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            makes_namespaces: true,
            programs: ProgramSource::Host,
            is_local: true,
            allow_list: true,
            terminal: true,
            preload: true,
            pooled: true,
            layers: true,
            own_generations: Some(1),
        }
    }

    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
        let spec = launch.spec;
        let SandboxSpec { policy, warm, .. } = spec;
        let cgroups = launch.host.cgroups()?;
        let access = GrantAccess::choose(policy, &launch.grants, launch.spec.optional_reads)?;
        let mut grants = launch.grants.mounted_natively(launch.overlays)?;
        for (original, copy) in &launch.overlays.copies {
            grants.links.push(shutfast_launcher::Symlink {
                path: original.into(),
                points_to: copy.into(),
            });
        }
        if let Some(account) = spec.account
            && !image_root::holds_home(&spec)
        {
            account.place_home(&mut grants);
        }
        let workspace_layers = layered::workspace_overlay(&spec, &grants, access)?;
        let size = MachineSize::of(policy, cgroups)?;
        let launcher = launcher_of(&launch.spec);
        let private_network = policy.requires(Guarantee::Network);
        let image = ImageRoot::ready(launch.host, &spec, &grants, access)?;
        let system = match (&image, launcher) {
            (Some(image), _) => image.system_view(&spec).map(Arc::new),
            (None, Some(launcher)) => launcher.system_view(&grants, private_network),
            (None, None) => SystemView::new(&grants, private_network).map(Arc::new),
        };
        let system = system.context("choose the system's files")?;
        let sharing = launch.cpu_sharing()?;
        let spare = launcher.map(|launcher| launcher.take_spare(&policy.limits));
        let spare = spare.unwrap_or_default();
        let cgroup = match spare.cgroup {
            Some((cgroup, _)) => cgroup,
            None => Cgroup::with_unique_name(sharing.tenant_cgroup()),
        };
        // From a shared root the host's folders are out of reach, unless they come as idmapped mounts.
        let can_share_root = grants.grants.is_empty() || access == GrantAccess::Idmapped;
        let shared_root = launcher
            .filter(|_| can_share_root && image.is_none())
            .and_then(|launcher| launcher.with_shared_root(SHARED_ROOT_ENTRY_POINT, &system));
        let spawner = match launcher {
            Some(launcher) => Spawner::Resident {
                launcher: shared_root.as_deref().unwrap_or(&launcher.process),
                spare_network: spare.network.as_ref().map(AsFd::as_fd),
            },
            None => Spawner::Caller(launch.host.spawn_mode()),
        };
        let mut machine = machine::view(&size)?;
        machine.working_folder = image
            .as_ref()
            .and_then(|image| image.working_folder.clone());
        if let (Some(account), None) = (spec.account, &image) {
            let files = user_files(account.name, &account.home().to_string_lossy());
            machine
                .files
                .extend(files.map(|(path, text)| (path.into(), text)));
        }
        let request = LaunchRequest {
            policy,
            cgroups,
            grants: &grants,
            machine: &machine,
            system: &system.entries,
            root_layers: image.as_ref().map(|image| &image.overlay),
            workspace_layers: workspace_layers.as_ref(),
            can_idmap: access == GrantAccess::Idmapped,
            owner: access.owner(),
            spawner,
            entry: ENTRY_POINT,
            warm: warm.map(|(_, lifetime)| lifetime),
        };
        let unverified = shutfast_launcher::launch(request, cgroup)?;
        let root = NativeRoot { system, image };
        Ok(Box::new(move || {
            verify(unverified, spec, cgroups, &grants, access, root, &sharing)
        }))
    }
}

fn launcher_of<'a>(spec: &SandboxSpec<'a>) -> Option<&'a Arc<ResidentLauncher>> {
    match spec.warm {
        Some((template, _)) => Some(template.launcher()),
        None => spec.launcher,
    }
}

/// Runs in the sandbox's init, once that is confined.
fn become_guest(channel: UnixStream, init: ConfinedInit) -> i32 {
    let mut context = GuestContext::new(ProcessTable::of(init.proc));
    context.own_binary_exposed = !init.has_landlock;
    if let Some(listener) = init.listener {
        context.calls.listen(listener);
        context.calls.memory = init.plan.machine.memory;
        let device = |path| rustix::fs::stat(path).ok().map(|found| found.st_dev);
        context.calls.private_device = device(SCRIPTS);
        if init.plan.root_layers.is_some() {
            context.calls.image_device = device("/");
        }
    }
    if init.plan.root_layers.is_some() {
        // This fails if the image has it, and no program needs it to start.
        drop(std::fs::create_dir(image_root::ROOTS_HOME));
    }
    if let Some(folder) = &init.plan.machine.working_folder {
        // If this fails, the first program to start there says why.
        drop(std::fs::create_dir_all(folder));
    }
    if let Some(join) = init.warm
        && let Err(error) =
            warm::await_child(&channel, join, &mut context).context("receive the forked Python")
    {
        exit_with_error(&channel, error);
    }
    shutfast_guest::serve(channel, context)
}

pub(crate) fn layout() -> Layout {
    Layout {
        is_system_writable: false,
        workspace: WORKSPACE.into(),
        scripts: SCRIPTS.into(),
        env: confined_process::environment(HOME, PRIVATE_BIN),
    }
}

fn verify(
    unverified: Unverified,
    spec: SandboxSpec,
    cgroups: &HostCgroups,
    grants: &ResolvedGrants,
    access: GrantAccess,
    root: NativeRoot,
    sharing: &CpuSharing,
) -> Result<Verified, Error> {
    let SandboxSpec { policy, warm, .. } = spec;
    let mut sandbox = unverified.verify()?;
    access
        .lend_stored_workspace(grants, sandbox.init.id())
        .context("give the sandbox its workspace")?;
    let mut opener = None;
    if let Some((template, _)) = warm {
        opener = warm::adopt(template, &sandbox, &policy.limits)?;
    }
    let confinement = &confinement_of(&sandbox, policy, cgroups, access);
    let top = sandbox.meter_files.root.as_fd();
    let overlays =
        OverlayDevices::of(top, &sandbox.plan, grants).context("inspect the overlays")?;
    let journal_folders = JournalFolder::all(policy, grants, |path| open_if_made(top, path))
        .context("open the folder of a database")?;
    if root.image.is_some() {
        // The meter looks at the tmpfs, which is not the root here.
        let tmpfs = procfs::open_at(top, "run", OFlags::PATH | OFlags::NOFOLLOW);
        sandbox.meter_files.root = tmpfs.context("open the sandbox's meter")?;
    } else {
        deny_writes(top, policy, grants).context("make the folders above the grants read-only")?;
    }
    let mut meter = meter(sandbox.meter_files, confinement.private_network);
    let memory_limit = policy.limits.memory.0;
    if confinement.memory == Some(LimitMechanism::Supervisor) {
        meter
            .room(memory_limit)
            .context("measure the sandbox's memory")?;
    }
    let upper = root.image.as_ref().map(|image| &image.upper);
    let disk = disk_meters::private(&spec, grants, upper, overlays, &meter)
        .context("measure the workspace")?;
    let grant_meter =
        disk_meters::granted(&spec, grants, overlays).context("measure the granted folders")?;
    let mut layout = Layout {
        workspace: grants.workspace_inside.clone(),
        ..layout()
    };
    let mut caveats = Vec::from_iter(root.system.caveat.clone());
    if let Some(image) = &root.image {
        layout.env = image.environment();
        layout.is_system_writable = true;
        layout.workspace = image.working_folder.clone().unwrap_or(layout.workspace);
        caveats.extend(image_root::CAVEATS.map(String::from));
    }
    if let Some(account) = spec.account {
        let mut variables = account.variables(policy, &layout.workspace);
        if root.image.is_some() {
            // The user is root there, whatever the account is called.
            variables.retain(|(name, _)| name == "HOME");
        } else {
            // A git outside /usr/bin finds its identity only in the usual home.
            variables.push(("GIT_CONFIG_SYSTEM".into(), "/etc/gitconfig".into()));
        }
        layout.env.extend(variables);
    }
    let (cpu_share, cpu_sharing) = sharing.begin(sandbox.init.id());
    let instance = MeteredInstance {
        first_process: Box::new(NativeInit {
            process: sandbox.init,
            reusable_network: sandbox.reusable_network,
            launcher: launcher_of(&spec).cloned(),
            limits: policy.limits,
            root,
        }),
        cgroup: sandbox.cgroup,
        meter,
        cpu_share,
        opener,
        journal_folders,
        disk,
        grants: grant_meter,
        memory_mechanism: confinement.memory,
        memory_limit,
        memory_kills: 0,
    };
    if sandbox.plan.filter.deny_risky {
        layout.env.push(sanitizers::no_leak_check());
    }
    let mut enforcement = confined_process::report(
        BackendName::Native,
        policy,
        grants,
        confinement,
        &layout,
        isolation,
    );
    enforcement.cpu_sharing = cpu_sharing;
    enforcement.features = Feature::ALL.into();
    enforcement.caveats.extend(caveats);
    if sandbox.plan.root_layers.is_some() {
        enforcement
            .guarantees
            .entry(Guarantee::Privileges)
            .and_modify(|held| held.by.retain(|by| *by != Mechanism::NoCapabilities));
    }
    if let Some((_, Lifetime::Persistent)) = warm {
        // Its processes must be able to signal each other across Landlock's domains.
        enforcement
            .guarantees
            .entry(Guarantee::Processes)
            .and_modify(|held| held.by.retain(|by| *by != Mechanism::Landlock));
    }
    let granted = !(grants.listed.read.is_empty() && grants.listed.write.is_empty());
    if confinement.landlock_abi.is_none() {
        let caveat = "Landlock is not available, so the namespaces are the only wall around files";
        enforcement.caveats.push(caveat.into());
    }
    if confinement.private_network && confinement.landlock_abi < Some(UNIX_SOCKET_ABI) && granted {
        let caveat = "below Landlock ABI 9, a Unix socket that is named in a grant, or that the host \
                      makes in one during the run, can be reached";
        enforcement.caveats.push(caveat.into());
    }
    Ok(Verified {
        channel: sandbox.channel,
        enforcement,
        layout,
        handle: Box::new(instance),
        proxy_listener: sandbox.proxy_listener,
        read_only: grants.read_only.clone(),
    })
}

fn confinement_of(
    sandbox: &NativeSandbox,
    policy: &Policy,
    cgroups: &HostCgroups,
    access: GrantAccess,
) -> VerifiedConfinement {
    let plan = &sandbox.plan;
    let disk = if plan.measures_workspace || plan.measures_grants || plan.root_layers.is_some() {
        LimitMechanism::Supervisor
    } else {
        LimitMechanism::Tmpfs
    };
    let mechanism =
        |controller, otherwise| LimitMechanism::of(controller, policy, cgroups, otherwise);
    VerifiedConfinement {
        landlock_abi: sandbox.readback.landlock_abi,
        private_network: plan.private_network,
        allow_list: plan.filter.deny_unlisted && plan.filter.deny_risky,
        disk: plan.disk_bytes.map(|_| disk),
        memory: mechanism(Controller::Memory, LimitMechanism::Supervisor),
        pids: mechanism(Controller::Pids, LimitMechanism::Rlimit),
        cpu: mechanism(Controller::Cpu, LimitMechanism::Affinity),
        separate_user: plan.separate_user && access.owner().is_none(),
        is_host_root: false,
        caveats: sandbox.caveats.clone(),
    }
}

fn meter(files: MeterFiles, private_network: bool) -> Meter {
    let network = if private_network {
        SocketScope::Private(files.socket_table.map(SocketTable))
    } else {
        SocketScope::Host {
            has_internet_sockets: true,
        }
    };
    let ipc = files.ipc_tables.map(IpcTables);
    Meter::new(ProcessTable::of(files.proc), files.root, ipc, network)
}

fn isolation(guarantee: Guarantee, confinement: &VerifiedConfinement) -> Held {
    use Mechanism::*;
    let has_landlock = |abi| confinement.landlock_abi >= Some(abi);
    match guarantee {
        Guarantee::Filesystem => {
            Held::by_kernel([MountNamespace, ReadOnlyMounts]).and_if(has_landlock(1), Landlock)
        }
        Guarantee::Network if confinement.private_network => {
            Held::by_kernel([NetworkNamespace, Seccomp])
                .and_if(has_landlock(UNIX_SOCKET_ABI), Landlock)
        }
        Guarantee::Processes => Held::by_kernel([PidNamespace, IpcNamespace])
            .and_if(has_landlock(SIGNAL_SCOPE_ABI), Landlock),
        Guarantee::Privileges => Held::by_kernel([UserNamespace, NoCapabilities, NoNewPrivs])
            .and_if(confinement.separate_user, OwnHostUid),
        _ => Held::NOT,
    }
}
