//! Shows the checked copy of /etc in place of the host's, which Landlock denies.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};
use shutfast_sys::errno_of;

use super::view::View;
use super::zones::{ZoneAccess, ZoneMatch, Zones};

/// Distributions put links to /etc among their programs' files.
const FOLDERS: [&[u8]; 5] = [b"/etc", b"/usr/share", b"/usr/lib", b"/opt/", b"/var/lib"];
/// The paths that programs use most have no such links.
const PLAIN_FOLDERS: [&str; 4] = [
    "dist-packages",
    "site-packages",
    "__pycache__",
    "node_modules",
];
const MAX_LINKS: usize = 40;

pub(super) enum SystemFile {
    /// The path means the host's file.
    Plain,
    Copy(OwnedFd),
    /// A link in the copy leads to this path, which is left for Landlock to judge.
    Elsewhere(Vec<u8>),
}

/// Fails if the path leads to a file that the copy lacks, as it would under `native`.
pub(super) fn find(path: &[u8], view: &View, zones: &Zones) -> Result<SystemFile> {
    if !FOLDERS.iter().any(|folder| path.starts_with(folder)) {
        return Ok(SystemFile::Plain);
    }
    let given = Path::new(OsStr::from_bytes(path));
    let is_plain = given
        .iter()
        .any(|part| PLAIN_FOLDERS.iter().any(|plain| part == *plain));
    if is_plain || view.is_generated(given) {
        return Ok(SystemFile::Plain);
    }
    let (place, has_met_stand_in) = follow_links(given, zones)?;
    let place_bytes = place.as_os_str().as_bytes();
    if let Some(real) = view
        .redirect(place_bytes)
        .map_err(|error| errno_of(&error))?
    {
        // Such as a link to a folder in /var, which the sandbox lacks and the host has.
        rustix::fs::stat(&real)?;
        return Ok(SystemFile::Elsewhere(real));
    }
    if !has_met_stand_in {
        return Ok(SystemFile::Plain);
    }
    match zones.find_by_name(&place) {
        Some(ZoneMatch {
            access: ZoneAccess::StandIn(index),
            relative,
        }) => zones.open_stand_in(index, &relative).map(SystemFile::Copy),
        _ => Ok(SystemFile::Elsewhere(place_bytes.into())),
    }
}

/// Where the path leads if each stand-in is in its place, and whether it passes through one.
fn follow_links(path: &Path, zones: &Zones) -> Result<(PathBuf, bool)> {
    let mut remaining: Vec<OsString> = path.iter().rev().map(Into::into).collect();
    let mut place = PathBuf::new();
    let mut has_met_stand_in = false;
    let mut links = 0;
    while let Some(part) = remaining.pop() {
        if part == ".." {
            place.pop();
            continue;
        }
        place.push(part);
        let target = match zones.find_by_name(&place) {
            Some(ZoneMatch {
                access: ZoneAccess::StandIn(index),
                relative,
            }) => {
                has_met_stand_in = true;
                zones.read_link_in_stand_in(index, &relative)?
            }
            // The links there would be the tracer's own.
            _ if place.starts_with("/proc") => None,
            // The kernel says what is wrong with a path of the host's.
            _ => fs::read_link(&place).ok(),
        };
        if let Some(target) = target {
            links += 1;
            if links > MAX_LINKS {
                return Err(Errno::LOOP);
            }
            place.pop();
            remaining.extend(target.iter().rev().map(Into::into));
        }
    }
    Ok((place, has_met_stand_in))
}
