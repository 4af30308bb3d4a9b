use std::fmt;

use serde::{Deserialize, Serialize};

use crate::names::named_enum;

const NOTHING_RAN: &str = "nothing ran: ";

named_enum! {
    /// The kind of a refusal, for programs to act on.
    Code, "error code" {
        InvalidRequest = "invalid_request",
        Unauthorized = "unauthorized",
        Denied = "denied",
        NotFound = "not_found",
        MethodNotAllowed = "method_not_allowed",
        RequestTimeout = "request_timeout",
        Conflict = "conflict",
        TooLarge = "too_large",
        QuotaExceeded = "quota_exceeded",
        IsolationUnavailable = "isolation_unavailable",
        AuditUnavailable = "audit_unavailable",
        ShuttingDown = "shutting_down",
        ServerBusy = "server_busy",
        SandboxLost = "sandbox_lost",
        Internal = "internal",
    }
}

/// What went wrong, where our own code acts on more than the [`Code`]. No code reads a message to learn this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    #[default]
    Other,
    /// The kernel refused a namespace, because their number is at its limit.
    NamespacesUsedUp,
    /// The kernel has no Landlock, or it is switched off.
    LandlockMissing,
    /// Code could run here, or use a grant, only as root.
    NeedsRoot,
    /// The host lacks something else, and the remedy is to ask `shutfast doctor` what.
    HostUnsuitable,
    /// A request does not fit the OpenAPI schema, and the remedy points to that schema.
    SchemaMismatch,
    /// The config file is not TOML. The message quotes the start of this line, which may be part of a secret.
    ConfigSyntax { line: usize },
    /// No server answered on a port of a sandbox.
    PortUnreachable,
    /// A file operation in a sandbox failed with this error number.
    FileOperation { errno: i32 },
}

/// What did not happen, why, and what to do about it. Never a workload's own failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = Refusal)]
pub struct Error {
    pub code: Code,
    pub message: String,
    pub remedy: String,
    /// For our own code to branch on. It is not sent to callers.
    #[serde(skip)]
    pub cause: Cause,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            remedy: remedy.into(),
            cause: Cause::Other,
        }
    }

    pub fn caused_by(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    /// The request or the policy is wrong.
    pub fn invalid(message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::new(Code::InvalidRequest, message, remedy)
    }

    /// The isolation that was asked for could not be proved.
    pub fn unavailable(cause: impl fmt::Display, remedy: impl Into<String>) -> Self {
        Self::new(
            Code::IsolationUnavailable,
            format!("{NOTHING_RAN}{cause}"),
            remedy,
        )
    }

    /// The message, to be quoted in another.
    pub fn reason(&self) -> &str {
        self.message.trim_start_matches(NOTHING_RAN)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.message, self.remedy)
    }
}

impl std::error::Error for Error {}
