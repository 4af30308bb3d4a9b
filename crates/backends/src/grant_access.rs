//! How a workload that root starts comes to have rights in its grants.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Gid, Uid};
use rustix::process::Pid;
use rustix::thread::CapabilitySet;
use shutfast_api::Error;
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::identity::{Identity, NOBODY};
use shutfast_launcher::{Grant, ResolvedGrants};
use shutfast_meter::tree;
use shutfast_policy::Policy;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GrantAccess {
    /// The workload keeps the ids of whoever started shutfast.
    AsCaller,
    /// It has a uid of its own, and idmapped mounts make it each grant's owner.
    Idmapped,
    /// Root cannot idmap, as in a container. The workload has a uid of its own, with others' rights.
    AsOthers,
    /// Root cannot idmap, so the workload takes the uid and gid of its first writable grant.
    AsOwner(u32, u32),
}

impl GrantAccess {
    /// Refuses a grant that the workload could not use, unless it is one of `optional_reads`.
    pub fn choose(
        policy: &Policy,
        grants: &ResolvedGrants,
        optional_reads: &[PathBuf],
    ) -> Result<Self, Error> {
        let access = Self::find(policy, grants).context("choose the sandbox's user")?;
        if matches!(access, Self::AsCaller | Self::Idmapped) {
            return Ok(access);
        }
        for grant in &grants.grants {
            let is_stored = Some(&grant.source) == grants.persistent_workspace.as_ref();
            let is_source = |path: &_| Path::new(&grant.source) == path;
            if !is_stored && !optional_reads.iter().any(is_source) {
                access.check_usable(grant)?;
            }
        }
        Ok(access)
    }

    fn find(policy: &Policy, grants: &ResolvedGrants) -> io::Result<Self> {
        if can_idmap()? && rustix::process::geteuid().is_root() {
            return Ok(Self::Idmapped);
        }
        if !Identity::choose(rustix::process::getpid())?.is_separate() {
            return Ok(Self::AsCaller);
        }
        let owner = first_writable(policy, grants)?.map(|found| (found.uid(), found.gid()));
        Ok(match owner {
            None | Some((0, _)) => Self::AsOthers,
            Some((uid, 0)) => Self::AsOwner(uid, NOBODY),
            Some((uid, gid)) => Self::AsOwner(uid, gid),
        })
    }

    pub fn owner(self) -> Option<(u32, u32)> {
        match self {
            Self::AsOwner(uid, gid) => Some((uid, gid)),
            _ => None,
        }
    }

    /// This only gives a reason early. It is the kernel that decides each access.
    fn check_usable(self, grant: &Grant) -> Result<(), Error> {
        let name = grant.name();
        let found = std::fs::metadata(&grant.source).context(format_args!("inspect {name}"))?;
        let rights = match self.owner() {
            Some((uid, _)) if uid == found.uid() => found.mode() >> 6,
            Some((_, gid)) if gid == found.gid() => found.mode() >> 3,
            _ => found.mode(),
        };
        let (needed, verb) = match grant.writable {
            true => (libc::S_IWOTH, "write"),
            false => (libc::S_IROTH, "read"),
        };
        if rights & needed != 0 {
            return Ok(());
        }
        Err(Error::unavailable(
            format_args!(
                "root cannot make idmapped mounts here, so it cannot let code {verb} {name}"
            ),
            "give every granted folder to one ordinary user, as with `chown -R 1000:1000`",
        ))
    }

    /// Gives the workspace that a server keeps, if it could not be idmapped, to the user of the sandbox of `init`.
    pub fn lend_stored_workspace(self, grants: &ResolvedGrants, init: Pid) -> io::Result<()> {
        let Some(folder) = &grants.persistent_workspace else {
            return Ok(());
        };
        if matches!(self, Self::AsCaller | Self::Idmapped) {
            return Ok(());
        }
        let user = Identity::choose(init)?.or_owner(self.owner());
        let ids = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        tree::give(Path::new(folder), ids)
    }
}

/// Docker, Podman and Kubernetes leave this capability out of a container.
pub(crate) fn can_idmap() -> io::Result<bool> {
    let held = rustix::thread::capabilities(None)?.effective;
    Ok(held.contains(CapabilitySet::SYS_ADMIN))
}

/// The operator's workspace, or else the first write grant.
pub(crate) fn first_writable(
    policy: &Policy,
    grants: &ResolvedGrants,
) -> io::Result<Option<Metadata>> {
    let Some(first) = policy.workspace.iter().chain(&policy.write).next() else {
        return Ok(None);
    };
    // The owner is read by the real path, which has no link that could be swapped.
    let real = first.canonicalize()?;
    if !grants.grants.iter().any(|grant| real == grant.source) {
        return Ok(None);
    }
    real.symlink_metadata().map(Some)
}
