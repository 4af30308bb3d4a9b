//! The sandbox's own names for files, such as `/tmp` and `/workspace`, and the host's paths that they stand for.
//!
//! This is a convenience. A path that is not redirected means the host's file, which Landlock denies.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

pub(crate) const SYS: &str = "/sys";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct View {
    /// Each name, with the folder that it stands for. The first that matches counts, so `/` comes last.
    pub folders: Vec<(OsString, OsString)>,
    /// Host paths that keep their meaning even beneath such a name, as the system and the grants do.
    pub kept: Vec<OsString>,
    /// The kept paths that get no [link](Self::links_to). The folders above them keep their meaning instead, since
    /// programs look at each on the way.
    pub unlinked: Vec<OsString>,
    /// Files that describe the sandbox, each with its contents. A name that ends in a slash is an empty folder.
    /// Each is made when it is first used, as is all of /sys.
    pub files: Vec<(OsString, Vec<u8>)>,
    /// Where the tracer keeps what it makes. Workloads can only read there.
    pub own_folder: OsString,
}

impl View {
    /// The host's path for an absolute path, if that is another.
    pub fn redirect(&self, path: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let given = Path::new(OsStr::from_bytes(path));
        if self.is_generated(given) {
            self.generate(given)?;
            return Ok(Some(self.own_path(given).into_os_string().into_vec()));
        }
        if given.starts_with(SYS) {
            self.generate(Path::new(SYS))?;
        }
        Ok(self.redirect_to_folder(path))
    }

    /// Whether the path is one of [`Self::files`].
    pub fn is_generated(&self, given: &Path) -> bool {
        let last = given.file_name().unwrap_or_default().as_bytes();
        self.files.iter().any(|(name, _)| {
            // This is asked on every call, and bytes are much quicker to compare than paths.
            let bytes = name.as_bytes();
            let ends_alike = bytes.strip_suffix(b"/").unwrap_or(bytes).ends_with(last);
            ends_alike && given == name
        })
    }

    /// As [`Self::redirect`], but only into the folders.
    pub fn redirect_to_folder(&self, path: &[u8]) -> Option<Vec<u8>> {
        let given = Path::new(OsStr::from_bytes(path));
        let (name, _) = self.folder_for(given)?;
        let is_kept =
            |kept: &OsString| given.starts_with(kept) && Path::new(kept).starts_with(name);
        let is_on_the_way = |end: &OsString| Path::new(end).starts_with(given) && given != name;
        // The system's folders are in the real root.
        if path == b"/" || self.kept.iter().any(is_kept) || self.unlinked.iter().any(is_on_the_way)
        {
            return None;
        }
        if let Some(outside) = leaving(Path::new(name), given) {
            let outside = outside.into_os_string().into_vec();
            return self.redirect_to_folder(&outside).or(Some(outside));
        }
        let mut real = self.place_of(given)?.into_os_string().into_vec();
        if path.ends_with(b"/") {
            real.push(b'/');
        }
        Some(real)
    }

    fn folder_for(&self, given: &Path) -> Option<&(OsString, OsString)> {
        self.folders
            .iter()
            .find(|(name, _)| given.starts_with(name))
    }

    /// Where a path would be if it were not kept.
    pub fn place_of(&self, given: &Path) -> Option<PathBuf> {
        let (name, folder) = self.folder_for(given)?;
        let mut place = PathBuf::from(folder);
        place.extend(given.strip_prefix(name).ok()?);
        Some(place)
    }

    /// The private places that need a link to a grant, each with that grant. With them the folders above a grant
    /// exist, as under `native`, and a relative path leads from there into the grant.
    pub fn links_to<'a>(&self, grants: impl Iterator<Item = &'a Path>) -> Vec<(PathBuf, &'a Path)> {
        let needs_link = |grant: &&Path| {
            let parent = grant.parent().unwrap_or(grant).join(".");
            !self.unlinked.iter().any(|path| path == *grant)
                && self
                    .redirect_to_folder(parent.as_os_str().as_bytes())
                    .is_some()
                && self
                    .folders
                    .iter()
                    .all(|(name, _)| !Path::new(name).starts_with(grant))
        };
        let links = grants
            .filter(needs_link)
            .filter_map(|grant| Some((self.place_of(grant)?, grant)));
        let mut links: Vec<_> = links.collect();
        links.sort();
        links.dedup();
        links
    }

    pub fn own_path(&self, name: impl AsRef<Path>) -> PathBuf {
        let name = name.as_ref();
        Path::new(&self.own_folder).join(name.strip_prefix("/").unwrap_or(name))
    }

    /// Makes the files at or beneath `top` that do not exist yet.
    fn generate(&self, top: &Path) -> io::Result<()> {
        rustix::process::umask(Mode::RWXG | Mode::RWXO);
        for (name, text) in &self.files {
            let path = self.own_path(name);
            if !Path::new(name).starts_with(top) || path.exists() {
                continue;
            }
            if name.as_bytes().ends_with(b"/") {
                fs::create_dir_all(path)?;
            } else {
                fs::create_dir_all(path.parent().unwrap_or(&path))?;
                fs::write(path, text)?;
            }
        }
        Ok(())
    }
}

/// Where a path goes on if a `..` takes it out of `folder`, in which it begins.
fn leaving(folder: &Path, path: &Path) -> Option<PathBuf> {
    let mut parts = path.strip_prefix(folder).ok()?.components();
    let mut depth = 0;
    while depth >= 0 {
        depth += if parts.next()? == Component::ParentDir {
            -1
        } else {
            1
        };
    }
    Some(folder.parent().unwrap_or(folder).join(parts.as_path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redirected(path: &str) -> Option<String> {
        let view = View {
            folders: vec![
                ("/tmp".into(), "/private/tmp".into()),
                ("/".into(), "/private/root".into()),
            ],
            kept: vec!["/tmp/a/project".into(), "/usr".into()],
            ..View::default()
        };
        let real = view.redirect(path.as_bytes()).unwrap()?;
        Some(String::from_utf8(real).unwrap())
    }

    #[test]
    fn a_name_is_matched_by_whole_components() {
        assert_eq!(redirected("/tmp").unwrap(), "/private/tmp");
        assert_eq!(redirected("/tmp//./x/").unwrap(), "/private/tmp/x/");
        assert_eq!(redirected("/tmpx").unwrap(), "/private/root/tmpx");
        assert_eq!(redirected("tmp/x"), None);
        assert_eq!(redirected("/tmp/x/../../usr/bin").unwrap(), "/usr/bin");
        assert_eq!(redirected("/../tmp/x").unwrap(), "/private/tmp/x");
    }

    #[test]
    fn a_grant_and_the_system_keep_their_meaning() {
        assert_eq!(redirected("/tmp/a/project/file"), None);
        assert_eq!(redirected("/tmp/a").unwrap(), "/private/tmp/a");
        assert_eq!(redirected("/usr/bin"), None);
        assert_eq!(redirected("/"), None);
        assert_eq!(redirected("/tmp/b").unwrap(), "/private/tmp/b");
    }
}
