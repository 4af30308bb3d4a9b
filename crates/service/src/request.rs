//! What a tenant may ask for. There is no field for a back end, a path, a host or a waiver.

use std::collections::BTreeMap;
use std::ffi::OsString;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use shutfast_api::decoding::source_code;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, HumanDuration, Language};
use shutfast_backends::capabilities_for;
use shutfast_policy::{GateSettings, LimitChanges, Policy};
use shutfast_protocol::{FileOp, Streams};
use shutfast_runtime::{
    CellOptions, ExecMode, ProcessOptions, RunData, Submission, Work, WorkRequest,
};
use shutfast_store::{KeptCode, digest};
use utoipa::ToSchema;

use crate::file_arguments::{check_path, parse_mode};
use crate::interpreter_table::check_interpreter_name;
use crate::ledger::Pace;
use crate::run_launch::{RunLaunch, Terminal};

const MAX_FILES: usize = 1000;
/// For `source` and `name`.
const MAX_LABEL_BYTES: usize = 256;
/// The `TERM` of a terminal, unless the request or the profile sets one.
const DEFAULT_TERM: &str = "xterm-256color";

/// Give `command`, `code` or `message`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunRequest {
    /// A program and its arguments. No shell is involved.
    pub command: Option<Vec<String>>,
    pub code: Option<String>,
    /// Markdown, whose code blocks run in order. It needs `source`.
    pub message: Option<String>,
    /// Of `code`. Python unless given.
    pub language: Option<Language>,
    /// The arguments of `code`.
    pub args: Option<Vec<String>>,
    /// Save `code` at this path in the workspace, and run it from there.
    pub filename: Option<String>,
    /// False runs Python `code` in a persistent sandbox as a new process.
    pub stateful: Option<bool>,
    /// Run bash `code` in the persistent sandbox's shell of this name, which keeps its folder, variables and functions.
    pub shell: Option<String>,
    /// False makes `env` hold for this run only, in a named shell.
    pub keep_env: Option<bool>,
    /// Which of the sandbox's interpreters runs `code`. Each has its own variables and working folder.
    pub interpreter: Option<String>,
    /// The folder in which that interpreter starts, if this run starts it.
    pub interpreter_cwd: Option<String>,
    /// Put a cell's exception in `results`, with the data behind its values and a mark on its last one.
    pub detailed_results: Option<bool>,
    /// The working folder, if it is not the workspace.
    pub cwd: Option<String>,
    pub stdin: Option<String>,
    pub stdin_base64: Option<String>,
    /// Keep input open for `POST /v1/runs/{id}/stdin`, in place of `stdin`.
    pub open_stdin: Option<bool>,
    /// Send standard error to standard output, which keeps their order.
    pub merge_stderr: Option<bool>,
    /// Give the program a terminal of this size. All that it shows is `stdout`.
    pub terminal: Option<Terminal>,
    /// A label for the list of runs. It need not be unique.
    pub name: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    /// Written before the run.
    pub files: Option<Vec<NewFile>>,
    /// None above the profile's.
    pub limits: Option<LimitChanges>,
    pub profile: Option<String>,
    /// The image to run in, which the profile's `images` must allow.
    pub image: Option<String>,
    /// Who wrote the code.
    pub source: Option<String>,
    /// A gate that must agree as well as the profile's.
    pub extra_gate: Option<GateSettings>,
    /// Answer with server-sent events.
    pub stream: Option<bool>,
    /// Answer at once with the pending run.
    pub background: Option<bool>,
    /// Wait for a free CPU before starting, as the runs of a batch do.
    pub paced: Option<bool>,
    /// How much of a CPU to wait for, which only the server chooses.
    #[serde(skip)]
    pub pace: Pace,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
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
    /// The image to run in, which the profile's `images` must allow.
    pub image: Option<String>,
    /// None above the profile's.
    pub limits: Option<LimitChanges>,
    /// How long it lives, unless it is extended.
    pub ttl: Option<HumanDuration>,
    /// How long it may go unused before its processes are stopped. Its files stay.
    pub idle: Option<HumanDuration>,
    /// The id of a snapshot whose files it starts with.
    pub snapshot: Option<String>,
    /// Only the server chooses this.
    #[serde(skip)]
    pub preparation: Preparation,
    /// What happens when its `ttl` runs out. The default is `remove`.
    pub on_expiry: Option<shutfast_store::ExpiryAction>,
    /// If true, a run or a call resumes it when it is paused. Otherwise they get 409.
    pub resume_on_use: Option<bool>,
    /// What it gives up of its profile's allow-list.
    pub network: Option<shutfast_policy::NetworkNarrowing>,
}

/// What a pool keeps ready for the tenant's next sandboxes like this one.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Preparation {
    #[default]
    None,
    Instance,
    /// An instance whose Python interpreter has started.
    Interpreter,
}

impl RunRequest {
    /// Checks every field, and returns what the gate is to judge and the data that goes with it.
    pub(crate) fn decode(&self, policy: &Policy) -> Result<(WorkRequest, RunData), Error> {
        let submission = self.submission()?;
        let mut env = self.env.clone().unwrap_or_default();
        if let Some(name) = env.keys().find(|name| policy.env.contains_key(*name)) {
            return Err(Error::invalid(
                format!("the variable {} is set by the profile", quoted(name)),
                "remove it from `env`",
            ));
        }
        for (field, label) in [("source", &self.source), ("name", &self.name)] {
            if label
                .as_ref()
                .is_some_and(|label| label.len() > MAX_LABEL_BYTES)
            {
                return Err(Error::invalid(
                    format!("`{field}` is over {MAX_LABEL_BYTES} bytes"),
                    "give a short name",
                ));
            }
        }
        let files = self.files.as_deref().unwrap_or_default();
        if files.len() > MAX_FILES {
            let remedy = "upload them to a persistent sandbox as an archive";
            return Err(Error::new(
                Code::TooLarge,
                format!("there are more than {MAX_FILES} `files`"),
                remedy,
            ));
        }
        if self.open_stdin == Some(true) && (self.stdin.is_some() || self.stdin_base64.is_some()) {
            return Err(Error::invalid(
                "both `open_stdin` and `stdin` are given",
                "keep one",
            ));
        }
        let streams = self.streams(policy)?;
        if self.terminal.is_some() && !policy.env.contains_key("TERM") {
            env.entry("TERM".into()).or_insert(DEFAULT_TERM.into());
        }
        let folder = match &self.cwd {
            Some(cwd) => Some(check_path(cwd.clone().into_bytes())?),
            None => None,
        };
        let options = ProcessOptions {
            env: env.into_iter().collect(),
            streams,
            folder,
            cell: self.cell_options()?,
        };
        let stdin = bytes("stdin", self.stdin.clone(), self.stdin_base64.clone())?;
        let input = RunData {
            files: files.iter().map(NewFile::check).collect::<Result<_, _>>()?,
            stdin: stdin.unwrap_or_default(),
            open_stdin: self.open_stdin == Some(true),
        };
        Ok((
            WorkRequest {
                submission,
                options,
            },
            input,
        ))
    }

    fn streams(&self, policy: &Policy) -> Result<Streams, Error> {
        let Some(terminal) = self.terminal else {
            return Ok(match self.merge_stderr {
                Some(true) => Streams::Merged,
                _ => Streams::Separate,
            });
        };
        if !capabilities_for(policy).terminal {
            return Err(Error::invalid(
                "nothing ran: this profile's back end, `remote`, cannot give a program a terminal",
                "remove `terminal`, or use another profile",
            ));
        }
        Ok(Streams::Terminal {
            size: terminal.checked_size()?,
            with_errors: true,
        })
    }

    pub(crate) fn launch(&self) -> RunLaunch {
        RunLaunch {
            name: self.name.clone(),
            command: self.command.clone(),
            cwd: self.cwd.clone(),
            terminal: self.terminal,
            env: self.env.clone().unwrap_or_default(),
        }
    }

    fn submission(&self) -> Result<Submission, Error> {
        let for_code = self.language.is_some() || self.args.is_some() || self.filename.is_some();
        match (&self.command, &self.code, &self.message) {
            (Some(_), None, None) | (None, None, Some(_)) if for_code => Err(Error::invalid(
                "`language`, `args` and `filename` go with `code`",
                "remove them",
            )),
            (Some(argv), None, None) => Ok(Submission::Work(Work::Command(words(argv)?))),
            (None, Some(code), None) => {
                if let Some(name) = &self.filename {
                    check_path(name.clone().into_bytes())?;
                }
                Ok(Submission::Work(Work::Code {
                    language: self.language.unwrap_or(Language::Python),
                    source: source_code(code.as_bytes()),
                    arguments: words(self.args.as_deref().unwrap_or_default())?,
                    filename: self.filename.clone(),
                }))
            }
            (None, None, Some(text)) => {
                let missing = || Error::invalid("a `message` needs a `source`", "say who wrote it");
                Ok(Submission::Message {
                    text: text.clone(),
                    source: self.source.clone().ok_or_else(missing)?,
                })
            }
            _ => {
                let remedy = r#"send {"command": ["ls", "-l"]} or {"code": "print(1)"}"#;
                Err(Error::invalid(
                    "a run needs exactly one of `command`, `code` and `message`",
                    remedy,
                ))
            }
        }
    }

    /// In a persistent sandbox, plain Python code goes to an interpreter that keeps state. So does JavaScript that names one.
    pub(crate) fn mode_in_sandbox(&self) -> ExecMode {
        let keeps_state = match self.language {
            None | Some(Language::Python) => true,
            Some(Language::JavaScript) => self.interpreter.is_some(),
            Some(_) => false,
        };
        let is_cell = self.code.is_some()
            && keeps_state
            && self.args.as_ref().is_none_or(Vec::is_empty)
            && self.filename.is_none()
            && self.terminal.is_none()
            && self.stateful != Some(false)
            && self.background != Some(true);
        if is_cell {
            ExecMode::Cell
        } else {
            ExecMode::Process
        }
    }

    fn cell_options(&self) -> Result<CellOptions, Error> {
        let mut options = CellOptions::default();
        if let Some(name) = &self.interpreter {
            check_interpreter_name(name)?;
            options.interpreter = name.clone();
        }
        if let Some(folder) = &self.interpreter_cwd {
            options.start_folder = Some(check_path(folder.clone().into_bytes())?);
        }
        options.has_details = self.detailed_results == Some(true);
        Ok(options)
    }

    /// Refuses the fields that only a cell can have, if the run is not one.
    pub(crate) fn check_mode(&self, mode: ExecMode) -> Result<(), Error> {
        let wants_cell = self.interpreter.is_some()
            || self.interpreter_cwd.is_some()
            || self.detailed_results == Some(true);
        if wants_cell && mode != ExecMode::Cell {
            return Err(Error::invalid(
                "`interpreter`, `interpreter_cwd` and `detailed_results` go with Python or JavaScript `code` in a persistent sandbox, without `args`, `filename`, `terminal`, `background` or `stateful: false`",
                "remove them, or send such code",
            ));
        }
        Ok(())
    }

    pub(crate) fn code_to_keep(&self) -> KeptCode {
        KeptCode::new(
            self.command.as_deref(),
            self.code.as_deref(),
            self.message.as_deref(),
            self.language,
            self.args.as_deref(),
        )
    }

    /// For the audit log: the kind of request, and the SHA-256 of the code or message, or of the command's words with a NUL after each.
    pub(crate) fn identify(&self) -> (&'static str, String) {
        match (&self.code, &self.message) {
            (Some(code), _) => (
                self.language.unwrap_or(Language::Python).name(),
                digest(code),
            ),
            (_, Some(message)) => ("message", digest(message)),
            _ => (
                "command",
                digest(
                    self.command
                        .iter()
                        .flatten()
                        .flat_map(|word| [word, "\0"])
                        .collect::<String>(),
                ),
            ),
        }
    }
}

impl NewFile {
    pub fn check(&self) -> Result<(FileOp, Vec<u8>), Error> {
        let missing = || {
            Error::invalid(
                format!("the file {} has no `content`", quoted(&self.path)),
                "give `content` or `content_base64`",
            )
        };
        let content = bytes("content", self.content.clone(), self.content_base64.clone())?
            .ok_or_else(missing)?;
        let path = check_path(self.path.clone().into_bytes())?;
        let mode = self.mode.as_deref().map(parse_mode).transpose()?;
        Ok((FileOp::Write { path, mode }, content))
    }
}

fn words(words: &[String]) -> Result<Vec<OsString>, Error> {
    if words.iter().any(|word| word.contains('\0')) {
        return Err(Error::invalid(
            "an argument has a NUL in it",
            "pass binary data as input or in a file",
        ));
    }
    Ok(words.iter().map(Into::into).collect())
}

fn bytes(
    field: &str,
    text: Option<String>,
    base64: Option<String>,
) -> Result<Option<Vec<u8>>, Error> {
    match (text, base64) {
        (Some(_), Some(_)) => Err(Error::invalid(
            format!("both `{field}` and `{field}_base64` are given"),
            "keep one",
        )),
        (None, Some(mut encoded)) => {
            // `base64` on the command line wraps its lines.
            encoded.retain(|c| !c.is_ascii_whitespace());
            let invalid = |_| {
                Error::invalid(
                    format!("`{field}_base64` is not base64"),
                    "use the standard alphabet, with padding",
                )
            };
            BASE64_STANDARD.decode(encoded).map(Some).map_err(invalid)
        }
        (text, None) => Ok(text.map(String::into_bytes)),
    }
}
