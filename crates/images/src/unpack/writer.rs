//! Applies a layer's entries as if the lower layers were mounted beneath it.
//!
//! The kernel never follows a link here. Links are resolved by this code, within the image's root.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, Stat, Timespec};
use shutfast_api::{Code, Error};
use shutfast_layers::marks;
use tar::EntryType;

use super::files::{LayerFolder, kind_of, modified_time, set_attributes, set_mode_and_time, split};
use crate::archive::{TarEntry, path_in_root};
use crate::limits::ImageWeight;
use crate::quota::LayerAllowance;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_NAME: &[u8] = b".wh..wh..opq";
/// Starts the names of AUFS's own files, which old images hold.
const AUFS_PREFIX: &[u8] = b".wh..wh.";
const MAX_DEPTH: usize = 128;
const MAX_PATH_BYTES: usize = 4095;
const MAX_LINKS_FOLLOWED: usize = 40;
/// For the paths of a layer's folders and whiteouts, which are kept in memory, and of the links that it follows.
const MAX_TOTAL_PATH_BYTES: usize = 128 << 20;

pub(super) struct LayerWriter {
    own: LayerFolder,
    /// The topmost is first.
    lower: Vec<LayerFolder>,
    /// Every folder of this layer. Modes and times are set last, since making a file would change or obey them.
    folders: BTreeMap<PathBuf, OwnFolder>,
    /// Where the lower layers' files are gone. Whiteouts are made last, and only where they hide something,
    /// because overlayfs lists one that lies in an unmerged folder.
    hidden: BTreeSet<PathBuf>,
    allowance: LayerAllowance,
    weight: ImageWeight,
    total_path_bytes: usize,
}

struct OwnFolder {
    /// The indexes of the lower layers whose folders merge with this one.
    merged: Vec<u8>,
    mode: u32,
    modified: Timespec,
}

/// A file of the image as it stands.
struct VisibleFile {
    /// It is `None` for this layer.
    lower: Option<u8>,
    status: Stat,
}

fn refused(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

fn too_large(message: String) -> io::Error {
    io::Error::other(Error::new(
        Code::TooLarge,
        message,
        "build the image with fewer or shorter paths",
    ))
}

fn checked_path(name: &[u8]) -> io::Result<PathBuf> {
    let path =
        path_in_root(name).ok_or_else(|| refused("it names a path outside the image's root"))?;
    let is_name = |part: &[u8]| part.len() <= 255 && !part.contains(&0);
    if !path.split(|byte| *byte == b'/').all(is_name) {
        return Err(refused("a file's name has a NUL or more than 255 bytes"));
    }
    let path = PathBuf::from(OsString::from_vec(path));
    check_length(&path)?;
    Ok(path)
}

fn check_length(path: &Path) -> io::Result<()> {
    if path.as_os_str().len() > MAX_PATH_BYTES || path.iter().count() > MAX_DEPTH {
        return Err(too_large(format!(
            "a path is over the limit of {MAX_DEPTH} levels or {MAX_PATH_BYTES} bytes"
        )));
    }
    Ok(())
}

impl LayerWriter {
    pub fn open(own: &OsStr, lower: &[OsString], allowance: LayerAllowance) -> io::Result<Self> {
        rustix::process::umask(Mode::empty());
        // A mount takes its root's mode from the writable layer, and the store must be able to move this folder.
        let top = OwnFolder {
            merged: (0..lower.len() as u8).collect(),
            mode: 0o755,
            modified: Timespec::default(),
        };
        Ok(Self {
            own: LayerFolder::new(own)?,
            lower: lower
                .iter()
                .map(LayerFolder::new)
                .collect::<io::Result<_>>()?,
            folders: BTreeMap::from([(PathBuf::new(), top)]),
            hidden: BTreeSet::new(),
            allowance,
            weight: ImageWeight::default(),
            total_path_bytes: 0,
        })
    }

    pub fn add(&mut self, entry: &TarEntry, content: &mut dyn Read) -> io::Result<()> {
        self.count(entry.size)?;
        let named = checked_path(&entry.path)?;
        let (parent, name) = split(&named);
        if name.is_empty() && entry.kind != EntryType::Directory {
            return Err(refused("it would replace the image's root"));
        }
        let is_aufs = |part: &OsStr| {
            part.as_bytes().starts_with(AUFS_PREFIX) && part.as_bytes() != OPAQUE_NAME
        };
        if name.is_empty() || named.iter().any(is_aufs) {
            return Ok(());
        }
        let parent = self.enter(parent)?;
        if name.as_bytes() == OPAQUE_NAME {
            return self.hide_contents(&parent);
        }
        if let Some(gone) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            if matches!(gone, b"" | b"." | b"..") {
                return Err(refused("a whiteout names a path outside its folder"));
            }
            return self.hide(&parent.join(OsStr::from_bytes(gone)));
        }
        let path = parent.join(name);
        check_length(&path)?;
        match entry.kind {
            EntryType::Directory => self.add_folder(&path, entry),
            EntryType::Link => self.add_hard_link(&path, &checked_path(&entry.link)?),
            EntryType::Symlink if entry.link.is_empty() || entry.link.len() > MAX_PATH_BYTES => {
                Err(refused("a link's target is empty or too long"))
            }
            EntryType::Regular | EntryType::Symlink | EntryType::Fifo => {
                self.clear(&path)?;
                self.own.make(&path, entry, content)
            }
            // A device is left out, but it still replaces what was there.
            EntryType::Char | EntryType::Block => {
                self.clear(&path)?;
                self.hide(&path)
            }
            _ => Err(refused("it is a kind of entry that no image holds")),
        }
    }

    pub fn finish(self) -> io::Result<ImageWeight> {
        for path in &self.hidden {
            let parent_remains = self.folders.contains_key(split(path).0);
            if parent_remains
                && self.own.status(path)?.is_none()
                && self.find_lower(path)?.is_some()
            {
                let (parent, name) = self.own.place(path)?;
                marks::make_whiteout(parent, name)?;
            }
        }
        for (path, folder) in self.folders.iter().rev() {
            set_mode_and_time(&self.open_folder(path)?, folder.mode, folder.modified)?;
        }
        Ok(self.weight)
    }

    fn count(&mut self, bytes: u64) -> io::Result<()> {
        self.weight = self.weight.plus(ImageWeight { bytes, entries: 1 });
        self.allowance.check(self.weight).map_err(io::Error::other)
    }

    fn count_path(&mut self, path: &Path) -> io::Result<()> {
        self.total_path_bytes += path.as_os_str().len();
        if self.total_path_bytes > MAX_TOTAL_PATH_BYTES {
            return Err(too_large(
                "the paths of its folders, whiteouts and links are over the limit of 128M in all"
                    .into(),
            ));
        }
        Ok(())
    }

    fn open_folder(&self, path: &Path) -> io::Result<File> {
        Ok(self.own.open(path, OFlags::DIRECTORY)?.into())
    }

    /// Here and below, the parent of a `path` is one of `folders`.
    fn find(&self, path: &Path) -> io::Result<Option<VisibleFile>> {
        match self.own.status(path)? {
            Some(status) => Ok(Some(VisibleFile {
                lower: None,
                status,
            })),
            None if self.hidden.contains(path) => Ok(None),
            None => self.find_lower(path),
        }
    }

    fn find_lower(&self, path: &Path) -> io::Result<Option<VisibleFile>> {
        for &index in &self.folders[split(path).0].merged {
            if let Some(status) = self.layer(Some(index)).status(path)? {
                let file = VisibleFile {
                    lower: Some(index),
                    status,
                };
                return Ok((!marks::is_whiteout(&status)).then_some(file));
            }
        }
        Ok(None)
    }

    fn layer(&self, lower: Option<u8>) -> &LayerFolder {
        lower.map_or(&self.own, |index| &self.lower[usize::from(index)])
    }

    /// Gives this layer the folder that `named` leads to, and returns its path with no link in it.
    fn enter(&mut self, named: &Path) -> io::Result<PathBuf> {
        if self.folders.contains_key(named) {
            return Ok(named.to_owned());
        }
        let mut links_followed = 0;
        self.walk(PathBuf::new(), named, true, &mut links_followed)
    }

    /// An archive may leave out an entry's parents, but a link must lead to a folder that the image has.
    fn walk(
        &mut self,
        mut at: PathBuf,
        rest: &Path,
        may_create: bool,
        links_followed: &mut usize,
    ) -> io::Result<PathBuf> {
        for component in rest.components() {
            match component {
                Component::RootDir => at.clear(),
                Component::ParentDir => {
                    if !at.pop() {
                        return Err(refused(
                            "it leads through a link to outside the image's root",
                        ));
                    }
                }
                Component::Normal(name) => {
                    at = self.step(at.join(name), may_create, links_followed)?
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Ok(at)
    }

    fn step(
        &mut self,
        path: PathBuf,
        may_create: bool,
        links_followed: &mut usize,
    ) -> io::Result<PathBuf> {
        if self.folders.contains_key(&path) {
            return Ok(path);
        }
        check_length(&path)?;
        let (mode, modified) = match self.find(&path)? {
            Some(file) if kind_of(&file.status).is_symlink() => {
                *links_followed += 1;
                if *links_followed > MAX_LINKS_FOLLOWED {
                    return Err(refused("it leads through too many links"));
                }
                let target = OsString::from_vec(self.layer(file.lower).read_link(&path)?);
                self.count_path(target.as_ref())?;
                return self.walk(
                    split(&path).0.to_owned(),
                    target.as_ref(),
                    false,
                    links_followed,
                );
            }
            Some(file) if kind_of(&file.status).is_dir() => {
                (file.status.st_mode, modified_time(&file.status))
            }
            Some(_) => return Err(refused("it lies beneath a file that is not a folder")),
            None if may_create => (0o755, Timespec::default()),
            None => {
                return Err(refused(
                    "it leads through a link to a folder outside the image",
                ));
            }
        };
        self.count(0)?;
        self.make_folder(&path, mode, modified)?;
        Ok(path)
    }

    fn make_folder(&mut self, path: &Path, mode: u32, modified: Timespec) -> io::Result<()> {
        let mut merged = Vec::new();
        for &index in &self.folders[split(path).0].merged {
            let layer = self.layer(Some(index));
            let Some(status) = layer.status(path)? else {
                continue;
            };
            if !kind_of(&status).is_dir() {
                break;
            }
            merged.push(index);
            if marks::is_opaque(layer.open(path, OFlags::DIRECTORY)?)? {
                break;
            }
        }
        let (parent, name) = self.own.place(path)?;
        rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
        self.count_path(path)?;
        self.folders.insert(
            path.to_owned(),
            OwnFolder {
                merged,
                mode,
                modified,
            },
        );
        if self.hidden.contains(path) {
            self.hide_contents(path)?;
        }
        Ok(())
    }

    fn add_folder(&mut self, path: &Path, entry: &TarEntry) -> io::Result<()> {
        if let Some(folder) = self.folders.get_mut(path) {
            folder.mode = entry.mode;
            folder.modified = entry.modified;
        } else {
            self.clear(path)?;
            self.make_folder(path, entry.mode, entry.modified)?;
        }
        set_attributes(&self.open_folder(path)?, entry)
    }

    fn add_hard_link(&mut self, path: &Path, named: &Path) -> io::Result<()> {
        let missing = || refused("it is a hard link to something that is not a file of the image");
        let (parent, name) = split(named);
        if name.is_empty() {
            return Err(missing());
        }
        let target = self.enter(parent)?.join(name);
        let file = self
            .find(&target)?
            .filter(|file| !kind_of(&file.status).is_dir());
        let file = file.ok_or_else(missing)?;
        if target == path {
            return Ok(());
        }
        if target.starts_with(path) {
            return Err(missing());
        }
        // A lower layer never changes, so its file is copied up, as overlayfs would do.
        if file.lower.is_some() {
            let (entry, mut content) = self.layer(file.lower).describe(&target, &file.status)?;
            self.count(entry.size)?;
            self.own.make(&target, &entry, &mut content)?;
        }
        self.clear(path)?;
        let (old_parent, old_name) = self.own.place(&target)?;
        let (parent, name) = self.own.place(path)?;
        Ok(rustix::fs::linkat(
            old_parent,
            old_name,
            parent,
            name,
            AtFlags::empty(),
        )?)
    }

    fn folders_from(&self, top: &Path) -> Vec<PathBuf> {
        let later = self.folders.range(top.to_owned()..).map(|(path, _)| path);
        later
            .take_while(|path| path.starts_with(top))
            .cloned()
            .collect()
    }

    /// Removes what an earlier entry of this layer put at `path`.
    fn clear(&mut self, path: &Path) -> io::Result<()> {
        let Some(status) = self.own.status(path)? else {
            return Ok(());
        };
        self.own.remove(path, &status)?;
        for folder in self.folders_from(path) {
            self.folders.remove(&folder);
        }
        self.hide(path)
    }

    /// A whiteout acts only on the lower layers, wherever it stands in the archive.
    fn hide(&mut self, path: &Path) -> io::Result<()> {
        self.count_path(path)?;
        self.hidden.insert(path.to_owned());
        if self.folders.contains_key(path) {
            self.hide_contents(path)?;
        }
        Ok(())
    }

    fn hide_contents(&mut self, path: &Path) -> io::Result<()> {
        if self.folders[path].merged.is_empty() {
            return Ok(());
        }
        // Overlayfs ignores the mark on a layer's top folder.
        if path.as_os_str().is_empty() {
            let tops: Vec<_> = self.lower.iter().map(|layer| layer.path.clone()).collect();
            for top in tops {
                for entry in fs::read_dir(top)? {
                    self.count(0)?;
                    self.hide(entry?.file_name().as_ref())?;
                }
            }
            return Ok(());
        }
        for folder in self.folders_from(path) {
            self.folders
                .entry(folder)
                .and_modify(|folder| folder.merged.clear());
        }
        marks::make_opaque(self.open_folder(path)?)
    }
}
