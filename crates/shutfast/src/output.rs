//! Writing to the caller's standard output and error.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use serde::Serialize;
use shutfast_api::text::visible;
use shutfast_api::{Code, Error};

/// Unbuffered, and patient with a descriptor that another program has made non-blocking.
pub struct Descriptor(pub BorrowedFd<'static>);

impl Write for Descriptor {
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
    Descriptor(rustix::stdio::stdout())
        .write_all(bytes)
        .map_err(cannot_write)
}

/// One line for a program; laid out, and with nothing that could drive it, for a terminal.
pub fn print_json(value: &impl Serialize) -> Result<(), Error> {
    if io::stdout().is_terminal() {
        let text =
            serde_json::to_string_pretty(value).map_err(|error| cannot_write(error.into()))?;
        // JSON escapes only the first 32 control characters.
        let escape = |c: char| {
            if c > '~' && c.is_control() {
                format!("\\u{:04x}", c as u32)
            } else {
                c.into()
            }
        };
        return print((text.chars().map(escape).collect::<String>() + "\n").as_bytes());
    }
    let mut out = BufWriter::with_capacity(64 << 10, Descriptor(rustix::stdio::stdout()));
    let written = serde_json::to_writer(&mut out, value).map_err(io::Error::from);
    written
        .and_then(|()| out.write_all(b"\n"))
        .and_then(|()| out.flush())
        .map_err(cannot_write)
}

/// shutfast's own words, on standard error.
pub fn say(text: &str) {
    // There is nowhere left to report that this failed.
    drop(
        Descriptor(rustix::stdio::stderr())
            .write_all(format!("shutfast: {}\n", visible(text)).as_bytes()),
    );
}

pub fn print_line(text: &str) -> Result<(), Error> {
    print((visible(text) + "\n").as_bytes())
}
