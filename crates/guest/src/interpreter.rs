//! The interpreter that keeps state: one process that outlives its cells, and is lent each cell's streams.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Pid, Rlimit, Signal};
use shutfast_protocol::{ProcessId, Program};

use crate::program_setup::ProgramSetup;
use crate::start::start;
use crate::warm::WarmFork;

/// How long a cell has to give way to an interrupt before its interpreter is killed.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(1);
/// Libraries swallow some interrupts, and one that comes before the cell has begun is ignored.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(250);
/// The interpreter answers a cell with an exit code of one byte, then its CPU time and peak memory in eight each.
const ANSWER_BYTES: usize = 17;

pub(crate) struct Interpreter {
    pub pid: Pid,
    pub warm: bool,
    pub cell: Option<ProcessId>,
    /// It has sent the byte which says that it has started. The first cell's code is kept back until then.
    pub is_ready: bool,
    socket: UnixStream,
    unsent: VecDeque<u8>,
    answer: Vec<u8>,
    broken: bool,
    /// When the cell was first interrupted, and when last.
    interrupted: Option<(Instant, Instant)>,
}

pub(crate) struct CellOutcome {
    pub cell: ProcessId,
    pub exit_code: u8,
    pub cpu: Duration,
    pub peak_memory_bytes: u64,
}

impl Interpreter {
    /// Returns `None` if there is no such program. An interpreter that fails to start says why on the first cell's streams.
    pub fn start(
        program: &Program,
        first_cell: ProgramSetup,
        warm_fork: &mut WarmFork,
    ) -> io::Result<Option<Self>> {
        let (socket, program_end) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let stdio = [
            program_end.as_fd(),
            first_cell.stdio[1],
            first_cell.stdio[2],
        ];
        let setup = ProgramSetup {
            stdio,
            ..first_cell
        };
        let Some(pid) = start(program, setup, warm_fork)? else {
            return Ok(None);
        };
        Ok(Some(Self {
            pid,
            warm: warm_fork.was_used,
            cell: None,
            is_ready: false,
            socket,
            unsent: VecDeque::new(),
            answer: Vec::new(),
            broken: false,
            interrupted: None,
        }))
    }

    /// Sends a cell and its streams. From here on, what the interpreter starts belongs to this cell.
    pub fn send_cell(
        &mut self,
        cell: ProcessId,
        message: &[u8],
        setup: ProgramSetup,
        results: BorrowedFd,
    ) -> io::Result<()> {
        if self.broken {
            return Err(Errno::PIPE.into());
        }
        let tag = Rlimit {
            current: Some(setup.tag),
            maximum: Some(setup.tag),
        };
        rustix::process::prlimit(Some(self.pid), shutfast_sys::exec::tag_resource(), tag)?;
        let [input, output, errors] = setup.stdio;
        let streams = [input, output, errors, results];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&streams));
        let length = (message.len() as u32).to_le_bytes();
        let body = if self.is_ready { message } else { &[] };
        let frame = [IoSlice::new(&length), IoSlice::new(body)];
        let sent = rustix::net::sendmsg(&self.socket, &frame, &mut attached, SendFlags::NOSIGNAL)?;
        self.unsent.extend(length.iter().chain(message).skip(sent));
        self.cell = Some(cell);
        self.interrupted = None;
        Ok(())
    }

    pub fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let flags = if self.unsent.is_empty() || !self.is_ready {
            PollFlags::IN
        } else {
            PollFlags::OUT
        };
        (self.cell.is_some() && !self.broken).then(|| (self.socket.as_fd(), flags))
    }

    /// Moves what bytes it can without waiting. A broken interpreter ends its cell by being reaped.
    pub fn advance(&mut self) -> Option<CellOutcome> {
        let cell = self.cell.filter(|_| !self.broken)?;
        let moved = if !self.is_ready {
            let read = rustix::io::read(&self.socket, &mut [0; 1]);
            self.is_ready = read == Ok(1);
            read
        } else if self.unsent.is_empty() {
            self.read_answer()
        } else {
            self.write_unsent()
        };
        self.broken = !matches!(moved, Ok(1..) | Err(Errno::AGAIN | Errno::INTR));
        let answer = *self.answer.first_chunk::<ANSWER_BYTES>()?;
        self.cell = None;
        self.answer.clear();
        self.unsent = VecDeque::new();
        let number =
            |at: usize| u64::from_le_bytes(answer[at..at + 8].try_into().expect("eight bytes"));
        Some(CellOutcome {
            cell,
            exit_code: answer[0],
            cpu: Duration::from_millis(number(1)),
            peak_memory_bytes: number(9),
        })
    }

    fn read_answer(&mut self) -> Result<usize, Errno> {
        let mut bytes = [0; ANSWER_BYTES];
        let missing = ANSWER_BYTES - self.answer.len();
        let count = rustix::io::read(&self.socket, &mut bytes[..missing])?;
        self.answer.extend(&bytes[..count]);
        Ok(count)
    }

    fn write_unsent(&mut self) -> Result<usize, Errno> {
        let (bytes, _) = self.unsent.as_slices();
        let count = rustix::net::send(&self.socket, bytes, SendFlags::NOSIGNAL)?;
        self.unsent.drain(..count);
        Ok(count)
    }

    /// Interrupts the cell, and in the end kills the interpreter. Call it until the cell has ended.
    pub fn interrupt(&mut self) -> io::Result<()> {
        let now = Instant::now();
        let (signal, first) = match self.interrupted {
            Some((first, _)) if now - first >= INTERRUPT_TIMEOUT => (Signal::KILL, first),
            Some((_, last)) if now - last < INTERRUPT_INTERVAL => return Ok(()),
            Some((first, _)) => (Signal::INT, first),
            None => (Signal::INT, now),
        };
        self.interrupted = Some((first, now));
        Ok(rustix::process::kill_process(self.pid, signal)?)
    }
}
