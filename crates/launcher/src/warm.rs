//! The one seam through which the fork of a warm template joins a sandbox.
//!
//! The sandbox is built and verified as any other, by the resident launcher that started the template. Init keeps
//! what the fork needs to confine itself ([`WarmJoin`]). Making the fork, and verifying that it equals init, is the
//! caller's work.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::OFlags;
use shutfast_api::Error;
use shutfast_protocol::Lifetime;
use shutfast_sys::procfs;

use crate::inside::{HOME, WORKSPACE};
use crate::landlock::{self, ScopeExceptions};
use crate::plan::LaunchPlan;
use shutfast_setup::error::SetupContext;

/// What init passes on to the fork.
pub struct WarmJoin {
    pub lifetime: Lifetime,
    pub pid_namespace: OwnedFd,
    /// The sandbox's other namespaces, in the order in which to join them.
    pub namespaces: Vec<OwnedFd>,
    /// The Landlock ruleset that the fork must apply, if the kernel has Landlock.
    pub landlock_rules: Option<OwnedFd>,
}

impl WarmJoin {
    /// Returns `None` if no fork is to come. Init calls this before it applies Landlock to itself.
    pub(crate) fn prepare(
        plan: &LaunchPlan,
        landlock_abi: Option<u32>,
        proc: BorrowedFd,
    ) -> Result<Option<Self>, Error> {
        let Some(lifetime) = plan.warm else {
            return Ok(None);
        };
        let open = |name: &str| {
            let path = format!("/proc/self/ns/{name}");
            procfs::open(path, OFlags::RDONLY).context("open the namespaces")
        };
        // The network may belong to the user namespace above, and a mount namespace needs the sandbox's own.
        let mut names = Vec::from_iter(plan.private_network.then_some("net"));
        names.extend(["user", "mnt", "ipc", "uts", "cgroup"]);
        let exceptions = match lifetime {
            Lifetime::OneShot => ScopeExceptions::default(),
            Lifetime::Persistent => shared_exceptions(plan),
        };
        let landlock_rules = landlock_abi
            .map(|abi| landlock::ruleset_fd(abi, plan.private_network, proc, &exceptions))
            .transpose()
            .context("apply Landlock")?;
        Ok(Some(Self {
            lifetime,
            pid_namespace: open("pid")?,
            namespaces: names.into_iter().map(open).collect::<Result<_, _>>()?,
            landlock_rules,
        }))
    }

    /// The fork is in another Landlock domain than init, which must still be able to signal it.
    pub(crate) fn init_exceptions(&self, plan: &LaunchPlan) -> ScopeExceptions {
        match self.lifetime {
            Lifetime::OneShot => ScopeExceptions {
                signals: true,
                socket_folders: None,
            },
            Lifetime::Persistent => shared_exceptions(plan),
        }
    }
}

/// Processes that init starts and those that the fork starts must reach each other, by signals and by sockets
/// in the folders that hold nothing of the host's.
fn shared_exceptions(plan: &LaunchPlan) -> ScopeExceptions {
    let overlaps_a_grant = |folder: &str| {
        plan.grants.iter().any(|grant| {
            let target = Path::new(&grant.target);
            let overlaps = target.starts_with(folder) || Path::new(folder).starts_with(target);
            overlaps && Some(&grant.source) != plan.persistent_workspace.as_ref()
        })
    };
    let mut folders = vec!["/tmp", "/var/tmp", "/dev/shm", "/run", HOME, WORKSPACE];
    folders.retain(|folder| !overlaps_a_grant(folder));
    ScopeExceptions {
        signals: true,
        socket_folders: Some(folders),
    }
}
