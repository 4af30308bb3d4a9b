//! Both protocols name only files beneath the workspace. This is their rule; the sandbox is the boundary.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_runtime::FileStatus;
use shutfast_service::check_path;

use crate::compat::session::{MAX_READ, Session};

pub(super) const WORKSPACE: &str = "/workspace";
const MAX_LISTED: usize = 10_000;

/// With `.` and `..` resolved.
pub(super) fn relative(given: impl Into<OsString>) -> Result<OsString, Error> {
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

/// The same, or absolute beneath the workspace.
pub(super) fn beneath(given: impl Into<OsString>) -> Result<OsString, Error> {
    let given = PathBuf::from(given.into());
    relative(
        given
            .strip_prefix(WORKSPACE)
            .map_or(given.clone(), |rest| Path::new(".").join(rest)),
    )
}

pub(super) fn joined(folder: impl AsRef<Path>, name: impl AsRef<Path>) -> String {
    let path = folder.as_ref().join(name);
    let steps = path.components().filter(|step| *step != Component::CurDir);
    steps.collect::<PathBuf>().to_string_lossy().into_owned()
}

/// The entries of a listing that are to be answered with.
pub(super) fn shown(
    entries: &[FileStatus],
    with_hidden: bool,
) -> Result<impl Iterator<Item = &FileStatus>, Error> {
    if entries.len() > MAX_LISTED {
        let message = format!("the folder has more than {MAX_LISTED} names");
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

pub(super) async fn read_text(session: &Session, path: OsString) -> Result<String, Error> {
    let message = format!("{} is not UTF-8 text", quoted(&path.to_string_lossy()));
    String::from_utf8(session.files.read(path, MAX_READ).await?)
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
            assert_eq!(beneath(given).unwrap(), path);
        }
        for given in [
            "/workspace-other/a",
            "/workspace/../a",
            "a/../..",
            "/",
            "",
            "a\0",
        ] {
            assert!(beneath(given).is_err(), "{given}");
        }
    }
}
