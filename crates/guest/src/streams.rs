//! A process's pipes or terminal, of which the guest holds the other end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::pipe::PipeFlags;
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};
use shutfast_protocol::{Stream, Streams, TerminalSize};

/// The guest's ends, which do not block.
pub(crate) struct GuestEnds {
    pub input: OwnedFd,
    pub outputs: Vec<(Stream, OwnedFd)>,
}

/// The program's standard input, output and error.
pub(crate) struct ProgramEnds([OwnedFd; 3]);

impl ProgramEnds {
    pub fn borrow(&self) -> [BorrowedFd<'_>; 3] {
        self.0.each_ref().map(AsFd::as_fd)
    }
}

impl GuestEnds {
    /// Adds an output, and returns the program's end of it.
    pub fn add_output(&mut self, stream: Stream) -> io::Result<OwnedFd> {
        let (guest_end, program_end) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::fs::fcntl_setfl(&guest_end, OFlags::NONBLOCK)?;
        self.outputs.push((stream, guest_end));
        Ok(program_end)
    }
}

pub(crate) fn make(streams: Streams) -> io::Result<(GuestEnds, ProgramEnds)> {
    let mut guest_end;
    let stdin;
    let stdout;
    if let Streams::Terminal { size, .. } = streams {
        let (terminal, program_end) = make_terminal(size)?;
        guest_end = GuestEnds {
            input: terminal.try_clone()?,
            outputs: vec![(Stream::Stdout, terminal)],
        };
        stdin = program_end.try_clone()?;
        stdout = program_end;
    } else {
        let (program_end, input) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        guest_end = GuestEnds {
            input,
            outputs: Vec::new(),
        };
        stdin = program_end;
        stdout = guest_end.add_output(Stream::Stdout)?;
    }
    rustix::fs::fcntl_setfl(&guest_end.input, OFlags::NONBLOCK)?;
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
        guest_end.add_output(Stream::Stderr)?
    };
    Ok((guest_end, ProgramEnds([stdin, stdout, stderr])))
}

fn make_terminal(size: TerminalSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let guest_end = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&guest_end)?;
    let program_end = match rustix::pty::ioctl_tiocgptpeer(&guest_end, flags) {
        // gVisor lacks that call.
        Err(rustix::io::Errno::NOTTY) => {
            let path = rustix::pty::ptsname(&guest_end, Vec::new())?;
            rustix::fs::open(path, flags.into(), rustix::fs::Mode::empty())?
        }
        opened => opened?,
    };
    let mut modes = rustix::termios::tcgetattr(&program_end)?;
    modes.input_modes |= InputModes::IUTF8;
    rustix::termios::tcsetattr(&program_end, OptionalActions::Now, &modes)?;
    resize(&guest_end, size)?;
    Ok((guest_end, program_end))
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
