//! Where a guest gets a terminal. A guest that has a tracer asks the tracer for one. It shares the host's
//! /dev/pts, where access to a new terminal would be access to all of the host's others.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::pty::OpenptFlags;
use shutfast_protocol::wire;

pub struct Terminals {
    /// The connection to the tracer, if the guest has one.
    pub tracer: Option<UnixStream>,
}

impl Terminals {
    /// Opens a terminal. Returns the controlling end, and the program's.
    pub fn open(&self) -> io::Result<[OwnedFd; 2]> {
        let Some(mut tracer) = self.tracer.as_ref() else {
            return open_pair();
        };
        tracer.write_all(&[0])?;
        let (errno, ends) = wire::receive(tracer)?;
        ends.try_into()
            .map_err(|_| io::Error::from_raw_os_error(errno))
    }
}

fn open_pair() -> io::Result<[OwnedFd; 2]> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let guest_end = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&guest_end)?;
    let program_end = rustix::pty::ioctl_tiocgptpeer(&guest_end, flags)?;
    Ok([guest_end, program_end])
}

/// The tracer's side: answers one request. Returns false if the guest has gone.
pub fn supply_terminal(mut guest: &UnixStream) -> io::Result<bool> {
    if guest.read(&mut [0])? == 0 {
        return Ok(false);
    }
    match open_pair() {
        Ok(ends) => wire::send(guest, &0i32, &ends.each_ref().map(AsFd::as_fd)),
        Err(error) => wire::send(guest, &shutfast_sys::errno_of(&error).raw_os_error(), &[]),
    }?;
    Ok(true)
}
