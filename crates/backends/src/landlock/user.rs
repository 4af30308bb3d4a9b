//! The workload's user. With no user namespace and no idmapped mount, its ids alone decide its file permissions.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Access, AtFlags, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use shutfast_api::text::quoted;
use shutfast_api::{Cause, Error, Guarantee};
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::identity::{FIRST_SANDBOX_ID, Identity, NOBODY};
use shutfast_launcher::{Grant, ResolvedGrants, identity};
use shutfast_policy::Policy;
use shutfast_sys::credentials;

use crate::grant_access::first_writable;

/// The waiver is put before this by the host's process, which alone knows what its entrance calls it.
pub(super) const ROOT_USER_REMEDY: &str = "run shutfast as an ordinary user";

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
        Ok(match first_writable(policy, grants)? {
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
            credentials::drop_bounding_set(CapabilitySet::empty())?;
        }
        if self.changed {
            identity::become_user(self.uid, self.gid, true)?;
        }
        credentials::drop_capabilities(CapabilitySet::empty())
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
    if rustix::fs::access(path, rights).is_ok() {
        return Ok(());
    }
    let name = grant.name();
    let remedy = if grant.writable {
        "give that folder to an ordinary user"
    } else {
        "move it to where every user can read it"
    };
    let uid = rustix::process::geteuid().as_raw();
    if is_spare_id(uid) {
        let cause = format!("only root can {verb} {name}");
        return Err(Error::unavailable(cause, remedy).caused_by(Cause::NeedsRoot));
    }
    if let Some(closed) = first_closed_folder(path).context("open the root folder")? {
        let closed = quoted(&closed.to_string_lossy());
        return Err(Error::unavailable(
            format_args!(
                "code runs as uid {uid}, who owns its first writable folder, and that user cannot pass through {closed} to reach {name}"
            ),
            format!(
                "move it out of {closed}, or let other users pass through that folder with `chmod o+x`"
            ),
        ));
    }
    // A waiver would not help, since root without capabilities could not write that user's folder.
    Err(Error::unavailable(
        format_args!(
            "code runs as uid {uid}, who owns its first writable folder, and that user cannot {verb} {name}"
        ),
        format!("let that user {verb} it"),
    ))
}

/// The outermost folder above `path` that this user cannot pass through.
fn first_closed_folder(path: &Path) -> io::Result<Option<&Path>> {
    // The tracer does not redirect a path that starts from a descriptor.
    let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let is_closed = |folder: &&Path| {
        let relative = folder.strip_prefix("/").unwrap_or(folder);
        rustix::fs::accessat(&root, relative, Access::EXEC_OK, AtFlags::empty())
            == Err(Errno::ACCESS)
    };
    Ok(path.ancestors().skip(1).filter(is_closed).last())
}

/// Whether this is an id that root gives to a workload which takes no owner's.
fn is_spare_id(uid: u32) -> bool {
    uid == NOBODY || uid > FIRST_SANDBOX_ID
}
