//! The database of Debian's dpkg, and of ucf, which installs configuration files from packages' scripts.

use std::{fs, io};

pub(super) const STATUS: &str = "/var/lib/dpkg/status";
const INFO: &str = "/var/lib/dpkg/info";
/// It records each file as the package or its script offered it, whatever was done to the file since.
const UCF_DIGESTS: &str = "/var/lib/ucf/hashfile";
const MD5_DIGITS: usize = 32;

pub(super) fn for_each_file(visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
    conffiles(&String::from_utf8_lossy(&fs::read(STATUS)?), visit);
    for entry in fs::read_dir(INFO)? {
        let path = entry?.path();
        if path.as_os_str().as_encoded_bytes().ends_with(b".md5sums") {
            md5sums(&read_if_present(&path)?, visit);
        }
    }
    Ok(())
}

pub(crate) fn for_each_ucf_file(visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
    md5sums(&read_if_present(UCF_DIGESTS.as_ref())?, visit);
    Ok(())
}

/// A package may be removed while this runs.
fn read_if_present(path: &std::path::Path) -> io::Result<Vec<u8>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        contents => contents,
    }
}

/// Each line of a `Conffiles` field is ` PATH DIGEST`, and then any flags, such as `obsolete`.
fn conffiles(status: &str, visit: &mut dyn FnMut(&[u8], &[u8])) {
    for field in status.split("\nConffiles:\n").skip(1) {
        for line in field.lines().map_while(|line| line.strip_prefix(' ')) {
            let line = line.trim_end_matches(" remove-on-upgrade");
            let line = line.trim_end_matches(" obsolete");
            if let Some((path, digest)) = line.rsplit_once(' ') {
                visit(path.as_bytes(), digest.as_bytes());
            }
        }
    }
}

/// Each line is as `md5sum` prints it. dpkg's paths lack their first slash.
fn md5sums(text: &[u8], visit: &mut dyn FnMut(&[u8], &[u8])) {
    let mut path = Vec::new();
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', text) {
        let line = &text[start..end];
        start = end + 1;
        let Some(name) = line.get(MD5_DIGITS + 2..) else {
            continue;
        };
        path.clear();
        if name.first() != Some(&b'/') {
            path.push(b'/');
        }
        path.extend_from_slice(name);
        visit(&path, &line[..MD5_DIGITS]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_conffiles_field_is_read() {
        let status = "Package: a\nConffiles:\n /etc/a b 11\n /etc/c 22 obsolete\nDescription: d\n /etc/e 33\n";
        let mut found = Vec::new();
        conffiles(status, &mut |path, digest| {
            found.push([path, b"=", digest].concat());
        });
        assert_eq!(found, [&b"/etc/a b=11"[..], b"/etc/c=22"]);
    }
}
