//! The routes for a sandbox's files, folders and archives.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use shutfast_api::Time;
use shutfast_runtime::{FileOp, FileStatus};
use shutfast_service::parse_mode;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use crate::app::App;
use crate::error::{ApiError, ApiResult, internal_error};
use crate::extract::{ApiRouter, PathId};
use crate::files::{SandboxFiles, kind_name};
use crate::json::Json;
use crate::query::Query;

pub(super) fn routes() -> ApiRouter {
    ApiRouter::new()
        .routes(routes!(read_file, write_file, delete_file))
        .routes(routes!(stat_file))
        .routes(routes!(list_folder))
        .routes(routes!(move_file))
        .routes(routes!(make_folder))
        .routes(routes!(pack_folder, unpack_archive))
}

/// This type only describes the parameter in the OpenAPI document.
#[derive(IntoParams)]
#[expect(dead_code)]
#[into_params(parameter_in = Query)]
struct PathParameter {
    /// Relative to the workspace, or absolute as the sandbox sees it. A folder's defaults to the workspace.
    path: Option<String>,
}

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code)]
struct RawBytes(Vec<u8>);

#[derive(Serialize, ToSchema)]
struct FileEntry {
    name: String,
    /// Present when the name is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    name_base64: Option<String>,
    /// `file`, `directory`, `symlink` or `other`.
    r#type: &'static str,
    size: u64,
    /// In octal.
    mode: String,
    modified_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    link_target: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Listing)]
struct FileEntryList {
    entries: Vec<FileEntry>,
}

impl From<FileStatus> for FileEntry {
    fn from(entry: FileStatus) -> Self {
        Self {
            name: entry.name.to_string_lossy().into_owned(),
            name_base64: entry
                .name
                .to_str()
                .is_none()
                .then(|| BASE64_STANDARD.encode(entry.name.as_encoded_bytes())),
            r#type: kind_name(entry.kind),
            size: entry.size,
            mode: format!("{:03o}", entry.mode),
            modified_at: Time(entry.modified_ms),
            link_target: entry
                .link_target
                .map(|target| target.to_string_lossy().into_owned()),
        }
    }
}

impl FromRequestParts<Arc<App>> for SandboxFiles {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> ApiResult<Self> {
        let PathId(sandbox) = PathId::from_request_parts(request, app).await?;
        Ok(Self {
            app: app.clone(),
            who: request.extensions.remove().ok_or_else(internal_error)?,
            sandbox,
        })
    }
}

async fn call_for_entry(
    files: SandboxFiles,
    operation: FileOp,
    input: Body,
) -> ApiResult<Json<FileEntry>> {
    let status = files.call_for_status(operation, input).await?;
    Ok(Json(status.into()))
}

/// Read a file
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", params(("id" = String, Path), PathParameter),
    responses((status = 200, description = "Its bytes", body = RawBytes, content_type = "application/octet-stream")))]
async fn read_file(files: SandboxFiles, query: Query) -> ApiResult {
    let path = query.path("path")?;
    files
        .download(FileOp::Read(path), "application/octet-stream")
        .await
}

/// Replace a file in one step
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", params(("id" = String, Path), PathParameter, ("mode" = Option<String>, Query, description = "In octal")),
    request_body(content = RawBytes, content_type = "application/octet-stream"),
    responses((status = 200, description = "Written", body = FileEntry)))]
async fn write_file(files: SandboxFiles, query: Query, body: Body) -> ApiResult<Json<FileEntry>> {
    let mode = query.value::<String>("mode")?;
    let mode = mode.as_deref().map(parse_mode).transpose()?;
    let path = query.path("path")?;
    call_for_entry(files, FileOp::Write { path, mode }, body).await
}

/// Delete a file or folder
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", params(("id" = String, Path), PathParameter, ("recursive" = Option<bool>, Query)),
    responses((status = 204, description = "Gone")))]
async fn delete_file(files: SandboxFiles, query: Query) -> ApiResult<StatusCode> {
    let path = query.path("path")?;
    let recursive = query.is_set("recursive")?;
    files
        .call(FileOp::Delete { path, recursive }, Body::empty())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a file, without following a last link
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", params(("id" = String, Path), PathParameter), responses((status = 200, description = "Found", body = FileEntry)))]
async fn stat_file(files: SandboxFiles, query: Query) -> ApiResult<Json<FileEntry>> {
    let path = query.path("path")?;
    call_for_entry(files, FileOp::Stat(path), Body::empty()).await
}

/// List a folder
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/list", params(("id" = String, Path), PathParameter), responses((status = 200, description = "By name", body = FileEntryList)))]
async fn list_folder(files: SandboxFiles, query: Query) -> ApiResult {
    let statuses = files.list(query.path_or_workspace()?).await?;
    // A large listing is slow to serialize, so that is done on a blocking thread.
    let response = files.app.blocking(move |_| {
        let entries = statuses.into_iter().map(FileEntry::from).collect();
        Ok(Json(FileEntryList { entries }).into_response())
    });
    Ok(response.await?)
}

/// Move a file or folder
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/move", params(("id" = String, Path), PathParameter, ("to" = String, Query)),
    responses((status = 200, description = "At its new place", body = FileEntry)))]
async fn move_file(files: SandboxFiles, query: Query) -> ApiResult<Json<FileEntry>> {
    let from = query.path("path")?;
    let to = query.path("to")?;
    call_for_entry(files, FileOp::Move { from, to }, Body::empty()).await
}

/// Make a folder and its parents
#[utoipa::path(put, path = "/v1/sandboxes/{id}/folders", params(("id" = String, Path), PathParameter), responses((status = 200, description = "It exists", body = FileEntry)))]
async fn make_folder(files: SandboxFiles, query: Query) -> ApiResult<Json<FileEntry>> {
    let path = query.path("path")?;
    call_for_entry(files, FileOp::MakeFolder(path), Body::empty()).await
}

/// Get a folder as a tar archive
#[utoipa::path(get, path = "/v1/sandboxes/{id}/archive", params(("id" = String, Path), PathParameter,
        ("exact" = Option<bool>, Query, description = "The workspace in shutfast's own format, for another shutfast server")),
    responses((status = 200, description = "Its contents", body = RawBytes, content_type = "application/x-tar")))]
async fn pack_folder(files: SandboxFiles, query: Query) -> ApiResult {
    let path = query.path_or_workspace()?;
    if query.is_set("exact")? {
        if path != "." {
            let message = "`exact` packs only the whole workspace";
            return Err(shutfast_api::Error::invalid(message, "give no `path`").into());
        }
        let operation = FileOp::PackWorkspace;
        return files.download(operation, "application/octet-stream").await;
    }
    files
        .download(FileOp::Pack(path), "application/x-tar")
        .await
}

/// Unpack a tar archive, gzipped or not, into a folder
#[utoipa::path(put, path = "/v1/sandboxes/{id}/archive", params(("id" = String, Path), PathParameter), request_body(content = RawBytes, content_type = "application/x-tar"),
    responses((status = 204, description = "Unpacked")))]
async fn unpack_archive(files: SandboxFiles, query: Query, body: Body) -> ApiResult<StatusCode> {
    let path = query.path_or_workspace()?;
    files.call(FileOp::Unpack(path), body).await?;
    Ok(StatusCode::NO_CONTENT)
}
