//! Reads the confinement back from the kernel. A call that returned success is not evidence.
//!
//! The first process checks what only it can see, and the launcher checks the rest from outside.
//! Both happen before any byte of a workload is sent.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::DumpableBehavior;
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_sys::{mounts, procfs};

use crate::cgroup::Cgroup;
use crate::error::{SetupContext, confirm};
use crate::identity::Identity;
use crate::inside::{HOSTNAME, INSIDE_ID};
use crate::plan::LaunchPlan;
use crate::rootfs::ExpectedMount;
use crate::seccomp;

pub const NAMESPACES: [&str; 7] = ["user", "mnt", "pid", "ipc", "uts", "cgroup", "net"];
const NO_CAPABILITIES: &str = "0000000000000000";

/// What init found once it was confined.
#[derive(Debug, Serialize, Deserialize)]
pub struct InitReadback {
    /// The inode of each namespace, in the order of [`NAMESPACES`].
    pub namespaces: Vec<u64>,
    pub landlock_abi: Option<u32>,
    /// Init holds a seccomp listener for `memfd_create`.
    pub answers_memfds: bool,
}

fn namespaces() -> Result<Vec<u64>, Error> {
    let folder = rustix::fs::open(
        "/proc/self/ns",
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    );
    let folder = folder.context("open /proc/self/ns")?;
    let number = |name| {
        let link = rustix::fs::readlinkat(&folder, name, Vec::new());
        let link = link.context(format_args!("identify the {name} namespace"))?;
        let digits = link.as_bytes().iter().filter(|byte| byte.is_ascii_digit());
        Ok(digits.fold(0, |number, digit| number * 10 + u64::from(digit - b'0')))
    };
    NAMESPACES.into_iter().map(number).collect()
}

/// Run by the first process, once it is confined.
pub(crate) fn verify_inside(
    plan: &LaunchPlan,
    landlock_abi: Option<u32>,
    answers_memfds: bool,
) -> Result<InitReadback, Error> {
    confirm(seccomp::is_in_force(), "the system-call filter is in force")?;
    if landlock_abi.is_some() {
        // Without Landlock this fails too, but later and with EPERM.
        let probe = rustix::fs::mknodat(
            rustix::fs::CWD,
            "/probe",
            FileType::BlockDevice,
            Mode::empty(),
            1,
        );
        let control = rustix::fs::open("/", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        confirm(
            probe == Err(Errno::ACCESS) && control.is_ok(),
            "Landlock is in force",
        )?;
    }
    if let Some(most) = plan.disk_bytes {
        let root = rustix::fs::statvfs("/").context("measure the sandbox's root")?;
        confirm(
            (1..=most).contains(&(root.f_blocks * root.f_frsize)),
            "the disk limit is set",
        )?;
    }
    plan.limits.verify()?;
    // The kernel gives an undumpable process's files to root, who is unknown in here.
    let owner = |path| {
        Ok(rustix::fs::stat(path)
            .context(format_args!("inspect {path}"))?
            .st_uid)
    };
    let undumpable = rustix::process::dumpable_behavior() == Ok(DumpableBehavior::NotDumpable);
    confirm(
        owner("/proc/version")? != INSIDE_ID,
        "the workload is not the host's root",
    )?;
    confirm(
        undumpable && owner("/proc/self/mem")? != INSIDE_ID,
        "the guest's memory is private",
    )?;
    confirm(
        rustix::system::uname().nodename().to_bytes() == HOSTNAME.as_bytes(),
        "the host's name is hidden",
    )?;
    Ok(InitReadback {
        namespaces: namespaces()?,
        landlock_abi,
        answers_memfds,
    })
}

/// Every mount that was made is there, and every mount that is there is as its nearest one should be.
pub(crate) fn verify_mounts(mounted: &[ExpectedMount], table: OwnedFd) -> Result<(), Error> {
    let table = mounts::table(table).context("read the sandbox's mounts")?;
    let roots = table
        .iter()
        .filter(|mount| mount.path.as_os_str().as_bytes() == b"/")
        .count();
    confirm(roots == 1, "the host's root is detached")?;
    for made in mounted {
        let path = Path::new(&made.path).display();
        let top = table
            .iter()
            .rfind(|mount| mount.path.as_os_str() == made.path.as_os_str());
        confirm(top.is_some(), format_args!("{path} is mounted"))?;
        confirm(
            made.writable || top.is_some_and(|mount| mount.has("ro")),
            format_args!("{path} is read-only"),
        )?;
    }
    for mount in &table {
        let path = mount.path.display();
        confirm(
            mount.has("nosuid"),
            format_args!("setuid files have no effect in {path}"),
        )?;
        if !mount.has("ro") {
            // What a host has mounted inside a writable grant comes with it.
            let nearest = mounted
                .iter()
                .filter(|made| mount.path.starts_with(&made.path));
            let nearest = nearest.max_by_key(|made| made.path.len());
            let granted = nearest
                .is_some_and(|made| made.writable && (made.path == mount.path || made.path != "/"));
            confirm(granted, format_args!("{path} is read-only"))?;
        }
    }
    Ok(())
}

/// A process's `status` in /proc.
pub struct ProcessStatus(pub String);

impl ProcessStatus {
    pub fn all(&self, key: &str, wanted: &str) -> bool {
        procfs::field(&self.0, key)
            .is_some_and(|values| values.split_whitespace().all(|value| value == wanted))
    }

    pub fn verify_unprivileged(
        &self,
        uid: u32,
        gid: u32,
        groups_dropped: bool,
    ) -> Result<(), Error> {
        let sets = ["CapInh:", "CapPrm:", "CapEff:", "CapAmb:"];
        confirm(
            sets.iter().all(|set| self.all(set, NO_CAPABILITIES)),
            "every capability is dropped",
        )?;
        confirm(self.all("NoNewPrivs:", "1"), "no privilege can be gained")?;
        confirm(
            self.all("Seccomp:", "2"),
            "the system-call filter is in force",
        )?;
        let ids = self.all("Uid:", &uid.to_string()) && self.all("Gid:", &gid.to_string());
        confirm(
            ids && (!groups_dropped || self.all("Groups:", "")),
            "the sandbox has changed its user",
        )
    }
}

/// The launcher's view of the first process. Opened early, since /proc may hide it once it is undumpable.
pub(crate) struct InitObserver {
    status: OwnedFd,
    membership: OwnedFd,
    own_namespaces: Vec<u64>,
}

impl InitObserver {
    pub fn open(process: BorrowedFd) -> Result<Self, Error> {
        let open = |name| {
            rustix::fs::openat(
                process,
                name,
                OFlags::RDONLY | OFlags::CLOEXEC,
                Mode::empty(),
            )
            .context(format_args!("open the sandbox's {name} in /proc"))
        };
        Ok(Self {
            status: open("status")?,
            membership: open("cgroup")?,
            own_namespaces: namespaces()?,
        })
    }

    pub fn verify(
        self,
        plan: &LaunchPlan,
        identity: &Identity,
        group: &Cgroup,
        inside: &InitReadback,
    ) -> Result<(), Error> {
        for (index, name) in NAMESPACES.into_iter().enumerate() {
            let own = inside
                .namespaces
                .get(index)
                .is_some_and(|id| *id != self.own_namespaces[index]);
            let shared_by_waiver = name == "net" && !plan.private_network;
            confirm(
                own || shared_by_waiver,
                format_args!("the sandbox has its own {name} namespace"),
            )?;
        }
        let status = ProcessStatus(
            procfs::reread(self.status.as_fd()).context("read the sandbox's status")?,
        );
        confirm(
            status.all("CapBnd:", NO_CAPABILITIES),
            "every capability is dropped",
        )?;
        status.verify_unprivileged(identity.uid, identity.gid, plan.separate_user)?;
        let first = procfs::field(&status.0, "NSsid:").is_some_and(|ids| ids.ends_with("\t1"));
        confirm(
            first,
            "the sandbox has left the caller's session and terminal",
        )?;
        group.verify_member(self.membership.as_fd())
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
        });
        let (reader, mut writer) = io::pipe().unwrap();
        table
            .iter()
            .for_each(|mount| writeln!(writer, "2 1 0:1 / {mount} - tmpfs none rw").unwrap());
        drop(writer);
        verify_mounts(&made, reader.into())
            .err()
            .map(|refusal| refusal.message)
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
            .map(|set| format!("{set}:\t{NO_CAPABILITIES}\n"));
        let good =
            none.concat() + "NoNewPrivs:\t1\nSeccomp:\t2\nUid:\t7\t7\nGid:\t8\t8\nGroups:\t\n";
        let holds = |text: String| ProcessStatus(text).verify_unprivileged(7, 8, true).is_ok();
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
