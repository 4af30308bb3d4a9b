//! The workload's user. With no user namespace and no idmapped mount, its ids alone decide its file permissions.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use shutfast_api::text::quoted;
use shutfast_api::{Error, Guarantee};
use shutfast_launcher::identity::Identity;
use shutfast_launcher::{Grant, ResolvedGrants, identity};
use shutfast_policy::Policy;
use shutfast_sys::credentials;

pub(super) const ROOT_USER_REMEDY: &str = "run shutfast as an ordinary user, or give the folders to one; or \
    let the workload be root, without capabilities, with `--waive privileges`";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct User {
    pub uid: u32,
    pub gid: u32,
    /// The user is not the one that started shutfast.
    pub changed: bool,
    /// No other sandbox or host process has this uid.
    pub own: bool,
}

impl User {
    /// Root's workload is the owner of its first writable grant or, if that is root, a user of its own.
    pub fn choose(tracer: Pid, policy: &Policy, grants: &ResolvedGrants) -> io::Result<Self> {
        let unused = Identity::choose(tracer)?;
        let caller = Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            changed: false,
            own: false,
        };
        if !unused.is_separate() {
            return Ok(caller);
        }
        let first = policy.workspace.iter().chain(&policy.write).next();
        // The owner is read by the real path, which has no link that could be swapped.
        let first = first.map(|path| path.canonicalize()).transpose()?;
        let first = first.filter(|real| grants.grants.iter().any(|grant| *real == grant.source));
        let owner = first.map(|real| real.symlink_metadata()).transpose()?;
        Ok(match owner {
            Some(owner) if owner.uid() != 0 => {
                let gid = if owner.gid() == 0 {
                    unused.gid
                } else {
                    owner.gid()
                };
                Self {
                    uid: owner.uid(),
                    gid,
                    changed: true,
                    own: false,
                }
            }
            _ if !policy.requires(Guarantee::Privileges) => caller,
            // The root of a rootless container is an ordinary user of the host.
            Some(_) if !is_host_root()? => caller,
            _ => Self {
                uid: unused.uid,
                gid: unused.gid,
                changed: true,
                own: unused.is_unique(),
            },
        })
    }

    pub fn ids(self) -> (Uid, Gid) {
        (Uid::from_raw(self.uid), Gid::from_raw(self.gid))
    }

    /// Leaves this process with no capability, and no way to gain one.
    pub fn assume(self) -> io::Result<()> {
        // An ordinary user cannot change the bounding set, and under no_new_privs it grants nothing.
        if rustix::thread::capabilities(None)?
            .effective
            .contains(CapabilitySet::SETPCAP)
        {
            credentials::drop_bounding_set()?;
        }
        if self.changed {
            identity::become_user(self.uid, self.gid, true)?;
        }
        identity::drop_capabilities()
    }
}

/// Whether this process is the host's root, whatever its uid is in this user namespace.
/// Only a file's owner may open it with `O_NOATIME`.
pub(super) fn is_host_root() -> io::Result<bool> {
    match rustix::fs::open(
        "/proc/filesystems",
        OFlags::NOATIME | OFlags::CLOEXEC,
        Mode::empty(),
    ) {
        Err(Errno::PERM) => Ok(false),
        opened => Ok(opened.map(|_| true)?),
    }
}

/// Runs as the workload's user, so that a grant which it could not use is refused with a reason.
pub(super) fn check_usable(grant: &Grant) -> Result<(), Error> {
    let path = Path::new(&grant.source);
    let (rights, verb) = if grant.writable {
        (Access::WRITE_OK, "write")
    } else {
        (Access::READ_OK, "read")
    };
    rustix::fs::access(path, rights).map_err(|errno| {
        let cause = format!(
            "the `landlock` back end cannot hold `privileges` and let the workload {verb} {}, which is \
             closed to any user that it could be: {}",
            quoted(&path.to_string_lossy()),
            io::Error::from(errno)
        );
        let other = if grant.writable {
            ""
        } else {
            "if it is an interpreter's, name another, as in --python /usr/bin/python3; else "
        };
        Error::unavailable(cause, format!("{other}{ROOT_USER_REMEDY}"))
    })
}
