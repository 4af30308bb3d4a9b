use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::language::Language;
use crate::names::named_enum;
use crate::report::Enforcement;

named_enum! {
    /// How a run ended.
    Outcome, "outcome" {
        /// It has not ended yet.
        Pending = "pending",
        Exited = "exited",
        Signaled = "signaled",
        Timeout = "timeout",
        OutOfMemory = "out_of_memory",
        OutOfDisk = "out_of_disk",
        Cancelled = "cancelled",
    }
}

named_enum! {
    /// Why a run's outcome is `timeout`.
    TimeoutCause, "cause of a timeout" {
        WallClock = "wall_clock",
        /// The wall clock ran out while work outside the sandbox kept the run from the CPUs.
        Starved = "starved",
        CpuTime = "cpu_time",
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Usage {
    pub cpu_ms: u64,
    pub peak_memory_bytes: u64,
}

/// A request that the proxy refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct BlockedHost {
    pub host: String,
    pub port: u16,
    pub reason: String,
    /// The entry of the allow-list that would let it through, if one would.
    pub grant: Option<String>,
}

/// A message's code block that ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct BlockRun {
    /// Its place among the message's fenced blocks, from 1.
    pub index: usize,
    pub language: Language,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filename: Option<String>,
    pub outcome: Outcome,
    pub exit_code: i32,
}

/// A message's code block that did not run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct SkippedBlock {
    pub index: usize,
    pub tag: String,
    pub reason: String,
}

/// A change to a granted folder that was undone, because a host program would have run it unasked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct SetAside {
    pub path: String,
    /// Where the changed file is now. Null if the run had only removed the file, or changed its mode.
    pub moved_to: Option<String>,
}

/// What a sandbox has changed in a workspace under review. Paths are from the workspace, and a folder's ends in
/// a slash. A folder that is made or removed with what it holds is not listed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Changes {
    /// Null if nothing is kept, because nothing has changed.
    pub id: Option<String>,
    pub added: Vec<String>,
    pub modified: Vec<String>,
    pub deleted: Vec<String>,
    /// How many more paths have changed. Each list holds the first 10,000.
    pub unlisted: usize,
    /// Protected or hidden paths, whose changes are never applied.
    pub withheld: Vec<String>,
    /// Paths that have changed on the host meanwhile. Nothing is applied while there is one.
    pub conflicts: Vec<String>,
    /// Names exactly these changes, for an apply that must make no others.
    pub digest: String,
    /// Why the workspace, or some of it, was copied. Null if an overlay holds all of it.
    pub copied: Option<String>,
    /// After an apply: what was undone at once, because a host program would have run it unasked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub set_aside: Vec<SetAside>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct RunResult {
    pub id: String,
    pub outcome: Outcome,
    /// As a shell reports it: 124 for a timeout, 128+N for a signal.
    pub exit_code: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// Present if the outcome is `timeout`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_cause: Option<TimeoutCause>,
    pub stdout: String,
    pub stderr: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr_base64: Option<String>,
    pub truncated: bool,
    pub duration_ms: u64,
    pub usage: Usage,
    /// Rich values that the run displayed, each keyed by media type.
    pub results: Vec<BTreeMap<String, String>>,
    /// The sandbox or its interpreter was rebuilt, before this run or because of it: variables are gone.
    pub state_lost: bool,
    /// Its sandbox was built and proved before the request came.
    #[serde(default)]
    pub pooled: bool,
    /// What shutfast has to say about the run, such as the limit that ended it.
    pub notes: Vec<String>,
    /// What the proxy refused the sandbox during the run: the last 32 that differ.
    #[serde(default)]
    pub blocked_hosts: Vec<BlockedHost>,
    /// What was undone in the granted folders: the first 1000.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub set_aside: Vec<SetAside>,
    /// For a run in a fresh sandbox whose workspace is under review.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Changes>,
    /// For a message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocks: Option<Vec<BlockRun>>,
    /// For a message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<Vec<SkippedBlock>>,
    pub enforcement: Enforcement,
}

impl RunResult {
    /// Stores captured output as text, and also as base64 where it is not UTF-8.
    pub fn set_output(&mut self, stdout: Vec<u8>, stderr: Vec<u8>, truncated: bool) {
        (self.stdout, self.stdout_base64) = text_and_raw(stdout, truncated);
        (self.stderr, self.stderr_base64) = text_and_raw(stderr, truncated);
        self.truncated = truncated;
    }

    /// The bytes that [`Self::set_output`] stored.
    pub fn stdout_bytes(&self) -> Vec<u8> {
        raw_or_text(self.stdout_base64.as_deref(), &self.stdout)
    }

    pub fn stderr_bytes(&self) -> Vec<u8> {
        raw_or_text(self.stderr_base64.as_deref(), &self.stderr)
    }
}

fn raw_or_text(base64: Option<&str>, text: &str) -> Vec<u8> {
    let raw = base64.and_then(|base64| BASE64_STANDARD.decode(base64).ok());
    raw.unwrap_or_else(|| text.into())
}

fn text_and_raw(mut bytes: Vec<u8>, truncated: bool) -> (String, Option<String>) {
    // A character that the output limit cut in half does not make the output binary.
    if truncated
        && let Err(error) = str::from_utf8(&bytes)
        && error.error_len().is_none()
    {
        bytes.truncate(error.valid_up_to());
    }
    match String::from_utf8(bytes) {
        Ok(text) => (text, None),
        Err(error) => {
            let raw = error.as_bytes();
            (
                String::from_utf8_lossy(raw).into_owned(),
                Some(BASE64_STANDARD.encode(raw)),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn binary_output_keeps_its_raw_bytes() {
        assert_eq!(
            text_and_raw(vec![b'a', 0xFF], false),
            ("a\u{fffd}".into(), Some("Yf8=".into()))
        );
    }

    #[test]
    fn a_character_cut_by_the_limit_is_dropped() {
        assert_eq!(
            text_and_raw("a€".as_bytes()[..3].to_vec(), true),
            ("a".into(), None)
        );
    }
}
