//! The sandbox's file system: a fresh tmpfs, the host's system read-only or an image, and the grants.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, UnmountFlags,
};
use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_setup::machine::MachineView;
use shutfast_sys::{mounts, procfs};

use crate::grants::Grant;
use crate::inside::{HOME, PRIVATE_BIN, WORKSPACE};
use crate::overlay::{MERGED, Overlay, attach_mount, detach_mount};
use crate::plan::LaunchPlan;
use crate::resolved_path::Symlink;
use crate::system_entry::{OpenedSystem, SystemEntry};
use crate::system_paths::{DEVICES, folder_paths};
use shutfast_setup::error::{SetupContext, confirm};

/// Those in /sys stay empty. Programs list them to find devices, and fail if they are missing.
#[rustfmt::skip]
const FOLDERS: [&str; 17] = [
    "etc", "dev", "dev/pts", "dev/mqueue", "proc", "home", "run", "run/shutfast", "var", "workspace",
    "sys", "sys/block", "sys/class", "sys/class/net", "sys/class/power_supply", "sys/dev", "sys/dev/block",
];
/// These tell of the host, even in a private /proc.
const MASKED: [&str; 2] = ["proc/cmdline", "proc/keys"];
/// The new root is put together here, over a folder that is sure to exist and is never granted.
const STAGE: &str = "/proc";
const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID;

/// A mount that was made, for the launcher to find again in the kernel's table.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExpectedMount {
    pub path: OsString,
    pub writable: bool,
    pub is_overlay: bool,
}

/// The root under construction. Until the pivot, relative paths are inside it and absolute ones on the host.
pub struct RootBuilder {
    mounted: Vec<ExpectedMount>,
    etc: OwnedFd,
    /// The device numbers of the tmpfs and of any image. Set-up makes files nowhere else.
    devices: Vec<u64>,
    /// The places that show an overlay.
    overlaid: Vec<PathBuf>,
}

impl RootBuilder {
    /// Builds all of the root but the grants, and enters it. `shared_root` is the device of the present root, if
    /// that is a resident launcher's and not the host's.
    pub fn enter(
        disk_bytes: Option<u64>,
        system: OpenedSystem,
        machine: &MachineView,
        shared_root: Option<u64>,
    ) -> Result<Self, Error> {
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )
        .context("make the mounts private")?;
        let (access_times, _) = proc_access_times().context("inspect /proc")?;
        mount_tmpfs(disk_bytes).context("mount the sandbox's root")?;
        let etc = make_skeleton().context("make the sandbox's folders")?;
        let device = |path| {
            Ok(fs::metadata(path)
                .context("inspect the sandbox's root")?
                .dev())
        };
        let mut root = Self {
            mounted: Vec::new(),
            etc,
            devices: vec![device(".")?],
            overlaid: Vec::new(),
        };
        root.record("", true);
        root.record("etc", false);
        root.show_system(machine, system.shows_host)?;
        root.show_entries(system)
            .context("show the system's files")?;
        root.show_devices().context("make the sandbox's /dev")?;
        root.mount_proc(access_times)
            .context("mount a private /proc")?;
        for (path, text) in &machine.files {
            root.show_text(path, text)
                .context(format_args!("make the sandbox's {}", path.display()))?;
        }
        let action = "switch to the sandbox's root";
        if let Some(shared) = shared_root {
            confirm(device("/")? == shared, "the host's root is detached")?;
            cover_root().context(action)?;
        } else {
            rustix::process::pivot_root(".", ".").context(action)?;
            rustix::mount::unmount(".", UnmountFlags::DETACH).context("detach the host's root")?;
        }
        rustix::process::chdir("/").context("enter the sandbox's root")?;
        confirm(
            root.devices == [device("/")?] && root.devices == [device("/..")?],
            "the host's root is out of reach",
        )?;
        Ok(root)
    }

    fn record(&mut self, inside: impl AsRef<Path>, writable: bool) {
        let path = Path::new("/").join(inside);
        self.mounted.push(ExpectedMount {
            is_overlay: self.overlaid.contains(&path),
            path: path.into(),
            writable,
        });
    }

    fn show_system(&mut self, machine: &MachineView, shows_host: bool) -> Result<(), Error> {
        let mut paths = folder_paths();
        paths.retain(|path| shows_host || path.starts_with("/sys"));
        paths.retain(|path| Some(path) != machine.replaced.as_ref());
        for path in paths.iter().chain(&machine.shown) {
            self.show(path)
                .context(format_args!("show {} read-only", path.display()))?;
        }
        Ok(())
    }

    fn show_entries(&mut self, system: OpenedSystem) -> io::Result<()> {
        let mut mounts = system.mounts.into_iter();
        for entry in system.entries {
            match entry {
                SystemEntry::Link(link) => symlink(&link.points_to, make_place(&link.path)?)?,
                SystemEntry::File { path, contents } => fs::write(make_place(path)?, contents)?,
                SystemEntry::Inherited(path) => self.record(path, false),
                SystemEntry::Mount(grant) => {
                    let mount = mounts.next().expect("each was opened");
                    let inside = make_place(&grant.target)?;
                    if !inside.try_exists()? {
                        make_mount_point(inside, is_folder(&mount)?)?;
                    }
                    attach_mount(&mount, inside)?;
                    self.record(inside, false);
                }
            }
        }
        Ok(())
    }

    /// Shows a system path at its own place, if this host has it and lets everyone see it.
    fn show(&mut self, host: &Path) -> io::Result<()> {
        let inside = host.strip_prefix("/").expect("system paths are absolute");
        let kind = match fs::symlink_metadata(host) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EACCES)) => {
                return Ok(());
            }
            metadata => metadata?.file_type(),
        };
        if inside.components().count() > 1 {
            fs::create_dir_all(inside.parent().expect("it has two components"))?;
        }
        if kind.is_symlink() {
            return symlink(fs::read_link(host)?, inside);
        }
        make_mount_point(inside, kind.is_dir())?;
        self.bind(host, inside, READ_ONLY | libc::MOUNT_ATTR_NODEV)
    }

    /// Makes a file that has this text. One of the kernel's at that place is covered, read-only.
    fn show_text(&mut self, path: &Path, text: &str) -> io::Result<()> {
        let inside = path.strip_prefix("/").expect("its path is absolute");
        if !inside.try_exists()? {
            fs::create_dir_all(inside.parent().expect("it is in a folder"))?;
            return fs::write(inside, text);
        }
        let cover = Path::new("cover");
        fs::write(cover, text)?;
        self.bind(cover, inside, READ_ONLY | libc::MOUNT_ATTR_NODEV)?;
        fs::remove_file(cover)
    }

    fn bind(&mut self, host: &Path, inside: &Path, attributes: u64) -> io::Result<()> {
        rustix::mount::mount_bind_recursive(host, inside)?;
        self.record(inside, false);
        let inside = CString::new(inside.as_os_str().as_bytes())?;
        mounts::restrict_mount(CWD, &inside, attributes, true, None)
    }

    fn show_devices(&mut self) -> io::Result<()> {
        for name in DEVICES {
            let inside = Path::new("dev").join(name);
            make_mount_point(&inside, false)?;
            // A read-only mount lets the device be written, but not its mode or times.
            self.bind(&Path::new("/dev").join(name), &inside, READ_ONLY)?;
        }
        // Terminals come from one pool for the whole host.
        let options = c"newinstance,ptmxmode=0666,mode=0620,max=64";
        rustix::mount::mount(
            "devpts",
            "dev/pts",
            "devpts",
            MountFlags::NOSUID | MountFlags::NOEXEC,
            options,
        )?;
        self.record("dev/pts", true);
        // No guarantee rests on this mount. Where the host refuses it, Landlock denies POSIX message queues.
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        if rustix::mount::mount("mqueue", "dev/mqueue", "mqueue", flags, None).is_ok() {
            self.record("dev/mqueue", true);
        }
        symlink("pts/ptmx", "dev/ptmx")?;
        symlink("/proc/self/fd", "dev/fd")?;
        symlink("/proc/self/fd/0", "dev/stdin")?;
        symlink("/proc/self/fd/1", "dev/stdout")?;
        symlink("/proc/self/fd/2", "dev/stderr")
    }

    fn mount_proc(&mut self, access_times: MountFlags) -> io::Result<()> {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC | access_times;
        // Hides the first process, whose command line is the host's.
        rustix::mount::mount("proc", "proc", "proc", flags, c"hidepid=ptraceable")?;
        self.record("proc", true);
        for path in MASKED.map(Path::new) {
            if path.try_exists()? {
                self.bind(Path::new("/dev/null"), path, READ_ONLY)?;
            }
        }
        Ok(())
    }

    /// For a shared root. The kernel lets a sandbox mount a new /proc only if none of this one is covered.
    pub(crate) fn unmask_proc(&mut self) -> io::Result<()> {
        let is_mask = |made: &mut ExpectedMount| made.path.as_bytes().starts_with(b"/proc/");
        for mask in self.mounted.extract_if(.., is_mask) {
            rustix::mount::unmount(&mask.path, UnmountFlags::DETACH)?;
        }
        Ok(())
    }

    /// Covers the root with an image. The root so far is the topmost lower layer, so its folders and files hide
    /// whatever the image has in their places, links included.
    fn enter_image(
        &mut self,
        layers: &Overlay,
        links: &[Symlink],
        host_mounts: &mut impl Iterator<Item = OwnedFd>,
    ) -> io::Result<()> {
        fs::remove_dir(HOME)?;
        if let Some(link) = links.iter().find(|link| link.path == WORKSPACE) {
            recreate_link(link, &self.devices)?;
        }
        // Root of a user namespace may raise the limits on its IPC objects, which the meter relies on.
        self.bind(Path::new("/proc/sys"), Path::new("/proc/sys"), READ_ONLY)?;
        layers.mount(host_mounts)?;
        rustix::process::chdir(MERGED)?;
        for name in ["dev", "proc", "sys", "tmp"] {
            rustix::mount::mount_bind_recursive(Path::new("/").join(name), name)?;
        }
        rustix::mount::mount_bind("/run", "run")?;
        cover_root()?;
        fs::remove_dir(MERGED)?;
        self.devices.push(fs::metadata("/")?.dev());
        self.mounted
            .retain(|made| made.path != "/" && made.path != "/etc");
        self.overlaid.push("/".into());
        for name in ["", "dev", "run", "sys", "tmp"] {
            self.record(name, true);
        }
        Ok(())
    }

    /// Takes the plan's host mounts, and returns a mount for each of its grants.
    pub(crate) fn mount_layers(
        &mut self,
        plan: &LaunchPlan,
        host_mounts: Vec<OwnedFd>,
    ) -> Result<Vec<OwnedFd>, Error> {
        let mut host_mounts = host_mounts.into_iter();
        if let Some(layers) = &plan.root_layers {
            let entered = self.enter_image(layers, &plan.links, &mut host_mounts);
            entered.context("mount the image")?;
        }
        let Some(layers) = &plan.workspace_layers else {
            return Ok(host_mounts.collect());
        };
        let action = "mount the workspace's layers";
        layers.mount(&mut host_mounts).context(action)?;
        let mut grant_mounts = Vec::new();
        for grant in &plan.grants {
            let Some(overlaid) = layers.redirect(grant) else {
                grant_mounts.extend(host_mounts.next());
                continue;
            };
            grant_mounts.push(overlaid.open_restricted_mount()?);
            self.overlaid.push(overlaid.target.into());
        }
        detach_mount(MERGED.as_ref()).context(action)?;
        Ok(grant_mounts)
    }

    /// Attaches the grants, and returns every mount that was made. This comes after the pivot,
    /// when a link that is swapped into one can only lead inside.
    pub fn finish(
        mut self,
        grants: &[Grant],
        links: &[Symlink],
        grant_mounts: Vec<OwnedFd>,
    ) -> Result<Vec<ExpectedMount>, Error> {
        for (grant, mount) in grants.iter().zip(grant_mounts) {
            attach_grant(grant, &mount, &self.devices)?;
            let target = Path::new(&grant.target);
            // A grant of /etc, say, covers what was mounted there.
            self.mounted
                .retain(|mounted| !Path::new(&mounted.path).starts_with(target));
            self.record(target, grant.writable);
        }
        for link in links {
            recreate_link(link, &self.devices).context(format_args!(
                "make the link {}",
                quoted(&link.path.to_string_lossy())
            ))?;
        }
        mounts::restrict_mount(self.etc.as_fd(), c"", READ_ONLY, false, None)
            .context("make /etc read-only")?;
        Ok(self.mounted)
    }
}

/// Makes the working folder, which is a mount, the root.
fn cover_root() -> io::Result<()> {
    rustix::mount::mount_move(".", "/")?;
    // Entering a mount namespace leads to its topmost root. A container may deny `chroot`.
    let own = fs::File::open("proc/self/ns/mnt")?;
    Ok(rustix::thread::move_into_link_name_space(
        own.as_fd(),
        None,
    )?)
}

fn is_folder(mount: &OwnedFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(mount)?.st_mode).is_dir())
}

/// Makes the folders above an absolute path in the root under construction, and returns its relative path.
fn make_place(path: &OsStr) -> io::Result<&Path> {
    let inside = Path::new(path)
        .strip_prefix("/")
        .map_err(io::Error::other)?;
    fs::create_dir_all(inside.parent().unwrap_or(inside))?;
    Ok(inside)
}

/// Mounts the tmpfs that will be the root, and makes it the working folder.
fn mount_tmpfs(disk_bytes: Option<u64>) -> io::Result<()> {
    // Zero means no limit. An empty file takes no block, so the number of files is limited too.
    let size = disk_bytes.map_or(0, |bytes| bytes / 4096 * 4096);
    let files = disk_bytes.map_or(0, |bytes| (bytes / 4096).max(1024));
    let options = CString::new(format!("mode=0755,size={size},nr_inodes={files}"))?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    rustix::mount::mount("shutfast", STAGE, "tmpfs", flags, &*options)?;
    rustix::process::chdir(STAGE)?;
    // Everything after this writes to relative paths, which must not be the host's.
    let here = rustix::fs::stat(".")?;
    let is_tmpfs = rustix::fs::statfs(".")?.f_type == libc::TMPFS_MAGIC;
    if !is_tmpfs || here.st_dev != rustix::fs::stat(STAGE)?.st_dev {
        return Err(io::Error::other(
            "the kernel reported success but mounted nothing",
        ));
    }
    Ok(())
}

/// Makes the sandbox's own folders and files. Returns /etc, as a mount that can later be made read-only.
fn make_skeleton() -> io::Result<OwnedFd> {
    let inherited = rustix::process::umask(Mode::empty());
    for folder in FOLDERS.into_iter().chain([&HOME[1..], &PRIVATE_BIN[1..]]) {
        rustix::fs::mkdir(folder, Mode::from(0o755))?;
    }
    for folder in ["tmp", "var/tmp", "dev/shm", "run/lock"] {
        rustix::fs::mkdir(folder, Mode::from(0o1777))?;
    }
    // The workload keeps the caller's umask for files that reach the host, but never locks itself out.
    rustix::process::umask(inherited & Mode::from(0o077));
    rustix::mount::mount_bind("etc", "etc")?;
    procfs::open("etc", OFlags::PATH)
}

fn make_mount_point(path: &Path, is_folder: bool) -> io::Result<()> {
    if is_folder {
        return fs::create_dir(path);
    }
    rustix::fs::mknodat(CWD, path, FileType::RegularFile, Mode::from(0o644), 0)?;
    Ok(())
}

/// Makes the folders above a missing `path`. Returns false, and makes none, if they would not be on one of the `own` devices.
fn make_parents(path: &Path, own: &[u64]) -> io::Result<bool> {
    // A folder that cannot be inspected is taken as missing. If it is not, making it fails.
    let mut existing = path
        .ancestors()
        .skip(1)
        .filter_map(|folder| fs::metadata(folder).ok());
    let is_ours = existing
        .next()
        .is_some_and(|folder| own.contains(&folder.dev()));
    if is_ours && let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    Ok(is_ours)
}

/// In a user namespace, a new /proc must keep access times as the visible one does. Returns the flags for
/// `mount`, and those for `fsmount`.
fn proc_access_times() -> io::Result<(MountFlags, MountAttrFlags)> {
    // Not in every C library's headers.
    const ST_RELATIME: u64 = 0x1000;
    let found = rustix::fs::statvfs("/proc")?.f_flag.bits();
    let has = |flag| found & flag != 0;
    let (mut old, mut new) = match (has(libc::ST_NOATIME), has(ST_RELATIME)) {
        (true, _) => (MountFlags::NOATIME, MountAttrFlags::MOUNT_ATTR_NOATIME),
        (_, true) => (MountFlags::RELATIME, MountAttrFlags::MOUNT_ATTR_RELATIME),
        _ => (
            MountFlags::STRICTATIME,
            MountAttrFlags::MOUNT_ATTR_STRICTATIME,
        ),
    };
    old.set(MountFlags::NODIRATIME, has(libc::ST_NODIRATIME));
    new.set(
        MountAttrFlags::MOUNT_ATTR_NODIRATIME,
        has(libc::ST_NODIRATIME),
    );
    Ok((old, new))
}

fn attach_grant(grant: &Grant, mount: &OwnedFd, own: &[u64]) -> Result<(), Error> {
    let target = Path::new(&grant.target);
    let action = format!("show {} in the sandbox", grant.name());
    if fs::symlink_metadata(target).is_err() {
        if !make_parents(target, own).context(&action)? {
            let message = format!(
                "{} has no place in the sandbox: another grant covers it",
                grant.name()
            );
            return Err(Error::invalid(
                message,
                "move it, or grant only one of the two",
            ));
        }
        make_mount_point(target, is_folder(mount).context(&action)?).context(&action)?;
    }
    attach_mount(mount, target).context(&action)
}

fn recreate_link(link: &Symlink, own: &[u64]) -> io::Result<()> {
    let path = Path::new(&link.path);
    if path == Path::new(WORKSPACE) && !path.is_symlink() {
        fs::remove_dir(path)?;
    }
    if fs::symlink_metadata(path).is_err() && make_parents(path, own)? {
        symlink(&link.points_to, path)?;
    }
    Ok(())
}

/// Makes a /proc that is attached nowhere, for the guest and the meter. A workload can hide from the other one.
pub(crate) fn mount_unhidden_proc(plan: &LaunchPlan) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    // On newer kernels a subset hides `net` if a resident launcher owns the network, and the meter reads that.
    if plan.receives_network || !plan.measures_sockets {
        rustix::mount::fsconfig_set_string(&context, "subset", "pid")?;
    }
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC
        | proc_access_times()?.1;
    let mount = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    if rustix::fs::readlinkat(&mount, "self", Vec::new())?.as_bytes() != b"1" {
        return Err(io::Error::other(
            "it shows other processes than the sandbox's",
        ));
    }
    Ok(mount)
}
