//! Paths in both protocols, which name only files beneath the workspace. These checks follow the
//! protocols' rules, and are not a security boundary: the sandbox is.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_runtime::FileStatus;
use shutfast_service::check_path;

use crate::compat::session::{CompatSession, MAX_READ_SIZE};

pub(super) const WORKSPACE: &str = "/workspace";
const MAX_LISTED_ENTRIES: usize = 10_000;

/// Resolves `.` and `..` in a relative path, which may not leave the workspace.
pub(super) fn resolve_relative(given: impl Into<OsString>) -> Result<OsString, Error> {
    let given = PathBuf::from(check_path(given.into().into_encoded_bytes())?);
    let mut path = PathBuf::new();
    for step in given.components() {
        match step {
            Component::Normal(name) => path.push(name),
            Component::CurDir => {}
            Component::ParentDir if path.pop() => {}
            _ => {
                let message = format!(
                    "{} is not a path within the workspace",
                    quoted(&given.to_string_lossy())
                );
                return Err(Error::new(
                    Code::Denied,
                    message,
                    "give one that is relative to /workspace",
                ));
            }
        }
    }
    Ok(if path.as_os_str().is_empty() {
        ".".into()
    } else {
        path.into()
    })
}

/// Like `resolve_relative`, but also takes an absolute path beneath the workspace.
pub(super) fn resolve_in_workspace(given: impl Into<OsString>) -> Result<OsString, Error> {
    let given = PathBuf::from(given.into());
    match given.strip_prefix(WORKSPACE) {
        Ok(rest) => resolve_relative(Path::new(".").join(rest)),
        Err(_) => resolve_relative(given),
    }
}

pub(super) fn join(folder: impl AsRef<Path>, name: impl AsRef<Path>) -> String {
    let path = folder.as_ref().join(name);
    let steps = path.components().filter(|step| *step != Component::CurDir);
    steps.collect::<PathBuf>().to_string_lossy().into_owned()
}

/// Refuses a listing that is too long, and leaves out hidden files unless they are asked for.
pub(super) fn listed_entries(
    entries: &[FileStatus],
    with_hidden: bool,
) -> Result<impl Iterator<Item = &FileStatus>, Error> {
    if entries.len() > MAX_LISTED_ENTRIES {
        let message = format!("the folder has more than {MAX_LISTED_ENTRIES} names");
        return Err(Error::new(
            Code::TooLarge,
            message,
            "search it with a shell command",
        ));
    }
    Ok(entries
        .iter()
        .filter(move |entry| with_hidden || !entry.name.as_encoded_bytes().starts_with(b".")))
}

pub(super) async fn read_text(session: &CompatSession, path: OsString) -> Result<String, Error> {
    let message = format!("{} is not UTF-8 text", quoted(&path.to_string_lossy()));
    String::from_utf8(session.files.read(path, MAX_READ_SIZE).await?)
        .map_err(|_| Error::invalid(message, "download it, or read it with code"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_beneath_the_workspace() {
        for (given, path) in [
            ("/workspace", "."),
            ("/workspace/a/../b", "b"),
            ("./a//b/", "a/b"),
            ("a/..", "."),
        ] {
            assert_eq!(resolve_in_workspace(given).unwrap(), path);
        }
        for given in [
            "/workspace-other/a",
            "/workspace/../a",
            "a/../..",
            "/",
            "",
            "a\0",
        ] {
            assert!(resolve_in_workspace(given).is_err(), "{given}");
        }
    }
}
