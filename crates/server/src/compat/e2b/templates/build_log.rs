//! Writes a build's log: what the build is doing, and the lines that its commands print.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use shutfast_api::text::visible;
use shutfast_api::{Error, Time};
use shutfast_runtime::{Observer, Stream};

use crate::app::App;
use crate::compat::line_buffer::LineBuffer;
use crate::compat::text::clip_middle;

/// What commands may print in one build. Each line also counts as [`ENTRY_BYTES`].
const MAX_OUTPUT_BYTES: usize = 2 << 20;
const ENTRY_BYTES: usize = 100;
const MAX_MESSAGE_BYTES: usize = 2000;

#[derive(Clone)]
pub(super) struct BuildLog {
    app: Arc<App>,
    build: String,
    /// The step in progress, as clients name it: `base`, its number, or `finalize`.
    pub step: String,
    printed_bytes: Arc<Mutex<usize>>,
}

impl BuildLog {
    pub fn new(app: Arc<App>, build: String) -> Self {
        Self {
            app,
            build,
            step: "base".into(),
            printed_bytes: Arc::default(),
        }
    }

    /// `level` is `info`, `warn` or `error`.
    pub async fn add(&self, level: &str, message: &str) -> Result<(), Error> {
        let entries = [self.entry(level, message)];
        let build = self.build.clone();
        self.app
            .blocking(move |app| app.service.store().add_build_log(&build, &entries))
            .await
    }

    /// Clients print the message on a terminal.
    fn entry(&self, level: &str, message: &str) -> Value {
        let message = visible(&clip_middle(message, MAX_MESSAGE_BYTES));
        json!({ "timestamp": Time::now(), "level": level, "message": message, "step": self.step })
    }

    /// This blocks.
    pub fn add_output(&self, text: &str) {
        let mut printed = self.printed_bytes.lock();
        let mut entries = Vec::new();
        for line in text.lines() {
            if *printed > MAX_OUTPUT_BYTES {
                break;
            }
            // A progress bar returns to the start of its line, and only its last state is kept.
            let line = line
                .rsplit('\r')
                .find(|state| !state.is_empty())
                .unwrap_or_default();
            *printed += line.len() + ENTRY_BYTES;
            entries.push(match *printed > MAX_OUTPUT_BYTES {
                true => self.entry(
                    "warn",
                    "the log has no room for more of what commands print",
                ),
                false => self.entry("info", line),
            });
        }
        if !entries.is_empty()
            && let Err(error) = self
                .app
                .service
                .store()
                .add_build_log(&self.build, &entries)
        {
            tracing::error!(
                build = self.build,
                "a build's log cannot be written: {error}"
            );
        }
    }
}

/// Adds one run's output to the log. It is used and dropped where the run may block.
pub(super) struct LoggedOutput {
    log: BuildLog,
    stdout: LineBuffer,
    stderr: LineBuffer,
}

impl LoggedOutput {
    pub fn new(log: BuildLog) -> Self {
        Self {
            log,
            stdout: LineBuffer::default(),
            stderr: LineBuffer::default(),
        }
    }
}

impl Observer for LoggedOutput {
    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        let buffer = match stream {
            Stream::Stderr => &mut self.stderr,
            _ => &mut self.stdout,
        };
        self.log.add_output(&buffer.push(bytes));
    }
}

impl Drop for LoggedOutput {
    fn drop(&mut self) {
        self.log.add_output(&self.stdout.take_all());
        self.log.add_output(&self.stderr.take_all());
    }
}
