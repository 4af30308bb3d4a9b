//! Deletes a file or a folder.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use rustix::io::Errno;

pub(super) fn delete(path: &Path, recursive: bool, working_folder: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path)?.is_dir() {
        return fs::remove_file(path);
    }
    if !recursive {
        return fs::remove_dir(path);
    }
    // The working folder, a grant or the root would be emptied and then fail to go.
    if is_mount_point(path)? || holds(path, working_folder)? {
        return Err(Errno::BUSY.into());
    }
    // If the failure has another cause than a read-only folder, the second attempt reports it.
    if fs::remove_dir_all(path).is_err() {
        make_writable(path)?;
        fs::remove_dir_all(path)?;
    }
    Ok(())
}

fn is_mount_point(folder: &Path) -> io::Result<bool> {
    let parent = fs::metadata(folder.join(".."))?;
    Ok(parent.dev() != fs::metadata(folder)?.dev())
}

fn holds(folder: &Path, inner: &Path) -> io::Result<bool> {
    Ok(fs::canonicalize(inner)?.starts_with(fs::canonicalize(folder)?))
}

/// Tools such as Go leave folders that their owner must make writable to empty.
fn make_writable(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            make_writable(&entry.path())?;
        }
    }
    Ok(())
}
