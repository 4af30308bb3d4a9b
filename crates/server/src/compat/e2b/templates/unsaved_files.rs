//! Finds what a build has written where its snapshot does not reach.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Code, Error};
use shutfast_runtime::{FileKind, FileStatus};

use crate::compat::e2b::sandbox::DEFAULT_HOME;
use crate::compat::session::CompatSession;

/// Every sandbox starts with these anew. Steps may use them for files that only the build needs.
const TEMPORARY_FOLDERS: [&str; 3] = ["/tmp", "/run", "/dev/shm"];
/// This is temporary too, unless the root is saved.
const VAR_TMP: &str = "/var/tmp";
/// The home is saved, and the kernel or shutfast changes what is in the others.
const NOT_SEARCHED: [&str; 5] = [DEFAULT_HOME, "/dev", "/proc", "/run", "/sys"];
/// The folders of a root in memory that are searched, such as `/var/lib`, are at most this deep.
const SEARCH_DEPTH: usize = 2;

/// The folders that a build can write and its snapshot leaves out.
pub(super) struct UnsavedFiles {
    pub saves_root: bool,
    temporary_folders: Vec<PathBuf>,
    other_folders: Vec<PathBuf>,
    /// What all of those held before the first step.
    before: BTreeSet<PathBuf>,
}

impl UnsavedFiles {
    pub async fn before_steps(session: &CompatSession) -> Result<Self, Error> {
        let backend = session.info.enforcement.as_ref().map(|held| held.backend);
        let saves_root = session.info.image.is_some() && backend == Some(BackendName::Native);
        let mut temporary_folders = Vec::from(TEMPORARY_FOLDERS.map(PathBuf::from));
        temporary_folders.extend((!saves_root).then(|| VAR_TMP.into()));
        let mut unsaved = Self {
            saves_root,
            temporary_folders,
            other_folders: Vec::new(),
            before: paths_in(session, &["/tmp".into()]).await?,
        };
        match backend {
            _ if saves_root => {}
            Some(BackendName::Native) => unsaved.add_own_folders(session).await?,
            // It can neither list nor write the root.
            Some(BackendName::Landlock) => {}
            _ => unsaved.other_folders.push("/".into()),
        }
        let found = paths_in(session, &unsaved.other_folders).await?;
        unsaved.before.extend(found);
        Ok(unsaved)
    }

    /// Adds the root, and the folders in it that the sandbox's user owns. What is in a grant stays on the host.
    async fn add_own_folders(&mut self, session: &CompatSession) -> Result<(), Error> {
        let grants = session.info.enforcement.iter().map(|held| &held.grants);
        let granted: Vec<_> = grants
            .flat_map(|grants| grants.read.iter().chain(&grants.write))
            .map(String::as_str)
            .collect();
        let mut level = vec![PathBuf::from("/")];
        for _ in 0..SEARCH_DEPTH {
            let mut deeper = Vec::new();
            for folder in &level {
                let entries = session.files.list(folder.into()).await?;
                let own = entries.into_iter().filter(is_own_folder);
                deeper.extend(own.map(|entry| folder.join(entry.name)));
            }
            deeper.retain(|path| {
                let mut left_out = NOT_SEARCHED.iter().chain(&granted);
                !self.is_temporary(path) && !left_out.any(|folder| path.starts_with(folder))
            });
            self.other_folders.append(&mut level);
            level = deeper;
        }
        self.other_folders.append(&mut level);
        Ok(())
    }

    pub fn is_temporary(&self, path: &Path) -> bool {
        let mut folders = self.temporary_folders.iter();
        folders.any(|folder| path.starts_with(folder))
    }

    /// Fails if a step has made something outside the temporary folders that the template would lack.
    pub async fn check(&self, session: &CompatSession) -> Result<(), Error> {
        match self.first_new(session, &self.other_folders).await? {
            None => Ok(()),
            Some(path) => Err(Error::invalid(
                format!("the template would lack {path}, because only {DEFAULT_HOME} is saved"),
                format!("work beneath {DEFAULT_HOME}, or build from an image"),
            )),
        }
    }

    /// The quoted path of something that the steps have left in `/tmp`.
    pub async fn left_in_tmp(&self, session: &CompatSession) -> Result<Option<String>, Error> {
        self.first_new(session, &["/tmp".into()]).await
    }

    async fn first_new(
        &self,
        session: &CompatSession,
        folders: &[PathBuf],
    ) -> Result<Option<String>, Error> {
        let now = paths_in(session, folders).await?;
        let first = now.difference(&self.before).next();
        Ok(first.map(|path| quoted(&path.to_string_lossy())))
    }
}

fn is_own_folder(entry: &FileStatus) -> bool {
    let is_own = entry.details.as_ref().is_some_and(|details| details.is_own);
    is_own && entry.kind == FileKind::Directory
}

/// A folder that a step has removed holds nothing.
async fn paths_in(
    session: &CompatSession,
    folders: &[PathBuf],
) -> Result<BTreeSet<PathBuf>, Error> {
    let mut paths = BTreeSet::new();
    for folder in folders {
        let entries = match session.files.list(folder.into()).await {
            Err(error) if error.code == Code::NotFound => continue,
            listed => listed?,
        };
        paths.extend(entries.into_iter().map(|entry| folder.join(entry.name)));
    }
    Ok(paths)
}
