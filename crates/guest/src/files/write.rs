//! Replaces a file in one step, so that no reader and no crash ever sees half of it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use shutfast_protocol::CHUNK;
use shutfast_sys::procfs;

use super::open::open_regular;

const MAX_LINKS: usize = 40;
const USUAL_MODE: u32 = 0o644;
/// Each temporary name of the guest's begins with this.
pub(crate) const TEMPORARY_PREFIX: &str = ".shutfast-";
/// The end of a written file's temporary name tells a watch what its rename means.
pub(crate) const CREATING_SUFFIX: &str = ".new";
pub(crate) const REPLACING_SUFFIX: &str = ".changed";

/// Returns the file that was written, which a symbolic link may have led to.
pub(super) fn replace(path: &Path, mode: Option<u32>, contents: impl Read) -> io::Result<PathBuf> {
    let path = follow(path)?;
    let (kept_mode, suffix) = match fs::metadata(&path) {
        Ok(old) if old.is_dir() => return Err(Errno::ISDIR.into()),
        Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a regular file")),
        Ok(old) => {
            rustix::fs::access(&path, Access::WRITE_OK)?;
            (old.mode() & 0o777, REPLACING_SUFFIX)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => (USUAL_MODE, CREATING_SUFFIX),
        Err(error) => return Err(error),
    };
    let folder = make_parents(&path)?;
    let mut temporary = temporary_name_in(folder);
    temporary.as_mut_os_string().push(suffix);
    // With no name until it is whole, an upload that is cut off leaves nothing behind.
    let (mut file, nameless) = match rustix::fs::open(
        folder,
        OFlags::TMPFILE | OFlags::WRONLY,
        Mode::RUSR | Mode::WUSR,
    ) {
        Err(Errno::OPNOTSUPP) => (File::create_new(&temporary)?, false),
        file => (file?.into(), true),
    };
    let finish = || {
        io::copy(
            &mut io::BufReader::with_capacity(CHUNK, contents),
            &mut file,
        )?;
        file.set_permissions(fs::Permissions::from_mode(mode.unwrap_or(kept_mode)))?;
        if nameless {
            rustix::fs::linkat(
                CWD,
                procfs::path_of(&file),
                CWD,
                &temporary,
                AtFlags::SYMLINK_FOLLOW,
            )?;
        }
        fs::rename(&temporary, &path)
    };
    if let Err(error) = finish() {
        // The temporary name may not exist yet, and the first error is the one to report.
        let _ = fs::remove_file(&temporary);
        return Err(error);
    }
    Ok(path)
}

/// A hidden name in `folder` that no other operation is using.
pub(super) fn temporary_name_in(folder: &Path) -> PathBuf {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    folder.join(format!("{TEMPORARY_PREFIX}{}-{now:?}", std::process::id()))
}

/// Follows symbolic links as `open` would, even to a file that is not there yet.
fn follow(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else {
            return Ok(path);
        };
        // The links in /proc name the guest's binary and files.
        if fs::symlink_metadata(&path)?.dev() == fs::metadata("/proc")?.dev() {
            return Err(Errno::ACCESS.into());
        }
        path.set_file_name(target);
    }
    Err(Errno::LOOP.into())
}

/// Makes the folder that is to hold the file `path`, and returns it.
pub(super) fn make_parents(path: &Path) -> io::Result<&Path> {
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") || path.file_name().is_none() {
        return Err(Errno::ISDIR.into());
    }
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    Ok(folder)
}

pub(super) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        // A file is copied between file systems, such as from /tmp to the workspace.
        Err(error)
            if error.kind() == io::ErrorKind::CrossesDevices
                && fs::symlink_metadata(from)?.is_file() =>
        {
            let file = open_regular(from)?;
            rustix::fs::access(from.parent().unwrap_or(from).join("."), Access::WRITE_OK)?;
            replace(to, Some(file.metadata()?.mode() & 0o777), file)?;
            fs::remove_file(from)
        }
        moved => moved,
    }
}
