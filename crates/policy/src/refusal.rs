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
        SandboxLost = "sandbox_lost",
        Internal = "internal",
    }
}

/// What did not happen, why, and what to do about it. Never a workload's own failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Refusal {
    pub code: Code,
    pub message: String,
    pub remedy: String,
}

impl Refusal {
    pub fn new(code: Code, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            remedy: remedy.into(),
        }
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
    pub fn cause(&self) -> &str {
        self.message.trim_start_matches(NOTHING_RAN)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.message, self.remedy)
    }
}

impl std::error::Error for Refusal {}
