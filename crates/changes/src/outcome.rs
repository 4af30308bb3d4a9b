//! The folders under review as an apply would leave them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use shutfast_layers::walk;
use shutfast_protect::{AppliedTree, ChangeScreen, RepositoryScreen, UnsafeChange};

use crate::change::FileChange;
use crate::digest;
use crate::errors::about;
use crate::side::Side;

/// The changes that would give git on the host something to run.
pub(crate) fn find_unsafe(
    host: &Side,
    work: &Side,
    screen: &ChangeScreen,
    changes: &[FileChange],
) -> io::Result<Vec<UnsafeChange>> {
    let tree = TreeAfterApply {
        host,
        work,
        changes: changes.iter().map(|it| (it.path(), it)).collect(),
    };
    let mut touched = BTreeSet::new();
    for change in changes.iter().filter(|change| change.new.is_some()) {
        let above = change.path().ancestors();
        touched.extend(above.take_while(|path| host.top_of(path).is_ok()));
    }
    let screen = RepositoryScreen {
        screen,
        tree: &tree,
    };
    let mut found = Vec::new();
    for path in touched {
        found.extend(about(path, screen.check(path))?);
    }
    found.retain(|each| tree.is_changed(&each.path));
    Ok(found)
}

struct TreeAfterApply<'a> {
    host: &'a Side<'a>,
    work: &'a Side<'a>,
    changes: BTreeMap<&'a Path, &'a FileChange>,
}

impl AppliedTree for TreeAfterApply<'_> {
    fn kind(&self, path: &Path) -> io::Result<Option<FileType>> {
        if let Some(change) = self.changes.get(path) {
            return Ok(change.new.map(|new| new.kind()));
        }
        // git cannot use a name that the kernel refuses.
        match self.host.top_of(path) {
            Err(_) => Ok(None),
            Ok((_, rest)) if rest.as_os_str().is_empty() => Ok(Some(FileType::Directory)),
            Ok(_) => match self.host.stamp(path) {
                Err(error) if error.kind() == io::ErrorKind::InvalidFilename => Ok(None),
                stamp => Ok(stamp?.map(|it| it.kind())),
            },
        }
    }

    fn read(&self, path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
        if self.kind(path)? != Some(FileType::RegularFile) {
            return Ok(None);
        }
        let Some(change) = self.changes.get(path) else {
            return self.host.read_small(path, max_bytes);
        };
        if let Some(rewritten) = &change.rewritten {
            let content = &rewritten.content;
            return Ok((content.len() as u64 <= max_bytes).then(|| content.clone()));
        }
        // A running sandbox must not have one content judged and another applied.
        let reviewed = change.new.and_then(|new| new.digest);
        let content = self.work.read_small(path, max_bytes)?;
        Ok(content.filter(|content| Some(digest::of_bytes(path, content)) == reviewed))
    }

    fn children(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let changed = self.changes.range(folder..).map(|(path, _)| *path);
        let beneath = changed.take_while(|path| path.starts_with(folder));
        let inner = beneath.filter(|path| path.parent() == Some(folder));
        let mut paths: BTreeSet<_> = inner.map(Path::to_owned).collect();
        if !self.changes.get(folder).is_some_and(|it| it.makes_folder()) {
            let names = walk::names(self.host.folder(folder)?)?;
            paths.extend(names.iter().map(|name| folder.join(walk::as_path(name))));
        }
        paths.retain(|path| self.changes.get(&**path).is_none_or(|it| it.new.is_some()));
        Ok(paths.into_iter().collect())
    }

    fn is_changed(&self, path: &Path) -> bool {
        self.changes.contains_key(path)
    }

    fn is_added(&self, path: &Path) -> bool {
        let change = self.changes.get(path);
        change.is_some_and(|it| it.old.is_none() || it.swaps_folder())
    }
}
