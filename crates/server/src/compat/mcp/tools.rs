//! What the tools do. The latest revision of the protocol has no sessions, so each call names its sandbox.
//!
//! A model in strict mode must give every argument, so an optional one that is empty counts as absent.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rmcp::model::{CallToolResult, ContentBlock};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use shutfast_api::text::quoted;
use shutfast_api::{Error, HumanDuration, Outcome, Size};
use shutfast_service::{Install, NewFile, NewSandbox, RunRequest, check_path};

use super::{content, edit};
use crate::compat::session::{self, CompatCaller, CompatSession, positive_seconds};
use crate::json;

/// Many clients give up on a call after a minute.
const APPROVAL_TIMEOUT: HumanDuration = HumanDuration(Duration::from_secs(50));
const MAX_READ_SIZE: Size = Size(4 << 20);
const MAX_NAME_BYTES: usize = 128;
/// The limit for each of a run's output, errors and values. More would only fill the model's context.
const MAX_RUN_TEXT_BYTES: usize = 64 << 10;
/// An installer's log matters only at its ends.
const MAX_INSTALL_TEXT_BYTES: usize = 4 << 10;

type ToolResult = Result<CallToolResult, Error>;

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
        "edit_file" => edit_file(caller, from_value(arguments)?).await,
        "install_packages" => install_packages(caller, from_value(arguments)?).await,
        "list_files" => list_files(caller, from_value(arguments)?).await,
        "delete_sandbox" => delete_sandbox(caller, from_value(arguments)?).await,
        _ => return Ok(None),
    }
    .map(Some)
}

fn from_value<T: DeserializeOwned>(arguments: Value) -> Result<T, Error> {
    json::from_value(arguments).map_err(|error| Error {
        remedy: "give the arguments as the tool's input schema describes them".into(),
        ..error
    })
}

/// No shell reads a tool's path, so `~` would become a folder of that name in the workspace.
fn without_tilde(path: String) -> Result<String, Error> {
    if path != "~" && !path.starts_with("~/") {
        return Ok(path);
    }
    Err(Error::invalid(
        format!("the `~` in {} is not expanded", quoted(&path)),
        "give a path relative to the workspace, or an absolute one; `echo ~` in bash prints the sandbox's home",
    ))
}

/// Each name is a separate sandbox, made at its first use.
#[derive(Default, Deserialize)]
struct SandboxName(Option<String>);

impl SandboxName {
    /// Each token has its own names, or a tenant's clients would all meet in the default sandbox.
    fn qualified(&self, caller: &CompatCaller) -> Result<String, Error> {
        match unless_empty(self.0.as_deref()).unwrap_or("default") {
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

fn unless_empty<T: AsRef<str>>(text: Option<T>) -> Option<T> {
    text.filter(|text| !text.as_ref().is_empty())
}

fn text_result(text: String) -> ToolResult {
    Ok(CallToolResult::success(vec![ContentBlock::text(text)]))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RunCode {
    code: String,
    language: Option<String>,
    timeout: Option<f64>,
    #[serde(default)]
    sandbox: SandboxName,
}

async fn run_code(caller: &CompatCaller, arguments: RunCode) -> ToolResult {
    let language = unless_empty(arguments.language.as_deref())
        .map(str::parse)
        .transpose();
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
    if result.outcome == Outcome::Timeout
        && let Some(seconds) = arguments.timeout.filter(|seconds| *seconds > 0.0)
    {
        advise_longer_timeout(caller, seconds, &mut result.notes).await?;
    }
    if is_new {
        // Without this note, a sandbox that had expired would be replaced unnoticed.
        result
            .notes
            .push("this was the first use of a new sandbox".into());
    }
    Ok(content::of_run(result, MAX_RUN_TEXT_BYTES))
}

/// A call that chose less time than it may have needs no operator to get more.
async fn advise_longer_timeout(
    caller: &CompatCaller,
    seconds: f64,
    notes: &mut [String],
) -> Result<(), Error> {
    let who = caller.who.clone();
    let contents = caller
        .app
        .blocking(move |app| app.service.profiles().default_contents(&who));
    let limit = contents.await?.timeout;
    if seconds >= limit.0.as_secs_f64() {
        return Ok(());
    }
    let advice = match limit {
        HumanDuration::MAX => "give a larger `timeout`, or none".into(),
        HumanDuration(most) => format!("give a larger `timeout`, up to {}", most.as_secs_f64()),
    };
    for note in notes {
        if let Some((cause, _)) = note.split_once("; ")
            && cause.contains(" time limit of ")
        {
            *note = format!("{cause}; {advice}");
        }
    }
    Ok(())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct InstallPackages {
    packages: Vec<String>,
    manager: Option<String>,
    #[serde(default)]
    sandbox: SandboxName,
}

async fn install_packages(caller: &CompatCaller, arguments: InstallPackages) -> ToolResult {
    let manager = unless_empty(arguments.manager.as_deref())
        .map(str::parse)
        .transpose();
    let install = Install {
        packages: arguments.packages,
        manager: manager.map_err(|cause: String| Error::invalid(cause, "correct `manager`"))?,
        timeout: None,
        extra_gate: None,
    };
    let (session, _) = arguments.sandbox.open(caller).await?;
    let request = session
        .with_service(|service, who, id| service.sandboxes().plan_install(who, id, install))
        .await?;
    let result = session.run(request, None, APPROVAL_TIMEOUT).await?;
    Ok(content::of_run(result, MAX_INSTALL_TEXT_BYTES))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    path: String,
    #[serde(default)]
    sandbox: SandboxName,
}

async fn read_file(caller: &CompatCaller, arguments: ReadFile) -> ToolResult {
    let path = check_path(without_tilde(arguments.path.clone())?.into_bytes())?;
    let (session, _) = arguments.sandbox.open(caller).await?;
    let bytes = session.files.read(path, MAX_READ_SIZE).await?;
    let block = content::of_file(&arguments.path, bytes);
    Ok(CallToolResult::success(vec![block]))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    path: String,
    content: Option<String>,
    content_base64: Option<String>,
    #[serde(default)]
    sandbox: SandboxName,
}

async fn write_file(caller: &CompatCaller, arguments: WriteFile) -> ToolResult {
    let name = quoted(&arguments.path);
    let (content, content_base64) = match (arguments.content, arguments.content_base64) {
        (Some(text), base64) if !text.is_empty() => (Some(text), unless_empty(base64)),
        (_, Some(base64)) => (None, Some(base64)),
        (empty, None) => (empty, None),
    };
    let file = NewFile {
        path: without_tilde(arguments.path)?,
        content,
        content_base64,
        mode: None,
    };
    let (operation, bytes) = file.check()?;
    let (session, _) = arguments.sandbox.open(caller).await?;
    let written = session
        .files
        .call_for_status(operation, bytes.into())
        .await?;
    text_result(match written.size {
        1 => format!("wrote 1 byte to {name}"),
        size => format!("wrote {size} bytes to {name}"),
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EditFile {
    path: String,
    old_string: String,
    new_string: String,
    replace_all: Option<bool>,
    #[serde(default)]
    sandbox: SandboxName,
}

async fn edit_file(caller: &CompatCaller, arguments: EditFile) -> ToolResult {
    let name = quoted(&arguments.path);
    let path = check_path(without_tilde(arguments.path)?.into_bytes())?;
    let _only_editor = edit_lock(caller).lock_owned().await;
    let (session, _) = arguments.sandbox.open(caller).await?;
    let file = session
        .files
        .read(path.clone(), session::MAX_READ_SIZE)
        .await?;
    let replace_all = arguments.replace_all == Some(true);
    let edited = session.files.blocking(move |_| {
        edit::replace(
            &file,
            &arguments.old_string,
            &arguments.new_string,
            replace_all,
        )
    });
    let edited = edited.await?;
    session.write(path, None, edited.bytes).await?;
    text_result(match edited.replacements {
        1 => format!("made 1 replacement in {name}"),
        count => format!("made {count} replacements in {name}"),
    })
}

/// A model may send several edits of one file at once, and each must read what the last one wrote. The lock is
/// the token's, since its sandboxes may share a workspace.
fn edit_lock(caller: &CompatCaller) -> Arc<tokio::sync::Mutex<()>> {
    type LocksByToken = HashMap<String, Weak<tokio::sync::Mutex<()>>>;
    static IN_USE: LazyLock<Mutex<LocksByToken>> = LazyLock::new(Mutex::default);
    let mut in_use = IN_USE.lock();
    in_use.retain(|_, lock| lock.strong_count() > 0);
    let entry = in_use.entry(caller.who.id.clone()).or_default();
    let lock = entry.upgrade().unwrap_or_default();
    *entry = Arc::downgrade(&lock);
    lock
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListFiles {
    path: Option<String>,
    #[serde(default)]
    sandbox: SandboxName,
}

async fn list_files(caller: &CompatCaller, arguments: ListFiles) -> ToolResult {
    let given = unless_empty(arguments.path);
    let path = check_path(without_tilde(given.unwrap_or(".".into()))?.into_bytes())?;
    let (session, _) = arguments.sandbox.open(caller).await?;
    let entries = session.files.list(path).await?;
    Ok(content::of_folder(&entries))
}

#[derive(Deserialize)]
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
