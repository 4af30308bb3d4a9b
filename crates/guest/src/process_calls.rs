//! Lists and kills workloads. The guest does this itself, since at the limit on tasks it could start no helper.

use std::fs::File;
use std::io::{self, Read};

use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use shutfast_protocol::{ListedProcess, ProcessId, encode};

use crate::channel::HostChannel;
use crate::files::unforked::Pieces;
use crate::own_replies::report_end;

const MAX_COMMAND_BYTES: u64 = 4096;

pub(crate) fn list(workloads: Vec<Pid>) -> Pieces {
    Box::new(workloads.into_iter().map(|pid| {
        let mut frame = Vec::new();
        encode(&describe(pid), &mut frame);
        Ok(frame)
    }))
}

/// Kills `pid` if it is one of `workloads`.
pub(crate) fn kill(id: ProcessId, pid: i32, workloads: &[Pid], channel: &mut HostChannel) {
    let killed = match workloads.iter().find(|each| each.as_raw_pid() == pid) {
        Some(workload) => rustix::process::kill_process(*workload, Signal::KILL),
        None => Err(Errno::SRCH),
    };
    report_end(id, killed, channel);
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
