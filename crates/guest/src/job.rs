//! One running program: its streams, and what it has used.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::{FsWord, StatFs};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::termios::LocalModes;
use shutfast_protocol::{
    CHUNK, Ending, ExitStatus, GuestMessage, HostMessage, MAX_IN_A_PIPE, Program, Start, Stream,
    Streams, Task, WINDOW,
};
use shutfast_sys::exec::Reaped;

use crate::interpreter::Answer;
use crate::pace::Pace;
use crate::streams::{self, Ours};

const END_OF_INPUT: u8 = 4;
const TMPFS: FsWord = 0x0102_1994;

pub(crate) struct Job {
    pub pid: Pid,
    pub sole: bool,
    /// Its processes are being killed, and it does not end until they are gone.
    pub dying: bool,
    pub state_lost: bool,
    pub warm: bool,
    script_folder: Option<PathBuf>,
    /// The host has been told that it ended. What its survivors print is thrown away.
    reported: bool,
    terminal: bool,
    input: Option<OwnedFd>,
    unwritten: VecDeque<u8>,
    input_closed: bool,
    outputs: Vec<(Stream, OwnedFd)>,
    /// Output that the host has yet to take.
    untaken: usize,
    pace: Pace,
    status: Option<ExitStatus>,
    cpu: Duration,
    peak_memory_bytes: u64,
}

impl Job {
    pub fn new(start: &Start, pid: Pid, Ours { input, outputs }: Ours) -> Self {
        let script = match &start.task {
            Task::Program(Program {
                script: Some(script),
                ..
            }) if !start.sole => Path::new(&script.path).parent(),
            _ => None,
        };
        Self {
            script_folder: script.map(Path::to_owned),
            state_lost: false,
            warm: false,
            pid,
            sole: start.sole,
            dying: false,
            reported: false,
            terminal: matches!(start.streams, Streams::Terminal { .. }),
            input: Some(input),
            unwritten: VecDeque::new(),
            input_closed: false,
            outputs,
            untaken: 0,
            pace: Pace::default(),
            status: None,
            cpu: Duration::ZERO,
            peak_memory_bytes: 0,
        }
    }

    pub fn obey(
        &mut self,
        order: HostMessage,
        tell: &mut impl FnMut(GuestMessage),
    ) -> io::Result<()> {
        match (order, &self.input) {
            (HostMessage::Input(bytes), Some(_)) => self.unwritten.extend(bytes),
            (HostMessage::CloseInput, Some(_)) if self.terminal => {
                self.unwritten.push_back(END_OF_INPUT)
            }
            (HostMessage::CloseInput, _) => self.input_closed = true,
            (HostMessage::Ack(bytes), _) => self.untaken = self.untaken.saturating_sub(bytes),
            (HostMessage::Resize(size), Some(terminal)) if self.terminal => {
                streams::resize(terminal, size)?
            }
            (HostMessage::Interrupt, Some(terminal)) if !self.manages(terminal) => {
                tell(GuestMessage::Interrupted)
            }
            (HostMessage::Kill, _) => self.dying = true,
            _ => {}
        }
        Ok(())
    }

    /// Whether the program reads keys itself or runs jobs, as an editor or a shell does.
    fn manages(&self, terminal: &OwnedFd) -> bool {
        let plain = LocalModes::ICANON | LocalModes::ISIG;
        rustix::termios::tcgetattr(terminal).is_ok_and(|modes| !modes.local_modes.contains(plain))
            || rustix::termios::tcgetpgrp(terminal).is_ok_and(|group| group != self.pid)
    }

    pub fn count(&mut self, child: &Reaped) {
        self.cpu += child.cpu;
        self.peak_memory_bytes = self.peak_memory_bytes.max(child.peak_memory_bytes);
        if child.pid == self.pid && self.status.is_none() {
            let exited = child
                .status
                .code()
                .map(|code| ExitStatus::Exited(code as u8));
            self.status = exited.or(child
                .status
                .signal()
                .map(|signal| ExitStatus::Signaled(signal as u8)));
            self.dying |= self.sole;
        }
    }

    pub fn answered(&mut self, answer: &Answer) {
        self.status = Some(ExitStatus::Exited(answer.exit_code));
        (self.cpu, self.peak_memory_bytes) = (answer.cpu, answer.peak_memory_bytes);
    }

    pub fn is_running(&self) -> bool {
        self.status.is_none()
    }

    pub fn is_over(&self) -> bool {
        self.reported && !self.dying && self.outputs.is_empty()
    }

    /// Whether to advance it again soon, though nothing wakes the guest.
    pub fn is_impatient(&self, now: Instant) -> bool {
        self.dying || self.pace.is_resting(now)
    }

    /// What to wait for before [`Self::advance`] can do more.
    pub fn interests(&self, now: Instant) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let input = self.input.iter().filter(|_| !self.unwritten.is_empty());
        let outputs = self.outputs.iter().filter(move |_| {
            self.reported || (self.untaken < WINDOW && !self.pace.is_resting(now))
        });
        (input.map(|pipe| (pipe.as_fd(), PollFlags::OUT)))
            .chain(outputs.map(|(_, pipe)| (pipe.as_fd(), PollFlags::IN)))
    }

    /// Moves what bytes it can without waiting, and reports the end if it has come.
    pub fn advance(&mut self, tell: &mut impl FnMut(GuestMessage)) {
        self.write_input(tell);
        let ended = self.status.filter(|_| !self.dying && !self.reported);
        self.outputs.retain(|(stream, pipe)| {
            // What is left at the end goes out at once, so a slow reader cannot make a run time out.
            let mut room = match (ended, self.reported) {
                (Some(_), _) => MAX_IN_A_PIPE,
                (None, true) => CHUNK,
                (None, false) => CHUNK.min(WINDOW.saturating_sub(self.untaken)),
            };
            while room > 0 {
                let mut bytes = Vec::with_capacity(room.min(CHUNK));
                match rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut bytes)) {
                    Err(Errno::AGAIN | Errno::INTR) => break,
                    // A terminal ends with EIO.
                    Ok(0) | Err(_) => return false,
                    Ok(count) => room = room.saturating_sub(count),
                }
                if !self.reported {
                    self.pace.note_read(bytes.len());
                    self.untaken += bytes.len();
                    tell(GuestMessage::Output(*stream, bytes));
                }
            }
            true
        });
        if let Some(status) = ended {
            (self.reported, self.input) = (true, None);
            let (cpu_ms, peak_memory_bytes) = (self.cpu.as_millis() as u64, self.peak_memory_bytes);
            let (disk_full, state_lost) = (disk_is_full(), self.state_lost);
            tell(GuestMessage::Ended(Ending {
                status,
                cpu_ms,
                peak_memory_bytes,
                disk_full,
                state_lost,
                warm: self.warm,
            }));
            // What the workload has made impossible to remove counts against its own disk.
            drop(self.script_folder.take().map(std::fs::remove_dir_all));
        }
    }

    fn write_input(&mut self, tell: &mut impl FnMut(GuestMessage)) {
        if let Some(pipe) = self.input.as_ref().filter(|_| !self.unwritten.is_empty()) {
            match rustix::io::write(pipe, self.unwritten.as_slices().0) {
                Ok(count) => {
                    self.unwritten.drain(..count);
                    tell(GuestMessage::Ack(count));
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The program has closed its input. With no more taken, the host sends no more.
                Err(_) => (self.input_closed, self.unwritten) = (true, VecDeque::new()),
            }
        }
        if self.input_closed && self.unwritten.is_empty() {
            self.input = None;
        }
    }
}

pub(crate) fn disk_is_full() -> bool {
    // A write that does not fit can fail whole and leave a little room.
    let nearly_none = |free: u64, all: u64| all > 0 && free <= all / 100;
    let is_full = |place: StatFs| {
        place.f_type == TMPFS
            && (nearly_none(place.f_bfree, place.f_blocks)
                || nearly_none(place.f_ffree, place.f_files))
    };
    ["/", "/tmp", "/workspace", "/dev/shm"]
        .into_iter()
        .flat_map(rustix::fs::statfs)
        .any(is_full)
}
