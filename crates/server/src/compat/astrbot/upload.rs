//! A multipart upload, streamed into the sandbox. Its file may come before its path.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use axum::extract::Request;
use shutfast_api::Error;
use shutfast_runtime::FileOp;
use shutfast_runtime::call::Source;
use shutfast_store::new_id;

use crate::compat::multipart::UploadForm;
use crate::compat::session::CompatSession;
use crate::files::SandboxFiles;

const MAX_PARTS: usize = 16;

/// Stores the uploaded file. Returns its path, as `check_path` gave it, and its size.
pub(super) async fn receive<E: From<Error> + Send + 'static>(
    session: &CompatSession,
    request: Request,
    path_field: &'static str,
    check_path: fn(OsString) -> Result<OsString, E>,
) -> Result<(OsString, u64), E> {
    let mut form = UploadForm::of(request)?;
    let store = move |files: &SandboxFiles| {
        let temporary_name = OsString::from(new_id(".shutfast-upload")?);
        let stored = store_form(&mut form, files, &temporary_name, path_field, check_path);
        if stored.is_err() {
            // The temporary file may never have been made, and the first error is the one to report.
            let delete = FileOp::Delete {
                path: temporary_name,
                recursive: false,
            };
            drop(files.call_blocking(delete, Source::Nothing));
        }
        Ok(stored)
    };
    session.files.blocking(store).await?
}

/// The file gets its name only once the whole form has been read. This blocks.
fn store_form<E: From<Error>>(
    form: &mut UploadForm,
    files: &SandboxFiles,
    temporary_name: &OsString,
    path_field: &str,
    check_path: fn(OsString) -> Result<OsString, E>,
) -> Result<(OsString, u64), E> {
    let mut path = None;
    let mut size = None;
    let mut part_count = 0;
    while let Some(part) = form.next_part()? {
        part_count += 1;
        if part_count > MAX_PARTS {
            let message = format!("the form has over {MAX_PARTS} parts");
            return Err(invalid_form(message, path_field).into());
        }
        if part.name() == Some("file") {
            if size.is_some() {
                return Err(
                    invalid_form("the form has more than one `file`".into(), path_field).into(),
                );
            }
            size = Some(form.write(files, temporary_name.clone(), part)?.size);
        } else if part.name() == Some(path_field) {
            let given = form.read(part)?;
            path = Some(check_path(OsString::from_vec(given.into()))?);
        }
    }
    let (Some(path), Some(size)) = (path, size) else {
        return Err(invalid_form("the form lacks a part".into(), path_field).into());
    };
    let rename = FileOp::Move {
        from: temporary_name.clone(),
        to: path.clone(),
    };
    files
        .call_blocking(rename, Source::Nothing)
        .map_err(|error| {
            // The caller has never heard of the temporary name.
            let message = error
                .message
                .replace(&*temporary_name.to_string_lossy(), &path.to_string_lossy());
            Error { message, ..error }
        })?;
    Ok((path, size))
}

fn invalid_form(message: String, path_field: &str) -> Error {
    Error::invalid(message, format!("send the parts `file` and `{path_field}`"))
}
