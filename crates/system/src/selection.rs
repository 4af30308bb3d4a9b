//! Chooses the files, links and folders that a copy holds.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use shutfast_launcher::ResolvedPath;
use shutfast_launcher::system_paths::SYSTEM_FOLDERS;

use crate::host_files::{is_public, is_public_path, list, read_public};
use crate::opt::{OptFiles, ProgramFolder};
use crate::own_files::{OWN_LINKS, SHIPPED_PROFILE, own_files};
use crate::rules::{self, COPIED_FOLDERS, DATA_FOLDERS, FileFormat};
use crate::search_path::NIX_STORE;
use crate::watch::WatchList;
use crate::{filters, packages};

const MAX_ENTRIES: usize = 100_000;
const MAX_BYTES: usize = 128 << 20;
const MAX_DEPTH: usize = 16;
/// A folder with more files than this is a generated set, which changes by files coming and going.
const MAX_WATCHED_IN_FOLDER: usize = 12;
/// When a file has been edited, a package manager puts the shipped version beside it under such a name.
const SHIPPED_EXTENSIONS: [&str; 4] = ["dpkg-dist", "ucf-dist", "rpmnew", "pacnew"];
const OPENSSL_CONFIGS: [&str; 2] = ["/etc/ssl/openssl.cnf", "/etc/pki/tls/openssl.cnf"];

pub(crate) enum CopiedEntry {
    Folder,
    File { contents: Vec<u8>, executable: bool },
    Link(PathBuf),
}

#[derive(Default)]
pub(crate) struct FileSelection {
    /// Each entry comes after the folder that holds it.
    pub entries: BTreeMap<PathBuf, CopiedEntry>,
    pub data_folders: Vec<PathBuf>,
    pub programs: Vec<ProgramFolder>,
    pub covered_in_usr: Vec<PathBuf>,
    pub watched: WatchList,
    /// A package database could not be read, so some shipped files are missing.
    pub is_partial: bool,
}

/// All that everyone may read in the copied folders.
#[derive(Default)]
struct PublicFiles {
    files: BTreeMap<PathBuf, PublicFile>,
    links: Vec<PathBuf>,
    empty_folders: Vec<PathBuf>,
    bytes: usize,
    /// Whether to pass over all that no rule names.
    only_listed: bool,
}

struct PublicFile {
    contents: Vec<u8>,
    executable: bool,
}

impl FileSelection {
    pub fn of_host() -> io::Result<Self> {
        let mut selection = Self::default();
        for (top, _, _) in rules::GENERATED {
            if !top.contains('*') {
                selection.watched.add(top);
            }
        }
        // NixOS changes its whole configuration by changing this link.
        selection.watched.add("/etc/static");
        let mut public = PublicFiles::default();
        public.search_copied_folders(&mut selection.watched)?;
        for folder in DATA_FOLDERS.iter().map(Path::new) {
            selection.watched.add(folder);
            if is_public_path(folder) && list(folder).is_some_and(|entries| !entries.is_empty()) {
                selection.data_folders.push(folder.into());
            }
        }
        selection.add_shipped(&public);
        selection.add_installed_by_ucf(&public);
        selection.add_unshipped(&public);
        Ok(selection)
    }

    /// The part of [`Self::of_host`] that needs no package database, which is quick enough for each launch.
    pub fn essentials() -> io::Result<Self> {
        let mut selection = Self::default();
        let mut public = PublicFiles {
            only_listed: true,
            ..PublicFiles::default()
        };
        public.search_copied_folders(&mut selection.watched)?;
        selection.add_unshipped(&public);
        Ok(selection)
    }

    fn add_unshipped(&mut self, public: &PublicFiles) {
        self.add_generated(public);
        for config in OPENSSL_CONFIGS {
            self.add_openssl_includes(Path::new(config), public);
        }
        for folder in &public.empty_folders {
            self.add(folder, CopiedEntry::Folder);
        }
        self.add_own();
        self.add_links(&public.links);
        self.covered_in_usr = covered_in_usr();
    }

    /// Adds an entry and the folders above it, unless its path is taken.
    fn add(&mut self, path: &Path, entry: CopiedEntry) {
        for folder in path.ancestors().skip(1) {
            match self.entries.get(folder) {
                Some(CopiedEntry::Folder) => break,
                Some(_) => return,
                None => self.entries.insert(folder.into(), CopiedEntry::Folder),
            };
        }
        self.entries.entry(path.into()).or_insert(entry);
    }

    fn add_file(&mut self, path: &Path, contents: Vec<u8>, executable: bool) {
        let file = CopiedEntry::File {
            contents,
            executable,
        };
        self.add(path, file);
    }

    /// Adds each file that a package shipped at that path, or that is a copy of one that it shipped in /usr.
    fn add_shipped(&mut self, public: &PublicFiles) {
        let mut by_digest: HashMap<Vec<u8>, Vec<&Path>> = HashMap::new();
        for (path, file) in &public.files {
            for digest in packages::digests(&file.contents) {
                by_digest.entry(digest).or_default().push(path);
            }
        }
        let mut shipped = BTreeMap::new();
        let mut opt = OptFiles::default();
        let mut visit = |name: &[u8], digest: &[u8]| {
            let recorded = Path::new(OsStr::from_bytes(name));
            if name.starts_with(b"/opt/") {
                opt.add(recorded, digest);
            }
            for &path in by_digest.get(digest).map_or(&[][..], Vec::as_slice) {
                let file = &public.files[path];
                if path == recorded || is_shipped_version_of(path, recorded) {
                    shipped.insert(recorded.to_owned(), file);
                } else if name.starts_with(b"/usr/") && !file.contents.is_empty() {
                    shipped.insert(path.to_owned(), file);
                }
            }
        };
        match packages::for_each_file(&mut self.watched, &mut visit) {
            Ok(true) => {}
            // With no database, only /etc itself tells that something was installed.
            Ok(false) => self.watched.add("/etc"),
            Err(error) => {
                tracing::warn!("could not read the package database: {error}");
                self.is_partial = true;
            }
        }
        self.programs = opt.program_folders(&mut self.watched);
        for (path, file) in shipped {
            // The host's own version of a listed file is the one that its programs run with.
            let is_edited = public.files.get(&path).is_some_and(|current| {
                current.contents != file.contents && rules::format_of(&path).is_some()
            });
            if !is_edited
                && !rules::is_never_shown(&path)
                && !filters::holds_credential(&file.contents)
            {
                self.add_file(&path, file.contents.clone(), file.executable);
            }
        }
    }

    /// ucf also records files that a script generated, perhaps with a password from debconf, so they are filtered.
    fn add_installed_by_ucf(&mut self, public: &PublicFiles) {
        let mut installed = Vec::new();
        let read = packages::for_each_ucf_file(&mut |name, digest| {
            let recorded = Path::new(OsStr::from_bytes(name));
            let mut offered = recorded.as_os_str().to_owned();
            offered.push(".ucf-dist");
            let versions = [recorded, Path::new(&offered)].map(|path| public.files.get(path));
            let has_digest = |file: &&PublicFile| {
                packages::digests(&file.contents)
                    .iter()
                    .any(|each| each == digest)
            };
            if let Some(file) = versions.into_iter().flatten().find(has_digest) {
                installed.push((recorded.to_owned(), file));
            }
        });
        if let Err(error) = read {
            tracing::warn!("could not read ucf's database: {error}");
            self.is_partial = true;
        }
        for (path, file) in installed {
            // A listed file gets its own format's filter.
            if rules::format_of(&path).is_none() && !rules::is_never_shown(&path) {
                self.add_filtered(&path, FileFormat::Settings, &file.contents);
            }
        }
    }

    fn add_generated(&mut self, public: &PublicFiles) {
        for (path, file) in &public.files {
            if let Some(format) = rules::format_of(path) {
                self.add_filtered(path, format, &file.contents);
            }
        }
    }

    fn add_filtered(&mut self, path: &Path, format: FileFormat, contents: &[u8]) {
        if !self.entries.contains_key(path)
            && let Some(kept) = filters::filter(format, contents)
        {
            self.add_file(path, kept, false);
        }
    }

    /// Adds what an `.include` line names: a file, or the `.cnf` and `.conf` files of a folder.
    fn add_openssl_includes(&mut self, config: &Path, public: &PublicFiles) {
        let mut pending = vec![config];
        let mut seen = HashSet::from([config]);
        while let Some(config) = pending.pop() {
            let Some(CopiedEntry::File { contents, .. }) = self.entries.get(config) else {
                continue;
            };
            let text = String::from_utf8_lossy(contents).into_owned();
            for line in text.lines() {
                let Some(named) = line.trim().strip_prefix(".include") else {
                    continue;
                };
                let named = config.with_file_name(named.trim_matches([' ', '\t', '=', '"']));
                self.watched.add(&named);
                for (path, file) in &public.files {
                    let extension = path.extension().unwrap_or_default();
                    let is_in_folder = path.parent() == Some(&named)
                        && (extension == "cnf" || extension == "conf");
                    if (*path == named || is_in_folder) && seen.insert(path) {
                        self.watched.add(path);
                        self.add_filtered(path, FileFormat::Settings, &file.contents);
                        pending.push(path);
                    }
                }
            }
        }
    }

    fn add_own(&mut self) {
        if let Some(profile @ CopiedEntry::File { .. }) =
            self.entries.remove(Path::new("/etc/profile"))
        {
            self.add(Path::new(SHIPPED_PROFILE), profile);
        }
        for (path, text) in own_files() {
            self.entries.retain(|other, _| !other.starts_with(path));
            self.add_file(Path::new(path), text.into_bytes(), false);
        }
        for (path, target) in OWN_LINKS {
            self.entries.retain(|other, _| !other.starts_with(path));
            self.add(Path::new(path), CopiedEntry::Link(target.into()));
        }
    }

    /// Adds each link that leads to something that a sandbox sees.
    fn add_links(&mut self, links: &[PathBuf]) {
        let mut pending = Vec::new();
        for link in links {
            if rules::format_of(link) == Some(FileFormat::Links) {
                self.add_link_as_it_is(link);
            } else if let Ok(resolved) = ResolvedPath::follow(link) {
                // On NixOS such a link is a file that the administrator wrote, and not one that a package shipped.
                if !resolved.real.starts_with(NIX_STORE) || rules::is_listed(link) {
                    pending.push((link, resolved));
                }
            }
        }
        // A link can bring a folder into the copy, to which another link leads.
        let mut shown = Vec::new();
        loop {
            let leads_inside = |(_, resolved): &mut (_, ResolvedPath)| self.shows(&resolved.real);
            let ready: Vec<_> = pending.extract_if(.., leads_inside).collect();
            if ready.is_empty() {
                break;
            }
            for (link, resolved) in ready {
                if !self.entries.contains_key(link) {
                    self.add_link_as_it_is(link);
                    shown.push((link, resolved));
                }
            }
        }
        // A link that goes by way of one that is left out is made to lead straight to its end.
        for (link, resolved) in shown {
            let is_shown = |stop: &Path| self.shows(stop);
            if !resolved.stops().all(is_shown) {
                let direct = CopiedEntry::Link(resolved.real);
                self.entries.insert(link.clone(), direct);
            }
        }
        // A company's certificate, for example, may be kept anywhere.
        for (link, resolved) in pending {
            if let Some(format @ (FileFormat::Certificates | FileFormat::Binary(_))) =
                rules::format_of(link)
                && is_public_path(&resolved.real)
                && let Some(contents) = read_public(&resolved.real)
            {
                self.add_filtered(link, format, &contents);
            }
        }
    }

    fn add_link_as_it_is(&mut self, link: &Path) {
        // It may have been removed since it was listed.
        if let Ok(target) = fs::read_link(link) {
            self.add(link, CopiedEntry::Link(target));
        }
    }

    fn shows(&self, path: &Path) -> bool {
        let mut programs = self.programs.iter();
        self.entries.contains_key(path)
            || SYSTEM_FOLDERS.iter().any(|top| path.starts_with(top))
            || self.data_folders.iter().any(|top| path.starts_with(top))
            || programs.any(|program| path.starts_with(&program.path))
            || path == Path::new("/dev/null")
    }
}

impl PublicFiles {
    fn search_copied_folders(&mut self, watched: &mut WatchList) -> io::Result<()> {
        for top in COPIED_FOLDERS.map(Path::new) {
            if is_public_path(top) {
                self.search(top, watched)?;
            }
        }
        Ok(())
    }

    fn search(&mut self, folder: &Path, watched: &mut WatchList) -> io::Result<()> {
        let is_listed = rules::is_listed(folder);
        if is_listed {
            watched.add(folder);
        }
        let Some(entries) = list(folder) else {
            return Ok(());
        };
        if entries.is_empty() {
            self.empty_folders.push(folder.into());
        }
        let file_count = entries.iter().filter(|(_, found)| found.is_file()).count();
        for (path, metadata) in entries {
            if rules::is_never_shown(&path) || !is_public(&metadata) {
                continue;
            }
            if self.only_listed && !rules::is_listed(&path) && !rules::is_above_listed(&path) {
                continue;
            }
            if metadata.is_symlink() {
                self.links.push(path);
            } else if metadata.is_dir() && path.components().count() <= MAX_DEPTH {
                self.search(&path, watched)?;
            } else if metadata.is_file() {
                if file_count <= MAX_WATCHED_IN_FOLDER && rules::format_of(&path).is_some() {
                    watched.add_listed(&path, &metadata);
                }
                self.read(path, metadata.mode() & 0o001 != 0);
            }
            let count = self.files.len() + self.links.len() + self.empty_folders.len();
            if count > MAX_ENTRIES || self.bytes > MAX_BYTES {
                return Err(io::Error::other("/etc is too large"));
            }
        }
        Ok(())
    }

    fn read(&mut self, path: PathBuf, executable: bool) {
        if let Some(contents) = read_public(&path) {
            self.bytes += contents.len();
            let file = PublicFile {
                contents,
                executable,
            };
            self.files.insert(path, file);
        }
    }
}

/// The places of `COVERED_IN_USR` on this host, whether or not a file is there now.
fn covered_in_usr() -> Vec<PathBuf> {
    let mut places = BTreeSet::new();
    for (folders, name) in rules::COVERED_IN_USR {
        if !folders.contains('*') {
            places.insert(Path::new(folders).join(name));
            continue;
        }
        let found = glob::glob(folders).expect("the rules are valid patterns");
        // A folder that cannot be searched here cannot be searched inside either.
        for real in found.filter_map(|folder| folder.ok()?.canonicalize().ok()) {
            places.insert(real.join(name));
        }
    }
    places.into_iter().collect()
}

fn is_shipped_version_of(path: &Path, original: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    SHIPPED_EXTENSIONS.iter().any(|each| extension == *each) && path.with_extension("") == original
}
