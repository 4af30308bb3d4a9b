//! envd's route that downloads and uploads files.

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use serde_json::Value;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_runtime::call::Source;
use shutfast_runtime::{FileAttribute, FileOp, FileStatus};

use super::caller::{ClientPath, EnvdCaller};
use super::entries::{METADATA_PREFIX, short_entry};
use super::gzip;
use crate::compat::e2b::credentials::header_text;
use crate::compat::e2b::errors::{E2bError, E2bResult, unsupported};
use crate::compat::multipart::UploadForm;
use crate::compat::protocol::CompatRouter;
use crate::error::internal_error;
use crate::json::Json;
use crate::query::Query;

const RAW_BYTES: &str = "application/octet-stream";
const MAX_PARTS: usize = 10_000;
/// These are envd's, and keep metadata within what ext4 holds for a file.
const MAX_METADATA_BYTES: usize = 4096;
const MAX_METADATA_KEY_BYTES: usize = 246;

pub(super) fn routes() -> CompatRouter {
    CompatRouter::new()
        .route("/e2b/files", get(download).post(upload))
        .route("/e2b/files/compose", post(compose))
}

async fn download(caller: EnvdCaller, query: Query) -> E2bResult {
    let given: String = query.value("path")?.unwrap_or_default();
    let operation = FileOp::Read(caller.resolve(&given)?.inside());
    Ok(caller
        .files()
        .clone()
        .download(operation, RAW_BYTES)
        .await?)
}

async fn upload(caller: EnvdCaller, query: Query, request: Request) -> E2bResult<Json<Vec<Value>>> {
    let named = query
        .value::<String>("path")?
        .filter(|path| !path.is_empty());
    let named = named.map(|path| caller.resolve(&path)).transpose()?;
    let metadata = metadata_of(request.headers())?;
    let media_type = header_text(request.headers(), "content-type").unwrap_or_default();
    let is_form = media_type.to_ascii_lowercase().starts_with("multipart/");
    let request = gzip::decoded(request)?;
    let files = caller.files().clone();
    let upload = EnvdUpload { caller, metadata };
    let stored = if is_form {
        let form = UploadForm::of(request)?;
        files
            .blocking(move |_| upload.store_form(form, named))
            .await
    } else {
        let path =
            named.ok_or_else(|| Error::invalid("the upload has no `path`", "add ?path=..."))?;
        let operation = FileOp::Write {
            path: path.inside(),
            mode: None,
        };
        match files.call_for_status(operation, request.into_body()).await {
            Ok(status) => {
                files
                    .blocking(move |_| Ok(vec![upload.finish(&path, status)?]))
                    .await
            }
            Err(error) => Err(error),
        }
    };
    stored.map(Json).map_err(|error| match error.code {
        Code::TooLarge => E2bError::with_status(error, StatusCode::INSUFFICIENT_STORAGE),
        _ => error.into(),
    })
}

/// Its methods block.
struct EnvdUpload {
    caller: EnvdCaller,
    metadata: Vec<FileAttribute>,
}

impl EnvdUpload {
    /// Each part goes to its own file name, unless the URL names a path. A signature covers only that path.
    fn store_form(
        &self,
        mut form: UploadForm,
        named: Option<ClientPath>,
    ) -> Result<Vec<Value>, Error> {
        let mut entries = Vec::new();
        for _ in 0..=MAX_PARTS {
            let part = match form.next_part()? {
                Some(part) if part.name() == Some("file") => part,
                Some(_) => continue,
                None if entries.is_empty() => {
                    return Err(Error::invalid("the form has no part `file`", "add one"));
                }
                None => return Ok(entries),
            };
            let path = match (&named, part.file_name()) {
                (Some(path), _) if entries.is_empty() => path.clone(),
                (None, Some(name)) if !name.is_empty() => self.caller.resolve(name)?,
                _ => {
                    return Err(Error::invalid(
                        "a file in the form has no path of its own",
                        "give each a file name, and leave `path` out",
                    ));
                }
            };
            let status = form.write(self.caller.files(), path.inside(), part)?;
            entries.push(self.finish(&path, status)?);
        }
        Err(Error::invalid(
            format!("the form has over {MAX_PARTS} parts"),
            "send the rest in another",
        ))
    }

    /// The file is a new one, and so has no earlier metadata.
    fn finish(&self, path: &ClientPath, mut status: FileStatus) -> Result<Value, Error> {
        if !self.metadata.is_empty() {
            let operation = FileOp::SetAttributes {
                path: path.inside(),
                attributes: self.metadata.clone(),
            };
            let mut set = self
                .caller
                .files()
                .call_blocking(operation, Source::Nothing)
                .map_err(|error| Error {
                    message: format!(
                        "the file was written, but not its metadata: {}",
                        error.message
                    ),
                    ..error
                })?;
            status = set.pop().ok_or_else(internal_error)?;
        }
        Ok(short_entry(path, &status))
    }
}

fn metadata_of(headers: &HeaderMap) -> Result<Vec<FileAttribute>, Error> {
    let remedy = format!(
        "give keys of up to {MAX_METADATA_KEY_BYTES} bytes, and printable ASCII of up to {MAX_METADATA_BYTES} bytes in all"
    );
    let mut attributes = Vec::new();
    let mut bytes = 0;
    for header in headers.keys() {
        let Some(key) = header.as_str().strip_prefix("x-metadata-") else {
            continue;
        };
        let name = format!("{METADATA_PREFIX}{key}");
        let value = headers[header].as_bytes().to_vec();
        bytes += name.len() + value.len();
        let is_printable = value.iter().all(|byte| (b' '..=b'~').contains(byte));
        if !(1..=MAX_METADATA_KEY_BYTES).contains(&key.len())
            || !is_printable
            || bytes > MAX_METADATA_BYTES
        {
            return Err(Error::invalid(
                format!("the metadata {} cannot be stored", quoted(key)),
                remedy,
            ));
        }
        attributes.push(FileAttribute { name, value });
    }
    Ok(attributes)
}

async fn compose(_: EnvdCaller) -> E2bError {
    unsupported("composing files", "join them with `cat`").into()
}
