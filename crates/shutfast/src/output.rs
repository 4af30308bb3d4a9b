//! Writing to the caller's standard output and error.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use serde::Serialize;
use shutfast_api::text::visible;
use shutfast_api::{Code, Error};

/// An unbuffered writer. It blocks even if another program has made the descriptor non-blocking.
pub struct BlockingWriter(pub BorrowedFd<'static>);

impl Write for BlockingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::io::write(self.0, bytes) {
                Err(Errno::AGAIN) => shutfast_sys::is_ready(self.0, PollFlags::OUT, Duration::MAX)?,
                written => return Ok(written?),
            };
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn cannot_write(error: io::Error) -> Error {
    let remedy = "check where it is sent; the command itself may have been carried out";
    Error::new(
        Code::Internal,
        format!("the output could not be written: {error}"),
        remedy,
    )
}

pub fn print(bytes: &[u8]) -> Result<(), Error> {
    BlockingWriter(rustix::stdio::stdout())
        .write_all(bytes)
        .map_err(cannot_write)
}

/// Prints JSON on one line for a program, or indented for a terminal.
pub fn print_json(value: &impl Serialize) -> Result<(), Error> {
    if io::stdout().is_terminal() {
        let json =
            serde_json::to_string_pretty(value).map_err(|error| cannot_write(error.into()))?;
        return print((escape_remaining_controls(&json) + "\n").as_bytes());
    }
    write_json_line(value).map_err(cannot_write)
}

fn write_json_line(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, BlockingWriter(rustix::stdio::stdout()));
    serde_json::to_writer(&mut out, value)?;
    out.write_all(b"\n")?;
    out.flush()
}

/// JSON escapes only the first 32 control characters, but the others can drive a terminal too.
pub fn escape_remaining_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c > '~' && c.is_control() {
            escaped += &format!("\\u{:04x}", c as u32);
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Prints a message from shutfast itself on standard error.
pub fn say(text: &str) {
    let line = format!("shutfast: {}\n", visible(text));
    // There is nowhere left to report that this failed.
    drop(BlockingWriter(rustix::stdio::stderr()).write_all(line.as_bytes()));
}

/// Prints a line on standard output, with its control characters made visible.
pub fn print_line(text: &str) -> Result<(), Error> {
    print((visible(text) + "\n").as_bytes())
}
