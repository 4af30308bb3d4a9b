//! The files that this program needs to run in an image that may have nothing in it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::messages::OWN_FOLDER;

pub(crate) struct OwnBinary {
    /// Each file on the host, with its name in [`OWN_FOLDER`].
    pub files: Vec<(PathBuf, String)>,
    /// The command that starts shutfast in the container.
    pub command: Vec<OsString>,
}

impl OwnBinary {
    /// A dynamic binary brings its loader and libraries.
    pub fn find() -> io::Result<Self> {
        let own = std::env::current_exe()?;
        if !own.exists() {
            return Err(io::Error::other("it has been replaced since it started"));
        }
        let mut files = Vec::new();
        for file in mapped_code()? {
            if file != own {
                let name = needed_as(&file);
                files.push((file, name));
            }
        }
        files.dedup();
        let inside = |name: &str| OsString::from(Path::new(OWN_FOLDER).join(name));
        let mut command = Vec::new();
        if let Some((_, loader)) = files.iter().find(|(_, name)| name.starts_with("ld-")) {
            command.extend([inside(loader), "--library-path".into(), OWN_FOLDER.into()]);
        }
        command.push(inside("shutfast"));
        files.push((own, "shutfast".into()));
        Ok(Self { files, command })
    }
}

/// The files that this process has mapped as executable.
fn mapped_code() -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for line in fs::read_to_string("/proc/self/maps")?.lines() {
        let rights = line.split(' ').nth(1).unwrap_or_default();
        if rights.contains('x')
            && let Some(start) = line.find('/')
        {
            files.push(PathBuf::from(&line[start..]));
        }
    }
    Ok(files)
}

/// `libz.so.1.3` is asked for as `libz.so.1`.
fn needed_as(library: &Path) -> String {
    let name = library.file_name().unwrap_or_default().to_string_lossy();
    match name.split_once(".so.") {
        Some((stem, version)) => {
            format!("{stem}.so.{}", version.split('.').next().unwrap_or(version))
        }
        None => name.into_owned(),
    }
}

/// In a pod's first container: copies the binary to where the sandbox's container will find it.
pub(crate) fn install() -> io::Result<()> {
    let OwnBinary { files, .. } = OwnBinary::find()?;
    let [(own, name)] = &files[..] else {
        return Err(io::Error::other(
            "the guest image's shutfast must be linked statically, as deploy/Dockerfile's is",
        ));
    };
    fs::copy(own, Path::new(OWN_FOLDER).join(name)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_named_as_the_loader_asks_for_it() {
        assert_eq!(
            needed_as("/lib/libgcc_s.so.1.2.3".as_ref()),
            "libgcc_s.so.1"
        );
        assert_eq!(
            needed_as("/lib/ld-linux-x86-64.so.2".as_ref()),
            "ld-linux-x86-64.so.2"
        );
    }
}
