//! What Shipyard v1's `exec` route can do. Its payloads carry explicit nulls.

use std::collections::BTreeMap;
use std::ffi::OsString;

use axum::body::Body;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Outcome};
use shutfast_runtime::{FileKind, FileOp, FileStatus};
use shutfast_service::RunRequest;

use crate::compat::astrbot::execution::AstrBotRun;
use crate::compat::astrbot::paths::{WORKSPACE, join, read_text};
use crate::compat::astrbot::{execution, paths};
use crate::compat::run::DEFAULT_APPROVAL_TIMEOUT;
use crate::compat::session::{CompatSession, MAX_READ_SIZE, positive_seconds};
use crate::json::from_value;

type OperationResult = Result<Value, Error>;

#[derive(Deserialize)]
pub(super) struct ShipOperation {
    r#type: String,
    payload: Option<Map<String, Value>>,
}

impl ShipOperation {
    pub async fn perform(self, session: &CompatSession) -> OperationResult {
        let payload = Value::Object(self.payload.unwrap_or_default());
        let is_utf8 = |name: &str| ["utf-8", "utf8"].contains(&&*name.to_ascii_lowercase());
        if let Some(encoding) = payload["encoding"].as_str().filter(|name| !is_utf8(name)) {
            let message = format!("the encoding {} is not supported", quoted(encoding));
            return Err(Error::invalid(
                message,
                "use utf-8, or convert the file with code",
            ));
        }
        match &*self.r#type {
            "shell/exec" => shell(session, from_value(payload)?).await,
            "ipython/exec" => python(session, from_value(payload)?).await,
            "fs/create_file" => create(session, from_value(payload)?).await,
            "fs/read_file" => read(session, from_value(payload)?).await,
            "fs/write_file" => write(session, from_value(payload)?).await,
            "fs/edit_file" => edit(session, from_value(payload)?).await,
            "fs/delete_file" => delete(session, from_value(payload)?).await,
            "fs/list_dir" => list(session, from_value(payload)?).await,
            other => Err(Error::invalid(
                format!("there is no operation {}", quoted(other)),
                "use shell/exec, ipython/exec, or fs/ and create_file, read_file, write_file, edit_file, delete_file or list_dir",
            )),
        }
    }
}

#[derive(Deserialize)]
struct ShellPayload {
    command: String,
    cwd: Option<String>,
    env: Option<BTreeMap<String, String>>,
    timeout: Option<f64>,
    shell: Option<bool>,
    background: Option<bool>,
}

async fn shell(session: &CompatSession, payload: ShellPayload) -> OperationResult {
    if payload.shell == Some(false) || payload.background == Some(true) {
        let message = "`shell: false` and `background: true` are not supported";
        return Err(Error::invalid(
            message,
            "send a shell command, and end it with & to detach it",
        ));
    }
    let cwd = payload
        .cwd
        .map(paths::resolve_in_workspace)
        .transpose()?
        .map(|cwd| cwd.to_string_lossy().into_owned());
    let request = RunRequest {
        env: payload.env,
        ..execution::shell_request(payload.command, cwd)
    };
    let timeout = positive_seconds(payload.timeout);
    let run = AstrBotRun::execute(
        session,
        request,
        timeout,
        DEFAULT_APPROVAL_TIMEOUT,
        Map::new(),
    )
    .await?;
    let stderr = run.error.as_deref().unwrap_or_default().trim();
    // AstrBot shows `error` in place of `stderr`, so it must hold all of that too.
    Ok(json!({
        "success": run.success, "stdout": run.output.trim(), "stderr": stderr, "pid": null,
        "return_code": if run.result.outcome == Outcome::Timeout { -1 } else { run.result.exit_code },
        "error": (run.result.outcome != Outcome::Exited).then_some(stderr),
        "enforcement": run.result.enforcement,
    }))
}

#[derive(Deserialize)]
struct PythonPayload {
    code: String,
    timeout: Option<f64>,
    silent: Option<bool>,
}

async fn python(session: &CompatSession, payload: PythonPayload) -> OperationResult {
    let request = execution::python_request(payload.code);
    let timeout = positive_seconds(payload.timeout);
    let mut run = AstrBotRun::execute(
        session,
        request,
        timeout,
        DEFAULT_APPROVAL_TIMEOUT,
        Map::new(),
    )
    .await?;
    if payload.silent == Some(true) {
        run.output.clear();
    }
    Ok(json!({
        "success": run.success, "execution_count": run.number, "output": run.display(), "error": run.error,
        "kernel_id": session.info.id, "enforcement": run.result.enforcement,
    }))
}

async fn save(
    session: &CompatSession,
    path: OsString,
    mode: Option<u32>,
    content: Vec<u8>,
) -> OperationResult {
    let full_path = join(WORKSPACE, &path);
    let size = session.write(path, mode, content).await?;
    let message = format!("{full_path} was written");
    Ok(json!({ "success": true, "message": message, "path": full_path, "size": size }))
}

/// `mode` is the permission bits for `create_file`, and a `WriteMode` for `write_file`.
#[derive(Deserialize)]
struct WritePayload<Mode> {
    path: String,
    content: Option<String>,
    mode: Option<Mode>,
}

async fn create(session: &CompatSession, payload: WritePayload<u32>) -> OperationResult {
    let path = paths::resolve_in_workspace(payload.path)?;
    let mode = payload.mode.map(|mode| mode & 0o777);
    save(
        session,
        path,
        mode,
        payload.content.unwrap_or_default().into(),
    )
    .await
}

#[derive(Deserialize, PartialEq)]
enum WriteMode {
    #[serde(rename = "w")]
    Replace,
    #[serde(rename = "a")]
    Append,
}

async fn write(session: &CompatSession, payload: WritePayload<WriteMode>) -> OperationResult {
    let path = paths::resolve_in_workspace(payload.path)?;
    let mut content = Vec::new();
    if payload.mode == Some(WriteMode::Append) {
        match session.files.read(path.clone(), MAX_READ_SIZE).await {
            Ok(existing) => content = existing,
            Err(error) if error.code == Code::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    content.extend(payload.content.unwrap_or_default().into_bytes());
    save(session, path, None, content).await
}

#[derive(Deserialize)]
struct ReadPayload {
    path: String,
    /// The first line to read, counted from 1.
    offset: Option<usize>,
    limit: Option<usize>,
}

async fn read(session: &CompatSession, payload: ReadPayload) -> OperationResult {
    let path = paths::resolve_in_workspace(payload.path)?;
    let text = read_text(session, path.clone()).await?;
    let lines = text
        .split_inclusive('\n')
        .skip(payload.offset.unwrap_or(1).saturating_sub(1));
    let content: String = lines.take(payload.limit.unwrap_or(usize::MAX)).collect();
    Ok(json!({ "content": content, "path": join(WORKSPACE, path), "size": text.len() }))
}

#[derive(Deserialize)]
struct EditPayload {
    path: String,
    old_string: String,
    new_string: String,
    replace_all: Option<bool>,
}

async fn edit(session: &CompatSession, payload: EditPayload) -> OperationResult {
    let old = payload.old_string;
    let new = payload.new_string;
    if old.is_empty() || old == new {
        return Err(Error::invalid(
            "`old_string` is empty, or the same as `new_string`",
            "give the text to change",
        ));
    }
    let path = paths::resolve_in_workspace(payload.path)?;
    let text = read_text(session, path.clone()).await?;
    let count = text.matches(&old).count();
    if count == 0 || (count > 1 && payload.replace_all != Some(true)) {
        let message = format!("`old_string` is in the file {count} times");
        return Err(Error::invalid(
            message,
            "quote text that is there once, or set `replace_all`",
        ));
    }
    if (text.len() - count * old.len() + count * new.len()) as u64 > MAX_READ_SIZE.0 {
        let message = format!("the edited file would be over {MAX_READ_SIZE}");
        return Err(Error::new(Code::TooLarge, message, "edit it with code"));
    }
    let mut data = save(session, path, None, text.replace(&old, &new).into()).await?;
    data["replacements"] = count.into();
    Ok(data)
}

#[derive(Deserialize)]
struct DeletePayload {
    path: String,
}

async fn delete(session: &CompatSession, payload: DeletePayload) -> OperationResult {
    let path = paths::resolve_in_workspace(payload.path)?;
    let message = format!("{} was deleted", join(WORKSPACE, &path));
    let delete = FileOp::Delete {
        path,
        recursive: true,
    };
    session.files.call(delete, Body::empty()).await?;
    Ok(json!({ "success": true, "message": message }))
}

#[derive(Deserialize)]
struct ListPayload {
    path: Option<String>,
    show_hidden: Option<bool>,
}

async fn list(session: &CompatSession, payload: ListPayload) -> OperationResult {
    let path = paths::resolve_in_workspace(payload.path.unwrap_or(".".into()))?;
    let folder = join(WORKSPACE, &path);
    let entries = session.files.list(path).await?;
    let describe = |entry: &FileStatus| {
        let is_file = entry.kind == FileKind::File;
        json!({
            "name": entry.name.to_string_lossy(), "path": join(&folder, &entry.name),
            "is_file": is_file, "is_dir": entry.kind == FileKind::Directory,
            "size": is_file.then_some(entry.size), "modified_time": entry.modified_ms as f64 / 1000.0,
        })
    };
    let files: Vec<_> = paths::listed_entries(&entries, payload.show_hidden == Some(true))?
        .map(describe)
        .collect();
    Ok(json!({ "files": files, "current_path": folder }))
}
