//! Errors that several parts of the service give, and the logging of those that no caller will see.

use std::io;

use shutfast_api::{Code, Error};

pub(crate) fn log_error(error: &Error) {
    tracing::error!(code = %error.code, "{error}");
}

/// Logs a failure that no caller is waiting to hear of.
pub(crate) fn log_if_failed(result: Result<(), Error>) {
    if let Err(error) = result {
        log_error(&error);
    }
}

/// The answer is the same whether the thing never existed or is another tenant's.
pub(crate) fn not_found(noun: &str) -> Error {
    Error::new(
        Code::NotFound,
        format!("there is no such {noun}"),
        "check the id; it may have expired or been removed",
    )
}

pub(crate) fn shutting_down() -> Error {
    Error::new(
        Code::ShuttingDown,
        "nothing ran: the server is shutting down",
        "try again shortly",
    )
}

/// Words a failure to do `action` in the state folder.
pub(crate) fn disk_error(action: &'static str) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::new(
            Code::Internal,
            format!("could not {action}: {error}"),
            "the operator must check the state folder's disk",
        )
    }
}
