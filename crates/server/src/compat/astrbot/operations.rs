//! What Shipyard v1's `exec` route can do. Its payloads carry explicit nulls.

use std::collections::BTreeMap;
use std::ffi::OsString;

use axum::body::Body;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Outcome};
use shutfast_runtime::{FileKind, FileOp, FileStatus};
use shutfast_service::RunRequest;

use super::execution::{self, Execution};
use super::paths::{self, WORKSPACE, joined, read_text};
use crate::body::from_value;
use crate::compat::running::LONG_TIMEOUT;
use crate::compat::session::{MAX_READ, Session, seconds};

type Data = Result<Value, Error>;

#[derive(Deserialize)]
pub(super) struct Operation {
    r#type: String,
    payload: Option<serde_json::Map<String, Value>>,
}

impl Operation {
    pub async fn perform(self, session: &Session) -> Data {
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
struct Script {
    command: String,
    cwd: Option<String>,
    env: Option<BTreeMap<String, String>>,
    timeout: Option<f64>,
    shell: Option<bool>,
    background: Option<bool>,
}

async fn shell(session: &Session, script: Script) -> Data {
    if script.shell == Some(false) || script.background == Some(true) {
        let message = "`shell: false` and `background: true` are not supported";
        return Err(Error::invalid(
            message,
            "send a shell command, and end it with & to detach it",
        ));
    }
    let cwd = script
        .cwd
        .map(paths::beneath)
        .transpose()?
        .map(|cwd| cwd.to_string_lossy().into_owned());
    let request = RunRequest {
        env: script.env,
        ..execution::shell(script.command, cwd)
    };
    let ran = Execution::of(
        session,
        request,
        (seconds(script.timeout), LONG_TIMEOUT),
        json!({}),
    )
    .await?;
    let stderr = ran.error.as_deref().unwrap_or_default().trim();
    // AstrBot shows `error` in place of `stderr`, so it must hold all of that too.
    Ok(json!({
        "success": ran.success, "stdout": ran.output.trim(), "stderr": stderr, "pid": null,
        "return_code": if ran.result.outcome == Outcome::Timeout { -1 } else { ran.result.exit_code },
        "error": (ran.result.outcome != Outcome::Exited).then_some(stderr),
        "enforcement": ran.result.enforcement,
    }))
}

#[derive(Deserialize)]
struct Cell {
    code: String,
    timeout: Option<f64>,
    silent: Option<bool>,
}

async fn python(session: &Session, cell: Cell) -> Data {
    let waits = (seconds(cell.timeout), LONG_TIMEOUT);
    let mut ran = Execution::of(session, execution::python(cell.code), waits, json!({})).await?;
    if cell.silent == Some(true) {
        ran.output.clear();
    }
    Ok(json!({
        "success": ran.success, "execution_count": ran.number, "output": ran.display(), "error": ran.error,
        "kernel_id": session.info.id, "enforcement": ran.result.enforcement,
    }))
}

async fn save(session: &Session, path: OsString, mode: Option<u32>, content: Vec<u8>) -> Data {
    let (shown, size) = (
        joined(WORKSPACE, &path),
        session.write(path, mode, content).await?,
    );
    Ok(
        json!({ "success": true, "message": format!("{shown} was written"), "path": shown, "size": size }),
    )
}

#[derive(Deserialize)]
struct Writing<Mode> {
    path: String,
    content: Option<String>,
    mode: Option<Mode>,
}

async fn create(
    session: &Session,
    Writing {
        path,
        content,
        mode,
    }: Writing<u32>,
) -> Data {
    save(
        session,
        paths::beneath(path)?,
        mode.map(|mode| mode & 0o777),
        content.unwrap_or_default().into(),
    )
    .await
}

#[derive(Deserialize, PartialEq)]
enum Opening {
    #[serde(rename = "w")]
    Replace,
    #[serde(rename = "a")]
    Append,
}

async fn write(
    session: &Session,
    Writing {
        path,
        content,
        mode,
    }: Writing<Opening>,
) -> Data {
    let (path, mut whole) = (paths::beneath(path)?, Vec::new());
    if mode == Some(Opening::Append) {
        match session.files.read(path.clone(), MAX_READ).await {
            Err(refusal) if refusal.code == Code::NotFound => {}
            old => whole = old?,
        }
    }
    whole.extend(content.unwrap_or_default().into_bytes());
    save(session, path, None, whole).await
}

#[derive(Deserialize)]
struct Reading {
    path: String,
    /// A line, from 1.
    offset: Option<usize>,
    limit: Option<usize>,
}

async fn read(
    session: &Session,
    Reading {
        path,
        offset,
        limit,
    }: Reading,
) -> Data {
    let path = paths::beneath(path)?;
    let text = read_text(session, path.clone()).await?;
    let lines = text
        .split_inclusive('\n')
        .skip(offset.unwrap_or(1).saturating_sub(1));
    let content: String = lines.take(limit.unwrap_or(usize::MAX)).collect();
    Ok(json!({ "content": content, "path": joined(WORKSPACE, path), "size": text.len() }))
}

#[derive(Deserialize)]
struct Edit {
    path: String,
    old_string: String,
    new_string: String,
    replace_all: Option<bool>,
}

async fn edit(
    session: &Session,
    Edit {
        path,
        old_string: old,
        new_string: new,
        replace_all,
    }: Edit,
) -> Data {
    if old.is_empty() || old == new {
        return Err(Error::invalid(
            "`old_string` is empty, or the same as `new_string`",
            "give the text to change",
        ));
    }
    let path = paths::beneath(path)?;
    let text = read_text(session, path.clone()).await?;
    let count = text.matches(&old).count();
    if count == 0 || (count > 1 && replace_all != Some(true)) {
        let message = format!("`old_string` is in the file {count} times");
        return Err(Error::invalid(
            message,
            "quote text that is there once, or set `replace_all`",
        ));
    }
    if (text.len() - count * old.len() + count * new.len()) as u64 > MAX_READ.0 {
        let message = format!("the edited file would be over {MAX_READ}");
        return Err(Error::new(Code::TooLarge, message, "edit it with code"));
    }
    let mut data = save(session, path, None, text.replace(&old, &new).into()).await?;
    data["replacements"] = count.into();
    Ok(data)
}

#[derive(Deserialize)]
struct Deletion {
    path: String,
}

async fn delete(session: &Session, Deletion { path }: Deletion) -> Data {
    let path = paths::beneath(path)?;
    let message = format!("{} was deleted", joined(WORKSPACE, &path));
    session
        .files
        .ask(
            FileOp::Delete {
                path,
                recursive: true,
            },
            Body::empty(),
        )
        .await?;
    Ok(json!({ "success": true, "message": message }))
}

#[derive(Deserialize)]
struct Listing {
    path: Option<String>,
    show_hidden: Option<bool>,
}

async fn list(session: &Session, Listing { path, show_hidden }: Listing) -> Data {
    let path = paths::beneath(path.unwrap_or(".".into()))?;
    let (folder, entries) = (joined(WORKSPACE, &path), session.files.list(path).await?);
    let describe = |entry: &FileStatus| {
        let is_file = entry.kind == FileKind::File;
        json!({
            "name": entry.name.to_string_lossy(), "path": joined(&folder, &entry.name),
            "is_file": is_file, "is_dir": entry.kind == FileKind::Directory,
            "size": is_file.then_some(entry.size), "modified_time": entry.modified_ms as f64 / 1000.0,
        })
    };
    let files: Vec<_> = paths::shown(&entries, show_hidden == Some(true))?
        .map(describe)
        .collect();
    Ok(json!({ "files": files, "current_path": folder }))
}
