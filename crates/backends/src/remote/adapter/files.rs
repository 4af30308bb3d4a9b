//! File and process operations, as calls to the other server.

use std::ffi::OsString;
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStringExt;
use std::time::UNIX_EPOCH;

use shutfast_api::Error;
use shutfast_protocol::{
    Ending, ExitStatus, FileKind, FileOp, FileStatus, ListedProcess, Stream, encode,
};

use super::process::RelayedProcess;
use crate::remote::client::{RemoteFile, exact_bytes};

const SUCCESS: Ending = Ending {
    status: ExitStatus::Exited(0),
    cpu_ms: 0,
    peak_memory_bytes: 0,
    disk_full: false,
    state_lost: false,
    warm: false,
};

pub(super) fn perform(process: &RelayedProcess, operation: FileOp) -> Result<Ending, Error> {
    let client = &process.lease.client;
    let sandbox = &process.lease.sandbox;
    let mut input = process;
    match operation {
        FileOp::Read(path) => send_content(process, client.read_file(sandbox, &path)?),
        FileOp::Write { path, mode } => {
            let file = client.write_file(sandbox, &path, mode, &mut input)?;
            send_statuses(process, &[file])
        }
        FileOp::Stat(path) => send_statuses(process, &[client.stat_file(sandbox, &path)?]),
        FileOp::List(path) => send_statuses(process, &client.list_folder(sandbox, &path)?),
        FileOp::MakeFolder(path) => send_statuses(process, &[client.make_folder(sandbox, &path)?]),
        FileOp::Move { from, to } => {
            send_statuses(process, &[client.move_file(sandbox, &from, &to)?])
        }
        FileOp::Delete { path, recursive } => client.delete_file(sandbox, &path, recursive),
        FileOp::Pack(path) => send_content(process, client.pack_folder(sandbox, &path)?),
        FileOp::PackWorkspace => send_content(process, client.pack_workspace(sandbox)?),
        FileOp::Unpack(path) => client.unpack_archive(sandbox, &path, &mut input),
        FileOp::Walk { .. } => Err(unsupported("list more than one folder at a time")),
        FileOp::SetAttributes { .. } => Err(unsupported("set a file's metadata")),
        FileOp::Processes => send_process_list(process),
        FileOp::Kill { pid } => client.kill_process(sandbox, pid),
        FileOp::EndInterpreter(name) => client.end_interpreter(sandbox, &name),
    }?;
    Ok(SUCCESS)
}

fn unsupported(action: &str) -> Error {
    Error::invalid(
        format!("the `remote` back end cannot {action}"),
        "use a command for it",
    )
}

fn send_content(process: &RelayedProcess, mut content: impl BufRead) -> Result<(), Error> {
    let client = &process.lease.client;
    loop {
        let chunk = content
            .fill_buf()
            .map_err(|error| client.unreachable(error))?;
        let count = chunk.len();
        if count == 0 {
            return Ok(());
        }
        send_bytes(process, chunk)?;
        content.consume(count);
    }
}

fn send_statuses(process: &RelayedProcess, files: &[RemoteFile]) -> Result<(), Error> {
    let mut frames = Vec::new();
    for file in files {
        let status = file_status(file).map_err(|error| process.lease.client.malformed(error))?;
        encode(&status, &mut frames);
    }
    send_bytes(process, &frames)
}

fn send_process_list(process: &RelayedProcess) -> Result<(), Error> {
    let lease = &process.lease;
    let mut frames = Vec::new();
    for remote in lease.client.list_processes(&lease.sandbox)? {
        let listed = ListedProcess {
            pid: remote.pid,
            command: remote.command,
        };
        encode(&listed, &mut frames);
    }
    send_bytes(process, &frames)
}

fn send_bytes(process: &RelayedProcess, bytes: &[u8]) -> Result<(), Error> {
    if !process.send_output(Stream::Stdout, bytes) {
        return Err(process.lease.client.unreachable("the call was abandoned"));
    }
    Ok(())
}

fn file_status(file: &RemoteFile) -> io::Result<FileStatus> {
    let name = exact_bytes(&file.name, file.name_base64.as_deref()).map_err(io::Error::other)?;
    let modified_at = humantime::parse_rfc3339(&file.modified_at).map_err(io::Error::other)?;
    let since_epoch = modified_at
        .duration_since(UNIX_EPOCH)
        .map_err(io::Error::other)?;
    Ok(FileStatus {
        name: OsString::from_vec(name),
        kind: match file.kind.as_str() {
            "file" => FileKind::File,
            "directory" => FileKind::Directory,
            "symlink" => FileKind::Symlink,
            _ => FileKind::Other,
        },
        size: file.size,
        mode: u32::from_str_radix(&file.mode, 8).map_err(io::Error::other)?,
        modified_ms: since_epoch.as_millis() as i64,
        link_target: file.link_target.as_ref().map(OsString::from),
        details: None,
    })
}
