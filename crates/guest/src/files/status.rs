//! Describes one file.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use shutfast_protocol::{FileAttribute, FileDetails, FileKind, FileStatus};

/// This is twice what ext4 holds for a file, and leaves a frame room for the rest.
const MAX_ATTRIBUTE_BYTES: usize = 8 << 10;

/// A last link is not followed.
pub(crate) fn status_of(path: &Path) -> io::Result<FileStatus> {
    let found = fs::symlink_metadata(path)?;
    // The links in /proc name the guest's binary and files.
    let in_proc = || fs::metadata("/proc").is_ok_and(|proc| proc.dev() == found.dev());
    let mut link_target = None;
    let mut target_kind = None;
    if found.is_symlink() && !in_proc() {
        link_target = Some(fs::read_link(path)?.into());
        target_kind = fs::metadata(path).ok().as_ref().map(kind_of);
    }
    Ok(FileStatus {
        name: path.file_name().unwrap_or(path.as_os_str()).into(),
        kind: kind_of(&found),
        size: found.len(),
        mode: found.mode() & 0o7777,
        modified_ms: found
            .mtime()
            .saturating_mul(1000)
            .saturating_add(found.mtime_nsec() / 1_000_000),
        link_target,
        details: Some(FileDetails {
            user: found.uid(),
            group: found.gid(),
            is_own: found.uid() == rustix::process::getuid().as_raw(),
            target_kind,
            attributes: if found.is_file() {
                user_attributes(path)
            } else {
                Vec::new()
            },
        }),
    })
}

fn kind_of(found: &fs::Metadata) -> FileKind {
    if found.is_file() {
        FileKind::File
    } else if found.is_dir() {
        FileKind::Directory
    } else if found.is_symlink() {
        FileKind::Symlink
    } else {
        FileKind::Other
    }
}

/// Those that cannot be read, or do not fit, are left out.
fn user_attributes(path: &Path) -> Vec<FileAttribute> {
    // Under `landlock`, attributes can be read only through a descriptor.
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let Ok(file) = rustix::fs::open(path, flags, Mode::empty()) else {
        return Vec::new();
    };
    let mut names = [0; MAX_ATTRIBUTE_BYTES];
    let length = rustix::fs::flistxattr(&file, &mut names[..]).unwrap_or(0);
    let mut attributes = Vec::new();
    let mut room = MAX_ATTRIBUTE_BYTES;
    for name in names[..length].split(|byte| *byte == 0) {
        let name = match str::from_utf8(name) {
            Ok(name) if name.starts_with("user.") && room > 0 => name,
            _ => continue,
        };
        let mut value = vec![0; room];
        if let Ok(length) = rustix::fs::fgetxattr(&file, name, &mut value[..]) {
            value.truncate(length);
            room -= length;
            attributes.push(FileAttribute {
                name: name.into(),
                value,
            });
        }
    }
    attributes
}
