//! Replaces a file in one step, so that no reader and no crash ever sees half of it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use shutfast_protocol::CHUNK;

const MAX_LINKS: usize = 40;
const USUAL_MODE: u32 = 0o644;

/// Returns the file that was written, which a symbolic link may have led to.
pub(super) fn replace(path: &Path, mode: Option<u32>, contents: impl Read) -> io::Result<PathBuf> {
    let path = follow(path)?;
    let kept_mode = match fs::metadata(&path) {
        Ok(old) if old.is_dir() => return Err(Errno::ISDIR.into()),
        Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a regular file")),
        Ok(old) => rustix::fs::access(&path, Access::WRITE_OK).map(|()| old.mode() & 0o777)?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => USUAL_MODE,
        Err(error) => return Err(error),
    };
    let folder = make_parents(&path)?;
    let draft = draft_in(folder);
    // With no name until it is whole, an upload that is cut off leaves nothing behind.
    let (mut file, nameless) = match rustix::fs::open(
        folder,
        OFlags::TMPFILE | OFlags::WRONLY,
        Mode::RUSR | Mode::WUSR,
    ) {
        Err(Errno::OPNOTSUPP) => (File::create_new(&draft)?, false),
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
                format!("/proc/self/fd/{}", file.as_raw_fd()),
                CWD,
                &draft,
                AtFlags::SYMLINK_FOLLOW,
            )?;
        }
        fs::rename(&draft, &path)
    };
    finish().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    Ok(path)
}

/// A hidden name in `folder` that no other call is using.
pub(super) fn draft_in(folder: &Path) -> PathBuf {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    folder.join(format!(".shutfast-{}-{now:?}", std::process::id()))
}

/// As `open` would, even to a file that is not there yet.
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

pub(super) fn make_parents(path: &Path) -> io::Result<&Path> {
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") || path.file_name().is_none() {
        return Err(Errno::ISDIR.into());
    }
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    fs::create_dir_all(folder).map(|()| folder)
}

pub(super) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        // Such as from /tmp to the workspace.
        Err(error)
            if error.kind() == io::ErrorKind::CrossesDevices
                && fs::symlink_metadata(from)?.is_file() =>
        {
            let file = super::open_plain(from)?;
            rustix::fs::access(from.parent().unwrap_or(from).join("."), Access::WRITE_OK)?;
            replace(to, Some(file.metadata()?.mode() & 0o777), file)?;
            fs::remove_file(from)
        }
        moved => moved,
    }
}
