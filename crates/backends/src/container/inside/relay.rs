//! A pod's channel. The first process's own streams would be copied into the node's logs, and a process
//! started beside it could be killed by workloads. So a relay runs in a second container of the pod.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use shutfast_sys::is_ready;

const NAME: &str = "shutfast";
const HOLDER: u8 = b'h';
const RELAY: u8 = b'r';
/// A pod that no server comes for ends by itself.
const RELAY_TIMEOUT: Duration = Duration::from_secs(300);
const GUEST_TIMEOUT: Duration = Duration::from_secs(300);

/// Runs in the guest, and returns the channel. It stops listening before any workload exists.
pub(super) fn await_relay() -> io::Result<UnixStream> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(NAME)?)?;
    let mut relay = None;
    let mut is_held = false;
    loop {
        if is_held && let Some(relay) = relay.take() {
            return Ok(relay);
        }
        if !is_ready(&listener, PollFlags::IN, RELAY_TIMEOUT)? {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let (mut stream, _) = listener.accept()?;
        let mut role = [0];
        stream.read_exact(&mut role)?;
        match role {
            [RELAY] => relay = Some(stream),
            // The socket stays open until the guest ends, so its closing tells the holder to end.
            _ => {
                std::mem::forget(stream);
                is_held = true;
            }
        }
    }
}

fn connect(role: u8) -> io::Result<UnixStream> {
    let address = SocketAddr::from_abstract_name(NAME)?;
    let started = Instant::now();
    loop {
        match UnixStream::connect_addr(&address) {
            Err(_) if started.elapsed() < GUEST_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(20))
            }
            stream => {
                let mut stream = stream?;
                stream.write_all(&[role])?;
                return Ok(stream);
            }
        }
    }
}

/// The second container's first process, which lasts as long as the guest.
pub fn hold() -> io::Result<()> {
    io::copy(&mut connect(HOLDER)?, &mut io::sink()).map(drop)
}

/// Joins its standard streams to the guest.
pub fn relay() -> io::Result<()> {
    let guest = connect(RELAY)?;
    let to_guest = guest.try_clone()?;
    std::thread::Builder::new()
        .spawn(move || pass(io::stdin(), &to_guest).and(to_guest.shutdown(Shutdown::Write)))?;
    pass(guest, io::stdout())
}

fn pass(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut bytes = vec![0; 64 << 10];
    while let count @ 1.. = from.read(&mut bytes)? {
        to.write_all(&bytes[..count])?;
        to.flush()?;
    }
    Ok(())
}
