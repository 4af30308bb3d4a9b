//! File and process calls on the other server.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::time::UNIX_EPOCH;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use shutfast_api::Error;
use shutfast_protocol::{CHUNK, FileKind, FileOp, FileStatus, ListedProcess, Stream, encode};
use ureq::SendBody;

use super::http::encoded;
use super::job::Job;

pub(super) fn perform(mut job: &Job, call: FileOp) -> Result<(), Error> {
    let (lease, at) = (job.lease.clone(), |route: &str, path: &OsString| {
        format!("/{route}?path={}", encoded(path.as_encoded_bytes()))
    });
    let (method, route) = match &call {
        FileOp::Read(path) => ("GET", at("files", path)),
        FileOp::Write { path, mode } => (
            "PUT",
            at("files", path)
                + &mode
                    .map(|mode| format!("&mode={mode:o}"))
                    .unwrap_or_default(),
        ),
        FileOp::Stat(path) => ("GET", at("files/stat", path)),
        FileOp::List(path) => ("GET", at("files/list", path)),
        FileOp::MakeFolder(path) => ("PUT", at("folders", path)),
        FileOp::Move { from, to } => (
            "POST",
            format!(
                "{}&to={}",
                at("files/move", from),
                encoded(to.as_encoded_bytes())
            ),
        ),
        FileOp::Delete { path, recursive } => (
            "DELETE",
            format!("{}&recursive={recursive}", at("files", path)),
        ),
        FileOp::Pack(path) => ("GET", at("archive", path)),
        FileOp::Unpack(path) => ("PUT", at("archive", path)),
        FileOp::Processes => ("GET", "/processes".into()),
        FileOp::Kill { pid } => ("DELETE", format!("/processes/{pid}")),
    };
    let (server, route) = (&lease.server, format!("{}{route}", lease.route));
    let response = match (&call, method) {
        (FileOp::Write { .. } | FileOp::Unpack(_), _) => {
            server.call(method, &route, SendBody::from_reader(&mut job), None)
        }
        (_, "PUT" | "POST") => server.call(method, &route, "", None),
        _ => server.call(method, &route, (), None),
    }?;
    if matches!(call, FileOp::Read(_) | FileOp::Pack(_)) {
        let (mut body, mut chunk) = (response.into_body().into_reader(), vec![0; CHUNK]);
        while let count @ 1.. = body
            .read(&mut chunk)
            .map_err(|error| server.unreachable(error))?
        {
            if !job.output(Stream::Stdout, &chunk[..count]) {
                return Err(server.unreachable("the call was abandoned"));
            }
        }
        return Ok(());
    }
    let (answer, mut frames) = (server.read(response)?, Vec::new());
    let each = |key: &str| answer[key].as_array().into_iter().flatten();
    each("processes").for_each(|found| encode(&process(found), &mut frames));
    each("entries")
        .chain(answer.get("name").map(|_| &answer))
        .for_each(|found| encode(&entry(found), &mut frames));
    job.output(Stream::Stdout, &frames)
        .then_some(())
        .ok_or_else(|| server.unreachable("the call was abandoned"))
}

fn process(found: &Value) -> ListedProcess {
    let command = found["command"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str);
    ListedProcess {
        pid: found["pid"].as_i64().unwrap_or(0) as i32,
        command: command.map(Into::into).collect(),
    }
}

fn entry(found: &Value) -> FileStatus {
    let text = |key: &str| found[key].as_str().unwrap_or_default();
    let raw_name = found["name_base64"]
        .as_str()
        .into_iter()
        .flat_map(|name| BASE64_STANDARD.decode(name))
        .next();
    let modified = humantime::parse_rfc3339(text("modified_at")).unwrap_or(UNIX_EPOCH);
    FileStatus {
        name: raw_name.map_or(text("name").into(), OsString::from_vec),
        kind: match text("type") {
            "file" => FileKind::File,
            "directory" => FileKind::Directory,
            "symlink" => FileKind::Symlink,
            _ => FileKind::Other,
        },
        size: found["size"].as_u64().unwrap_or(0),
        mode: u32::from_str_radix(text("mode"), 8).unwrap_or(0),
        modified_ms: modified
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_millis() as i64,
        link_target: found["link_target"].as_str().map(Into::into),
    }
}
