//! Shipyard Neo's file routes.

use std::ffi::OsString;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::json;
use shutfast_api::{Code, Error, Time};
use shutfast_runtime::{FileKind, FileOp, FileStatus};

use super::extract::{NeoSandbox, SANDBOX};
use super::reply::{NeoError, NeoResult, status_ok};
use crate::compat::astrbot::{paths, upload};
use crate::compat::protocol::CompatRouter;
use crate::json::Json;
use crate::query::Query;

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route(
            &format!("{SANDBOX}/filesystem/files"),
            get(read).put(write).delete(delete),
        )
        .route(&format!("{SANDBOX}/filesystem/directories"), get(list))
        .route(&format!("{SANDBOX}/filesystem/upload"), post(receive))
        .route(&format!("{SANDBOX}/filesystem/download"), get(download))
}

fn path_error(error: Error) -> NeoError {
    let error = Error {
        code: Code::InvalidRequest,
        ..error
    };
    NeoError::with_code(error, "invalid_path")
}

fn file_error(error: Error) -> NeoError {
    match error.code {
        Code::NotFound => NeoError::with_code(error, "file_not_found"),
        _ => error.into(),
    }
}

pub(super) fn checked_path(path: impl Into<OsString>) -> NeoResult<OsString> {
    paths::resolve_relative(path).map_err(path_error)
}

fn path_in(query: &Query) -> NeoResult<OsString> {
    checked_path(query.path("path").map_err(path_error)?)
}

async fn read(NeoSandbox(session): NeoSandbox, query: Query) -> NeoResult {
    let content = paths::read_text(&session, path_in(&query)?)
        .await
        .map_err(file_error)?;
    Ok(Json(json!({ "content": content })))
}

#[derive(Deserialize)]
struct NeoFileContent {
    path: String,
    content: String,
}

async fn write(NeoSandbox(session): NeoSandbox, Json(file): Json<NeoFileContent>) -> NeoResult {
    session
        .write(checked_path(file.path)?, None, file.content.into())
        .await?;
    status_ok()
}

async fn delete(NeoSandbox(session): NeoSandbox, query: Query) -> NeoResult {
    let delete = FileOp::Delete {
        path: path_in(&query)?,
        recursive: true,
    };
    session
        .files
        .call(delete, Body::empty())
        .await
        .map_err(file_error)?;
    status_ok()
}

async fn list(NeoSandbox(session): NeoSandbox, query: Query) -> NeoResult {
    let folder = checked_path(query.path_or_workspace().map_err(path_error)?)?;
    let entries = session
        .files
        .list(folder.clone())
        .await
        .map_err(file_error)?;
    let describe = |entry: &FileStatus| {
        let is_dir = entry.kind == FileKind::Directory;
        json!({
            "name": entry.name.to_string_lossy(), "path": paths::join(&folder, &entry.name), "is_dir": is_dir,
            "size": (!is_dir).then_some(entry.size), "modified_at": Time(entry.modified_ms),
        })
    };
    let listed: Vec<_> = paths::listed_entries(&entries, false)?
        .map(describe)
        .collect();
    Ok(Json(json!({ "entries": listed })))
}

async fn receive(NeoSandbox(session): NeoSandbox, request: Request) -> NeoResult {
    let (path, size) = upload::receive(&session, request, "path", checked_path).await?;
    Ok(Json(
        json!({ "status": "ok", "path": path.to_string_lossy(), "size": size }),
    ))
}

async fn download(NeoSandbox(session): NeoSandbox, query: Query) -> NeoResult<Response> {
    let sent = session
        .files
        .download(FileOp::Read(path_in(&query)?), "application/octet-stream")
        .await;
    sent.map_err(|failed| file_error(failed.error))
}
