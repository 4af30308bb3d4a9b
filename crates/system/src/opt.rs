//! The programs that packages installed in /opt. They are too large to copy, so their folders are shown as they
//! are, with a cover over each thing in them that no package shipped.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::ffi::OsString;
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::host_files::{is_public, is_public_path, list, read_public};
use crate::watch::WatchList;
use crate::{filters, packages};

pub(crate) const OPT: &str = "/opt";
/// A folder that needs more covers than this is no longer what a package installed, and is left out.
const MAX_COVERS: usize = 8;
/// Each folder and each cover is a mount at every launch.
const MAX_MOUNTS: usize = 24;
/// Each launch checks this many paths of a program for changes: its folders and settings, and then its small files.
const MAX_WATCHED: usize = 96;
/// Only settings and small files are compared with their digests, since reading a whole program would take seconds.
const MAX_SMALL_BYTES: u64 = 64 << 10;
const SETTINGS_EXTENSIONS: &str = "cfg cnf conf config env ini json properties toml xml yaml yml";
const SETTINGS_FOLDERS: [&str; 3] = ["conf", "config", "etc"];

#[derive(Serialize, Deserialize)]
pub(crate) struct ProgramFolder {
    pub path: OsString,
    pub covered_files: Vec<OsString>,
    pub covered_folders: Vec<OsString>,
}

/// The files that packages installed beneath /opt, with their digests.
#[derive(Default)]
pub(crate) struct OptFiles {
    digests: HashMap<PathBuf, Vec<u8>>,
    folders: HashSet<PathBuf>,
}

impl OptFiles {
    pub fn add(&mut self, path: &Path, digest: &[u8]) {
        self.digests.insert(path.into(), digest.into());
        for folder in path.ancestors().skip(1) {
            if !self.folders.insert(folder.into()) {
                break;
            }
        }
    }

    pub fn program_folders(&self, watched: &mut WatchList) -> Vec<ProgramFolder> {
        let is_top = |folder: &&PathBuf| folder.parent() == Some(Path::new(OPT));
        let tops: BTreeSet<_> = self.folders.iter().filter(is_top).collect();
        let mut programs = Vec::new();
        let mut mounts = 0;
        for top in tops {
            watched.add(top);
            if is_public_path(top)
                && let Some(program) = self.inspect(top, watched)
                && mounts + program.covers() < MAX_MOUNTS
            {
                mounts += 1 + program.covers();
                programs.push(program);
            }
        }
        programs
    }

    fn inspect(&self, top: &Path, watched: &mut WatchList) -> Option<ProgramFolder> {
        let mut program = ProgramFolder {
            path: top.into(),
            covered_files: Vec::new(),
            covered_folders: Vec::new(),
        };
        let mut likely_to_change = Vec::new();
        let mut small_files = Vec::new();
        let mut folders = VecDeque::from([top.to_owned()]);
        while let Some(folder) = folders.pop_front() {
            for (path, metadata) in list(&folder)? {
                // Python writes its compiled files beside the shipped ones.
                if metadata.is_symlink() || path.ends_with("__pycache__") {
                    continue;
                }
                let is_as_shipped = self.is_as_shipped(&path, &metadata);
                let is_folder = metadata.is_dir();
                if is_folder || is_settings(&path) {
                    likely_to_change.push((path.clone(), metadata));
                } else if metadata.len() <= MAX_SMALL_BYTES {
                    small_files.push((path.clone(), metadata));
                }
                match (is_folder, is_as_shipped) {
                    (true, true) => folders.push_back(path),
                    (true, false) => program.covered_folders.push(path.into()),
                    (false, true) => {}
                    (false, false) => program.covered_files.push(path.into()),
                }
                if program.covers() > MAX_COVERS {
                    return None;
                }
            }
        }
        for (path, metadata) in likely_to_change
            .iter()
            .chain(&small_files)
            .take(MAX_WATCHED)
        {
            watched.add_listed(path, metadata);
        }
        Some(program)
    }

    fn is_as_shipped(&self, path: &Path, metadata: &Metadata) -> bool {
        if !is_public(metadata) {
            return false;
        }
        if metadata.is_dir() {
            // Not every package manager records a folder that has no files.
            return self.folders.contains(path) || holds_no_file(path);
        }
        let Some(digest) = self.digests.get(path) else {
            return false;
        };
        let is_unchanged = |contents: Vec<u8>| {
            packages::digests(&contents).contains(digest) && !filters::holds_credential(&contents)
        };
        let is_compared = is_settings(path) || metadata.len() <= MAX_SMALL_BYTES;
        !is_compared || read_public(path).is_some_and(is_unchanged)
    }
}

impl ProgramFolder {
    fn covers(&self) -> usize {
        self.covered_files.len() + self.covered_folders.len()
    }
}

fn holds_no_file(folder: &Path) -> bool {
    list(folder).is_some_and(|entries| entries.iter().all(|(_, found)| found.is_symlink()))
}

fn is_settings(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let folder = path.parent().unwrap_or(path);
    SETTINGS_EXTENSIONS.split(' ').any(|each| extension == each)
        || SETTINGS_FOLDERS.iter().any(|each| folder.ends_with(each))
}
