//! The host's side of a launch under a tracer: start the tracer, send it its plan, and verify the guest.

use std::io;
use std::net::{Shutdown, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::CapabilitySet;
use shutfast_api::{Error, Guarantee, Held};
use shutfast_launcher::cgroup::{Cgroup, CgroupVersion, Controller, HostCgroups};
use shutfast_launcher::error::{SetupContext, confirm, setup_error};
use shutfast_launcher::reply::{first_error, recv_reply};
use shutfast_launcher::resource_limits::ResourceLimits;
use shutfast_launcher::{
    ProcessStatus, ResolvedGrants, SpawnRequest, Spawned, WORKSPACE, seccomp, spawn_in_cgroup,
};
use shutfast_meter::{DiskMeter, GrantMeter, Meter, ProcessTable, SocketScope, TracedInstance};
use shutfast_policy::Policy;
use shutfast_protocol::wire;
use shutfast_sys::process::Child;
use shutfast_sys::procfs;
use shutfast_system::{CopyLock, SystemView};

use super::file_plan::{self, FilePlan};
use super::filter::TracedCallOptions;
use super::rules;
use super::scratch::{self, Scratch, ScratchPaths};
use super::setup::{ENTRY_POINT, GuestReadback, TracerPlan, TracerResources};
use super::tracer::View;
use super::user::{ROOT_USER_REMEDY, User};
use crate::account::UserAccount;
use crate::backend::Launch;
use crate::confined_process::{FirstProcess, LimitMechanism, MeteredInstance, VerifiedConfinement};
use crate::cpu_sharing::CpuSharing;
use crate::journal_folders::JournalFolder;
use crate::leading_folders::leading_folders;
use crate::machine::{self, MachineSize};

/// After this time the tracer is killed, and the kernel kills the rest.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

/// A sandbox that is still confining itself. Only `verify` gives out its channel.
pub struct UnverifiedTraced<'a> {
    // Dropped in this order, as in `MeteredInstance`.
    tracer: Child,
    link: TracerLink,
    group: Cgroup,
    channel: UnixStream,
    policy: &'a Policy,
    grants: ResolvedGrants,
    cgroups: &'a HostCgroups,
    plan: TracerPlan,
    abi: u32,
    sharing: CpuSharing,
    system_caveat: Option<String>,
    journal_folders: Vec<JournalFolder>,
}

pub(super) struct VerifiedTraced {
    pub instance: MeteredInstance,
    pub confinement: VerifiedConfinement,
    pub cpu_sharing: Option<Held>,
    pub channel: UnixStream,
    pub paths: ScratchPaths,
    pub proxy_listener: Option<TcpListener>,
}

/// What the host keeps of a sandbox that has a tracer.
pub(crate) struct TracerLink {
    channel: UnixStream,
    scratch: Scratch,
    /// The copy of /etc is kept for as long as this is held.
    _system_copy: Option<CopyLock>,
}

impl TracerLink {
    /// Tells the tracer to end everything.
    pub fn hang_up(&self) -> io::Result<()> {
        self.channel.shutdown(Shutdown::Both)
    }

    /// Only the tracer can wait for every task, so it is given time to.
    pub fn close(&self, tracer: &Child) {
        let ended = self
            .hang_up()
            .and_then(|()| tracer.ends_within(CLEANUP_TIMEOUT));
        if !matches!(ended, Ok(true)) {
            eprintln!("shutfast: a sandbox was slow to end, so its warden is being killed");
        }
    }
}

/// The tracer of a verified sandbox. It ends every task itself, so it is asked to before it is killed.
struct TracerProcess {
    process: Child,
    guest: Pid,
    link: TracerLink,
}

impl FirstProcess for TracerProcess {
    fn id(&self) -> Pid {
        self.process.id()
    }

    fn traced_guest(&self) -> Option<Pid> {
        Some(self.guest)
    }

    fn kill_all(&self) -> io::Result<()> {
        self.link.hang_up()
    }
}

impl Drop for TracerProcess {
    fn drop(&mut self) {
        self.link.close(&self.process);
    }
}

pub fn launch<'a>(launch: &Launch<'a>) -> Result<UnverifiedTraced<'a>, Error> {
    let policy = launch.spec.policy;
    let grants = &launch.grants;
    let cgroups = launch.host.cgroups()?;
    let abi = rules::abi()?;
    let size = MachineSize::of(policy, cgroups)?;
    let workspace = grants.grants.iter().find(|grant| grant.target == WORKSPACE);
    let workspace = workspace.map(|grant| Path::new(&grant.source));
    let scratch = Scratch::name(workspace).context("find the temporary folder")?;
    rules::check(grants, &scratch.paths.top)?;
    let sharing = launch.cpu_sharing()?;
    let mut group = Cgroup::with_unique_name(sharing.tenant_cgroup());
    // The tracer works for the workload, so it shares its limits.
    group.create(cgroups, CgroupVersion::V2, policy, 2)?;
    let request = SpawnRequest::new(launch.host.spawn_mode(), ENTRY_POINT);
    let Spawned {
        process: tracer,
        channel,
        ..
    } = spawn_in_cgroup(
        &group,
        |folder| request.spawn_into(folder),
        |error| setup_error("start the warden", error),
    )?;
    let user = User::choose(tracer.id(), policy, grants).context("choose the sandbox's user")?;

    let open_network = !policy.requires(Guarantee::Network);
    // Nothing is mounted, so the grants need no places in the copy, and the host's resolver is used where it is.
    let system =
        SystemView::new(&ResolvedGrants::default(), true).context("choose the system's files")?;
    let files = FilePlan::new(
        grants,
        launch.overlays,
        &system.entries,
        &scratch.paths,
        open_network,
    )?;
    let view = file_plan::view(
        &files,
        grants,
        launch.overlays,
        &scratch.paths,
        &machine::view(&size)?,
        user,
        &launch.spec,
    )?;
    let plan = plan(launch, cgroups, user, &scratch.paths, size, abi, &files);
    let link = TracerLink {
        channel: channel.try_clone().context("keep the channel")?,
        scratch,
        _system_copy: system.lock,
    };
    let mut unverified = UnverifiedTraced {
        journal_folders: Vec::new(),
        tracer,
        link,
        group,
        channel,
        policy,
        grants: grants.clone(),
        cgroups,
        plan,
        abi,
        sharing,
        system_caveat: system.caveat,
    };
    unverified
        .send_plan_and_resources(files, view, launch.spec.account)
        .map_err(|own| first_error(&unverified.channel, own))?;
    Ok(unverified)
}

fn plan(
    launch: &Launch,
    cgroups: &HostCgroups,
    user: User,
    paths: &ScratchPaths,
    size: MachineSize,
    abi: u32,
    files: &FilePlan,
) -> TracerPlan {
    let Launch {
        spec,
        grants,
        overlays,
        ..
    } = launch;
    let policy = spec.policy;
    // A path that has gone was refused when the grants were resolved.
    let optional_reads = spec
        .optional_reads
        .iter()
        .filter_map(|path| path.canonicalize().ok());
    let pinned_cpus = size.pinned_cpus;
    let measured = policy.requires(Guarantee::Disk);
    // A limit on file size would apply in the operator's folders too.
    let max_file_bytes =
        (measured && grants.listed.write.is_empty()).then_some(policy.limits.disk.0);
    let count_forks = cgroups.lacks(policy, Controller::Pids);
    let supervises_memory = cgroups.lacks(policy, Controller::Memory);
    let supervised_memory = supervises_memory.then_some(policy.limits.memory.0);
    TracerPlan {
        user,
        grants: grants.grants.clone(),
        optional_reads: optional_reads.map(Into::into).collect(),
        scratch: paths.top.clone().into(),
        home: paths.home.clone().into(),
        hidden: overlays.hidden.iter().map(Into::into).collect(),
        max_copied_bytes: policy.limits.disk.0 / 2,
        has_proxy: !policy.network.allow.is_empty(),
        rlimits: ResourceLimits {
            max_file_bytes,
            max_tasks: None,
            cpus: size.cpus,
            pinned_cpus,
            supervised_memory,
        },
        memory: size.memory,
        max_tasks: count_forks.then_some(policy.limits.pids.0 as usize),
        filter: seccomp::FilterOptions {
            // With no namespace, a call that is unknown today could change the host's files tomorrow.
            deny_unlisted: true,
            deny_risky: policy.requires(Guarantee::Syscalls),
            deny_setid_bits: true,
            deny_other_owners: false,
            pretends_root: false,
            deny_affinity: pinned_cpus.is_some(),
            deny_reserving: measured,
            supervises_memory,
            resize_sysinfo: size.memory.is_some(),
            moves_folders: false,
        },
        traced_calls: TracedCallOptions {
            count_forks,
            has_exceptions: files.has_exceptions,
            deny_truncating_reads: abi < rules::TRUNCATE_ABI,
            open_network: !policy.requires(Guarantee::Network),
        },
    }
}

impl UnverifiedTraced<'_> {
    fn send_plan_and_resources(
        &mut self,
        files: FilePlan,
        view: View,
        account: Option<UserAccount>,
    ) -> Result<(), Error> {
        let channel = &self.channel;
        let plan = &self.plan;
        let policy = self.policy;
        wire::send(channel, plan, &[]).context("send the plan to the sandbox")?;
        let scratch = &self.link.scratch;
        let named = self.grants.links.iter().map(|link| &link.path);
        let granted = plan
            .grants
            .iter()
            .map(|grant| &grant.source)
            .chain(named)
            .chain([&plan.scratch]);
        let mut links = view.links_to(granted.map(Path::new));
        // A grant at or beneath the account's home keeps its place.
        if let Some(home) = account.and_then(|account| view.place_of(&account.home()))
            && !links.iter().any(|(place, _)| place.starts_with(&home))
        {
            links.push((home, &scratch.paths.workspace));
        }
        let leading =
            leading_folders(policy, &self.grants).context("find the folders above the grants")?;
        let leading: Vec<_> = leading
            .iter()
            .filter_map(|folder| view.place_of(folder))
            .collect();
        scratch.make(plan.user, &links, &leading).map_err(|error| {
            let cause = format!("could not make {}: {error}", scratch.paths.top.display());
            Error::unavailable(cause, "set TMPDIR to a writable folder")
        })?;
        let open_place = |folder: &Path| {
            let place = view
                .place_of(folder)
                .filter(|place| links.iter().any(|(link, _)| link.parent() == Some(place)));
            place
                .map(|place| Ok(std::fs::File::open(place)?.into()))
                .transpose()
        };
        self.journal_folders = JournalFolder::all(policy, &self.grants, open_place)
            .context("open the folder of a database")?;
        if let Some(workspace) = &self.grants.persistent_workspace {
            scratch::lend(Path::new(workspace), plan.user)
                .context("give the sandbox its workspace")?;
        }
        let (ruleset, mut split_folders) = rules::make(self.abi, &files)?;
        // Those of the system's own making are read-only, and have a rule for each entry.
        if !files.has_exceptions {
            split_folders.clear();
        }
        let open = |path| {
            rustix::fs::open(
                path,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let stand_ins: Result<Vec<_>, _> = files.stand_ins.iter().map(open).collect();
        let stand_ins = stand_ins.context("open the stand-ins")?;
        self.group
            .create(self.cgroups, CgroupVersion::V1, policy, 2)?;
        let cgroup_join_fds = self
            .group
            .open_join_files(CgroupVersion::V1)
            .context("open the cgroup")?;
        let has_own_network = policy.requires(Guarantee::Network);
        let resources = TracerResources {
            cgroup_join_fds: cgroup_join_fds.len(),
            view,
            zones: files.zones,
            split_folders,
            sockets: has_own_network.then(|| scratch.paths.sockets.clone().into()),
        };
        let descriptors = [&ruleset]
            .into_iter()
            .chain(&cgroup_join_fds)
            .chain(&stand_ins);
        let descriptors: Vec<_> = descriptors.map(AsFd::as_fd).collect();
        wire::send(channel, &resources, &descriptors).context("send the sandbox its parts")
    }

    pub(super) fn verify(self) -> Result<VerifiedTraced, Error> {
        self.cgroups.remove_abandoned();
        let (confirmed, files): (GuestReadback, Vec<OwnedFd>) = recv_reply(&self.channel)?;
        let confinement = self.confirm(&confirmed)?;
        let mut files = files.into_iter();
        let roster = files
            .next()
            .ok_or(Errno::BADF)
            .context("open the list of processes")?;
        let process_table = ProcessTable::on_host(Some(roster)).context("open /proc")?;
        let user = self.plan.user;
        let paths = self.link.scratch.paths.clone();
        let traced = TracedInstance {
            tracer: self.tracer.id(),
            guest: confirmed.guest,
            user: user.changed.then(|| user.ids()),
        };
        let network = SocketScope::Host {
            has_internet_sockets: !confinement.private_network,
        };
        let mut meter = Meter::traced(process_table, traced, network);
        let limits = &self.policy.limits;
        if confinement.memory == Some(LimitMechanism::Supervisor) {
            meter
                .room(limits.memory.0)
                .context("measure the sandbox's memory")?;
        }
        let mut disk = None;
        if confinement.disk.is_some() {
            let mut folders = Vec::new();
            if let Some(workspace) = &self.grants.persistent_workspace {
                folders.push(workspace.into());
            }
            folders.extend([paths.home.clone(), paths.view.clone()]);
            let measured =
                DiskMeter::new(folders, &self.grants.writable, limits.disk.0, Some(&meter));
            disk = Some(measured.context("measure the workspace")?);
        }
        let grants =
            GrantMeter::new(self.policy, &self.grants).context("measure the granted folders")?;
        let guest = Pid::from_raw(confirmed.guest).ok_or(Errno::SRCH);
        let guest = guest.context("find the guest")?;
        let (cpu_share, cpu_sharing) = self.sharing.begin(guest);
        let instance = MeteredInstance {
            first_process: Box::new(TracerProcess {
                process: self.tracer,
                guest,
                link: self.link,
            }),
            cgroup: self.group,
            meter,
            cpu_share,
            disk,
            grants,
            memory_mechanism: confinement.memory,
            memory_limit: limits.memory.0,
            memory_kills: 0,
            opener: None,
            journal_folders: self.journal_folders,
        };
        Ok(VerifiedTraced {
            instance,
            confinement,
            cpu_sharing,
            channel: self.channel,
            paths,
            proxy_listener: files.next().map(Into::into),
        })
    }

    /// The guest is undumpable by now, so this also shows that no workload can hide from the meter.
    fn confirm(&self, inside: &GuestReadback) -> Result<VerifiedConfinement, Error> {
        let policy = self.policy;
        let user = self.plan.user;
        let tracer = self.tracer.id().as_raw_pid().to_string();
        if inside.is_host_root && policy.requires(Guarantee::Privileges) {
            let cause = "there is no user but the host's root";
            let error = Error::unavailable(cause, ROOT_USER_REMEDY);
            return Err(error.caused_by(shutfast_api::Cause::NeedsRoot));
        }
        let open = |name| {
            let path = format!("/proc/{}/{name}", inside.guest);
            rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
                .context(format_args!("open the sandbox's {name} in /proc"))
        };
        let status = ProcessStatus(
            procfs::reread(open("status")?.as_fd()).context("read the sandbox's status")?,
        );
        confirm(
            status.all("PPid:", &tracer) && status.all("TracerPid:", &tracer),
            "the warden traces the guest",
        )?;
        status.verify_unprivileged(user.uid, user.gid, user.changed, CapabilitySet::empty())?;
        let session = procfs::number(&status.0, "NSsid:").map(|id| id.to_string());
        confirm(
            session == Some(tracer),
            "the sandbox has left the caller's session and terminal",
        )?;
        self.group.verify_member(open("cgroup")?.as_fd())?;
        let tracers =
            std::fs::File::open(format!("/proc/{}/cgroup", self.tracer.id().as_raw_pid()));
        self.group
            .verify_member(tracers.context("open the warden's cgroups")?.as_fd())?;
        let mechanism =
            |controller, otherwise| LimitMechanism::of(controller, policy, self.cgroups, otherwise);
        let mut caveats = self.group.caveats();
        caveats.extend(self.system_caveat.clone());
        Ok(VerifiedConfinement {
            landlock_abi: Some(self.abi),
            private_network: policy.requires(Guarantee::Network),
            allow_list: self.plan.filter.deny_risky,
            disk: policy
                .requires(Guarantee::Disk)
                .then_some(LimitMechanism::Supervisor),
            memory: mechanism(Controller::Memory, LimitMechanism::Supervisor),
            pids: mechanism(Controller::Pids, LimitMechanism::Tracer),
            cpu: mechanism(Controller::Cpu, LimitMechanism::Affinity),
            separate_user: user.own,
            is_host_root: inside.is_host_root,
            caveats,
        })
    }
}
