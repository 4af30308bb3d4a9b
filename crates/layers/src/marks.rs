//! How a layer says that something beneath it is gone.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{FileType, Mode, Stat, XattrFlags};
use rustix::io::Errno;
use rustix::path::Arg;

/// Overlayfs acts on the attributes that start with this, so none may be taken from an archive or a plain folder.
pub const OVERLAY_ATTRIBUTES: &[u8] = b"user.overlay.";
const OPAQUE: &str = "user.overlay.opaque";
const ORIGIN: &str = "user.overlay.origin";

/// A whiteout hides the file or folder of its name in every lower layer.
pub fn is_whiteout(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice && status.st_rdev == 0
}

pub fn make_whiteout(folder: impl AsFd, name: impl Arg) -> io::Result<()> {
    rustix::fs::mknodat(folder, name, FileType::CharacterDevice, Mode::empty(), 0)?;
    Ok(())
}

/// The same in a folder, open for reading, that no other layer may have. Overlayfs lists the whiteouts of such a
/// folder as if they were files, unless it is marked as having come from a lower layer.
pub fn make_whiteout_in_layer(folder: impl AsFd, name: impl Arg) -> io::Result<()> {
    match rustix::fs::fsetxattr(&folder, ORIGIN, b"", XattrFlags::empty()) {
        // With no attributes, the layer can only be copied.
        Ok(()) | Err(Errno::OPNOTSUPP) => make_whiteout(folder, name),
        Err(errno) => Err(errno.into()),
    }
}

/// Whether the folder has the mark that [`make_whiteout_in_layer`] gives it.
pub(crate) fn has_origin(folder: impl AsFd) -> bool {
    rustix::fs::fgetxattr(folder, ORIGIN, &mut [0u8; 0]).is_ok()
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
