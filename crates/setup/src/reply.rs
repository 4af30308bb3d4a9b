//! How a process that is setting itself up answers its parent: with a value, or with the error that stopped it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shutfast_api::{Cause, Error};
use shutfast_protocol::wire;
use shutfast_sys::process;

use crate::error::SetupContext;

/// Set-up takes milliseconds, but a grant may be on a slow network file system.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
enum SetupReply<T> {
    Done(T),
    /// An [`Error`] is serialised without its cause, so the cause travels beside it.
    Failed(Error, Cause),
}

/// Tells the parent that a stage of set-up is done.
pub fn send_reply(
    channel: &UnixStream,
    value: impl Serialize,
    files: &[BorrowedFd],
) -> io::Result<()> {
    wire::send(channel, &SetupReply::Done(value), files)
}

fn send_error(channel: &UnixStream, error: Error) -> io::Result<()> {
    let cause = error.cause;
    wire::send(channel, &SetupReply::<()>::Failed(error, cause), &[])
}

/// Tells the parent why set-up failed, and ends this process.
pub fn exit_with_error(channel: &UnixStream, error: Error) -> ! {
    match send_error(channel, error) {
        Ok(()) => process::exit(1),
        // The parent sees the channel close, and refuses.
        Err(_) => process::exit(2),
    }
}

/// Waits for the child's next reply, or for the error that stopped it.
pub fn recv_reply<T: DeserializeOwned>(channel: &UnixStream) -> Result<(T, Vec<OwnedFd>), Error> {
    let action = "hear from the sandbox's first process";
    channel
        .set_read_timeout(Some(SETUP_TIMEOUT))
        .context(action)?;
    let (reply, files) = wire::receive(channel).context(action)?;
    channel.set_read_timeout(None).context(action)?;
    match reply {
        SetupReply::Done(value) => Ok((value, files)),
        SetupReply::Failed(error, cause) => Err(error.caused_by(cause)),
    }
}

/// Returns the child's error if it has sent one, since that is the reason for the parent's `own`.
pub fn first_error(channel: &UnixStream, own: Error) -> Error {
    let has_replied = rustix::io::ioctl_fionread(channel).is_ok_and(|bytes| bytes > 0);
    if has_replied && let Err(childs) = recv_reply::<()>(channel) {
        return childs;
    }
    own
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_childs_error_arrives_with_its_cause_and_takes_precedence() {
        let (parent, child) = UnixStream::pair().unwrap();
        let own = || Error::unavailable("a broken pipe", "retry");
        assert_eq!(first_error(&parent, own()), own());

        let sent = Error::unavailable("no namespace", "wait").caused_by(Cause::NamespacesUsedUp);
        send_error(&child, sent.clone()).unwrap();
        let received = first_error(&parent, own());
        assert_eq!(received.cause, Cause::NamespacesUsedUp);
        assert_eq!(received.message, sent.message);
    }
}
