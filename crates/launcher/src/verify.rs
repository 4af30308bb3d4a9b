//! Reads the confinement back from the kernel. A call that returned success is not evidence.
//!
//! Init checks what only it can see, and the launcher checks the rest from outside.
//! Both happen before any byte of a workload is sent.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::DumpableBehavior;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_sys::{mounts, procfs};

use crate::cgroup::Cgroup;
use crate::identity::Identity;
use crate::inside::{HOSTNAME, SCRIPTS};
use crate::plan::LaunchPlan;
use crate::rootfs::ExpectedMount;
use crate::seccomp;
use shutfast_setup::error::{SetupContext, confirm};

pub const NAMESPACES: [&str; 7] = ["user", "mnt", "pid", "ipc", "uts", "cgroup", "net"];

/// What init found once it was confined.
#[derive(Debug, Serialize, Deserialize)]
pub struct InitReadback {
    /// The inode of each namespace, in the order of [`NAMESPACES`].
    pub namespaces: Vec<u64>,
    pub landlock_abi: Option<u32>,
    /// The flags with which init got a seccomp listener, if it holds one.
    pub listener_flags: Option<u64>,
}

/// The inode of each of this process's namespaces.
fn namespaces() -> Result<Vec<u64>, Error> {
    let folder = procfs::open("/proc/self/ns", OFlags::PATH).context("open /proc/self/ns")?;
    let inode = |name| {
        // A link reads like `mnt:[4026531841]`.
        let link = rustix::fs::readlinkat(&folder, name, Vec::new())
            .context(format_args!("identify the {name} namespace"))?;
        let digits = link.as_bytes().iter().filter(|byte| byte.is_ascii_digit());
        Ok(digits.fold(0, |number, digit| number * 10 + u64::from(digit - b'0')))
    };
    NAMESPACES.into_iter().map(inode).collect()
}

/// Init's checks of itself, once it is confined.
pub(crate) fn verify_inside(
    plan: &LaunchPlan,
    landlock_abi: Option<u32>,
    listener_flags: Option<u64>,
) -> Result<InitReadback, Error> {
    confirm(seccomp::is_in_force(), "the system-call filter is in force")?;
    if landlock_abi.is_some() {
        // Landlock denies this with EACCES. Without Landlock it fails later, with EPERM.
        let probe = rustix::fs::mknodat(CWD, "/probe", FileType::BlockDevice, Mode::empty(), 1);
        let control = procfs::open("/", OFlags::DIRECTORY);
        let is_in_force = probe == Err(Errno::ACCESS) && control.is_ok();
        confirm(is_in_force, "Landlock is in force")?;
    }
    if let Some(max) = plan.disk_bytes {
        // This folder is on the tmpfs, with or without an image.
        let root = rustix::fs::statvfs(SCRIPTS).context("measure the sandbox's root")?;
        let size = root.f_blocks * root.f_frsize;
        confirm((1..=max).contains(&size), "the disk limit is set")?;
    }
    plan.limits.verify()?;
    // The host's root owns /proc/version, and the files of an undumpable process.
    let is_ours = |path| -> Result<bool, Error> {
        let status = rustix::fs::stat(path).context(format_args!("inspect {path}"))?;
        Ok(status.st_uid == plan.inside_id())
    };
    let is_undumpable = rustix::process::dumpable_behavior() == Ok(DumpableBehavior::NotDumpable);
    let is_hosts_root = is_ours("/proc/version")?;
    confirm(!is_hosts_root, "the workload is not the host's root")?;
    let is_private = is_undumpable && !is_ours("/proc/self/mem")?;
    confirm(is_private, "the guest's memory is private")?;
    let is_renamed = rustix::system::uname().nodename().to_bytes() == HOSTNAME.as_bytes();
    confirm(is_renamed, "the host's name is hidden")?;
    Ok(InitReadback {
        namespaces: namespaces()?,
        landlock_abi,
        listener_flags,
    })
}

/// Checks that every mount that was made is in the kernel's table, and that no other one there is writable.
pub(crate) fn verify_mounts(expected: &[ExpectedMount], table: OwnedFd) -> Result<(), Error> {
    let table = mounts::table(table).context("read the sandbox's mounts")?;
    let roots = table.iter().filter(|mount| mount.path.as_os_str() == "/");
    confirm(roots.count() == 1, "the host's root is detached")?;
    for made in expected {
        let path = Path::new(&made.path).display();
        // Of several mounts at one place, the last is on top.
        let top = table.iter().rfind(|top| top.path.as_os_str() == made.path);
        confirm(top.is_some(), format_args!("{path} is mounted"))?;
        let is_as_made = made.writable || top.is_some_and(|mount| mount.has("ro"));
        confirm(is_as_made, format_args!("{path} is read-only"))?;
        // An overlay that cannot use its work folder is mounted read-only, with no error.
        let is_overlay =
            top.is_some_and(|mount| mount.kind_has("userxattr") && mount.kind_has("rw"));
        confirm(
            is_overlay || !made.is_overlay,
            format_args!("{path} is an overlay"),
        )?;
    }
    for mount in &table {
        let path = mount.path.display();
        confirm(
            mount.has("nosuid"),
            format_args!("setuid files have no effect in {path}"),
        )?;
        let is_allowed = mount.has("ro") || may_be_writable(&mount.path, expected);
        confirm(is_allowed, format_args!("{path} is read-only"))?;
    }
    Ok(())
}

/// Whether a mount was made writable on purpose, or is one of the host's inside a writable grant.
fn may_be_writable(path: &Path, expected: &[ExpectedMount]) -> bool {
    let around = expected.iter().filter(|made| path.starts_with(&made.path));
    let Some(nearest) = around.max_by_key(|made| made.path.len()) else {
        return false;
    };
    // The root is writable, but it is no grant, so a mount that lies only beneath it is a stray.
    let is_stray = nearest.path == "/" && nearest.path != path;
    nearest.writable && !is_stray
}

/// A process's `status` in /proc.
pub struct ProcessStatus(pub String);

impl ProcessStatus {
    /// Whether the line `key` exists, and every value on it is `wanted`.
    pub fn all(&self, key: &str, wanted: &str) -> bool {
        procfs::field(&self.0, key)
            .is_some_and(|values| values.split_whitespace().all(|value| value == wanted))
    }

    fn verify_capabilities(&self, sets: &[&str], kept: CapabilitySet) -> Result<(), Error> {
        let wanted = format!("{:016x}", kept.bits());
        let holds = sets.iter().all(|set| self.all(set, &wanted));
        confirm(holds, "every capability is dropped")
    }

    /// Checks that the process has these ids, no capability but `kept`, no way to gain one, and a seccomp filter.
    pub fn verify_unprivileged(
        &self,
        uid: u32,
        gid: u32,
        groups_dropped: bool,
        kept: CapabilitySet,
    ) -> Result<(), Error> {
        self.verify_capabilities(&["CapPrm:", "CapEff:"], kept)?;
        self.verify_capabilities(&["CapInh:", "CapAmb:"], CapabilitySet::empty())?;
        confirm(self.all("NoNewPrivs:", "1"), "no privilege can be gained")?;
        let has_filter = self.all("Seccomp:", "2");
        confirm(has_filter, "the system-call filter is in force")?;
        let has_ids = self.all("Uid:", &uid.to_string()) && self.all("Gid:", &gid.to_string());
        let has_groups = !groups_dropped || self.all("Groups:", "");
        confirm(has_ids && has_groups, "the sandbox has changed its user")
    }
}

/// The launcher's view of init. It is opened early, since /proc may hide init once that is undumpable.
pub(crate) struct InitObserver {
    status: OwnedFd,
    membership: OwnedFd,
    /// The inodes of the namespaces that init must not be in.
    shared_namespaces: Vec<u64>,
    /// The inode of the network namespace that it must be in.
    network: u64,
}

impl InitObserver {
    /// `process` is init's folder in /proc. `shared_namespaces` are those of the resident launcher, if one started
    /// it, and `network` is the namespace that was made or chosen for it, unless it has the host's.
    pub fn open(
        process: BorrowedFd,
        mut shared_namespaces: Vec<u64>,
        network: Option<&OwnedFd>,
    ) -> Result<Self, Error> {
        shared_namespaces.extend(namespaces()?);
        let network = match network {
            Some(namespace) => rustix::fs::fstat(namespace),
            None => rustix::fs::stat("/proc/self/ns/net"),
        };
        let open = |name| {
            procfs::open_at(process, name, OFlags::RDONLY)
                .context(format_args!("open the sandbox's {name} in /proc"))
        };
        Ok(Self {
            status: open("status")?,
            membership: open("cgroup")?,
            shared_namespaces,
            network: network.context("identify the net namespace")?.st_ino,
        })
    }

    /// The launcher's checks of init, once that is confined.
    pub fn verify(
        self,
        plan: &LaunchPlan,
        identity: &Identity,
        cgroup: &Cgroup,
        readback: &InitReadback,
    ) -> Result<(), Error> {
        for (index, name) in NAMESPACES.into_iter().enumerate() {
            let inode = readback.namespaces.get(index);
            let is_own = inode.is_some_and(|inode| !self.shared_namespaces.contains(inode));
            let is_waived = name == "net" && !plan.private_network;
            confirm(
                (is_own || is_waived) && (name != "net" || inode == Some(&self.network)),
                format_args!("the sandbox has its own {name} namespace"),
            )?;
        }
        let status = procfs::reread(self.status.as_fd()).context("read the sandbox's status")?;
        let status = ProcessStatus(status);
        let kept = plan.kept_capabilities();
        status.verify_capabilities(&["CapBnd:"], kept)?;
        status.verify_unprivileged(identity.uid, identity.gid, plan.separate_user, kept)?;
        // The last id is the session's in the sandbox's own PID namespace, where init is 1.
        let leads_session =
            procfs::field(&status.0, "NSsid:").is_some_and(|ids| ids.ends_with("\t1"));
        confirm(
            leads_session,
            "the sandbox has left the caller's session and terminal",
        )?;
        cgroup.verify_member(self.membership.as_fd())
    }
}

/// These checks overlap, so a broken step is caught by several. Here each stands alone.
#[cfg(test)]
mod tests {
    use std::io::{self, Write};

    use super::*;

    fn mounts_fault(table: &[&str]) -> Option<String> {
        let made = [("/", true), ("/usr", false), ("/workspace", true)];
        let made = made.map(|(path, writable)| ExpectedMount {
            path: path.into(),
            writable,
            is_overlay: false,
        });
        let (reader, mut writer) = io::pipe().unwrap();
        table
            .iter()
            .for_each(|mount| writeln!(writer, "2 1 0:1 / {mount} - tmpfs none rw").unwrap());
        drop(writer);
        verify_mounts(&made, reader.into())
            .err()
            .map(|error| error.message)
    }

    #[test]
    fn test_each_fault_in_the_mounts_is_named() {
        let [root, usr, workspace] = ["/ rw,nosuid", "/usr ro,nosuid", "/workspace rw,nosuid"];
        assert_eq!(
            mounts_fault(&[root, usr, workspace, "/workspace/disk rw,nosuid"]),
            None
        );
        let faults: [(&[&str], _); 5] = [
            (&[root, root, usr, workspace], "root is detached"),
            (&[root, usr], "/workspace is mounted"),
            (&[root, usr, "/workspace rw"], "setuid files"),
            (
                &[root, usr, workspace, "/usr/local rw,nosuid"],
                "/usr/local is read-only",
            ),
            (
                &[root, usr, workspace, "/stray rw,nosuid"],
                "/stray is read-only",
            ),
        ];
        for (table, named) in faults {
            assert!(
                mounts_fault(table).is_some_and(|fault| fault.contains(named)),
                "{named}"
            );
        }
    }

    #[test]
    fn test_each_fault_in_a_status_is_refused() {
        let none = ["CapInh", "CapPrm", "CapEff", "CapAmb"]
            .map(|set| format!("{set}:\t0000000000000000\n"));
        let good =
            none.concat() + "NoNewPrivs:\t1\nSeccomp:\t2\nUid:\t7\t7\nGid:\t8\t8\nGroups:\t\n";
        let holds = |text: String| {
            ProcessStatus(text)
                .verify_unprivileged(7, 8, true, CapabilitySet::empty())
                .is_ok()
        };
        assert!(holds(good.clone()));
        for (old, new) in [
            ("Amb:\t0", "Amb:\t1"),
            (":\t1", ":\t0"),
            (":\t2", ":\t0"),
            ("7\n", "0\n"),
            ("\t\n", "\t0\n"),
        ] {
            assert!(!holds(good.replace(old, new)), "{new}");
        }
    }
}
