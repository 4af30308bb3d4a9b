//! The errors of reading granted folders, and what the user is told of them.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, PolicyOption, Size};

/// A file that exists, but whose content is not known. It must never be taken for an absent or empty file.
#[derive(Debug)]
pub(crate) enum UnreadableFile {
    TooLarge { path: PathBuf, max_bytes: u64 },
    PermissionDenied { path: PathBuf },
}

impl UnreadableFile {
    pub fn in_error(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    fn refusal(&self) -> Error {
        let cause = format!("cannot tell which files to hide and protect: {self}");
        match self {
            Self::TooLarge { .. } => Error::new(
                Code::TooLarge,
                format!("nothing ran: {cause}"),
                "make that file smaller, or remove it",
            ),
            Self::PermissionDenied { .. } => {
                Error::unavailable(cause, "let this user read that file, or remove it")
            }
        }
    }
}

impl fmt::Display for UnreadableFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge { path, max_bytes } => {
                let max_size = Size(*max_bytes);
                write!(f, "{} is over the limit of {max_size}", quoted_path(path))
            }
            Self::PermissionDenied { path } => {
                write!(f, "this user may not read {}", quoted_path(path))
            }
        }
    }
}

impl std::error::Error for UnreadableFile {}

impl From<UnreadableFile> for io::Error {
    fn from(file: UnreadableFile) -> Self {
        Self::other(file)
    }
}

/// Gives `None` in place of an [`UnreadableFile`]. Use it only where `None` leads to the stricter outcome.
pub(crate) fn unless_unreadable<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if UnreadableFile::in_error(&error).is_some() => Ok(None),
        Err(error) => Err(error),
    }
}

/// The first error of a search that goes on after it.
///
/// If the search stopped, a workload could shield everything it planted by leaving one unreadable file.
#[derive(Default)]
pub(crate) struct DeferredError(Option<io::Error>);

impl DeferredError {
    /// Returns the value, or keeps the error and returns the default.
    pub fn or_default<T: Default>(&mut self, result: io::Result<T>) -> T {
        result.unwrap_or_else(|error| {
            self.0.get_or_insert(error);
            T::default()
        })
    }

    pub fn into_result(self) -> io::Result<()> {
        match self.0 {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}

/// A path for a message.
pub(crate) fn quoted_path(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

/// Explains an error from before any code ran.
pub(crate) fn refusal(error: io::Error) -> Error {
    if let Some(file) = UnreadableFile::in_error(&error) {
        return file.refusal();
    }
    match error.kind() {
        io::ErrorKind::QuotaExceeded => Error::new(
            Code::TooLarge,
            format!("nothing ran: the grants cannot be searched for secrets: {error}"),
            format!(
                "grant a smaller folder, or name the part that is not needed in {}; {} skips a read grant's search",
                PolicyOption::Hide,
                PolicyOption::Hide.set_to("!*")
            ),
        ),
        io::ErrorKind::InvalidInput => {
            Error::invalid(format!("nothing ran: {error}"), "grant another folder")
        }
        io::ErrorKind::StorageFull => Error::unavailable(
            format_args!("could not record the protected files: {error}"),
            format!(
                "free some space there, or name the project's venv in {} to leave it unprotected",
                PolicyOption::Write
            ),
        ),
        _ => Error::unavailable(
            format_args!("could not protect the granted folders: {error}"),
            "check that /var/tmp, or else TMPDIR, is writable, and try again",
        ),
    }
}

/// Explains an error from the check after a run.
pub(crate) fn failed_undo(error: io::Error) -> Error {
    Error::new(
        Code::Internal,
        format!(
            "the code ran, but what it left in the granted folders could not all be undone: {error}"
        ),
        "open that folder with no editor, agent or git until the cause is gone; the next run there tries again",
    )
}
