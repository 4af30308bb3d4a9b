//! Who the workload is on the host. It is never root: each of root's sandboxes gets an id that nothing else has.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{CWD, OFlags};
use rustix::process::{Gid, Pid, Uid, WaitOptions};
use shutfast_api::Error;
use shutfast_sys::{process, procfs};

use crate::grants::Grant;
use shutfast_setup::error::SetupContext;

/// A sandbox's id is this plus its init's process id. systemd leaves this range unassigned, and it is above any usual subordinate range.
pub const FIRST_SANDBOX_ID: u32 = 0x7000_0000;
/// The id for a root whose own user namespace has few ids, as in a system container.
pub const NOBODY: u32 = 65534;

/// The host's ids for a sandbox's workload.
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    /// The ids that root may hand out, as (first, count). Empty when the workload keeps the caller's.
    pub ranges: Vec<(u32, u32)>,
}

impl Identity {
    /// An ordinary user's workload keeps that user's ids. Root's gets an id that is made from `init`.
    pub fn choose(init: Pid) -> io::Result<Self> {
        let caller = Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            ranges: Vec::new(),
        };
        if caller.uid != 0 {
            return Ok(caller);
        }
        let ranges = own_ranges()?;
        for id in [FIRST_SANDBOX_ID + init.as_raw_pid() as u32, NOBODY] {
            let holds_id = |(first, count): &(u32, u32)| id.wrapping_sub(*first) < *count;
            if ranges.iter().any(holds_id) {
                return Ok(Self {
                    uid: id,
                    gid: id,
                    ranges,
                });
            }
        }
        // This root is the only mapped user. Verification refuses if it is the host's root.
        Ok(caller)
    }

    /// Takes `owner`'s uid and gid instead, if there is one.
    pub fn or_owner(self, owner: Option<(u32, u32)>) -> Self {
        let (uid, gid) = owner.unwrap_or((self.uid, self.gid));
        Self { uid, gid, ..self }
    }

    /// Whether the workload has another id than the caller's.
    pub fn is_separate(&self) -> bool {
        !self.ranges.is_empty()
    }

    /// Whether no other sandbox has the same id.
    pub fn is_unique(&self) -> bool {
        self.is_separate() && self.uid != NOBODY
    }

    /// Maps the one id of a new user namespace. `process` is the folder in /proc of a process in it.
    pub fn map(&self, process: BorrowedFd, inside_id: u32) -> io::Result<()> {
        if !self.is_separate() {
            procfs::write_at(process, "setgroups", "deny")?;
        }
        procfs::write_at(process, "uid_map", &format!("{inside_id} {} 1", self.uid))?;
        procfs::write_at(process, "gid_map", &format!("{inside_id} {} 1", self.gid))
    }

    /// Opens each grant as a mount on which the workload is that path's owner, so nothing is chowned.
    pub fn open_as_owner(
        &self,
        grants: &[Grant],
        caveats: &mut Vec<String>,
    ) -> Result<Vec<OwnedFd>, Error> {
        let mut idmaps = HashMap::new();
        let mut opened = Vec::new();
        for grant in grants {
            let name = grant.name();
            let mount = grant.open_mount().context(format_args!("open {name}"))?;
            let stat =
                rustix::fs::fstat(&mount).context(format_args!("find the owner of {name}"))?;
            let idmap: &OwnedFd = match idmaps.entry((stat.st_uid, stat.st_gid)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let idmap = self.owner_map(stat.st_uid, stat.st_gid);
                    new.insert(idmap.context("make a user namespace to map a grant's owner")?)
                }
            };
            let mut restricted = grant.restrict(mount.as_fd(), Some(idmap.as_fd()));
            // The file system has no idmapped mounts. Without one the workload has fewer rights.
            if let Err(error) = &restricted
                && matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EPERM))
            {
                if grant.writable && stat.st_mode & libc::S_IWOTH == 0 {
                    return Err(Error::unavailable(
                        format!("could not make {name} writable by an idmapped mount: {error}"),
                        "run shutfast as the folder's owner rather than as root, \
                         or use a folder on ext4, XFS, Btrfs or tmpfs",
                    ));
                }
                caveats.push(format!(
                    "{name} cannot be idmapped, so the workload has only others' rights there"
                ));
                restricted = grant.restrict(mount.as_fd(), None);
            }
            restricted.context(format_args!("restrict the mount of {name}"))?;
            opened.push(mount);
        }
        Ok(opened)
    }

    /// Makes a user namespace that turns one owner into the workload and leaves other ids as they are.
    fn owner_map(&self, uid: u32, gid: u32) -> io::Result<OwnedFd> {
        let zombie = process::new_user_namespace()?;
        let path = |name| format!("/proc/{}/{name}", zombie.as_raw_pid());
        let map_and_open = || {
            procfs::write_at(CWD, path("uid_map"), &swap(&self.ranges, uid, self.uid))?;
            procfs::write_at(CWD, path("gid_map"), &swap(&self.ranges, gid, self.gid))?;
            procfs::open(path("ns/user"), OFlags::RDONLY)
        };
        let namespace = map_and_open();
        rustix::process::waitpid(Some(zombie), WaitOptions::empty())?;
        namespace
    }
}

/// Gives a new user namespace every id that a sandbox could get, each as itself. `process` is as for [`Identity::map`].
pub(crate) fn map_unchanged(process: BorrowedFd) -> io::Result<()> {
    let own = Identity::choose(rustix::process::getpid())?;
    if !own.is_separate() {
        procfs::write_at(process, "setgroups", "deny")?;
        procfs::write_at(process, "uid_map", &format!("{0} {0} 1", own.uid))?;
        return procfs::write_at(process, "gid_map", &format!("{0} {0} 1", own.gid));
    }
    let line = |(first, count): &(u32, u32)| format!("{first} {first} {count}\n");
    let map: String = own.ranges.iter().map(line).collect();
    procfs::write_at(process, "uid_map", &map)?;
    procfs::write_at(process, "gid_map", &map)
}

/// The ids that exist in this process's user namespace, as (first, count).
fn own_ranges() -> io::Result<Vec<(u32, u32)>> {
    let mut ranges = Vec::new();
    for line in procfs::read_at(CWD, "/proc/self/uid_map")?.lines() {
        let numbers: Result<Vec<u32>, _> = line.split_whitespace().map(str::parse).collect();
        let Ok(&[first, _outside, count]) = numbers.as_deref() else {
            return Err(io::Error::other("a line of uid_map is not understood"));
        };
        ranges.push((first, count));
    }
    Ok(ranges)
}

/// Changes the real, effective and saved ids of this thread.
pub fn become_user(uid: u32, gid: u32, drop_groups: bool) -> io::Result<()> {
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    if drop_groups {
        rustix::thread::set_thread_groups(&[])?;
    }
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(rustix::thread::set_thread_res_uid(uid, uid, uid)?)
}

/// An id map that swaps `owner` and `workload`, and sends every other id in `ranges` to itself. gVisor makes a
/// file as root before it gives it away, so root must have an id too.
fn swap(ranges: &[(u32, u32)], owner: u32, workload: u32) -> String {
    let mut map = format!("{owner} {workload} 1\n");
    if owner != workload {
        map += &format!("{workload} {owner} 1\n");
    }
    for &(first, count) in ranges {
        let mut next = u64::from(first);
        let end = next + u64::from(count);
        for gap in [owner.min(workload).into(), owner.max(workload).into(), end] {
            if (next..=end).contains(&gap) {
                if gap > next {
                    map += &format!("{next} {next} {}\n", gap - next);
                }
                next = gap + 1;
            }
        }
    }
    map
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_owner_changes() {
        assert_eq!(
            swap(&[(0, 100)], 0, 50),
            "0 50 1\n50 0 1\n1 1 49\n51 51 49\n"
        );
        assert_eq!(
            swap(&[(0, 1), (1, 99)], 7, 99),
            "7 99 1\n99 7 1\n0 0 1\n1 1 6\n8 8 91\n"
        );
        assert_eq!(
            swap(&[(0, u32::MAX)], 5, 5),
            "5 5 1\n0 0 5\n6 6 4294967289\n"
        );
    }
}
