//! A job's pipes or terminal, of which the guest holds the other end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::pipe::PipeFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};
use shutfast_protocol::{Stream, Streams, TerminalSize};

use crate::terminals::Terminals;

/// The guest's ends, which do not block.
pub(crate) struct Ours {
    pub input: OwnedFd,
    pub outputs: Vec<(Stream, OwnedFd)>,
}

/// The job's input, output and errors.
pub(crate) struct Theirs([OwnedFd; 3]);

impl Theirs {
    pub fn borrow(&self) -> [BorrowedFd<'_>; 3] {
        self.0.each_ref().map(AsFd::as_fd)
    }
}

impl Ours {
    /// Adds an output, and returns the job's end of it.
    pub fn add(&mut self, stream: Stream) -> io::Result<OwnedFd> {
        let (ours, theirs) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&ours, OFlags::NONBLOCK)?;
        self.outputs.push((stream, ours));
        Ok(theirs)
    }
}

pub(crate) fn make(streams: Streams, terminals: &Terminals) -> io::Result<(Ours, Theirs)> {
    let (mut ours, stdin, stdout);
    if let Streams::Terminal { size, .. } = streams {
        let (terminal, theirs) = make_terminal(size, terminals)?;
        ours = Ours {
            input: terminal.try_clone()?,
            outputs: vec![(Stream::Stdout, terminal)],
        };
        (stdin, stdout) = (theirs.try_clone()?, theirs);
    } else {
        let (theirs, input) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        ours = Ours {
            input,
            outputs: Vec::new(),
        };
        (stdin, stdout) = (theirs, ours.add(Stream::Stdout)?);
    }
    rustix::fs::fcntl_setfl(&ours.input, OFlags::NONBLOCK)?;
    let merged = matches!(
        streams,
        Streams::Merged
            | Streams::Terminal {
                with_errors: true,
                ..
            }
    );
    let stderr = if merged {
        stdout.try_clone()?
    } else {
        ours.add(Stream::Stderr)?
    };
    Ok((ours, Theirs([stdin, stdout, stderr])))
}

fn make_terminal(size: TerminalSize, terminals: &Terminals) -> io::Result<(OwnedFd, OwnedFd)> {
    let [ours, theirs] = terminals.open()?;
    let mut modes = rustix::termios::tcgetattr(&theirs)?;
    modes.input_modes |= InputModes::IUTF8;
    rustix::termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    resize(&ours, size)?;
    Ok((ours, theirs))
}

pub(crate) fn resize(terminal: &OwnedFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize {
        ws_row: size.rows,
        ws_col: size.columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}
