//! The kernel's table of mounts, /proc/self/mountinfo.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

#[derive(Debug, PartialEq)]
pub(crate) struct Mount {
    /// The part of its file system that the mount shows.
    pub root: PathBuf,
    pub path: PathBuf,
    options: String,
    pub kind: String,
    kind_options: String,
}

impl Mount {
    pub fn has(&self, option: &str) -> bool {
        self.options.split(',').any(|given| given == option)
    }

    pub fn kind_has(&self, option: &str) -> bool {
        self.kind_options.split(',').any(|given| given == option)
    }
}

pub(crate) fn open() -> io::Result<OwnedFd> {
    File::open("/proc/self/mountinfo").map(Into::into)
}

/// The mounts as the process that opened `file` saw them.
pub(crate) fn table(file: OwnedFd) -> io::Result<Vec<Mount>> {
    let mut text = Vec::with_capacity(8192);
    File::from(file).take(u64::MAX).read_to_end(&mut text)?;
    let lines = text
        .split(|byte| *byte == b'\n')
        .filter(|line| !line.is_empty());
    lines
        .map(|line| parse(line).ok_or_else(|| io::Error::other("a line is not understood")))
        .collect()
}

fn parse(line: &[u8]) -> Option<Mount> {
    let text = |word| String::from_utf8_lossy(word).into_owned();
    let mut words = line.split(|byte| *byte == b' ').skip(3);
    let (root, path, options) = (
        unescape(words.next()?),
        unescape(words.next()?),
        text(words.next()?),
    );
    words.find(|word| *word == b"-")?;
    Some(Mount {
        root,
        path,
        options,
        kind: text(words.next()?),
        kind_options: text(words.nth(1)?),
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
