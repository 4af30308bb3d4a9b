//! One process that the host has started: its streams, and what it has used.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::termios::LocalModes;
use shutfast_protocol::{
    CHUNK, Ending, Exceeded, ExitStatus, GuestMessage, HostMessage, MAX_PIPE_BYTES, ProcessId,
    Program, Start, Stream, Streams, Task, WINDOW,
};
use shutfast_sys::exec::Reaped;

use crate::channel::HostChannel;
use crate::cpu_budget::CpuBudget;
use crate::descendants::Descendants;
use crate::disk;
use crate::interpreter::CellOutcome;
use crate::output_pacer::OutputPacer;
use crate::streams::{self, GuestEnds};

/// Ctrl-D, which ends the input of a terminal.
const END_OF_INPUT: u8 = 4;

pub(crate) struct GuestProcess {
    pub pid: Pid,
    pub is_one_shot: bool,
    is_file_call: bool,
    /// It and its descendants are being killed, and it does not end until they are gone.
    pub dying: bool,
    pub state_lost: bool,
    pub warm: bool,
    /// What a template's fork had used before it was given the program.
    pub earlier_cpu: Duration,
    /// Present until the end is reported, if the process has a limit on CPU time.
    pub cpu_budget: Option<CpuBudget>,
    script_folder: Option<PathBuf>,
    /// The host has been told that it ended. What its survivors print is thrown away.
    reported: bool,
    terminal: bool,
    input: Option<OwnedFd>,
    unwritten: VecDeque<u8>,
    input_closed: bool,
    /// The input so far ends inside a line.
    is_line_open: bool,
    outputs: Vec<(Stream, OwnedFd)>,
    /// The bytes of output that the host has yet to acknowledge.
    unacknowledged: usize,
    pacer: OutputPacer,
    status: Option<ExitStatus>,
    cpu: Duration,
    peak_memory_bytes: u64,
}

impl GuestProcess {
    pub fn new(start: &Start, pid: Pid, GuestEnds { input, outputs }: GuestEnds) -> Self {
        let script = match &start.task {
            Task::Program(Program {
                script: Some(script),
                ..
            }) if !start.is_one_shot => Path::new(&script.path).parent(),
            _ => None,
        };
        Self {
            script_folder: script.map(Path::to_owned),
            state_lost: false,
            warm: false,
            cpu_budget: None,
            earlier_cpu: Duration::ZERO,
            pid,
            is_file_call: matches!(start.task, Task::FileOp { .. }),
            is_one_shot: start.is_one_shot,
            dying: false,
            reported: false,
            terminal: matches!(start.streams, Streams::Terminal { .. }),
            input: Some(input),
            unwritten: VecDeque::new(),
            input_closed: false,
            is_line_open: false,
            outputs,
            unacknowledged: 0,
            pacer: OutputPacer::default(),
            status: None,
            cpu: Duration::ZERO,
            peak_memory_bytes: 0,
        }
    }

    pub fn handle(
        &mut self,
        message: HostMessage,
        send: &mut impl FnMut(GuestMessage),
    ) -> io::Result<()> {
        match (message, &self.input) {
            (HostMessage::Input(bytes), Some(_)) => {
                let ends_line = |byte: &u8| matches!(*byte, b'\n' | b'\r' | END_OF_INPUT);
                self.is_line_open = !bytes.last().is_none_or(ends_line);
                self.unwritten.extend(bytes)
            }
            (HostMessage::CloseInput, Some(_)) if self.terminal => {
                // Inside a line, the first Ctrl-D only passes that line on.
                if std::mem::take(&mut self.is_line_open) {
                    self.unwritten.push_back(END_OF_INPUT);
                }
                self.unwritten.push_back(END_OF_INPUT)
            }
            (HostMessage::CloseInput, _) => self.input_closed = true,
            (HostMessage::Ack(bytes), _) => {
                self.unacknowledged = self.unacknowledged.saturating_sub(bytes)
            }
            (HostMessage::Resize(size), Some(terminal)) if self.terminal => {
                streams::resize(terminal, size)?
            }
            (HostMessage::Interrupt, Some(terminal)) if !self.manages_terminal(terminal) => {
                send(GuestMessage::Interrupted)
            }
            (HostMessage::Kill, _) => self.dying = true,
            _ => {}
        }
        Ok(())
    }

    /// Whether the program reads keys itself or has job control, as an editor or a shell does.
    fn manages_terminal(&self, terminal: &OwnedFd) -> bool {
        let plain = LocalModes::ICANON | LocalModes::ISIG;
        rustix::termios::tcgetattr(terminal).is_ok_and(|modes| !modes.local_modes.contains(plain))
            || rustix::termios::tcgetpgrp(terminal).is_ok_and(|group| group != self.pid)
    }

    /// Adds what a reaped child used. The child is this process or one of its descendants.
    pub fn record_reaped(&mut self, child: &Reaped) {
        self.cpu += child.cpu;
        self.peak_memory_bytes = self.peak_memory_bytes.max(child.peak_memory_bytes);
        if child.pid == self.pid && self.status.is_none() {
            self.cpu = self.cpu.saturating_sub(self.earlier_cpu);
            self.status = match child.status.code() {
                Some(code) => Some(ExitStatus::Exited(code as u8)),
                None => child
                    .status
                    .signal()
                    .map(|signal| ExitStatus::Signaled(signal as u8)),
            };
            self.dying |= self.is_one_shot;
        }
    }

    pub fn record_cell_outcome(&mut self, outcome: &CellOutcome) {
        self.status = Some(ExitStatus::Exited(outcome.exit_code));
        self.cpu = outcome.cpu;
        self.peak_memory_bytes = outcome.peak_memory_bytes;
    }

    /// Counts its CPU time when that is due, and begins to kill it at its limit. The last count comes just
    /// before the end is reported, so the verdict does not depend on when the others fell.
    pub fn check_cpu_time(
        &mut self,
        descendants: &Descendants,
        send: &mut impl FnMut(GuestMessage),
    ) -> io::Result<()> {
        let Some(budget) = &mut self.cpu_budget else {
            return Ok(());
        };
        let has_ended = self.status.is_some() && !self.dying;
        let is_due = budget.next_count.is_some_and(|due| due <= Instant::now());
        if (has_ended || is_due) && budget.count(descendants)? {
            send(GuestMessage::Exceeded(Exceeded::CpuTime));
            self.dying = true;
        }
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.status.is_none()
    }

    pub fn is_over(&self) -> bool {
        self.reported && !self.dying && self.outputs.is_empty()
    }

    pub fn is_living_file_call(&self) -> bool {
        self.is_file_call && self.status.is_none()
    }

    /// Whether to advance it again soon, even if no descriptor becomes ready.
    pub fn needs_timer(&self, now: Instant) -> bool {
        self.dying || self.pacer.is_paused(now)
    }

    /// Adds what to wait for before [`Self::advance`] can do more.
    pub fn add_interests<'a>(
        &'a self,
        now: Instant,
        interests: &mut Vec<(BorrowedFd<'a>, PollFlags)>,
    ) {
        if let Some(input) = &self.input
            && !self.unwritten.is_empty()
        {
            interests.push((input.as_fd(), PollFlags::OUT));
        }
        let may_send = self.unacknowledged < WINDOW && !self.pacer.is_paused(now);
        if self.reported || may_send {
            for (_, pipe) in &self.outputs {
                interests.push((pipe.as_fd(), PollFlags::IN));
            }
        }
    }

    /// Moves what bytes it can without waiting, and reports the end if it has come.
    pub fn advance(&mut self, send: &mut impl FnMut(GuestMessage)) {
        self.write_input(send);
        let ended = self.status.filter(|_| !self.dying && !self.reported);
        self.read_outputs(ended.is_some(), send);
        if let Some(status) = ended {
            self.report_end(status, send);
        }
    }

    /// Sends what the outputs hold, and closes those that have ended.
    fn read_outputs(&mut self, is_last_read: bool, send: &mut impl FnMut(GuestMessage)) {
        self.outputs.retain(|(stream, pipe)| {
            // What is left at the end goes out at once, so a slow reader cannot make a run time out.
            let mut room = if is_last_read {
                MAX_PIPE_BYTES
            } else if self.reported {
                CHUNK
            } else {
                CHUNK.min(WINDOW.saturating_sub(self.unacknowledged))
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
                    self.pacer.note_read(bytes.len());
                    self.unacknowledged += bytes.len();
                    send(GuestMessage::Output(*stream, bytes));
                }
            }
            true
        });
    }

    fn report_end(&mut self, status: ExitStatus, send: &mut impl FnMut(GuestMessage)) {
        self.reported = true;
        self.input = None;
        if let Some(budget) = self.cpu_budget.take() {
            self.cpu = budget.used;
        }
        send(GuestMessage::Ended(Ending {
            status,
            cpu_ms: self.cpu.as_millis() as u64,
            peak_memory_bytes: self.peak_memory_bytes,
            disk_full: disk::is_full(),
            state_lost: self.state_lost,
            warm: self.warm,
        }));
        if let Some(folder) = self.script_folder.take() {
            // A failure is harmless: what the workload has made impossible to remove counts against its own disk.
            let _ = std::fs::remove_dir_all(folder);
        }
    }

    fn write_input(&mut self, send: &mut impl FnMut(GuestMessage)) {
        if let Some(pipe) = &self.input
            && !self.unwritten.is_empty()
        {
            match rustix::io::write(pipe, self.unwritten.as_slices().0) {
                Ok(count) => {
                    self.unwritten.drain(..count);
                    send(GuestMessage::Ack(count));
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The program has closed its input. With no more taken, the host sends no more.
                Err(_) => {
                    self.input_closed = true;
                    self.unwritten = VecDeque::new();
                }
            }
        }
        if self.input_closed && self.unwritten.is_empty() {
            self.input = None;
        }
    }
}

/// Reports the end of a task for which no process was started.
pub(crate) fn report_without_process(id: ProcessId, status: ExitStatus, channel: &mut HostChannel) {
    let ending = Ending {
        status,
        cpu_ms: 0,
        peak_memory_bytes: 0,
        disk_full: disk::is_full(),
        state_lost: false,
        warm: false,
    };
    channel.send(id, GuestMessage::Ended(ending));
}
