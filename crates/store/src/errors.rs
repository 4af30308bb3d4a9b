//! The ways that the store fails, worded for the person who must mend it.

use std::fmt::Display;
use std::path::Path;

use rusqlite::ErrorCode;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};

const STORE_REMEDY: &str =
    "the server's operator must check the state folder's disk and permissions";

/// Why a query or a transaction was given up.
pub(crate) enum QueryError {
    /// The database itself failed.
    Database(rusqlite::Error),
    /// The database works, and the caller is to be given this error.
    Refused(Error),
}

pub(crate) type QueryResult<T> = Result<T, QueryError>;

impl QueryError {
    /// `describe` words a failure of the database.
    pub fn into_error(self, describe: fn(rusqlite::Error) -> Error) -> Error {
        match self {
            Self::Database(error) => describe(error),
            Self::Refused(error) => error,
        }
    }
}

impl From<rusqlite::Error> for QueryError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Database(error)
    }
}

impl From<Error> for QueryError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

pub(crate) fn unusable(state: &Path, cause: impl Display) -> Error {
    let message = format!(
        "the state folder {} cannot be used: {cause}",
        quoted(&state.to_string_lossy())
    );
    Error::invalid(
        message,
        "give --state the folder that `shutfast serve` uses, and run as its owner",
    )
}

pub(crate) fn cannot_open(state: &Path, error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => damaged_state(state, error),
        Some(ErrorCode::DiskFull) => unwritable(error),
        _ => unusable(state, error),
    }
}

/// The error for a state folder whose database cannot be trusted.
pub fn damaged_state(state: &Path, cause: impl Display) -> Error {
    let message = format!(
        "the database in {} is damaged: {cause}",
        quoted(&state.to_string_lossy())
    );
    Error::invalid(
        message,
        "move the folder aside and put a backup in its place, or give another --state; nothing was removed",
    )
}

pub(crate) fn unwritable(cause: impl Display) -> Error {
    Error::new(
        Code::AuditUnavailable,
        format!("the audit log cannot be written: {cause}"),
        STORE_REMEDY,
    )
}

pub(crate) fn unreadable(cause: impl Display) -> Error {
    Error::new(
        Code::AuditUnavailable,
        format!("the server's records cannot be read: {cause}"),
        STORE_REMEDY,
    )
}
