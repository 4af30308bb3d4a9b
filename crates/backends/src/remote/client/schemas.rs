//! The parts of /v1's JSON that the client uses, beyond the types in `shutfast_api`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use shutfast_api::{Enforcement, Error, Outcome};
use shutfast_policy::Limits;

/// The body of an error response, and of an `error` event.
#[derive(Deserialize)]
pub(super) struct ErrorEnvelope {
    pub error: Error,
}

/// A sandbox or a run, of which only the id is needed.
#[derive(Deserialize)]
pub(super) struct IdField {
    pub id: String,
}

/// A run that may not have ended.
#[derive(Deserialize)]
pub(super) struct OutcomeField {
    pub outcome: Outcome,
}

/// A sandbox, which has a report only while it is running.
#[derive(Deserialize)]
pub(super) struct EnforcementField {
    pub enforcement: Option<Enforcement>,
}

/// What holds a new sandbox, in the server's own words.
#[derive(Deserialize)]
pub struct SandboxTerms {
    pub enforcement: Enforcement,
    pub limits: Limits,
}

/// How a run gets its standard input.
pub enum RunInput {
    /// All of it goes with the request.
    Whole(Vec<u8>),
    /// It follows in calls of its own.
    Streamed,
}

/// The data of a `started` event.
#[derive(Deserialize)]
pub struct RemoteStart {
    pub id: String,
    pub enforcement: Enforcement,
}

/// The data of a `stdout` or `stderr` event.
#[derive(Deserialize)]
pub(super) struct RemoteOutput {
    pub text: String,
    pub base64: Option<String>,
}

#[derive(Deserialize)]
pub struct RemoteFile {
    pub name: String,
    pub name_base64: Option<String>,
    #[serde(rename = "type")]
    pub kind: String,
    pub size: u64,
    /// In octal.
    pub mode: String,
    /// In RFC 3339.
    pub modified_at: String,
    pub link_target: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct RemoteFileList {
    pub entries: Vec<RemoteFile>,
}

#[derive(Deserialize)]
pub struct RemoteProcess {
    pub pid: i32,
    pub command: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct RemoteProcessList {
    pub processes: Vec<RemoteProcess>,
}

/// The bytes behind a text field. Where they are not UTF-8, the API sends them in a base64 field beside it.
pub fn exact_bytes(text: &str, base64: Option<&str>) -> Result<Vec<u8>, base64::DecodeError> {
    match base64 {
        Some(encoded) => BASE64_STANDARD.decode(encoded),
        None => Ok(text.into()),
    }
}
