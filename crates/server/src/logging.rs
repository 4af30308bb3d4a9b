//! Logs on standard error, written by a thread of their own so that a stalled reader stalls no request.

use std::io;
use std::io::{IsTerminal, Write};
use std::sync::mpsc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Lines past this are dropped. What must not be lost goes to the audit log.
const MAX_WAITING_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

enum LogMessage {
    Line(Vec<u8>),
    /// The writing thread drops this sender once it has written all earlier lines.
    Flush(SyncSender<()>),
}

struct LogWriter(SyncSender<LogMessage>);

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // When the queue is full, losing the line is better than stalling a request.
        drop(self.0.try_send(LogMessage::Line(line.into())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// When dropped, waits a moment for the last lines to be written.
pub(crate) struct FlushOnDrop(SyncSender<LogMessage>);

impl Drop for FlushOnDrop {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::sync_channel(0);
        // If the queue is full or the wait times out, the reader has stalled and must not hold up the exit.
        if self.0.try_send(LogMessage::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}

pub(crate) fn start() -> FlushOnDrop {
    let (sender, messages) = mpsc::sync_channel(MAX_WAITING_LINES);
    std::thread::spawn(move || {
        for message in messages {
            match message {
                // There is nowhere left to report that standard error failed.
                LogMessage::Line(line) => drop(io::stderr().write_all(&line)),
                LogMessage::Flush(done) => drop(done),
            }
        }
    });
    let lines = sender.clone();
    let format = tracing_subscriber::fmt()
        .with_target(false)
        .with_writer(move || LogWriter(lines.clone()));
    // Below ERROR, rmcp writes several lines for each request, and quotes what the client sent.
    let levels = Targets::new()
        .with_default(Level::INFO)
        .with_target("rmcp", Level::ERROR);
    if io::stderr().is_terminal() {
        format.finish().with(levels).init()
    } else {
        format
            .json()
            .flatten_event(true)
            .finish()
            .with(levels)
            .init()
    }
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    FlushOnDrop(sender)
}
