//! Sends the output of the operations that the guest does itself, as fast as the host takes it.

use std::collections::BTreeMap;

use rustix::io::Errno;
use shutfast_protocol::{ExitStatus, GuestMessage, HostMessage, ProcessId, Stream, WINDOW};

use crate::channel::HostChannel;
use crate::files::{self, unforked::Pieces};
use crate::process::report_without_process;

/// The replies that the host has not yet taken all of.
#[derive(Default)]
pub(crate) struct OwnReplies(BTreeMap<ProcessId, OwnReply>);

struct OwnReply {
    unsent: Pieces,
    /// The bytes of output that the host has yet to acknowledge.
    unacknowledged: usize,
}

impl OwnReplies {
    pub fn begin(&mut self, id: ProcessId, unsent: Pieces) {
        let reply = OwnReply {
            unsent,
            unacknowledged: 0,
        };
        self.0.insert(id, reply);
    }

    /// Handles a message about a reply. One that is about anything else is ignored.
    pub fn handle(&mut self, id: ProcessId, message: &HostMessage, channel: &mut HostChannel) {
        let Some(reply) = self.0.get_mut(&id) else {
            return;
        };
        match message {
            HostMessage::Ack(bytes) => {
                reply.unacknowledged = reply.unacknowledged.saturating_sub(*bytes)
            }
            HostMessage::Kill => {
                self.0.remove(&id);
                report_end(id, Err(Errno::INTR), channel);
            }
            _ => {}
        }
    }

    /// Sends as much as the host has room for, and ends the replies that are complete.
    pub fn advance(&mut self, channel: &mut HostChannel) {
        self.0.retain(|id, reply| {
            while reply.unacknowledged < WINDOW {
                match reply.unsent.next() {
                    Some(Ok(bytes)) if bytes.is_empty() => {}
                    Some(Ok(bytes)) => {
                        reply.unacknowledged += bytes.len();
                        channel.send(*id, GuestMessage::Output(Stream::Stdout, bytes));
                    }
                    Some(Err(error)) => {
                        channel.send(
                            *id,
                            GuestMessage::Output(Stream::Stderr, error.to_string().into()),
                        );
                        report_end(*id, Err(files::errno(&error)), channel);
                        return false;
                    }
                    None => {
                        report_end(*id, Ok(()), channel);
                        return false;
                    }
                }
            }
            true
        });
    }
}

/// The status is 0 or an errno, as a file operation's is.
pub(crate) fn report_end(id: ProcessId, outcome: Result<(), Errno>, channel: &mut HostChannel) {
    let code = outcome.err().map_or(0, Errno::raw_os_error);
    report_without_process(id, ExitStatus::Exited(code as u8), channel);
}
