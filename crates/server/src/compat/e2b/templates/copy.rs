//! A COPY step. The sandbox unpacks the upload in its `/tmp`, and its own `cp` puts the files in place.

use std::path::{Component, Path, PathBuf};

use axum::body::Body;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_runtime::call::Source;
use shutfast_runtime::{FileKind, FileOp};
use shutfast_service::RunRequest;
use shutfast_store::new_id;

use super::build_sandbox::BuildSandbox;
use super::steps::CopyStep;
use crate::body::read_file_chunk;
use crate::compat::e2b::envd::ClientPath;

pub(super) async fn copy(sandbox: &BuildSandbox<'_>, step: &CopyStep) -> Result<(), Error> {
    let files = &sandbox.session.files;
    let staging = Path::new("/tmp").join(new_id("upload")?);
    unpack(sandbox, &step.upload, &staging).await?;

    let (source, kind) = find_source(sandbox, &staging, &step.source).await?;
    let target = sandbox.resolve(&step.target);
    let mut sources = Vec::new();
    if kind == FileKind::Directory {
        // The folder's contents are copied, so that the target keeps its own mode.
        for entry in files.list(source.clone().into()).await? {
            sources.push((source.join(entry.name), entry.kind));
        }
    } else {
        sources.push((source, kind));
    }
    let is_into_folder = kind == FileKind::Directory || step.target.ends_with('/');
    let folder = match target.0.parent() {
        Some(parent) if !is_into_folder => ClientPath(parent.into()),
        _ => target.clone(),
    };
    sandbox.make_folder(&folder).await?;

    // chmod would follow a link that it is given, to a file that was never copied.
    let not_links = sources
        .iter()
        .filter(|(_, kind)| *kind != FileKind::Symlink);
    let not_links: Vec<_> = not_links.map(|(path, _)| path.clone()).collect();
    if let Some(mode) = step.mode.as_ref().filter(|_| !not_links.is_empty()) {
        sandbox
            .run(command(&["chmod", "-R", mode], &not_links))
            .await?;
    }
    if !sources.is_empty() {
        let mut paths: Vec<_> = sources.into_iter().map(|(path, _)| path).collect();
        paths.push(target.inside().into());
        sandbox.run(command(&["cp", "-RPpf", "--"], &paths)).await?;
    }
    let tidy = FileOp::Delete {
        path: staging.into(),
        recursive: true,
    };
    files.call(tidy, Body::empty()).await.map(drop)
}

fn command(start: &[&str], paths: &[PathBuf]) -> RunRequest {
    let start = start.iter().map(|word| word.to_string());
    let paths = paths.iter().map(|path| path.to_string_lossy().into_owned());
    RunRequest {
        command: Some(start.chain(paths).collect()),
        ..RunRequest::default()
    }
}

async fn unpack(sandbox: &BuildSandbox<'_>, upload: &str, folder: &Path) -> Result<(), Error> {
    let upload = upload.to_owned();
    let operation = FileOp::Unpack(folder.into());
    let unpacked = sandbox.session.files.blocking(move |files| {
        let service = &files.app.service;
        let Some(archive) = service.uploads().open(&files.who, &upload)? else {
            let message = "the step's files were not uploaded, or have expired";
            return Err(Error::new(Code::NotFound, message, "build it again"));
        };
        let mut next_chunk = || {
            let chunk = read_file_chunk(&archive).map_err(|error| {
                let message = format!("the upload cannot be read: {error}");
                Error::new(Code::Internal, message, "build it again")
            })?;
            Ok(chunk.map(Vec::from))
        };
        let source = Source::Chunks(&mut next_chunk);
        let sandboxes = service.sandboxes();
        sandboxes.call(&files.who, &files.sandbox, operation, source, &mut |_| {
            Ok(())
        })
    });
    unpacked.await
}

/// The upload has only the files that matched. So a pattern stands for the folder before its first wildcard.
async fn find_source(
    sandbox: &BuildSandbox<'_>,
    staging: &Path,
    source: &str,
) -> Result<(PathBuf, FileKind), Error> {
    let mut whole = PathBuf::new();
    for part in Path::new(source).components() {
        match part {
            Component::Normal(name) => whole.push(name),
            Component::ParentDir => drop(whole.pop()),
            _ => {}
        }
    }
    let is_plain = |part: &Component| {
        !part
            .as_os_str()
            .to_string_lossy()
            .contains(['*', '?', '[', '{'])
    };
    let before_wildcard = whole.components().take_while(is_plain).collect();
    for candidate in [whole, before_wildcard] {
        let path = staging.join(candidate);
        if let Some(status) = sandbox.stat(path.clone().into()).await? {
            return Ok((path, status.kind));
        }
    }
    let message = format!("the upload has no {}", quoted(source));
    Err(Error::invalid(message, "check the step's source"))
}
