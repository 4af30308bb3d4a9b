//! What one sandbox is shown of the system, as the steps by which the launcher puts it in a root.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::Resource;
use shutfast_launcher::{Grant, HOME, PRIVATE_BIN, ResolvedGrants, Symlink, SystemEntry};

use crate::copy::{CopyLock, SystemCopy};
use crate::host_files::{is_public_path, read_public};
use crate::opt::{OPT, ProgramFolder};
use crate::own_files::{RESOLVER_CONFIG, git_identity};
use crate::rules::{self, COPIED_FOLDERS, DATA_FOLDERS};
use crate::search_path::{NIXOS_PROGRAMS, system_python};
use crate::selection::{CopiedEntry, FileSelection};
use crate::watch::WatchList;

/// Older names of folders in /run. Inside, they lead to the sandbox's own.
const LINKS_INTO_RUN: [&str; 2] = ["/var/lock", "/var/run"];
/// With no copy, a larger file is mounted and not written anew, if the filters take nothing from it.
const MAX_WRITTEN_BYTES: u64 = 64 << 10;
/// Checking the copy of /etc takes over a hundred system calls, so a burst of launches shares one check.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct SystemView {
    pub entries: Vec<SystemEntry>,
    /// `None` if no copy could be kept.
    pub lock: Option<CopyLock>,
    pub caveat: Option<String>,
    /// The host's paths that are covered, or would be if they existed.
    covered: WatchList,
    /// What the copy of /etc was made from.
    sources: WatchList,
    sources_checked: Mutex<Instant>,
}

/// Whether a `native` sandbox may be shown this path, or something in it, with no grant.
pub fn may_show(real: &Path) -> bool {
    let mut tops = COPIED_FOLDERS.iter().chain(DATA_FOLDERS).chain([&OPT]);
    tops.any(|top| real.starts_with(top)) && !rules::is_never_shown(real) && is_public_path(real)
}

impl SystemView {
    /// `grants` are the sandbox's mounts, each of which will need a place.
    pub fn new(grants: &ResolvedGrants, private_network: bool) -> io::Result<Self> {
        let mut builder = ViewBuilder {
            grants,
            entries: Vec::new(),
            covered: WatchList::default(),
        };
        let sources_checked = Instant::now().into();
        let mut sources = WatchList::default();
        let mut lock = None;
        let mut caveat = None;
        match SystemCopy::current() {
            Ok(copy) => {
                builder.add_copy(&copy)?;
                lock = Some(copy.lock);
                sources = copy.manifest.watched;
            }
            Err(error) => {
                builder.add_essentials()?;
                caveat = Some(format!(
                    "no copy of /etc could be kept in /var/tmp or TMPDIR ({error}), \
                     so programs see only certificates and common settings there"
                ));
            }
        }
        if let Ok(programs) = fs::canonicalize(NIXOS_PROGRAMS) {
            builder.link(Path::new(NIXOS_PROGRAMS), &programs);
        }
        if let Some(python3) = system_python() {
            builder.link(&Path::new(PRIVATE_BIN).join("python"), Path::new(python3));
        }
        // A git outside /usr/bin does not read /etc/gitconfig.
        builder.file(format!("{HOME}/.gitconfig"), git_identity().into_bytes());
        for path in LINKS_INTO_RUN.map(Path::new) {
            if let Ok(target) = fs::read_link(path) {
                builder.link(path, &target);
            }
        }
        if !private_network {
            builder.add_resolver_config()?;
        }
        Ok(Self {
            entries: builder.entries,
            lock,
            caveat,
            covered: builder.covered,
            sources,
            sources_checked,
        })
    }

    /// For a root that shows nothing of the host's system.
    pub fn of_entries(entries: Vec<SystemEntry>) -> Self {
        Self {
            entries,
            lock: None,
            caveat: None,
            covered: WatchList::default(),
            sources: WatchList::default(),
            sources_checked: Instant::now().into(),
        }
    }

    /// Whether a root that was built from this still has its covers. The kernel removes a mount when the host
    /// replaces the file beneath it.
    pub fn covers_hold(&self) -> bool {
        self.covered.is_unchanged()
    }

    /// Whether its covers hold, and the copy of /etc was up to date no longer than [`CHECK_INTERVAL`] ago.
    pub fn is_current(&self) -> bool {
        let Ok(mut checked) = self.sources_checked.lock() else {
            return false;
        };
        let now = Instant::now();
        if now - *checked >= CHECK_INTERVAL {
            if !self.sources.is_unchanged() {
                return false;
            }
            *checked = now;
        }
        drop(checked);
        self.covers_hold()
    }
}

struct ViewBuilder<'a> {
    grants: &'a ResolvedGrants,
    entries: Vec<SystemEntry>,
    covered: WatchList,
}

impl ViewBuilder<'_> {
    fn add_copy(&mut self, copy: &SystemCopy) -> io::Result<()> {
        for top in copy.manifest.copied_folders.iter().map(Path::new) {
            let missing = self.places_missing_from(copy, top);
            self.show_except(&copy.source_of(top), top, &missing)?;
        }
        for folder in copy.manifest.data_folders.iter().map(Path::new) {
            self.mount(folder, folder);
        }
        for program in &copy.manifest.programs {
            self.add_program(program, copy);
        }
        for file in &copy.manifest.covered_in_usr {
            self.cover_in_usr(Path::new(file), &copy.empty_file());
        }
        Ok(())
    }

    fn cover_in_usr(&mut self, file: &Path, cover: &Path) {
        self.covered.add(file);
        // A link that leads out of /usr leads to something that has been chosen already, or is absent.
        if file.is_file()
            && let Ok(real) = file.canonicalize()
            && real.starts_with("/usr")
            && real.parent().is_some_and(is_public_path)
        {
            self.covered.add(&real);
            self.mount(cover, &real);
        }
    }

    /// The paths beneath `top` that the grants need, and for which the copy has no fitting entry.
    fn places_missing_from(&self, copy: &SystemCopy, top: &Path) -> Vec<PathBuf> {
        let mut missing = Vec::new();
        for grant in &self.grants.grants {
            let target = Path::new(&grant.target);
            if !target.starts_with(top) {
                continue;
            }
            let place = copy.source_of(target);
            let fits = place.canonicalize().is_ok_and(|real| real == place)
                && place.is_dir() == Path::new(&grant.source).is_dir();
            if !fits {
                missing.push(target.into());
            }
        }
        for link in &self.grants.links {
            let path = Path::new(&link.path);
            let is_same = |target: PathBuf| target == link.points_to;
            let is_there = || fs::read_link(copy.source_of(path)).is_ok_and(is_same);
            if path.starts_with(top) && !is_there() {
                missing.push(path.into());
            }
        }
        missing
    }

    /// Shows `source` at `target`, less the paths in `left_out`. Nothing can be added to a read-only mount or taken
    /// from it, so each folder above one of those is made anew and its other entries are mounted one by one.
    fn show_except(
        &mut self,
        source: &Path,
        target: &Path,
        left_out: &[PathBuf],
    ) -> io::Result<()> {
        if left_out.iter().any(|path| path == target) {
            return Ok(());
        }
        if !left_out.iter().any(|path| path.starts_with(target)) {
            if source.is_symlink() {
                self.link(target, &fs::read_link(source)?);
            } else {
                self.mount(source, target);
            }
            return Ok(());
        }
        if fs::symlink_metadata(source)?.is_dir() {
            for entry in fs::read_dir(source)? {
                let name = entry?.file_name();
                self.show_except(&source.join(&name), &target.join(&name), left_out)?;
            }
        }
        Ok(())
    }

    fn add_program(&mut self, program: &ProgramFolder, copy: &SystemCopy) {
        // A grant inside a covered folder would have no place there.
        let holds_grant = |folder: &OsString| {
            let mut grants = self.grants.grants.iter();
            grants.any(|grant| {
                grant.target != *folder && Path::new(&grant.target).starts_with(folder)
            })
        };
        if program.covered_folders.iter().any(holds_grant) {
            return;
        }
        let path = Path::new(&program.path);
        self.mount(path, path);
        // What has been removed since the copy was made needs no cover.
        for file in program.covered_files.iter().map(Path::new) {
            self.covered.add(file);
            if file.exists() {
                self.mount(&copy.empty_file(), file);
            }
        }
        for folder in program.covered_folders.iter().map(Path::new) {
            self.covered.add(folder);
            if folder.exists() {
                self.mount(&copy.empty_folder(), folder);
            }
        }
    }

    /// With no copy, each launch filters the files that the rules name, and they are written into the sandbox's root.
    fn add_essentials(&mut self) -> io::Result<()> {
        let selection = FileSelection::essentials()?;
        for (path, entry) in selection.entries {
            if self.is_granted(&path) {
                continue;
            }
            match entry {
                CopiedEntry::Folder => {}
                CopiedEntry::Link(target) => self.link(&path, &target),
                CopiedEntry::File { contents, .. } => self.add_filtered_file(&path, contents),
            }
        }
        for file in &selection.covered_in_usr {
            self.cover_in_usr(file, Path::new("/dev/null"));
        }
        Ok(())
    }

    fn is_granted(&self, path: &Path) -> bool {
        let mut grants = self.grants.grants.iter();
        let mut links = self.grants.links.iter();
        grants.any(|grant| path.starts_with(&grant.target))
            || links.any(|link| path.starts_with(&link.path))
    }

    /// The kernel would kill the launcher for writing past `ulimit -f`, so a file that needs that is left out.
    fn add_filtered_file(&mut self, path: &Path, contents: Vec<u8>) {
        let limit = rustix::process::getrlimit(Resource::Fsize)
            .current
            .unwrap_or(u64::MAX);
        let size = contents.len() as u64;
        if size > limit.min(MAX_WRITTEN_BYTES) && read_public(path).as_ref() == Some(&contents) {
            self.mount(path, path);
        } else if size <= limit {
            self.file(path, contents);
        }
    }

    fn add_resolver_config(&mut self) -> io::Result<()> {
        match fs::read("/etc/resolv.conf") {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            text => self.file(RESOLVER_CONFIG, text?),
        }
        Ok(())
    }

    fn mount(&mut self, source: &Path, target: &Path) {
        self.entries.push(SystemEntry::Mount(Grant {
            source: source.into(),
            target: target.into(),
            writable: false,
        }));
    }

    fn link(&mut self, path: &Path, points_to: &Path) {
        self.entries.push(SystemEntry::Link(Symlink {
            path: path.into(),
            points_to: points_to.into(),
        }));
    }

    fn file(&mut self, path: impl AsRef<Path>, contents: Vec<u8>) {
        self.entries.push(SystemEntry::File {
            path: path.as_ref().into(),
            contents,
        });
    }
}
