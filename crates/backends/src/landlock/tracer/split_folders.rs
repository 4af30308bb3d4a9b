//! Files in a folder that also holds a hidden or read-only one.
//!
//! Landlock cannot make an exception inside a folder. So such a folder gets only the rights that are safe for
//! all that it holds, and each of its other entries gets a rule of its own. What has no rule, such as a new
//! file, Landlock denies. The tracer then makes the call itself, if the zones allow it.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use shutfast_sys::procfs;

use super::lookup::{FileFinder, GivenPath, kind_of};
use super::path_calls::{PathCall, PathOperation};
use super::view::View;
use super::zones::{ZoneAccess, Zones};

const MAX_LINKS: usize = 40;
const PERMISSION_BITS: u32 = 0o1777;

pub(super) fn open(path_call: &PathCall, lookup: &FileFinder, zones: &Zones) -> Result<OwnedFd> {
    let [flags, mode] = path_call.details();
    let flags = OFlags::from_bits_retain(flags) | OFlags::CLOEXEC | OFlags::NOCTTY;
    let mode = Mode::from_raw_mode(mode & PERMISSION_BITS);
    let mut given = path_call.path(0, lookup.thread)?;
    let file = match lookup.file(&given, !flags.contains(OFlags::NOFOLLOW)) {
        Err(Errno::NOENT) if flags.contains(OFlags::CREATE) => {
            if !flags.contains(OFlags::EXCL) {
                follow_dangling_links(&mut given, lookup)?;
            }
            let (folder, name) = lookup.entry(&given)?;
            zones.check_entry(&folder, &name)?;
            lookup.adopt_umask()?;
            // Nothing that has appeared meanwhile is opened, least of all a link.
            return rustix::fs::openat(folder, name, flags | OFlags::EXCL, mode);
        }
        file => file.or(Err(Errno::ACCESS))?,
    };
    if flags.contains(OFlags::CREATE | OFlags::EXCL) {
        return Err(Errno::EXIST);
    }
    if flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) {
        zones.check_writable(&file)?;
        if flags.contains(OFlags::TMPFILE) {
            lookup.adopt_umask()?;
            return rustix::fs::openat(file, ".", flags, mode);
        }
        return reopen(&file, flags);
    }
    // A walk through a hidden folder goes on from the descriptor of its stand-in.
    let file = match zones.original_of(&file)? {
        Some(original) => rustix::fs::open(
            original,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?,
        None => file,
    };
    let found = zones.find(&file)?.ok_or(Errno::ACCESS)?;
    let ZoneAccess::StandIn(index) = found.access else {
        return reopen(&file, flags);
    };
    reopen(&zones.open_stand_in(index, &found.relative)?, flags)
}

/// To open a link that leads nowhere makes the file that it names.
fn follow_dangling_links(given: &mut GivenPath, lookup: &FileFinder) -> Result<()> {
    for _ in 0..MAX_LINKS {
        let (folder, name) = lookup.entry(given)?;
        let Ok(target) = rustix::fs::readlinkat(folder, name, Vec::new()) else {
            return Ok(());
        };
        let link = Path::new(OsStr::from_bytes(&given.path));
        let path = link.with_file_name(OsStr::from_bytes(target.as_bytes()));
        given.path = path.as_os_str().as_bytes().into();
    }
    Err(Errno::LOOP)
}

/// Opens a file or folder that was found with `O_PATH`. To open a device has effects, and a FIFO would block.
pub(super) fn reopen(file: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    if !matches!(kind_of(file)?, FileType::RegularFile | FileType::Directory) {
        return Err(Errno::ACCESS);
    }
    let flags = (flags - OFlags::CREATE - OFlags::EXCL - OFlags::NOFOLLOW) | OFlags::CLOEXEC;
    rustix::fs::open(procfs::path_of(file), flags, Mode::empty())
}

/// Makes, removes or renames an entry of a folder.
pub(super) fn change(path_call: &PathCall, lookup: &FileFinder, zones: &Zones) -> Result<()> {
    let entry = |index| -> Result<_> {
        let (folder, name) = lookup.entry(&path_call.path(index, lookup.thread)?)?;
        zones.check_entry(&folder, &name)?;
        Ok((folder, name))
    };
    let [detail, _] = path_call.details();
    let mode = Mode::from_raw_mode(detail & PERMISSION_BITS);
    let (folder, name) = entry(path_call.positions.len() - 1)?;
    match path_call.operation {
        PathOperation::MakeFolder => {
            lookup.adopt_umask()?;
            rustix::fs::mkdirat(folder, name, mode)
        }
        PathOperation::MakeNode => {
            let kind = match detail & libc::S_IFMT {
                0 | libc::S_IFREG => FileType::RegularFile,
                libc::S_IFIFO => FileType::Fifo,
                _ => return Err(Errno::ACCESS),
            };
            lookup.adopt_umask()?;
            rustix::fs::mknodat(folder, name, kind, mode, 0)
        }
        PathOperation::MakeSymlink => {
            let text = lookup.thread.read_path(path_call.call.arguments[0])?;
            rustix::fs::symlinkat(link_text(lookup.view, &text).unwrap_or(text), folder, name)
        }
        PathOperation::Link => {
            let follow = detail & libc::AT_SYMLINK_FOLLOW as u32 != 0;
            let file = lookup.file(&path_call.path(0, lookup.thread)?, follow)?;
            // A new name must not give a file more rights, as Landlock too insists.
            zones.check_writable(&file).or(Err(Errno::XDEV))?;
            rustix::fs::linkat(
                CWD,
                procfs::path_of(&file),
                folder,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )
        }
        PathOperation::Remove => {
            let flags = AtFlags::from_bits_retain(detail) & AtFlags::REMOVEDIR;
            rustix::fs::unlinkat(folder, name, flags)
        }
        PathOperation::Rename => {
            let flags = RenameFlags::from_bits_retain(detail);
            if flags.contains(RenameFlags::WHITEOUT) {
                return Err(Errno::PERM);
            }
            let (old_folder, old_name) = entry(0)?;
            rustix::fs::renameat_with(old_folder, old_name, folder, name, flags)
        }
        _ => Err(Errno::ACCESS),
    }
}

/// The kernel follows a link by the host's names. So a new link to a file in the view gets that file's real path.
pub(super) fn link_text(view: &View, text: &[u8]) -> Option<Vec<u8>> {
    let real = view.redirect_to_folder(text)?;
    Path::new(OsStr::from_bytes(&real)).exists().then_some(real)
}
