//! The host's side of a launch under a warden: start it, supply it, and prove the guest.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use shutfast_api::{Error, Guarantee};
use shutfast_policy::Policy;
use shutfast_protocol::wire;

use super::enter::{Confirmed, Plan};
use super::rules;
use super::scratch::{self, Places, Scratch};
use super::user::{ROOTS_REMEDY, User};
use crate::bounds::{self, Bounds};
use crate::cgroup::{Cgroups, Controller, Group, Version};
use crate::disk::DiskMeter;
use crate::grants::ResolvedGrants;
use crate::growth::GrantMeter;
use crate::jail::Jail;
use crate::launch::{explain, recv_reply, start};
use crate::meter::{Meter, Network, Traced};
use crate::plan::Parts;
use crate::process::Child;
use crate::process_table::ProcessTable;
use crate::proof::{Holder, Proof, Status};
use crate::spawn_mode::{Kind, SpawnMode};
use crate::step::{Step, confirm};
use crate::{seccomp, sys};

/// After this the warden is killed, and the kernel kills the rest.
const TIDYING_TIMEOUT: Duration = Duration::from_secs(5);

/// A sandbox that is still confining itself. Its channel can be had only by proving it.
pub struct Warded<'a> {
    // Dropped in this order, as in `Jail`.
    warden: Child,
    ward: Ward,
    group: Group,
    channel: UnixStream,
    policy: &'a Policy,
    visible: ResolvedGrants,
    cgroups: &'a Cgroups,
    plan: Plan,
    abi: u32,
}

/// What the launcher keeps of a sandbox that has a warden.
pub(crate) struct Ward {
    channel: UnixStream,
    scratch: Scratch,
}

impl Ward {
    /// Tells the warden to end everything.
    pub fn hang_up(&self) -> io::Result<()> {
        self.channel.shutdown(Shutdown::Both)
    }

    /// Only the warden can wait for every task, so it is given time to.
    pub fn close(&self, warden: &Child) {
        if !self
            .hang_up()
            .and_then(|()| warden.ends_within(TIDYING_TIMEOUT))
            .is_ok_and(|ended| ended)
        {
            eprintln!("shutfast: a sandbox was slow to end, so its warden is being killed");
        }
    }
}

pub fn launch<'a>(
    policy: &'a Policy,
    visible: &ResolvedGrants,
    cgroups: &'a Cgroups,
    spawn_mode: SpawnMode,
) -> Result<Warded<'a>, Error> {
    let (abi, pinned_cpus) = (rules::abi()?, bounds::pinned_cpus(policy, cgroups)?);
    let scratch = Scratch::name(visible.workspace()).step("find the temporary folder")?;
    rules::check(visible, &scratch.0.home)?;
    let mut group = Group::new();
    // The warden works for the workload, so it shares its limits.
    group.make(cgroups, Version::V2, policy, 2)?;
    let (warden, channel) = start(&group, spawn_mode, Kind::Warded, None)?;
    let ward = Ward {
        channel: channel.try_clone().step("keep the channel")?,
        scratch,
    };
    let user = User::choose(warden.id(), policy, visible).step("choose the sandbox's user")?;
    let plan = plan(
        policy,
        visible,
        cgroups,
        user,
        &ward.scratch.0,
        pinned_cpus,
        abi,
    );
    let mut warded = Warded {
        warden,
        ward,
        group,
        channel,
        policy,
        visible: visible.clone(),
        cgroups,
        plan,
        abi,
    };
    warded
        .supply()
        .map_err(|own| explain(&warded.channel, own))?;
    Ok(warded)
}

fn plan(
    policy: &Policy,
    visible: &ResolvedGrants,
    cgroups: &Cgroups,
    user: User,
    places: &Places,
    pinned_cpus: Option<u32>,
    abi: u32,
) -> Plan {
    let measured = policy.requires(Guarantee::Disk);
    // It would apply in the operator's folders too.
    let most_file_bytes =
        (measured && visible.listed.write.is_empty()).then_some(policy.limits.disk.0);
    let count_forks = cgroups.lacks(policy, Guarantee::Pids, Controller::Pids);
    let supervises_memory = cgroups.lacks(policy, Guarantee::Memory, Controller::Memory);
    let supervised_memory = supervises_memory.then_some(policy.limits.memory.0);
    Plan {
        user,
        grants: visible.grants.clone(),
        scratch: places.home.clone().into(),
        bounds: Bounds {
            most_file_bytes,
            most_tasks: None,
            pinned_cpus,
            supervised_memory,
        },
        most_tasks: count_forks.then_some(policy.limits.pids.0 as usize),
        filter: seccomp::Options {
            allow_list: policy.requires(Guarantee::Syscalls),
            deny_setid_bits: true,
            deny_affinity: pinned_cpus.is_some(),
            deny_reserving: measured,
            count_memfds: false,
            bound_buffers: supervises_memory,
            ward: Some(seccomp::WardOptions {
                count_forks,
                deny_memfds: supervises_memory,
                deny_truncating_reads: abi < rules::TRUNCATE_ABI,
                open_network: !policy.requires(Guarantee::Network),
            }),
        },
    }
}

impl Warded<'_> {
    fn supply(&mut self) -> Result<(), Error> {
        let (channel, plan, policy) = (&self.channel, &self.plan, self.policy);
        wire::send(channel, plan, &[]).step("send the plan to the sandbox")?;
        let (scratch, open_network) = (&self.ward.scratch, !policy.requires(Guarantee::Network));
        scratch.make(plan.user).map_err(|error| {
            let cause = format!("could not make {}: {error}", scratch.0.home.display());
            Error::unavailable(cause, "set TMPDIR to a writable folder")
        })?;
        if let Some(workspace) = &self.visible.lasting_workspace {
            scratch::lend(Path::new(workspace), plan.user)
                .step("give the sandbox its workspace")?;
        }
        let (ruleset, writable) =
            rules::make(self.abi, &plan.grants, &scratch.0.home, open_network)?;
        self.group.make(self.cgroups, Version::V1, policy, 2)?;
        let doors = self.group.doors().step("open the cgroup")?;
        let files: Vec<_> = [&ruleset]
            .into_iter()
            .chain(&doors)
            .chain(&writable)
            .map(AsFd::as_fd)
            .collect();
        wire::send(
            channel,
            &Parts {
                cgroup_join_fds: doors.len(),
            },
            &files,
        )
        .step("send the sandbox its parts")
    }

    pub fn prove(self) -> Result<(Jail, UnixStream, Places), Error> {
        self.cgroups.sweep();
        let (confirmed, files): (Confirmed, Vec<OwnedFd>) = recv_reply(&self.channel)?;
        let proof = self.confirm(&confirmed)?;
        let roster = files
            .into_iter()
            .next()
            .ok_or(Errno::BADF)
            .step("open the list of processes")?;
        let process_table = ProcessTable::on_host(Some(roster)).step("open /proc")?;
        let (user, places) = (self.plan.user, self.ward.scratch.0.clone());
        let traced = Traced {
            warden: self.warden.id(),
            guest: confirmed.guest,
            user: user.changed.then(|| user.ids()),
        };
        let network = Network::Host {
            has_internet_sockets: !proof.private_network,
        };
        let mut meter = Meter::traced(process_table, traced, network);
        let limits = &self.policy.limits;
        if proof.memory == Some(Holder::Supervisor) {
            meter
                .room(limits.memory.0)
                .step("measure the sandbox's memory")?;
        }
        let lasting = self.visible.lasting_workspace.iter().map(Into::into);
        let folders = lasting.chain([places.home.clone()]).collect();
        let disk = proof
            .disk
            .map(|_| DiskMeter::new(folders, &self.visible.writable, limits.disk.0, Some(&meter)));
        let disk = disk.transpose().step("measure the workspace")?;
        let grants =
            GrantMeter::new(self.policy, &self.visible).step("measure the granted folders")?;
        let Self {
            warden: init,
            ward,
            group,
            channel,
            ..
        } = self;
        let (ward, memory_limit) = (Some(ward), limits.memory.0);
        let jail = Jail {
            init,
            ward,
            group,
            meter,
            disk,
            grants,
            memory_limit,
            memory_kills: 0,
            proof,
        };
        Ok((jail, channel, places))
    }

    /// The guest is undumpable by now, so this also shows that no workload can hide from the meter.
    fn confirm(&self, inside: &Confirmed) -> Result<Proof, Error> {
        let (policy, user, warden) = (
            self.policy,
            self.plan.user,
            self.warden.id().as_raw_pid().to_string(),
        );
        if inside.is_hosts_root && policy.requires(Guarantee::Privileges) {
            let cause = "the `landlock` back end cannot hold `privileges`: there is no user but the host's root";
            return Err(Error::unavailable(cause, ROOTS_REMEDY));
        }
        let open = |name| {
            let path = format!("/proc/{}/{name}", inside.guest);
            rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
                .step(format_args!("open the sandbox's {name} in /proc"))
        };
        let status =
            Status(sys::reread(open("status")?.as_fd()).step("read the sandbox's status")?);
        confirm(
            status.all("PPid:", &warden) && status.all("TracerPid:", &warden),
            "the warden traces the guest",
        )?;
        status.confirm_unprivileged(user.uid, user.gid, user.changed)?;
        let session = sys::number(&status.0, "NSsid:").map(|id| id.to_string());
        confirm(
            session == Some(warden),
            "the sandbox has left the caller's session and terminal",
        )?;
        self.group.confirm_holds(open("cgroup")?.as_fd())?;
        let wardens =
            std::fs::File::open(format!("/proc/{}/cgroup", self.warden.id().as_raw_pid()));
        self.group
            .confirm_holds(wardens.step("open the warden's cgroups")?.as_fd())?;
        let holder = |guarantee, controller, otherwise| {
            self.cgroups
                .holder(policy, guarantee, controller, otherwise)
        };
        Ok(Proof {
            landlock_abi: Some(self.abi),
            private_network: policy.requires(Guarantee::Network),
            allow_list: self.plan.filter.allow_list,
            disk: policy
                .requires(Guarantee::Disk)
                .then_some(Holder::Supervisor),
            memory: holder(Guarantee::Memory, Controller::Memory, Holder::Supervisor),
            pids: holder(Guarantee::Pids, Controller::Pids, Holder::Warden),
            cpu: holder(Guarantee::Cpu, Controller::Cpu, Holder::Affinity),
            separate_user: user.own,
            hosts_root: inside.is_hosts_root,
            caveats: self.group.caveats(),
        })
    }
}
