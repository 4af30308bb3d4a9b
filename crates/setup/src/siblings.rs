//! How a process that forks siblings hands them to its parent, who owns and reaps them.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags};
use shutfast_protocol::wire;
use shutfast_sys::process::Child;
use shutfast_sys::{errno_of, procfs, signals};

const PAUSE_EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A process's id on the host, or an errno.
type SpawnAnswer = Result<i32, i32>;

/// Process 1 of a PID namespace in which siblings are forked. It only waits.
pub struct PauseProcess {
    process: Option<Child>,
    /// The process ends when this closes, even if the server was killed.
    lifeline: Option<OwnedFd>,
}

/// The outer error is a failure to hear the answer, and the inner one a failure to fork.
pub fn receive_child(channel: &UnixStream) -> io::Result<io::Result<(Child, Option<OwnedFd>)>> {
    let (answer, mut fds): (SpawnAnswer, _) = wire::receive(channel)?;
    match answer.map(Pid::from_raw) {
        Ok(Some(pid)) => Ok(Ok((Child::own(pid), fds.pop()))),
        Ok(None) => Err(io::ErrorKind::InvalidData.into()),
        Err(errno) => Ok(Err(io::Error::from_raw_os_error(errno))),
    }
}

impl PauseProcess {
    pub fn new(process: Child, lifeline: Option<OwnedFd>) -> Self {
        Self {
            process: Some(process),
            lifeline,
        }
    }
}

impl Drop for PauseProcess {
    /// It cannot finish while its namespace has a zombie. One is left if the launcher was killed before it could
    /// name a child, so the wait is bounded.
    fn drop(&mut self) {
        drop(self.lifeline.take());
        if let Some(process) = self.process.take()
            && !matches!(process.ends_within(PAUSE_EXIT_TIMEOUT), Ok(true))
        {
            process.kill_without_reaping();
        }
    }
}

/// The main function of a [`PauseProcess`].
pub fn wait_for_hang_up(mut lifeline: UnixStream, detached: io::Result<()>) -> i32 {
    // It inherits the child of a template that dies. As a zombie, that would keep a sandbox from ending.
    signals::leave_no_zombies();
    let named = detached.and_then(|()| Ok(rustix::thread::set_name(c"shutfast-pause")?));
    let waited = named.and_then(|()| lifeline.read_to_end(&mut Vec::new()));
    i32::from(waited.is_err())
}

/// Tells the parent of a new sibling, or of the failure to fork one.
pub fn answer(channel: &UnixStream, forked: io::Result<(Pid, Option<OwnedFd>)>) -> io::Result<()> {
    let (answer, fd): (SpawnAnswer, _) = match forked {
        Ok((pid, fd)) => (Ok(pid.as_raw_pid()), fd),
        Err(error) => (Err(errno_of(&error).raw_os_error()), None),
    };
    wire::send(channel, &answer, fd.as_ref().map(AsFd::as_fd).as_slice())
}

/// The host's /proc describes a pidfd by the host's numbers.
pub fn id_on_host(hosts_proc: BorrowedFd, pid: Pid) -> io::Result<Pid> {
    let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    let text = procfs::read_at(hosts_proc, format!("self/fdinfo/{}", handle.as_raw_fd()))?;
    let id = procfs::number(&text, "Pid:").and_then(|id| Pid::from_raw(id as i32));
    id.ok_or(io::ErrorKind::InvalidData.into())
}
