//! Words the failures of work on files.

use std::ffi::OsStr;
use std::io;

use shutfast_api::text::{quoted, spelt_out};
use shutfast_api::{Code, Error};

pub(crate) fn quoted_name(path: impl AsRef<OsStr>) -> String {
    quoted(&spelt_out(path.as_ref().as_encoded_bytes()))
}

/// Adds the path to an error.
pub(crate) fn about<T>(path: impl AsRef<OsStr>, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", quoted_name(path))))
}

pub(crate) fn failed_to(action: &'static str) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::new(
            Code::Internal,
            format!("could not {action}: {error}"),
            "check the permissions and the free space there, and try again; no change has been lost",
        )
    }
}

/// The work is no longer what was collected, or what was shown.
pub(crate) fn outdated() -> Error {
    Error::new(
        Code::Conflict,
        "the sandbox has changed its files since these changes were read",
        "look at the diff again, after stopping any process that still writes",
    )
}
