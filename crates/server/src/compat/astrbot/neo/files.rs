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

use super::{Fault, FinerCode, Reply, SANDBOX, Sandbox, done};
use crate::body::Json;
use crate::compat::Routes;
use crate::compat::astrbot::{paths, upload};
use crate::query::Query;

pub(super) fn routes() -> Routes {
    Routes::new()
        .route(
            &format!("{SANDBOX}/filesystem/files"),
            get(read).put(write).delete(delete),
        )
        .route(&format!("{SANDBOX}/filesystem/directories"), get(list))
        .route(&format!("{SANDBOX}/filesystem/upload"), post(receive))
        .route(&format!("{SANDBOX}/filesystem/download"), get(download))
}

fn bad_path(refusal: Error) -> Fault {
    Fault(
        Error {
            code: Code::InvalidRequest,
            ..refusal
        },
        Some(FinerCode("invalid_path")),
    )
}

fn of_file(refusal: Error) -> Fault {
    let finer = (refusal.code == Code::NotFound).then_some(FinerCode("file_not_found"));
    Fault(refusal, finer)
}

pub(super) fn checked(path: impl Into<OsString>) -> Reply<OsString> {
    paths::relative(path).map_err(bad_path)
}

fn path_in(query: &Query) -> Reply<OsString> {
    checked(query.path("path").map_err(bad_path)?)
}

async fn read(Sandbox(session): Sandbox, query: Query) -> Reply {
    let content = paths::read_text(&session, path_in(&query)?)
        .await
        .map_err(of_file)?;
    Ok(Json(json!({ "content": content })))
}

#[derive(Deserialize)]
struct Text {
    path: String,
    content: String,
}

async fn write(Sandbox(session): Sandbox, Json(Text { path, content }): Json<Text>) -> Reply {
    session.write(checked(path)?, None, content.into()).await?;
    done()
}

async fn delete(Sandbox(session): Sandbox, query: Query) -> Reply {
    let call = FileOp::Delete {
        path: path_in(&query)?,
        recursive: true,
    };
    session
        .files
        .ask(call, Body::empty())
        .await
        .map_err(of_file)?;
    done()
}

async fn list(Sandbox(session): Sandbox, query: Query) -> Reply {
    let folder = checked(query.path_or_workspace().map_err(bad_path)?)?;
    let entries = session.files.list(folder.clone()).await.map_err(of_file)?;
    let describe = |entry: &FileStatus| {
        let is_dir = entry.kind == FileKind::Directory;
        json!({
            "name": entry.name.to_string_lossy(), "path": paths::joined(&folder, &entry.name), "is_dir": is_dir,
            "size": (!is_dir).then_some(entry.size), "modified_at": Time(entry.modified_ms),
        })
    };
    Ok(Json(
        json!({ "entries": paths::shown(&entries, false)?.map(describe).collect::<Vec<_>>() }),
    ))
}

async fn receive(Sandbox(session): Sandbox, request: Request) -> Reply {
    let (path, size) = upload::receive(&session, request, "path", checked).await?;
    Ok(Json(
        json!({ "status": "ok", "path": path.to_string_lossy(), "size": size }),
    ))
}

async fn download(Sandbox(session): Sandbox, query: Query) -> Reply<Response> {
    let sent = session
        .files
        .download(FileOp::Read(path_in(&query)?), "application/octet-stream")
        .await;
    sent.map_err(|failed| of_file(failed.error))
}
