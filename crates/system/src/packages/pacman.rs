//! The database of Arch's pacman, in which each package has a compressed list of its files in mtree format.

use std::fs::{self, File};
use std::io::{self, Read};

use flate2::read::GzDecoder;

pub(super) const DATABASE: &str = "/var/lib/pacman/local";

pub(super) fn for_each_file(visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
    let mut text = Vec::new();
    for package in fs::read_dir(DATABASE)? {
        // The database has a file beside the packages' folders, and a package need not have a list.
        let Ok(list) = File::open(package?.path().join("mtree")) else {
            continue;
        };
        text.clear();
        GzDecoder::new(list).read_to_end(&mut text)?;
        mtree(&String::from_utf8_lossy(&text), visit);
    }
    Ok(())
}

/// A file's line is `./PATH KEY=VALUE...`.
fn mtree(text: &str, visit: &mut dyn FnMut(&[u8], &[u8])) {
    for line in text.lines() {
        let mut words = line.split(' ');
        if let Some(path) = words.next().and_then(|path| path.strip_prefix('.'))
            && let Some(digest) = words.find_map(|word| word.strip_prefix("sha256digest="))
        {
            visit(&unescape(path), digest.as_bytes());
        }
    }
}

/// An unusual byte is written as a backslash and three octal digits.
fn unescape(path: &str) -> Vec<u8> {
    let mut pieces = path.split('\\');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        if let Some((digits, rest)) = piece.split_at_checked(3)
            && let Ok(byte) = u8::from_str_radix(digits, 8)
        {
            bytes.push(byte);
            bytes.extend_from_slice(rest.as_bytes());
        }
    }
    bytes
}
