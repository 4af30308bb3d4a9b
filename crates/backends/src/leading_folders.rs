//! The folders that a sandbox has only because they lead to a grant.
//!
//! They are not the host's, so a file written there would be lost in silence. Without write permission, the write
//! fails instead. This is a convenience and not a wall: the workload owns them, and may change their mode.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use shutfast_guest::LEADING_FOLDER_MODE;
use shutfast_launcher::{HOME, PRIVATE_BIN, ResolvedGrants, SCRIPTS};
use shutfast_policy::Policy;
use shutfast_sys::procfs;

#[rustfmt::skip]
const OWN_FOLDERS: [&str; 12] = [
    "/", "/tmp", "/var", "/var/tmp", "/dev", "/dev/shm", "/run", "/run/lock", "/home", HOME, SCRIPTS, PRIVATE_BIN,
];

/// Whether programs expect to write in the folder, whatever is granted beneath it.
pub fn is_sandboxes_own(folder: &Path, policy: &Policy, workspace: &Path) -> bool {
    let variable = |name| policy.env.get(name).map(Path::new);
    let home = variable("HOME").unwrap_or(Path::new(HOME));
    // Programs keep their caches and settings in folders such as ~/.cache.
    let is_home_or_settings = folder.strip_prefix(home).is_ok_and(|rest| {
        let first_byte = rest.as_os_str().as_encoded_bytes().first();
        first_byte.is_none_or(|byte| *byte == b'.')
    });
    is_home_or_settings
        || folder == workspace
        || variable("TMPDIR") == Some(folder)
        || OWN_FOLDERS.iter().any(|own| folder == Path::new(own))
}

/// `root` is the root of a sandbox in which no workload has run yet.
pub(crate) fn deny_writes(
    root: BorrowedFd,
    policy: &Policy,
    grants: &ResolvedGrants,
) -> io::Result<()> {
    for folder in leading_folders(policy, grants)? {
        if let Some(opened) = open_if_made(root, &folder)? {
            rustix::fs::fchmod(opened, Mode::from(LEADING_FOLDER_MODE))?;
        }
    }
    Ok(())
}

/// Opens a folder of the sandbox. One that is reached through a link or a mount was not made for a grant.
pub(crate) fn open_if_made(root: BorrowedFd, folder: &Path) -> io::Result<Option<OwnedFd>> {
    // In an image, /tmp is a mount of the sandbox's own tmpfs. A grant of /tmp is on another file system.
    if let Ok(rest) = folder.strip_prefix("/tmp") {
        let flags = OFlags::PATH | OFlags::NOFOLLOW;
        let tmp = procfs::open_at(root, "tmp", flags)?;
        let own = procfs::open_at(root, "dev", flags)?;
        if rustix::fs::fstat(&tmp)?.st_dev == rustix::fs::fstat(own)?.st_dev {
            return open_on_same_mount(tmp.as_fd(), rest);
        }
    }
    open_on_same_mount(root, folder.strip_prefix("/").map_err(io::Error::other)?)
}

fn open_on_same_mount(top: BorrowedFd, inside: &Path) -> io::Result<Option<OwnedFd>> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match rustix::fs::openat2(top, inside, flags, Mode::empty(), resolve) {
        Ok(opened) => Ok(Some(opened)),
        Err(Errno::XDEV | Errno::LOOP | Errno::NOENT | Errno::NOTDIR) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn named_paths(grants: &ResolvedGrants) -> Vec<PathBuf> {
    let named_reads = grants.reads.iter().filter(|(_, is_named)| *is_named);
    let mut paths: Vec<_> = named_reads.map(|(path, _)| path.clone()).collect();
    paths.extend(grants.writable.iter().cloned());
    paths
}

/// The leading folders that must take writes, because a database in them has a journal.
pub(crate) fn journal_folders(policy: &Policy, grants: &ResolvedGrants) -> BTreeSet<PathBuf> {
    let mut databases = named_paths(grants);
    databases.retain(|path| needs_journal(path, grants.writable.contains(path)));
    let folders = databases.iter().filter_map(|path| path.parent());
    folders
        .filter(|folder| !is_sandboxes_own(folder, policy, &grants.workspace_inside))
        .map(Path::to_owned)
        .collect()
}

pub(crate) fn leading_folders(
    policy: &Policy,
    grants: &ResolvedGrants,
) -> io::Result<BTreeSet<PathBuf>> {
    let mut paths = named_paths(grants);
    let journal_folders = journal_folders(policy, grants);
    // A grant that was named through a link has folders above that link too.
    let given = policy.workspace.iter().chain(&policy.read);
    for path in given.chain(&policy.write) {
        paths.push(std::path::absolute(path)?);
    }
    let is_leading = |folder: &&Path| {
        !folder.components().any(|part| part == Component::ParentDir)
            && !is_sandboxes_own(folder, policy, &grants.workspace_inside)
            && !journal_folders.iter().any(|kept| kept == folder)
    };
    let above = paths.iter().flat_map(|path| path.ancestors().skip(1));
    Ok(above.filter(is_leading).map(Path::to_owned).collect())
}

/// SQLite makes files beside a database in order to change it, and in WAL mode even to read it.
fn needs_journal(path: &Path, is_writable: bool) -> bool {
    const WAL_VERSION: u8 = 2;
    let mut header = [0; 20];
    let has_header = path.is_file()
        && File::open(path)
            .and_then(|mut file| file.read_exact(&mut header))
            .is_ok();
    has_header
        && header.starts_with(b"SQLite format 3\0")
        && (is_writable || header[19] == WAL_VERSION)
}
