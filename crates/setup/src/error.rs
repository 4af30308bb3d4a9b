//! Turns a failed set-up step into a refusal that names the step.

use std::fmt::Display;
use std::io;

use shutfast_api::{Cause, Error};

const ASK_DOCTOR: &str = "run `shutfast doctor` to see what this host lacks and how to fix it";

pub trait SetupContext<T> {
    /// Names the step that failed. `action` completes "could not ...".
    fn context(self, action: impl Display) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> SetupContext<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T, Error> {
        self.map_err(|error| setup_error(action, error.into()))
    }
}

pub fn setup_error(action: impl Display, error: io::Error) -> Error {
    let reason = format!("could not {action}: {error}");
    let remedy = match error.raw_os_error() {
        Some(libc::ENOSYS) => {
            "use Linux 5.14 or later, with no seccomp filter that hides this call"
        }
        Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files (ulimit -n)",
        Some(libc::ENOMEM | libc::EAGAIN) => {
            "free some memory or processes on the host, and try again"
        }
        _ => return host_unsuitable(reason),
    };
    Error::unavailable(reason, remedy)
}

fn host_unsuitable(reason: String) -> Error {
    Error::unavailable(reason, ASK_DOCTOR).caused_by(Cause::HostUnsuitable)
}

/// Refuses unless a fact that was read back from the kernel holds.
pub fn confirm(holds: bool, fact: impl Display) -> Result<(), Error> {
    if holds {
        return Ok(());
    }
    Err(host_unsuitable(format!("could not confirm that {fact}")))
}

/// The refusal for a step that fails where the host restricts namespaces.
pub fn namespaces_denied(action: &str, error: io::Error) -> Error {
    let remedy = "allow unprivileged user namespaces: `shutfast doctor` says how on this host";
    let cause = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EAGAIN) => {
            return setup_error(action, error);
        }
        Some(libc::ENOSPC) => Cause::NamespacesUsedUp,
        _ => Cause::HostUnsuitable,
    };
    Error::unavailable(format_args!("could not {action}: {error}"), remedy).caused_by(cause)
}

/// The refusal for a resident launcher whose ids could not be mapped.
pub fn mapping_denied(error: io::Error) -> Error {
    let mut refusal = namespaces_denied("map the launcher's user", error);
    if rustix::process::geteuid().is_root() {
        refusal.remedy = "give root CAP_SETFCAP, which mapping uid 0 needs".into();
    }
    refusal
}

/// The error for a message that came out of turn.
pub fn unexpected_message() -> Error {
    setup_error(
        "set up the sandbox",
        io::Error::other("a message came out of turn"),
    )
}
