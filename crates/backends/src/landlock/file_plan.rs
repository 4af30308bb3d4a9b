//! From grants, overlays and the host's system to what the sandbox may do with each file, and the names it sees.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Guarantee};
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::system_paths::folder_paths;
use shutfast_launcher::{HOME, MachineView, ResolvedGrants, SystemEntry, USER, WORKSPACE};
use shutfast_policy::Overlays;

use super::scratch::ScratchPaths;
use super::tracer::{SYS, View, Zone, ZoneAccess};
use super::user::User;
use crate::spec::SandboxSpec;

/// Each is a descriptor in one message, which holds 253.
const MAX_STAND_INS: usize = 200;
/// These tell of the machine and not of its users. Every program opens the first, which holds only libraries' names.
#[rustfmt::skip]
const HOST_FILES: [&str; 16] = [
    "/etc/ld.so.cache", "/proc/cpuinfo", "/proc/filesystems", "/proc/loadavg", "/proc/meminfo", "/proc/stat",
    "/proc/sys/fs", "/proc/sys/kernel", "/proc/sys/net/core", "/proc/sys/vm", "/proc/uptime", "/proc/version",
    "/proc/vmstat", "/proc/diskstats", "/proc/swaps", "/proc/zoneinfo",
];
/// Beside the system's paths and the grants, these keep their meaning. The last is NixOS's.
const HOST_FOLDERS: [&str; 4] = ["/dev", "/etc", "/proc", "/run/current-system"];
/// Programs that list devices need these to exist.
#[rustfmt::skip]
const EMPTY_FOLDERS: [&str; 4] = ["/sys/block/", "/sys/class/net/", "/sys/class/power_supply/", "/sys/dev/block/"];
/// The tables of the host's sockets are not shown.
const SOCKET_TABLES: [&str; 5] = [
    "/proc/net/tcp",
    "/proc/net/tcp6",
    "/proc/net/udp",
    "/proc/net/udp6",
    "/proc/net/unix",
];
const RESOLVER_FILES: [&str; 4] = [
    "/etc/gai.conf",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/resolv.conf",
];
/// The host's tables would show its mounts and cgroups. Runtimes find their memory limit through these.
const MOUNT_INFO: &str =
    "1 0 0:1 / / rw - rootfs rootfs rw\n2 1 0:2 / /sys/fs/cgroup ro - cgroup2 cgroup2 rw\n";
const NO_ROUTES: &str =
    "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\tWindow\tIRTT\n";
const NETWORK_DEVICES: &str = "Inter-|Receive|Transmit\n face |bytes packets|bytes packets\n    lo: 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0\n";
const MOUNTS: &str = "rootfs / rootfs rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 ro 0 0\n";

#[derive(Default)]
pub(super) struct FilePlan {
    /// The system's paths, which this host may lack.
    pub system: Vec<PathBuf>,
    pub zones: Vec<Zone>,
    /// The files of /etc, where no copy of it could be kept.
    filtered_files: Vec<(OsString, Vec<u8>)>,
    /// The source of each stand-in, by its index.
    pub stand_ins: Vec<PathBuf>,
    /// Whether the policy closes a path inside one that is open, so that the tracer must serve what lies beside it.
    pub has_exceptions: bool,
}

impl FilePlan {
    pub fn new(
        grants: &ResolvedGrants,
        overlays: &Overlays,
        system: &[SystemEntry],
        scratch: &ScratchPaths,
        open_network: bool,
    ) -> Result<Self, Error> {
        let mut plan = Self::default();
        plan.add_system(system, grants, open_network);
        plan.add_hidden(overlays)?;
        plan.add_grants(grants, overlays);
        plan.add(&scratch.home, ZoneAccess::Write);
        plan.add(&scratch.view, ZoneAccess::Read);
        Ok(plan)
    }

    fn add(&mut self, path: &Path, access: ZoneAccess) {
        self.zones.push(Zone {
            path: path.into(),
            access,
        });
    }

    fn add_stand_in(&mut self, source: &Path, target: &Path) {
        self.add(target, ZoneAccess::StandIn(self.stand_ins.len()));
        self.stand_ins.push(source.into());
    }

    fn add_system(&mut self, entries: &[SystemEntry], grants: &ResolvedGrants, open_network: bool) {
        self.system = folder_paths();
        self.system.extend(HOST_FILES.map(PathBuf::from));
        if open_network {
            self.system.extend(RESOLVER_FILES.map(PathBuf::from));
        }
        for entry in entries {
            if let SystemEntry::File { path, contents } = entry
                && Path::new(path).starts_with("/etc")
                && !self.system.iter().any(|shown| shown == path)
            {
                self.filtered_files.push((path.clone(), contents.clone()));
            }
            let SystemEntry::Mount(mount) = entry else {
                continue;
            };
            let (source, target) = (Path::new(&mount.source), Path::new(&mount.target));
            if grants
                .grants
                .iter()
                .any(|grant| target.starts_with(&grant.source))
            {
                continue;
            }
            self.system.push(source.into());
            if source != target {
                self.add_stand_in(source, target);
            }
        }
        for path in self.system.clone() {
            self.add(&path, ZoneAccess::Read);
        }
    }

    fn add_hidden(&mut self, overlays: &Overlays) -> Result<(), Error> {
        // Without hidden files, the stand-ins are only for sockets, and no socket of the host can be reached anyway.
        if overlays.hidden.is_empty() {
            return Ok(());
        }
        self.has_exceptions = true;
        let copies: Vec<_> = self
            .stand_in_zones()
            .map(|(target, source)| (target.to_owned(), source.to_owned()))
            .collect();
        for stand_in in &overlays.stand_ins {
            let target = &stand_in.target;
            // What the host lacks is in the view instead.
            let is_plain = target
                .symlink_metadata()
                .is_ok_and(|found| !found.file_type().is_socket());
            if !overlays.hidden.contains(target) && (!is_plain || target == WORKSPACE) {
                continue;
            }
            self.add_stand_in(&stand_in.source, target);
            // A file that is hidden in /etc is hidden in the copy of /etc too.
            for (original, copy) in &copies {
                if let Ok(relative) = target.strip_prefix(original) {
                    self.add_stand_in(&stand_in.source, &copy.join(relative));
                }
            }
        }
        if self.stand_ins.len() > MAX_STAND_INS {
            let message = format!("the grants hold more than {MAX_STAND_INS} paths to hide");
            return Err(Error::new(
                Code::TooLarge,
                message,
                "hide a folder that holds several of them, or grant less",
            ));
        }
        let is_covered = |path: &PathBuf| {
            self.stand_in_zones()
                .any(|(target, _)| path.starts_with(target))
        };
        match overlays.hidden.iter().find(|path| !is_covered(path)) {
            None => Ok(()),
            Some(path) => Err(Error::unavailable(
                format_args!(
                    "nothing stands in for the hidden path {}",
                    quoted(&path.to_string_lossy())
                ),
                "move it out of the grant",
            )),
        }
    }

    fn add_grants(&mut self, grants: &ResolvedGrants, overlays: &Overlays) {
        let writable = || grants.grants.iter().filter(|grant| grant.writable);
        for grant in writable() {
            self.add(Path::new(&grant.source), ZoneAccess::Write);
        }
        for grant in grants.grants.iter().filter(|grant| !grant.writable) {
            let path = Path::new(&grant.source);
            // A path that is named both ways is writable.
            if writable().any(|outer| path == outer.source) {
                continue;
            }
            if writable().any(|outer| path.starts_with(&outer.source)) {
                let is_protected = overlays
                    .protected
                    .iter()
                    .any(|folder| path.starts_with(folder));
                let is_in_hidden = self
                    .stand_in_zones()
                    .any(|(target, _)| path.starts_with(target));
                // An interpreter's folder is put back after each run, which spares a project with a venv the tracer's help.
                if is_protected && !is_in_hidden && !is_named(grants, path) {
                    continue;
                }
                self.has_exceptions = true;
            }
            self.add(path, ZoneAccess::Read);
        }
    }

    /// Each closed path, with the source of its stand-in.
    pub fn stand_in_zones(&self) -> impl Iterator<Item = (&Path, &Path)> {
        self.zones.iter().filter_map(|zone| match zone.access {
            ZoneAccess::StandIn(index) => Some((Path::new(&zone.path), &*self.stand_ins[index])),
            _ => None,
        })
    }
}

/// Whether the operator named this read grant.
pub(super) fn is_named(grants: &ResolvedGrants, path: &Path) -> bool {
    grants
        .reads
        .iter()
        .any(|(read, is_named)| *is_named && read == path)
}

/// The names that the tracer redirects.
pub(super) fn view(
    plan: &FilePlan,
    grants: &ResolvedGrants,
    overlays: &Overlays,
    scratch: &ScratchPaths,
    machine: &MachineView,
    user: User,
    spec: &SandboxSpec,
) -> Result<View, Error> {
    let folders = [
        (WORKSPACE, &scratch.workspace),
        ("/tmp", &scratch.temporary),
        ("/var/tmp", &scratch.lasting_temporary),
        ("/dev/shm", &scratch.shared_memory),
        (HOME, &scratch.home),
        (SYS, &scratch.view.join("sys")),
        ("/", &scratch.root),
    ];
    let mut kept: Vec<OsString> = vec![scratch.top.clone().into()];
    kept.extend(grants.grants.iter().map(|grant| grant.source.clone()));
    kept.extend(HOST_FOLDERS.map(Into::into));
    kept.extend(plan.zones.iter().map(|zone| zone.path.clone()));
    kept.extend(overlays.worktree_pointers.iter().map(Into::into));
    kept.extend(grants.links.iter().map(|link| link.path.clone()));
    // Links to the system would cost every launch, and nothing can be made in the workspace.
    let mut unlinked: Vec<OsString> = plan.system.iter().map(Into::into).collect();
    unlinked.extend(HOST_FOLDERS.map(Into::into));
    unlinked.extend(
        kept.iter()
            .filter(|path| Path::new(path).starts_with(WORKSPACE))
            .cloned(),
    );
    let open_network = !spec.policy.requires(Guarantee::Network);
    let mut files = match spec.account {
        Some(account) => own_files(user, account.name, &account.home(), open_network),
        None => own_files(user, USER, &scratch.home, open_network),
    };
    for stand_in in &overlays.stand_ins {
        if stand_in.source.is_file() && stand_in.target.symlink_metadata().is_err() {
            let text = fs::read(&stand_in.source).context("read a stand-in")?;
            files.push((stand_in.target.clone().into(), text));
        }
    }
    files.extend(
        machine
            .files
            .iter()
            .map(|(path, text)| (path.into(), text.clone().into())),
    );
    let is_hidden = |path: &OsString| {
        overlays
            .hidden
            .iter()
            .any(|hidden| Path::new(path).starts_with(hidden))
    };
    // These come last, since the first file of a name is the one that is made.
    files.extend(
        plan.filtered_files
            .iter()
            .filter(|(path, _)| !is_hidden(path))
            .cloned(),
    );
    let copies = overlays.copies.iter();
    let copies = copies.map(|(original, copy)| (original.into(), copy.into()));
    Ok(View {
        folders: copies
            .chain(folders.map(|(name, real)| (name.into(), real.into())))
            .collect(),
        kept,
        unlinked,
        files,
        own_folder: scratch.view.clone().into(),
    })
}

/// The files that describe the sandbox's user and machine. The ids and the host name are the host's own.
fn own_files(
    User { uid, gid, .. }: User,
    name: &str,
    home: &Path,
    open_network: bool,
) -> Vec<(OsString, Vec<u8>)> {
    let passwd = format!(
        "{name}:x:{uid}:{gid}::{}:/bin/sh\nroot:x:0:0::/root:/bin/sh\n",
        home.display()
    );
    let mut files = vec![
        ("/etc/passwd", passwd),
        ("/etc/group", format!("{name}:x:{gid}:\nroot:x:0:\n")),
        ("/proc/self/cgroup", "0::/\n".into()),
        ("/proc/self/mountinfo", MOUNT_INFO.into()),
    ];
    files.extend(
        ["/etc/mtab", "/proc/mounts", "/proc/self/mounts"].map(|path| (path, MOUNTS.into())),
    );
    files.extend(EMPTY_FOLDERS.map(|path| (path, String::new())));
    if !open_network {
        files.extend(SOCKET_TABLES.map(|path| (path, "sl\n".into())));
        files.extend([
            ("/proc/net/dev", NETWORK_DEVICES.into()),
            ("/proc/net/route", NO_ROUTES.into()),
        ]);
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        files.push((
            "/etc/hosts",
            format!("127.0.0.1 localhost sandbox {host}\n::1 localhost ip6-localhost\n"),
        ));
    }
    files
        .into_iter()
        .map(|(path, text)| (path.into(), text.into()))
        .collect()
}
