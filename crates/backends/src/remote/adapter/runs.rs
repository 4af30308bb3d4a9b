//! A run on the other server, relayed as one process.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use shutfast_api::{Enforcement, Error, Outcome, RunResult, TimeoutCause, Usage};
use shutfast_protocol::{Ending, Exceeded, ExitStatus, GuestMessage, Stream, WINDOW};

use super::process::RelayedProcess;
use crate::remote::client::{RemoteEvent, RemoteEvents, RunInput, RunStart, exact_bytes};

/// Input that has ended by then goes with the request, which saves a call.
const WHOLE_INPUT_TIMEOUT: Duration = Duration::from_millis(5);
/// The exit code that a shell gives for a missing program.
const NOT_FOUND: i32 = 127;

pub(super) fn perform(process: &Arc<RelayedProcess>, request: &str) -> Result<Ending, Error> {
    let lease = &process.lease;
    let input = match process.whole_input(WHOLE_INPUT_TIMEOUT) {
        Some(bytes) => RunInput::Whole(bytes),
        None => RunInput::Streamed,
    };
    let request = serde_json::from_str(request).expect("the runtime wrote it as JSON");
    let start = lease
        .client
        .start_run(&lease.sandbox, request, &input, lease.run_timeout)?;
    let result = match start {
        RunStart::Streaming(events) => relay_events(process, events, &input)?,
        RunStart::AwaitingApproval { run } => relay_after_approval(process, &run)?,
    };
    for value in &result.results {
        let line = serde_json::json!(value).to_string() + "\n";
        process.send_output(Stream::Results, line.as_bytes());
    }
    if let Some(limit) = exceeded_limit(&result) {
        process.send(GuestMessage::Exceeded(limit));
    }
    Ok(Ending {
        status: exit_status(&result),
        cpu_ms: result.usage.cpu_ms,
        peak_memory_bytes: result.usage.peak_memory_bytes,
        disk_full: filled_its_disk(&result),
        state_lost: result.state_lost,
        warm: result.enforcement.warm,
    })
}

/// Relays output until the result comes. Output that is dropped after a kill does not end the wait.
fn relay_events(
    process: &Arc<RelayedProcess>,
    mut events: RemoteEvents,
    input: &RunInput,
) -> Result<RunResult, Error> {
    let abort = |error: io::Error| process.abort_instance(&error.to_string());
    loop {
        match events.next_event().map_err(abort)? {
            RemoteEvent::Started(run) => {
                check_report(process, &run.enforcement)?;
                forward_kill(process.clone(), run.id.clone()).map_err(abort)?;
                if matches!(input, RunInput::Streamed) {
                    forward_input(process.clone(), run.id).map_err(abort)?;
                }
            }
            RemoteEvent::Stdout(bytes) => {
                process.send_output(Stream::Stdout, &bytes);
            }
            RemoteEvent::Stderr(bytes) => {
                process.send_output(Stream::Stderr, &bytes);
            }
            RemoteEvent::Result(result) => return Ok(*result),
            RemoteEvent::Error(error) => return Err(error),
        }
    }
}

/// A run that waited for approval is not streamed, so its output comes with its result. Our own timeout keeps running.
fn relay_after_approval(process: &Arc<RelayedProcess>, run: &str) -> Result<RunResult, Error> {
    let client = &process.lease.client;
    forward_kill(process.clone(), run.to_owned()).map_err(|error| client.unreachable(error))?;
    let result = loop {
        if let Some(result) = client.wait_for_run(run)? {
            break result;
        }
    };
    check_report(process, &result.enforcement)?;
    for (stream, text, base64) in [
        (Stream::Stdout, &result.stdout, &result.stdout_base64),
        (Stream::Stderr, &result.stderr, &result.stderr_base64),
    ] {
        let bytes =
            exact_bytes(text, base64.as_deref()).map_err(|error| client.malformed(error))?;
        process.send_output(stream, &bytes);
    }
    Ok(result)
}

fn check_report(process: &RelayedProcess, report: &Enforcement) -> Result<(), Error> {
    if !process.lease.is_as_verified(report) {
        return Err(process.abort_instance("the remote sandbox's report has changed"));
    }
    Ok(())
}

/// Starts a thread that cancels the run if the host kills the process.
fn forward_kill(process: Arc<RelayedProcess>, run: String) -> io::Result<()> {
    std::thread::Builder::new().spawn(move || {
        if !process.wait_for_kill() {
            return;
        }
        if let Err(error) = process.lease.client.cancel_run(&run) {
            // The host discards an instance whose process does not end when it is killed.
            tracing::debug!(%error, "a remote run could not be cancelled");
        }
    })?;
    Ok(())
}

/// Starts a thread that sends the process's input to the run.
fn forward_input(process: Arc<RelayedProcess>, run: String) -> io::Result<()> {
    std::thread::Builder::new().spawn(move || {
        while let Some(bytes) = process.next_input(WINDOW) {
            let is_end = bytes.is_empty();
            if let Err(error) = process.lease.client.write_stdin(&run, bytes, is_end) {
                // Usually the run has ended. Otherwise the failure shows in its events, or as its timeout.
                tracing::debug!(%error, "a remote run did not take its input");
                return;
            }
            if is_end {
                return;
            }
        }
    })?;
    Ok(())
}

fn exceeded_limit(result: &RunResult) -> Option<Exceeded> {
    match result.outcome {
        Outcome::Timeout if result.timeout_cause == Some(TimeoutCause::CpuTime) => {
            Some(Exceeded::CpuTime)
        }
        Outcome::Timeout => Some(Exceeded::Time),
        Outcome::OutOfMemory => Some(Exceeded::Memory),
        Outcome::OutOfDisk => Some(Exceeded::Disk),
        _ => None,
    }
}

fn exit_status(result: &RunResult) -> ExitStatus {
    // A program that exits with 127 itself has used some memory, and the server has no note to add.
    let never_started = result.usage == Usage::default() && !result.notes.is_empty();
    match result.signal {
        Some(signal) => ExitStatus::Signaled(signal as u8),
        None if result.exit_code == NOT_FOUND && never_started => ExitStatus::NotFound,
        None => ExitStatus::Exited(result.exit_code as u8),
    }
}

/// Whether the run met ENOSPC and went on. A result has no field for that, so this is the one fact that is read from
/// a note. It decides only whether our own result has the same note.
fn filled_its_disk(result: &RunResult) -> bool {
    result.notes.iter().any(|note| note.contains("disk limit"))
}
