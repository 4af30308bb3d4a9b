//! Where a guest gets a terminal. Under a tracer it cannot open one, because Landlock could grant a new
//! terminal only together with the host's others.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::pty::OpenptFlags;
use shutfast_protocol::wire;

pub struct Terminals {
    pub tracer: Option<UnixStream>,
}

impl Terminals {
    /// The controlling end, and the program's.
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
    let ours = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&ours)?;
    let theirs = rustix::pty::ioctl_tiocgptpeer(&ours, flags)?;
    Ok([ours, theirs])
}

/// The tracer's side: answers one request. False if the guest has gone.
pub fn supply_terminal(mut guest: &UnixStream) -> io::Result<bool> {
    if guest.read(&mut [0])? == 0 {
        return Ok(false);
    }
    match open_pair() {
        Ok(ends) => wire::send(guest, &0i32, &ends.each_ref().map(AsFd::as_fd)),
        Err(error) => wire::send(guest, &shutfast_sys::errno_of(&error).raw_os_error(), &[]),
    }
    .map(|()| true)
}
