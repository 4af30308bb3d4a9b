//! A resident launcher that has left the host's file system for a root with only what every sandbox is shown.
//!
//! `pivot_root` visits every task on the machine, and a new mount namespace copies every mount of the host's. This
//! launcher pays for both once, and its root is verified once. Each of its sandboxes starts in a copy of that root,
//! and covers it with one of its own.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use shutfast_api::Error;
use shutfast_protocol::wire;
use shutfast_setup::machine::MachineView;
use shutfast_sys::process::DetachedMain;
use shutfast_sys::{mounts, procfs};

use crate::grants::Grant;
use crate::resident::{self, Resident, ResidentRequest};
use crate::rootfs::{ExpectedMount, RootBuilder};
use crate::system_entry::{OpenedSystem, SystemEntry};
use crate::system_paths::SYSTEM_FOLDERS;
use crate::verify::verify_mounts;
use shutfast_setup::error::SetupContext;
use shutfast_setup::reply::{exit_with_error, recv_reply, send_reply};
use shutfast_setup::spawn::EntryPoint;

const DISK_BYTES: u64 = 64 << 20;

/// The entry point of a launcher with a shared root. `main` must call [`run_shared_root`].
pub const fn shared_root_entry_point(main: DetachedMain) -> EntryPoint {
    EntryPoint {
        name: "shared-root",
        namespaces: libc::CLONE_NEWNS | libc::CLONE_NEWIPC,
        main,
    }
}

/// Has `parent` start such a launcher, and verifies its root. It must be dropped before `parent`. Its sandboxes
/// cannot open a grant, so they must have none or have idmapped ones.
pub fn start_with_shared_root(
    parent: &Resident,
    entry: EntryPoint,
    system: &[SystemEntry],
) -> Result<Resident, Error> {
    let action = "start a launcher with a shared root";
    let spawned = parent.spawn(ResidentRequest::plain(entry), None);
    let spawned = spawned.context(action)?;
    wire::send(&spawned.channel, &system, &[]).context(action)?;
    let ((expected, device), mut files): ((Vec<ExpectedMount>, u64), _) =
        recv_reply(&spawned.channel)?;
    let table = files.pop().ok_or(io::ErrorKind::InvalidData);
    verify_mounts(&expected, table.context(action)?)?;
    Resident::with_root(spawned, device).context(action)
}

/// Builds the root, and then starts `entries` on request. The first two arguments are those of a [`DetachedMain`].
pub fn run_shared_root(
    channel: UnixStream,
    detached: io::Result<()>,
    entries: &[EntryPoint],
) -> i32 {
    match build(&channel, detached) {
        Ok(hosts_proc) => i32::from(resident::serve(&channel, hosts_proc, entries).is_err()),
        Err(error) => exit_with_error(&channel, error),
    }
}

fn build(channel: &UnixStream, detached: io::Result<()>) -> Result<OwnedFd, Error> {
    detached.context("let go of the caller's files and terminal")?;
    let (system, _): (Vec<SystemEntry>, _) = wire::receive(channel).context("receive the plan")?;
    let hosts_proc = procfs::open("/proc", OFlags::PATH).context("open /proc")?;
    // Root's sandboxes have other ids, and must be able to enter these folders.
    let umask = rustix::process::umask(Mode::from(0o022));
    let system = OpenedSystem::open(&system)?;
    let mut root = RootBuilder::enter(Some(DISK_BYTES), system, &MachineView::default(), None)?;
    root.unmask_proc().context("mount a private /proc")?;
    let expected = root.finish(&[], &[], Vec::new())?;
    rustix::process::umask(umask);
    let device = rustix::fs::stat("/").context("inspect the root")?.st_dev;
    let table = mounts::open().context("open the table of mounts")?;
    send_reply(channel, (expected, device), &[table.as_fd()]).context("report to the launcher")?;
    Ok(hosts_proc)
}

/// The same entries, for a sandbox that finds each one at its own place in the shared root.
pub(crate) fn entries_within(system: &[SystemEntry]) -> Vec<SystemEntry> {
    let mut mounted: Vec<_> = SYSTEM_FOLDERS.iter().map(Path::new).collect();
    let mut entries = Vec::new();
    for entry in system {
        let SystemEntry::Mount(grant) = entry else {
            entries.push(entry.clone());
            continue;
        };
        let target = Path::new(&grant.target);
        if mounted.iter().any(|above| target.starts_with(above)) {
            entries.push(SystemEntry::Inherited(grant.target.clone()));
        } else {
            mounted.push(target);
            entries.push(SystemEntry::Mount(Grant {
                source: grant.target.clone(),
                ..grant.clone()
            }));
        }
    }
    entries
}
