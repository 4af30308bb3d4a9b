//! Logs on standard error, written by a thread of their own so that a stalled reader stalls no request.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Lines past this are dropped. The audit log is the record; this is not.
const MAX_WAITING_LINES: usize = 4096;

enum Message {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

struct Lines(SyncSender<Message>);

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        drop(self.0.try_send(Message::Line(line.into())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// When dropped, waits a moment for the last lines to be written.
pub(crate) struct Flusher(SyncSender<Message>);

impl Drop for Flusher {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::sync_channel(0);
        drop(
            self.0
                .try_send(Message::Flush(done))
                .map(|()| flushed.recv_timeout(Duration::from_secs(1))),
        );
    }
}

pub(crate) fn start() -> Flusher {
    let (sender, messages) = mpsc::sync_channel(MAX_WAITING_LINES);
    std::thread::spawn(move || {
        for message in messages {
            match message {
                Message::Line(line) => drop(io::stderr().write_all(&line)),
                Message::Flush(done) => drop(done),
            }
        }
    });
    let lines = sender.clone();
    let format = tracing_subscriber::fmt()
        .with_target(false)
        .with_writer(move || Lines(lines.clone()));
    // Below that, it writes several lines for each request, and quotes what the client sent.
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
    Flusher(sender)
}
