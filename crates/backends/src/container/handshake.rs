//! The host's side of the first messages with a container's guest: a greeting, a plan and a readback.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use shutfast_api::text::quoted;
use shutfast_api::{Error, Guarantee};
use shutfast_policy::Policy;
use shutfast_protocol::{Decoder, encode, greeting};

use super::messages::{ContainerPlan, ContainerReadback, Kernel};

const MAX_READBACK_BYTES: usize = 1 << 20;

pub(crate) enum HandshakeError {
    /// The container did not start, or ended. Whoever made it may know why.
    NoAnswer(io::Error),
    /// The guest answered, and the container is not acceptable.
    Refused(Error),
}

pub(crate) fn random() -> Result<u64, Error> {
    getrandom::u64().map_err(|error| {
        Error::unavailable(
            format_args!("no random numbers: {error}"),
            "allow getrandom",
        )
    })
}

/// What the policy itself asks of a container.
pub(crate) fn base_plan(policy: &Policy, uid: u32) -> ContainerPlan {
    ContainerPlan {
        uid,
        private_network: policy.requires(Guarantee::Network),
        with_proxy: !policy.network.allow.is_empty(),
        allow_list: policy.requires(Guarantee::Syscalls),
        max_tasks: policy.requires(Guarantee::Pids).then(|| max_tasks(policy)),
        host: Kernel::seen_from_here(),
        ..ContainerPlan::default()
    }
}

/// The policy's limit on processes, plus one for the guest.
pub(crate) fn max_tasks(policy: &Policy) -> u64 {
    u64::from(policy.limits.pids.0) + 1
}

pub(crate) fn await_greeting(
    mut channel: &UnixStream,
    timeout: Duration,
) -> Result<(), HandshakeError> {
    let expected = greeting();
    let mut heard = vec![0; expected.len()];
    channel
        .set_read_timeout(Some(timeout))
        .and_then(|()| channel.read_exact(&mut heard))
        .map_err(HandshakeError::NoAnswer)?;
    if heard != expected.as_bytes() {
        let heard = quoted(String::from_utf8_lossy(&heard).trim());
        let expected = quoted(expected.trim());
        let cause =
            format!("what started is not this version's guest: it said {heard}, not {expected}");
        return Err(HandshakeError::Refused(Error::unavailable(
            cause,
            "use a real engine, and a guest image of this version",
        )));
    }
    Ok(())
}

/// Sends the plan and waits for the guest's readback, within the timeout that `await_greeting` set.
pub(crate) fn exchange_plan(
    mut channel: &UnixStream,
    plan: &ContainerPlan,
) -> Result<ContainerReadback, HandshakeError> {
    let mut ask = || {
        let mut frame = Vec::new();
        let mut answer = Decoder::new(MAX_READBACK_BYTES);
        encode(plan, &mut frame);
        channel.write_all(&frame)?;
        while answer.fill(channel.as_fd())? {
            if let Some(readback) = answer.next_frame::<Result<ContainerReadback, Error>>()? {
                channel.set_read_timeout(None)?;
                return Ok(readback);
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    };
    ask()
        .map_err(HandshakeError::NoAnswer)?
        .map_err(HandshakeError::Refused)
}
