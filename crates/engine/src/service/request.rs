//! What a tenant may ask for. There is no field for a back end, a path, a host or a waiver.

use std::collections::BTreeMap;
use std::ffi::OsString;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use shutfast_guest::protocol::{Call, Streams};
use shutfast_policy::text::quoted;
use shutfast_policy::{Code, Language, LimitChanges, Policy, Refusal, Span};
use utoipa::ToSchema;

use super::calls::{check_path, parse_mode};
use crate::{Request, Work};

const MOST_FILES: usize = 1000;
const MOST_SOURCE_BYTES: usize = 256;

/// Give `command` or `code`.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunRequest {
    /// A program and its arguments. No shell is involved.
    pub command: Option<Vec<String>>,
    pub code: Option<String>,
    /// Of `code`. Python unless given.
    pub language: Option<Language>,
    /// The arguments of `code`.
    pub args: Option<Vec<String>>,
    pub stdin: Option<String>,
    pub stdin_base64: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    /// Written before the run.
    pub files: Option<Vec<NewFile>>,
    /// None above the profile's.
    pub limits: Option<LimitChanges>,
    pub profile: Option<String>,
    /// Who wrote the code, for the audit log.
    pub source: Option<String>,
    /// Answer with server-sent events.
    pub stream: Option<bool>,
    /// Answer at once with the pending run.
    pub background: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewFile {
    pub path: String,
    pub content: Option<String>,
    pub content_base64: Option<String>,
    /// In octal, such as `755`.
    pub mode: Option<String>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSandbox {
    pub profile: Option<String>,
    /// None above the profile's.
    pub limits: Option<LimitChanges>,
    /// How long it lives.
    pub ttl: Option<Span>,
    /// How long it lives unused.
    pub idle: Option<Span>,
    /// The id of a snapshot to fill the workspace from.
    pub snapshot: Option<String>,
}

/// A run request with everything decoded and checked.
pub(super) struct Checked {
    pub request: Request,
    pub stdin: Vec<u8>,
    pub files: Vec<(Call, Vec<u8>)>,
    pub source: Option<String>,
}

impl RunRequest {
    pub(super) fn check(self, policy: &Policy) -> Result<Checked, Refusal> {
        let work = match (self.command, self.code) {
            (Some(argv), None) if self.language.is_none() && self.args.is_none() => {
                Work::Command(words(argv)?)
            }
            (None, Some(code)) => {
                let (language, arguments) =
                    (self.language.unwrap_or(Language::Python), words(self.args.unwrap_or_default())?);
                Work::Code { language, source: code.into_bytes(), arguments }
            }
            (Some(_), None) => {
                return Err(Refusal::invalid(
                    "`language` and `args` go with `code`, not `command`",
                    "remove them",
                ));
            }
            _ => {
                let remedy = r#"send {"command": ["ls", "-l"]} or {"code": "print(1)"}"#;
                return Err(Refusal::invalid("a run needs exactly one of `command` and `code`", remedy));
            }
        };
        let env = self.env.unwrap_or_default();
        if let Some(name) = env.keys().find(|name| policy.env.contains_key(*name)) {
            return Err(Refusal::invalid(
                format!("the variable {} is set by the profile", quoted(name)),
                "remove it from `env`",
            ));
        }
        if self.source.as_ref().is_some_and(|source| source.len() > MOST_SOURCE_BYTES) {
            return Err(Refusal::invalid(
                format!("`source` is over {MOST_SOURCE_BYTES} bytes"),
                "give a short name",
            ));
        }
        let files = self.files.unwrap_or_default();
        if files.len() > MOST_FILES {
            let remedy = "upload them to a lasting sandbox as an archive";
            return Err(Refusal::new(
                Code::TooLarge,
                format!("there are more than {MOST_FILES} `files`"),
                remedy,
            ));
        }
        Ok(Checked {
            request: Request { work, env: env.into_iter().collect(), streams: Streams::Separate },
            stdin: bytes("stdin", self.stdin, self.stdin_base64)?.unwrap_or_default(),
            files: files.into_iter().map(NewFile::check).collect::<Result<_, _>>()?,
            source: self.source,
        })
    }
}

impl NewFile {
    fn check(self) -> Result<(Call, Vec<u8>), Refusal> {
        let missing = || {
            Refusal::invalid(
                format!("the file {} has no `content`", quoted(&self.path)),
                "give `content` or `content_base64`",
            )
        };
        let content = bytes("content", self.content, self.content_base64)?.ok_or_else(missing)?;
        let (path, mode) =
            (check_path(self.path.into_bytes())?, self.mode.as_deref().map(parse_mode).transpose()?);
        Ok((Call::Write { path, mode }, content))
    }
}

fn words(words: Vec<String>) -> Result<Vec<OsString>, Refusal> {
    if words.iter().any(|word| word.contains('\0')) {
        return Err(Refusal::invalid(
            "an argument has a NUL in it",
            "pass binary data as input or in a file",
        ));
    }
    Ok(words.into_iter().map(Into::into).collect())
}

fn bytes(field: &str, text: Option<String>, base64: Option<String>) -> Result<Option<Vec<u8>>, Refusal> {
    match (text, base64) {
        (Some(_), Some(_)) => {
            Err(Refusal::invalid(format!("both `{field}` and `{field}_base64` are given"), "keep one"))
        }
        (None, Some(mut encoded)) => {
            // `base64` on the command line wraps its lines.
            encoded.retain(|c| !c.is_ascii_whitespace());
            let invalid = |_| {
                Refusal::invalid(
                    format!("`{field}_base64` is not base64"),
                    "use the standard alphabet, with padding",
                )
            };
            BASE64_STANDARD.decode(encoded).map(Some).map_err(invalid)
        }
        (text, None) => Ok(text.map(String::into_bytes)),
    }
}
