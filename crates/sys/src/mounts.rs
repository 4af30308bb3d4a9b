//! Reads the kernel's table of mounts, /proc/self/mountinfo, and sets a mount's attributes.

use std::ffi::{CStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::result::check;

/// One line of the table.
#[derive(Debug, PartialEq)]
pub struct MountEntry {
    /// The part of its file system that the mount shows.
    pub root: PathBuf,
    pub path: PathBuf,
    options: String,
    /// The type of the file system.
    pub kind: String,
    kind_options: String,
}

impl MountEntry {
    /// Whether the mount has an option, such as `ro`.
    pub fn has(&self, option: &str) -> bool {
        self.options.split(',').any(|given| given == option)
    }

    /// Whether the file system has an option, such as the name of a cgroup controller.
    pub fn kind_has(&self, option: &str) -> bool {
        self.kind_options.split(',').any(|given| given == option)
    }
}

/// Opens the table of the caller's mount namespace.
pub fn open() -> io::Result<OwnedFd> {
    File::open("/proc/self/mountinfo").map(Into::into)
}

/// The mounts as the process that opened `file` saw them.
pub fn table(file: OwnedFd) -> io::Result<Vec<MountEntry>> {
    let mut text = Vec::with_capacity(8192);
    // `take` spares the calls that ask for the size of the file, which /proc does not know.
    File::from(file).take(u64::MAX).read_to_end(&mut text)?;
    let lines = text
        .split(|byte| *byte == b'\n')
        .filter(|line| !line.is_empty());
    lines
        .map(|line| parse(line).ok_or_else(|| io::Error::other("a line is not understood")))
        .collect()
}

fn parse(line: &[u8]) -> Option<MountEntry> {
    let text = |word| String::from_utf8_lossy(word).into_owned();
    // The first three words are ids.
    let mut words = line.split(|byte| *byte == b' ').skip(3);
    let root = unescape(words.next()?);
    let path = unescape(words.next()?);
    let options = text(words.next()?);
    // A dash ends the optional fields. After it come the type, the source and the file system's options.
    words.find(|word| *word == b"-")?;
    let kind = text(words.next()?);
    let kind_options = text(words.nth(1)?);
    Some(MountEntry {
        root,
        path,
        options,
        kind,
        kind_options,
    })
}

/// Spaces, tabs, newlines and backslashes are written as three octal digits.
fn unescape(mut word: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(word.len());
    loop {
        word = match word {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => {
                path.push((a - b'0') * 64 + (b - b'0') * 8 + (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
            [] => return OsString::from_vec(path).into(),
        }
    }
}

/// Sets mount attributes and makes the mount private, so that nothing propagates in or out.
pub fn restrict_mount(
    folder: BorrowedFd,
    path: &CStr,
    attributes: u64,
    recursive: bool,
    idmap: Option<BorrowedFd>,
) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: attributes | idmap.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: idmap.map_or(0, |namespace| namespace.as_raw_fd() as u64),
    };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let folder = folder.as_raw_fd();
    let size = size_of_val(&change);
    // SAFETY: the path and the structure are valid for the call, and the size is the structure's.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            folder,
            path.as_ptr(),
            flags,
            &change,
            size,
        )
    })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_with_escapes_and_optional_fields_is_read() {
        let mount =
            parse(br"4 1 0:3 /a /my\040data ro,nosuid shared:1 master:2 - cgroup none rw,memory")
                .unwrap();
        assert_eq!(
            (mount.root.to_str(), mount.path.to_str()),
            (Some("/a"), Some("/my data"))
        );
        assert!(
            mount.has("ro")
                && !mount.has("rw")
                && mount.kind == "cgroup"
                && mount.kind_has("memory")
        );
    }
}
