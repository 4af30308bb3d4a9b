//! How a layer says that something beneath it is gone.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{FileType, Mode, Stat, XattrFlags};
use rustix::io::Errno;
use rustix::path::Arg;

/// Overlayfs acts on the attributes that start with this, so none may be taken from an archive or a plain folder.
pub const OVERLAY_ATTRIBUTES: &[u8] = b"user.overlay.";
const OPAQUE: &str = "user.overlay.opaque";

/// A whiteout hides the file or folder of its name in every lower layer.
pub fn is_whiteout(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice && status.st_rdev == 0
}

pub fn make_whiteout(folder: impl AsFd, name: impl Arg) -> io::Result<()> {
    rustix::fs::mknodat(folder, name, FileType::CharacterDevice, Mode::empty(), 0)?;
    Ok(())
}

/// An opaque folder hides all that lower layers have in it. `folder` must be open for reading.
pub fn is_opaque(folder: impl AsFd) -> io::Result<bool> {
    let mut value = [0; 1];
    match rustix::fs::fgetxattr(folder, OPAQUE, &mut value) {
        Ok(length) => Ok(length == 1 && value == *b"y"),
        Err(Errno::NODATA | Errno::RANGE | Errno::OPNOTSUPP) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

pub fn make_opaque(folder: impl AsFd) -> io::Result<()> {
    rustix::fs::fsetxattr(folder, OPAQUE, b"y", XattrFlags::empty())?;
    Ok(())
}
