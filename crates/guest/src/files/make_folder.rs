//! Makes a folder, even among those that only lead to a grant. A client that copies host paths in needs that.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The mode of a folder that only leads to a grant. The sticky bit tells it from a workload's read-only folder.
pub const LEADING_FOLDER_MODE: u32 = 0o1555;

/// The folder takes writes afterwards, and those above it keep their modes.
pub(super) fn make_folder(path: &Path) -> io::Result<()> {
    let nearest = path
        .ancestors()
        .find_map(|folder| Some((folder, fs::metadata(folder).ok()?)));
    let leading = nearest.filter(|(_, found)| {
        found.is_dir() && found.permissions().mode() & 0o7777 == LEADING_FOLDER_MODE
    });
    let Some((leading, found)) = leading else {
        return fs::create_dir_all(path);
    };
    fs::set_permissions(leading, Permissions::from_mode(0o755))?;
    let made = fs::create_dir_all(path);
    if leading != path {
        fs::set_permissions(leading, found.permissions())?;
    }
    made
}
