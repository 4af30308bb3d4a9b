//! The tools. The latest revision of the protocol has no sessions, so each call names its sandbox.

use std::time::Duration;

use rmcp::model::{CallToolResult, ContentBlock, JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::Value;
use shutfast_api::text::quoted;
use shutfast_api::{Error, HumanDuration, Size};
use shutfast_service::{NewFile, NewSandbox, RunRequest, Service, check_path};

use super::content;
use crate::body::from_value;
use crate::compat::session::{Caller, Session, seconds};

/// Many clients give up on a call after a minute.
const TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(50));
const MAX_READ: Size = Size(4 << 20);
const MAX_NAME_BYTES: usize = 128;

type Called = Result<CallToolResult, Error>;

pub(super) fn list() -> Vec<Tool> {
    fn tool<Arguments: JsonSchema + 'static>(
        name: &'static str,
        reads_only: bool,
        does: &'static str,
    ) -> Tool {
        let hints = ToolAnnotations::new().read_only(reads_only);
        Tool::new(name, does, JsonObject::new())
            .with_input_schema::<Arguments>()
            .with_annotations(hints)
    }
    vec![
        tool::<RunCode>(
            "run_code",
            false,
            "Run code in a Linux sandbox, in its workspace. Files stay between calls, and so do Python's \
             variables. Python returns its last expression's value, and matplotlib charts as images. \
             For a shell command, use the language bash.",
        ),
        tool::<ReadFile>(
            "read_file",
            true,
            "Read a file of up to 4 MiB in the sandbox. An image comes as an image.",
        ),
        tool::<WriteFile>(
            "write_file",
            false,
            "Create or replace a file in the sandbox, making its folders.",
        ),
        tool::<ListFiles>("list_files", true, "List a folder in the sandbox."),
        tool::<DeleteSandbox>(
            "delete_sandbox",
            false,
            "End a sandbox's processes and discard its variables and its own files. Its next use starts afresh.",
        ),
    ]
}

/// Nothing if there is no such tool.
pub(super) async fn call(
    caller: &Caller,
    tool: &str,
    arguments: Value,
) -> Result<Option<CallToolResult>, Error> {
    match tool {
        "run_code" => run_code(caller, from_value(arguments)?).await,
        "read_file" => read_file(caller, from_value(arguments)?).await,
        "write_file" => write_file(caller, from_value(arguments)?).await,
        "list_files" => list_files(caller, from_value(arguments)?).await,
        "delete_sandbox" => delete_sandbox(caller, from_value(arguments)?).await,
        _ => return Ok(None),
    }
    .map(Some)
}

/// Any name. Each name is a separate sandbox, made at its first use. Leave it out for the default one.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(inline)]
struct Name(Option<String>);

impl Name {
    /// Each token has its own names, or a tenant's clients would all meet in the default sandbox.
    fn of(&self, caller: &Caller) -> Result<String, Error> {
        match self.0.as_deref().unwrap_or("default") {
            name if name.len() <= MAX_NAME_BYTES => Ok(format!("{}/{name}", caller.who.id)),
            _ => Err(Error::invalid(
                format!("`sandbox` is over {MAX_NAME_BYTES} bytes"),
                "use a shorter name",
            )),
        }
    }

    /// Also whether it had to be made.
    async fn open(&self, caller: &Caller) -> Result<(Session, bool), Error> {
        Ok(match caller.named(self.of(caller)?).await? {
            Some(session) => (session, false),
            None => (
                caller
                    .open(self.of(caller)?, Value::Null, NewSandbox::default())
                    .await?,
                true,
            ),
        })
    }
}

fn said(text: String) -> Called {
    Ok(CallToolResult::success(vec![ContentBlock::text(text)]))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCode {
    code: String,
    /// python (the default), bash, sh, javascript, c, cpp, java, go or rust, where installed.
    language: Option<String>,
    /// In seconds. It cannot raise the sandbox's own limit.
    timeout: Option<f64>,
    #[serde(default)]
    sandbox: Name,
}

async fn run_code(
    caller: &Caller,
    RunCode {
        code,
        language,
        timeout,
        sandbox,
    }: RunCode,
) -> Called {
    let language = language.as_deref().map(str::parse).transpose();
    let language = language.map_err(|cause: String| Error::invalid(cause, "correct `language`"))?;
    let request = RunRequest {
        code: Some(code),
        language,
        ..RunRequest::default()
    };
    let (session, is_new) = sandbox.open(caller).await?;
    let mut result = session.run(request, seconds(timeout), TIMEOUT).await?;
    // Or one that had expired would be replaced unnoticed.
    result
        .notes
        .extend(is_new.then(|| "this was the first use of a new sandbox".into()));
    Ok(content::of_run(result))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    /// Relative to the workspace, or absolute.
    path: String,
    #[serde(default)]
    sandbox: Name,
}

async fn read_file(caller: &Caller, ReadFile { path, sandbox }: ReadFile) -> Called {
    let checked = check_path(path.clone().into_bytes())?;
    let bytes = sandbox
        .open(caller)
        .await?
        .0
        .files
        .read(checked, MAX_READ)
        .await?;
    Ok(CallToolResult::success(vec![content::of_file(
        &path, bytes,
    )]))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    /// Relative to the workspace, or absolute.
    path: String,
    /// The text. Give this or content_base64.
    content: Option<String>,
    content_base64: Option<String>,
    #[serde(default)]
    sandbox: Name,
}

async fn write_file(
    caller: &Caller,
    WriteFile {
        path,
        content,
        content_base64,
        sandbox,
    }: WriteFile,
) -> Called {
    let name = quoted(&path);
    let (call, bytes) = NewFile {
        path,
        content,
        content_base64,
        mode: None,
    }
    .check()?;
    let written = sandbox
        .open(caller)
        .await?
        .0
        .files
        .entry(call, bytes.into())
        .await?;
    said(format!("wrote {} bytes to {name}", written.size))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListFiles {
    /// The workspace, unless given.
    path: Option<String>,
    #[serde(default)]
    sandbox: Name,
}

async fn list_files(caller: &Caller, ListFiles { path, sandbox }: ListFiles) -> Called {
    let path = check_path(
        path.filter(|path| !path.is_empty())
            .unwrap_or(".".into())
            .into_bytes(),
    )?;
    Ok(content::of_folder(
        &sandbox.open(caller).await?.0.files.list(path).await?,
    ))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DeleteSandbox {
    #[serde(default)]
    sandbox: Name,
}

async fn delete_sandbox(caller: &Caller, DeleteSandbox { sandbox }: DeleteSandbox) -> Called {
    let Some(session) = caller.named(sandbox.of(caller)?).await? else {
        return said("there was no such sandbox".into());
    };
    session.ask(Service::delete_sandbox).await?;
    said("the sandbox is gone".into())
}
