//! The holder: a process that stops an instance's tasks with ptrace, and then sleeps. The kernel lets them go
//! when it ends.
//!
//! It is not a thread of the server, since a workload can make an attach block, and only a process can be killed.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::process::Pid;
use shutfast_launcher::{EntryPoint, SpawnMode, SpawnRequest};
use shutfast_protocol::wire;
use shutfast_sys::process::Child;
use shutfast_sys::{errno_of, ptrace};

use super::walk::{HOLD_TIMEOUT, ObservedTask, Restraint, hold_descendants};

pub(crate) const ENTRY_POINT: EntryPoint = EntryPoint {
    name: "pause",
    namespaces: 0,
    main: |channel, detached| detached.and_then(|()| serve(&channel)).is_err().into(),
};

/// Returns once every workload is held. Nothing more is sent on the channel, which closes if the holder ends.
pub(super) fn start(guest: i32, spared: Vec<i32>) -> io::Result<(Child, UnixStream)> {
    let (process, channel) = SpawnRequest::new(SpawnMode::Exec, ENTRY_POINT).spawn()?;
    wire::send(&channel, &(guest, spared), &[])?;
    channel.set_read_timeout(Some(2 * HOLD_TIMEOUT))?;
    let (failure, _): (Option<String>, _) = wire::receive(&channel)
        .map_err(|error| io::Error::other(format!("its holder did not answer: {error}")))?;
    match failure {
        None => Ok((process, channel)),
        Some(cause) => Err(io::Error::other(cause)),
    }
}

fn serve(mut channel: &UnixStream) -> io::Result<()> {
    rustix::thread::set_name(c"shutfast-holder")?;
    let ((guest, spared), _): ((i32, Vec<i32>), _) = wire::receive(channel)?;
    let held = hold_descendants(guest, &spared, &Attachment(rustix::process::getpid()));
    wire::send(channel, &held.err().map(|error| error.to_string()), &[])?;
    // This returns only if the server dies.
    channel.read_exact(&mut [0])
}

/// It has the holder's own id.
struct Attachment(Pid);

impl Restraint for Attachment {
    fn apply(&self, task: &ObservedTask) -> io::Result<bool> {
        match task.tracer() {
            Some(tracer) if tracer == self.0 => return Ok(task.is_stopped_by(tracer)),
            Some(_) => {
                let cause = "one of its processes is being traced, as by a debugger, and the server has no cgroup to freeze";
                return Err(io::Error::other(cause));
            }
            None => {}
        }
        match ptrace::seize_and_stop(Pid::from_raw(task.id).ok_or(Errno::SRCH)?) {
            Err(error) if errno_of(&error) == Errno::PERM => {
                // Its id may just have passed to another thread, by an exec.
                let now = ObservedTask::read(task.id)?;
                if now.has_ended() || now.tracer().is_some() {
                    return Ok(false);
                }
                let cause = "the host does not allow ptrace of one of its processes (see kernel.yama.ptrace_scope), and the server has no cgroup to freeze";
                Err(io::Error::other(cause))
            }
            seized => seized.map(|()| false),
        }
    }
}
