//! The tools. The latest revision of the protocol has no sessions, so each call names its sandbox.

use std::time::Duration;

use rmcp::model::{CallToolResult, ContentBlock, JsonObject, Tool, ToolAnnotations};
use rmcp::schemars;
use rmcp::schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use shutfast_api::text::quoted;
use shutfast_api::{Error, HumanDuration, Size};
use shutfast_service::{NewFile, NewSandbox, RunRequest, check_path};

use super::content;
use crate::compat::session::{CompatCaller, CompatSession, positive_seconds};
use crate::json::from_value;

/// Many clients give up on a call after a minute.
const APPROVAL_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(50));
const MAX_READ_SIZE: Size = Size(4 << 20);
const MAX_NAME_BYTES: usize = 128;

type ToolResult = Result<CallToolResult, Error>;

pub(super) fn list() -> Vec<Tool> {
    fn tool<Arguments: JsonSchema + 'static>(
        name: &'static str,
        read_only: bool,
        description: &'static str,
    ) -> Tool {
        let hints = ToolAnnotations::new().read_only(read_only);
        Tool::new(name, description, JsonObject::new())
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

/// Returns `None` if there is no such tool.
pub(super) async fn call(
    caller: &CompatCaller,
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
struct SandboxName(Option<String>);

impl SandboxName {
    /// Each token has its own names, or a tenant's clients would all meet in the default sandbox.
    fn qualified(&self, caller: &CompatCaller) -> Result<String, Error> {
        match self.0.as_deref().unwrap_or("default") {
            name if name.len() <= MAX_NAME_BYTES => Ok(format!("{}/{name}", caller.who.id)),
            _ => Err(Error::invalid(
                format!("`sandbox` is over {MAX_NAME_BYTES} bytes"),
                "use a shorter name",
            )),
        }
    }

    /// Finds or creates the sandbox, and says whether it is new.
    async fn open(&self, caller: &CompatCaller) -> Result<(CompatSession, bool), Error> {
        let name = self.qualified(caller)?;
        if let Some(session) = caller.find_by_name(name.clone()).await? {
            return Ok((session, false));
        }
        let session = caller
            .open(name, Value::Null, NewSandbox::default())
            .await?;
        Ok((session, true))
    }
}

fn text_result(text: String) -> ToolResult {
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
    sandbox: SandboxName,
}

async fn run_code(caller: &CompatCaller, arguments: RunCode) -> ToolResult {
    let language = arguments.language.as_deref().map(str::parse).transpose();
    let language = language.map_err(|cause: String| Error::invalid(cause, "correct `language`"))?;
    let request = RunRequest {
        code: Some(arguments.code),
        language,
        ..RunRequest::default()
    };
    let (session, is_new) = arguments.sandbox.open(caller).await?;
    let mut result = session
        .run(
            request,
            positive_seconds(arguments.timeout),
            APPROVAL_TIMEOUT,
        )
        .await?;
    if is_new {
        // Without this note, a sandbox that had expired would be replaced unnoticed.
        result
            .notes
            .push("this was the first use of a new sandbox".into());
    }
    Ok(content::of_run(result))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    /// Relative to the workspace, or absolute.
    path: String,
    #[serde(default)]
    sandbox: SandboxName,
}

async fn read_file(caller: &CompatCaller, arguments: ReadFile) -> ToolResult {
    let path = check_path(arguments.path.clone().into_bytes())?;
    let (session, _) = arguments.sandbox.open(caller).await?;
    let bytes = session.files.read(path, MAX_READ_SIZE).await?;
    let block = content::of_file(&arguments.path, bytes);
    Ok(CallToolResult::success(vec![block]))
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
    sandbox: SandboxName,
}

async fn write_file(caller: &CompatCaller, arguments: WriteFile) -> ToolResult {
    let name = quoted(&arguments.path);
    let file = NewFile {
        path: arguments.path,
        content: arguments.content,
        content_base64: arguments.content_base64,
        mode: None,
    };
    let (operation, bytes) = file.check()?;
    let (session, _) = arguments.sandbox.open(caller).await?;
    let written = session
        .files
        .call_for_status(operation, bytes.into())
        .await?;
    text_result(format!("wrote {} bytes to {name}", written.size))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListFiles {
    /// The workspace, unless given.
    path: Option<String>,
    #[serde(default)]
    sandbox: SandboxName,
}

async fn list_files(caller: &CompatCaller, arguments: ListFiles) -> ToolResult {
    let given = arguments.path.filter(|path| !path.is_empty());
    let path = check_path(given.unwrap_or(".".into()).into_bytes())?;
    let (session, _) = arguments.sandbox.open(caller).await?;
    let entries = session.files.list(path).await?;
    Ok(content::of_folder(&entries))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DeleteSandbox {
    #[serde(default)]
    sandbox: SandboxName,
}

async fn delete_sandbox(caller: &CompatCaller, arguments: DeleteSandbox) -> ToolResult {
    let Some(session) = caller
        .find_by_name(arguments.sandbox.qualified(caller)?)
        .await?
    else {
        return text_result("there was no such sandbox".into());
    };
    session.delete().await?;
    text_result("the sandbox is gone".into())
}
