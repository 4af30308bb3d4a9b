//! The folders where a workload may have left links and version files of its own.

use std::fs;
use std::path::{Path, PathBuf};

use shutfast_api::Error;
use shutfast_api::text::quoted;

use crate::files;

pub(crate) struct WritableFolders<'a>(pub &'a [PathBuf]);

impl WritableFolders<'_> {
    /// Whether a workload could have replaced this entry.
    pub(crate) fn contains_entry(&self, path: &Path) -> bool {
        let place = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        !self.0.is_empty() && place().is_some_and(|place| self.covers(&place))
    }

    /// A version file's text. A planted link is not followed, or a refusal would quote its target.
    pub(crate) fn text(&self, file: &Path) -> Option<String> {
        if file.is_symlink() && self.contains_entry(file) {
            None
        } else {
            files::text(file)
        }
    }

    /// Refuses a folder that is reached through a link which a workload could have aimed outward.
    pub(crate) fn check_links_to(&self, folder: &Path) -> Result<(), Error> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut links_left = files::MAX_LINKS;
        match self.escaping_link(folder, &mut links_left) {
            None => Ok(()),
            Some(link) => Err(Error::invalid(
                format!(
                    "{} is a link out of a writable folder, so an earlier run may have aimed it",
                    quoted(&link.to_string_lossy())
                ),
                "check where it leads, then name the interpreter by that path",
            )),
        }
    }

    /// The first link on the way to `folder` that lies in a writable folder and leads out of all of them.
    fn escaping_link(&self, folder: &Path, links_left: &mut usize) -> Option<PathBuf> {
        folder.ancestors().find_map(|step| {
            let left = links_left.checked_sub(1)?;
            let target = step.parent()?.join(fs::read_link(step).ok()?);
            *links_left = left;
            if self.contains_entry(step)
                && !step.canonicalize().is_ok_and(|real| self.covers(&real))
            {
                return Some(step.to_owned());
            }
            // Collecting drops a trailing slash, which would make `read_link` follow the link.
            self.escaping_link(&target.components().collect::<PathBuf>(), links_left)
        })
    }

    /// Whether a real path is in a writable folder.
    fn covers(&self, real: &Path) -> bool {
        self.0.iter().any(|grant| {
            grant
                .canonicalize()
                .is_ok_and(|grant| real.starts_with(grant))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::FakeHost;

    #[test]
    fn only_links_that_leave_a_writable_folder_are_refused() {
        let host = FakeHost::new();
        host.file("private/bin/x", "");
        host.file("work/real/bin/x", "");
        host.link("work/in", "real");
        host.link("work/out", "../private");
        host.link("indirect", "work/out/");
        host.link("operators", "private");
        let grants = [host.at("work")];
        let allowed = |folder| {
            WritableFolders(&grants)
                .check_links_to(&host.at(folder))
                .is_ok()
        };
        assert!(allowed("work/in/bin") && allowed("operators/bin"));
        assert!(!allowed("work/out/bin") && !allowed("indirect/bin"));
    }
}
