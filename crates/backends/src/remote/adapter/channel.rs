//! The loop that reads the host's messages. Each process gets a thread that makes its calls.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shutfast_api::Error;
use shutfast_protocol::{
    Decoder, GuestMessage, HostMessage, MAX_HOST_MESSAGE_BYTES, ProcessId, Start, Task,
};

use super::process::{ChannelWriter, RelayedProcess, shut_down};
use super::{files, runs};
use crate::remote::lease::RemoteLease;

const RENEW_INTERVAL: Duration = Duration::from_secs(30);

/// Serves the channel until the host closes it or the sandbox is lost, and then kills every process.
pub fn serve(lease: &Arc<RemoteLease>, channel: UnixStream) {
    let mut processes = HashMap::new();
    if let Err(error) = read_messages(lease, &channel, &mut processes) {
        lease.record_fault(&error.to_string());
    }
    shut_down(&channel);
    for process in processes.values() {
        process.handle(HostMessage::Kill);
    }
}

fn read_messages(
    lease: &Arc<RemoteLease>,
    channel: &UnixStream,
    processes: &mut HashMap<ProcessId, Arc<RelayedProcess>>,
) -> io::Result<()> {
    let mut decoder = Decoder::new(MAX_HOST_MESSAGE_BYTES);
    let writer = ChannelWriter::new(channel.try_clone()?);
    channel.set_read_timeout(Some(RENEW_INTERVAL))?;
    let mut renewed_at = Instant::now();
    loop {
        match decoder.fill(channel.as_fd()) {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            // The read timed out, so that the lease is renewed on a quiet channel too.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        if renewed_at.elapsed() >= RENEW_INTERVAL {
            lease.renew().map_err(as_fault)?;
            renewed_at = Instant::now();
        }
        while let Some((id, message)) = decoder.next_frame::<(ProcessId, HostMessage)>()? {
            match message {
                HostMessage::Start(start) => {
                    processes.retain(|_, process| !process.has_ended());
                    let process = Arc::new(RelayedProcess::new(lease.clone(), id, writer.clone()));
                    processes.insert(id, process.clone());
                    std::thread::Builder::new().spawn(move || perform(&process, *start))?;
                }
                HostMessage::Ping => {
                    check_report(lease)?;
                    writer.send(id, GuestMessage::Pong);
                }
                message => {
                    // A message can cross with the end of its process.
                    if let Some(process) = processes.get(&id) {
                        process.handle(message);
                    }
                }
            }
        }
    }
}

fn check_report(lease: &RemoteLease) -> io::Result<()> {
    let report = lease
        .client
        .sandbox_report(&lease.sandbox)
        .map_err(as_fault)?;
    if report.as_ref() != Some(&lease.verified_report) {
        return Err(io::Error::other(
            "the remote sandbox has stopped, or its report has changed",
        ));
    }
    Ok(())
}

fn as_fault(error: Error) -> io::Error {
    io::Error::other(error.reason().to_owned())
}

fn perform(process: &Arc<RelayedProcess>, start: Start) {
    let ending = match start.task {
        Task::Request(request) => runs::perform(process, &request),
        Task::FileOp { call, .. } => files::perform(process, call),
        _ => Err(Error::unavailable(
            "the `remote` back end cannot do that",
            "use another",
        )),
    };
    process.end(ending);
}
