//! envd's Filesystem service, but for its watches.

use std::path::Path;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::post;
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::text::quoted;
use shutfast_api::{Cause, Code, Error};
use shutfast_runtime::call::Source;
use shutfast_runtime::{FileKind, FileOp, FileStatus};

use super::caller::{ClientPath, EnvdCaller};
use super::entries::{entry, kind_behind_link};
use crate::compat::e2b::errors::E2bResult;
use crate::compat::protocol::CompatRouter;
use crate::json::{Json, json_text};

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/e2b/filesystem.Filesystem/Stat", post(stat))
        .route("/e2b/filesystem.Filesystem/MakeDir", post(make_folder))
        .route("/e2b/filesystem.Filesystem/Move", post(move_file))
        .route("/e2b/filesystem.Filesystem/ListDir", post(list_folder))
        .route("/e2b/filesystem.Filesystem/Remove", post(remove))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EnvdPathRequest {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
struct EnvdMoveRequest {
    source: String,
    destination: String,
}

async fn stat(caller: EnvdCaller, Json(request): Json<EnvdPathRequest>) -> E2bResult<Json<Value>> {
    let path = caller.resolve(&request.path)?;
    let status = status_of(&caller, &path).await?;
    Ok(Json(json!({ "entry": entry(&path, &status) })))
}

/// Nothing is found beneath a file, as beneath a folder that is missing.
async fn status_of(caller: &EnvdCaller, path: &ClientPath) -> Result<FileStatus, Error> {
    let found = caller
        .files()
        .call_for_status(FileOp::Stat(path.inside()), Body::empty());
    let errno = Errno::NOTDIR.raw_os_error();
    found.await.map_err(|mut error| {
        if error.cause == (Cause::FileOperation { errno }) {
            error.code = Code::NotFound;
        }
        error
    })
}

async fn make_folder(caller: EnvdCaller, Json(request): Json<EnvdPathRequest>) -> E2bResult {
    let path = caller.resolve(&request.path)?;
    let name = quoted(&request.path);
    match status_of(&caller, &path).await {
        // Clients take this code for an answer, and not for a failure.
        Ok(found) if kind_behind_link(&found) == FileKind::Directory => {
            let body =
                json!({ "code": "already_exists", "message": format!("the folder {name} exists") });
            return Ok((StatusCode::CONFLICT, Json(body)).into_response());
        }
        Ok(_) => {
            return Err(Error::invalid(
                format!("{name} exists, and is not a folder"),
                "choose another path",
            )
            .into());
        }
        Err(error) if error.code == Code::NotFound => {}
        Err(error) => return Err(error.into()),
    }
    let operation = FileOp::MakeFolder(path.inside());
    let status = caller
        .files()
        .call_for_status(operation, Body::empty())
        .await?;
    Ok(Json(json!({ "entry": entry(&path, &status) })).into_response())
}

async fn move_file(
    caller: EnvdCaller,
    Json(request): Json<EnvdMoveRequest>,
) -> E2bResult<Json<Value>> {
    let destination = caller.resolve(&request.destination)?;
    let operation = FileOp::Move {
        from: caller.resolve(&request.source)?.inside(),
        to: destination.inside(),
    };
    let status = caller
        .files()
        .call_for_status(operation, Body::empty())
        .await?;
    Ok(Json(json!({ "entry": entry(&destination, &status) })))
}

async fn list_folder(caller: EnvdCaller, Json(request): Json<EnvdPathRequest>) -> E2bResult {
    let folder = caller.resolve(&request.path)?;
    let operation = match request.depth {
        0 | 1 => FileOp::List(folder.inside()),
        depth => FileOp::Walk {
            path: folder.inside(),
            depth,
        },
    };
    let response = caller.files().blocking(move |files| {
        let mut statuses = files.call_blocking(operation, Source::Nothing)?;
        // Each folder is followed by what it holds.
        statuses.sort_by(|a, b| Path::new(&a.name).cmp(b.name.as_ref()));
        // As text, a large listing takes a fraction of the memory.
        let describe = |status: &FileStatus| entry(&folder.join(&status.name), status).to_string();
        let entries: Vec<_> = statuses.iter().map(describe).collect();
        Ok(json_text(format!(
            r#"{{"entries":[{}]}}"#,
            entries.join(",")
        )))
    });
    Ok(response.await?)
}

async fn remove(
    caller: EnvdCaller,
    Json(request): Json<EnvdPathRequest>,
) -> E2bResult<Json<Value>> {
    // An empty path would mean the whole working folder.
    if request.path.is_empty() {
        return Err(
            Error::invalid("the path to remove is empty", "name a file or a folder").into(),
        );
    }
    let path = caller.resolve(&request.path)?.inside();
    let operation = FileOp::Delete {
        path,
        recursive: true,
    };
    match caller.files().call(operation, Body::empty()).await {
        Err(error) if error.code != Code::NotFound => Err(error.into()),
        _ => Ok(Json(json!({}))),
    }
}
