//! Who the workload is on the host. Never root: root's sandboxes each get an id that nothing else has.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::process::{Gid, Pid, Uid, WaitOptions};
use rustix::thread::{CapabilitySet, CapabilitySets};
use shutfast_api::Error;
use shutfast_sys::{mounts, procfs};

use crate::error::SetupContext;
use crate::grants::Grant;
use crate::inside::INSIDE_ID;

/// Plus a process id. systemd leaves this range unassigned, and it is above any usual subordinate range.
const FIRST_SANDBOX_ID: u32 = 0x7000_0000;
/// For a root whose own user namespace has few ids, as in a system container.
const NOBODY: u32 = 65534;

pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    /// The ids that root may hand out, as (first, count). Empty when the workload keeps the caller's.
    pub ranges: Vec<(u32, u32)>,
}

impl Identity {
    pub fn choose(init: Pid) -> io::Result<Self> {
        let (uid, gid) = (
            rustix::process::geteuid().as_raw(),
            rustix::process::getegid().as_raw(),
        );
        let own = Self {
            uid,
            gid,
            ranges: Vec::new(),
        };
        if uid != 0 {
            return Ok(own);
        }
        let ranges = own_ranges()?;
        let exists = |id: &u32| {
            ranges
                .iter()
                .any(|(first, count)| id.wrapping_sub(*first) < *count)
        };
        // With neither, this root is one mapped user. The proof refuses if that is the host's root.
        Ok(
            match [FIRST_SANDBOX_ID + init.as_raw_pid() as u32, NOBODY]
                .into_iter()
                .find(exists)
            {
                Some(id) => Self {
                    uid: id,
                    gid: id,
                    ranges,
                },
                None => own,
            },
        )
    }

    pub fn is_separate(&self) -> bool {
        !self.ranges.is_empty()
    }

    /// No other sandbox has the same id.
    pub fn is_unique(&self) -> bool {
        self.is_separate() && self.uid != NOBODY
    }

    /// `process` is the first process's folder in /proc.
    pub fn map(&self, process: BorrowedFd) -> io::Result<()> {
        if !self.is_separate() {
            procfs::write_at(process, "setgroups", "deny")?;
        }
        procfs::write_at(process, "uid_map", &format!("{INSIDE_ID} {} 1", self.uid))?;
        procfs::write_at(process, "gid_map", &format!("{INSIDE_ID} {} 1", self.gid))
    }

    /// Opens each grant as a mount on which the workload is that path's owner, so nothing is chowned.
    pub fn open_as_owner(
        &self,
        grants: &[Grant],
        caveats: &mut Vec<String>,
    ) -> Result<Vec<OwnedFd>, Error> {
        let mut maps = HashMap::new();
        let open = |grant: &Grant| {
            let name = grant.name();
            let mount = grant.open_mount().context(format_args!("open {name}"))?;
            let stat =
                rustix::fs::fstat(&mount).context(format_args!("find the owner of {name}"))?;
            let map = match maps.entry((stat.st_uid, stat.st_gid)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(
                    self.owner_map(stat.st_uid, stat.st_gid)
                        .context("make a user namespace to map a grant's owner")?,
                ),
            };
            let restrict =
                |map| mounts::restrict_mount(mount.as_fd(), c"", grant.attributes(), true, map);
            match restrict(Some(OwnedFd::as_fd(map))) {
                // The file system has no idmapped mounts. Without one the workload has fewer rights.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EPERM)) => {
                    if grant.writable && stat.st_mode & 0o002 == 0 {
                        return Err(Error::unavailable(
                            format_args!(
                                "could not make {name} writable by an idmapped mount: {error}"
                            ),
                            "run shutfast as the folder's owner rather than as root, \
                             or use a folder on ext4, XFS, Btrfs or tmpfs",
                        ));
                    }
                    caveats.push(format!(
                        "{name} cannot be idmapped, so the workload has only others' rights there"
                    ));
                    restrict(None)
                }
                result => result,
            }
            .context(format_args!("restrict the mount of {name}"))?;
            Ok(mount)
        };
        grants.iter().map(open).collect()
    }

    /// A user namespace that turns one owner into the workload and leaves other ids as they are.
    fn owner_map(&self, uid: u32, gid: u32) -> io::Result<OwnedFd> {
        let holder = shutfast_sys::process::new_user_namespace()?;
        let open = || {
            let folder = format!("/proc/{}", holder.as_raw_pid());
            procfs::write_at(
                CWD,
                format!("{folder}/uid_map"),
                &swap(&self.ranges, uid, self.uid),
            )?;
            procfs::write_at(
                CWD,
                format!("{folder}/gid_map"),
                &swap(&self.ranges, gid, self.gid),
            )?;
            Ok(rustix::fs::open(
                format!("{folder}/ns/user"),
                OFlags::RDONLY | OFlags::CLOEXEC,
                Mode::empty(),
            )?)
        };
        let namespace = open();
        rustix::process::waitpid(Some(holder), WaitOptions::empty())?;
        namespace
    }
}

fn own_ranges() -> io::Result<Vec<(u32, u32)>> {
    let range = |line: &str| {
        let mut words = line.split_whitespace().map(str::parse);
        Some((words.next()?.ok()?, words.nth(1)?.ok()?))
    };
    Ok(procfs::read_at(CWD, "/proc/self/uid_map")?
        .lines()
        .filter_map(range)
        .collect())
}

pub fn become_user(uid: u32, gid: u32, drop_groups: bool) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    if drop_groups {
        rustix::thread::set_thread_groups(&[])?;
    }
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(rustix::thread::set_thread_res_uid(uid, uid, uid)?)
}

pub fn drop_capabilities() -> io::Result<()> {
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        },
    )?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

/// An id map that swaps `owner` and `workload`, and sends every other id in `ranges` to itself. gVisor makes a
/// file as root before it gives it away, so root must have an id too.
fn swap(ranges: &[(u32, u32)], owner: u32, workload: u32) -> String {
    let mut map = format!("{owner} {workload} 1\n");
    if owner != workload {
        map += &format!("{workload} {owner} 1\n");
    }
    for &(first, count) in ranges {
        let (mut next, end) = (u64::from(first), u64::from(first) + u64::from(count));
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
