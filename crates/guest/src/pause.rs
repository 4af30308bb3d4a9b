//! The guest of a paused instance. It starts nothing and keeps no timer, and the host holds the workloads.

use std::collections::VecDeque;
use std::io;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};
use shutfast_protocol::{GuestMessage, HostMessage, ProcessId};

use crate::channel::HostChannel;
use crate::process_set::ProcessSet;

/// No process has this id. A tracer takes the guest's SIGSTOP to it as the order to hold every workload, and
/// its SIGCONT as the order to let them go.
pub const ALL_TRACED_WORKLOADS: i32 = i32::MAX;

/// Returns at the resume, with the messages that came meanwhile. It fails if the host hangs up.
pub(crate) fn wait_for_resume(
    id: ProcessId,
    processes: &ProcessSet,
    channel: &mut HostChannel,
) -> io::Result<VecDeque<(ProcessId, HostMessage)>> {
    tell_tracer(processes, Signal::STOP)?;
    channel.send(id, GuestMessage::Paused(processes.file_call_pids()));
    let mut deferred = VecDeque::new();
    loop {
        while let Some((id, message)) = channel.next_message()? {
            match message {
                HostMessage::Resume => {
                    tell_tracer(processes, Signal::CONT)?;
                    return Ok(deferred);
                }
                HostMessage::Ping => channel.send(id, GuestMessage::Pong),
                message => deferred.push_back((id, message)),
            }
        }
        channel.flush()?;
        let mut watched = vec![PollFd::from_borrowed_fd(channel.input(), PollFlags::IN)];
        if channel.has_unsent() {
            watched.push(PollFd::from_borrowed_fd(channel.output(), PollFlags::OUT));
        }
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
        let is_readable = !watched[0].revents().is_empty();
        if is_readable && !channel.read()? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}

fn tell_tracer(processes: &ProcessSet, signal: Signal) -> io::Result<()> {
    if processes.has_tracer() {
        let all = Pid::from_raw(ALL_TRACED_WORKLOADS).expect("it is positive");
        rustix::process::kill_process(all, signal)?;
    }
    Ok(())
}
