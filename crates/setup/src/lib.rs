//! How a failed step of a sandbox's set-up becomes a refusal ([`error`]), and reaches the parent process ([`reply`]).

pub mod error;
pub mod reply;
