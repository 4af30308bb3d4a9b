//! Lists and kills workloads. The guest does this itself, since at the limit on tasks it could start no helper.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Read};

use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use shutfast_protocol::{
    ExitStatus, GuestMessage, HostMessage, ListedProcess, ProcessId, Stream, WINDOW, encode,
};

use crate::channel::HostChannel;
use crate::process::report_without_process;

const MAX_COMMAND_BYTES: u64 = 4096;

/// The listings that the host has not yet taken all of.
#[derive(Default)]
pub(crate) struct Listings(BTreeMap<ProcessId, Listing>);

struct Listing {
    unsent: VecDeque<Pid>,
    /// The bytes of output that the host has yet to acknowledge.
    unacknowledged: usize,
}

impl Listings {
    pub fn begin(&mut self, id: ProcessId, workloads: Vec<Pid>) {
        let listing = Listing {
            unsent: workloads.into(),
            unacknowledged: 0,
        };
        self.0.insert(id, listing);
    }

    /// Handles a message about a listing. One that is about anything else is ignored.
    pub fn handle(&mut self, id: ProcessId, message: &HostMessage, channel: &mut HostChannel) {
        let Some(listing) = self.0.get_mut(&id) else {
            return;
        };
        match message {
            HostMessage::Ack(bytes) => {
                listing.unacknowledged = listing.unacknowledged.saturating_sub(*bytes)
            }
            HostMessage::Kill => {
                self.0.remove(&id);
                report_end(id, Err(Errno::INTR), channel);
            }
            _ => {}
        }
    }

    /// Sends as much as the host has room for, and ends the listings that are complete.
    pub fn advance(&mut self, channel: &mut HostChannel) {
        self.0.retain(|id, listing| {
            while listing.unacknowledged < WINDOW {
                let Some(pid) = listing.unsent.pop_front() else {
                    report_end(*id, Ok(()), channel);
                    return false;
                };
                let mut frame = Vec::new();
                encode(&describe(pid), &mut frame);
                listing.unacknowledged += frame.len();
                channel.send(*id, GuestMessage::Output(Stream::Stdout, frame));
            }
            true
        });
    }
}

/// Kills `pid` if it is one of `workloads`.
pub(crate) fn kill(id: ProcessId, pid: i32, workloads: &[Pid], channel: &mut HostChannel) {
    let killed = match workloads.iter().find(|each| each.as_raw_pid() == pid) {
        Some(workload) => rustix::process::kill_process(*workload, Signal::KILL),
        None => Err(Errno::SRCH),
    };
    report_end(id, killed, channel);
}

/// The status is 0 or an errno, as a file operation's is.
fn report_end(id: ProcessId, outcome: Result<(), Errno>, channel: &mut HostChannel) {
    let code = outcome.err().map_or(0, Errno::raw_os_error);
    report_without_process(id, ExitStatus::Exited(code as u8), channel);
}

/// A process that hides from /proc, or has just ended, has no command.
fn describe(pid: Pid) -> ListedProcess {
    let line = command_line(pid).unwrap_or_default();
    ListedProcess {
        pid: pid.as_raw_pid(),
        command: String::from_utf8_lossy(&line)
            .split_terminator('\0')
            .map(Into::into)
            .collect(),
    }
}

fn command_line(pid: Pid) -> io::Result<Vec<u8>> {
    let file = File::open(format!("/proc/{}/cmdline", pid.as_raw_pid()))?;
    let mut line = Vec::new();
    file.take(MAX_COMMAND_BYTES).read_to_end(&mut line)?;
    Ok(line)
}
