//! A process that outlives a shutfast that is killed, to undo what its runs left.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal};
use shutfast_sys::signals::Signals;

use crate::journal::Journal;
use crate::private::PrivateFolder;

/// The first argument with which the binary must call [`run_watchdog`].
pub const WATCHDOG: &str = "__watchdog";
/// A sandbox that outlasts this is left for the next run to recover.
const SANDBOX_END_TIMEOUT: Duration = Duration::from_secs(60);
/// The variables that say where the user's git settings are.
const INHERITED: [&str; 4] = [
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
];

static CURRENT: Mutex<Weak<Watchdog>> = Mutex::new(Weak::new());

/// One serves all of this process's sandboxes. Dropping the last handle ends it.
pub(crate) struct Watchdog(Mutex<Child>);

impl Watchdog {
    pub fn get(private: &PrivateFolder) -> io::Result<Arc<Self>> {
        let mut current = CURRENT.lock();
        if let Some(watchdog) = current.upgrade()
            && watchdog.0.lock().try_wait()?.is_none()
        {
            return Ok(watchdog);
        }
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("shutfast")
            .arg(WATCHDOG)
            .arg(std::process::id().to_string());
        command.arg(private.path().parent().unwrap_or(private.path()));
        command.env_clear();
        command.envs(
            INHERITED
                .into_iter()
                .filter_map(|name| Some((name, std::env::var_os(name)?))),
        );
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // In a group of its own, it is spared when the caller's whole group is killed.
        command.process_group(0);
        let watchdog = Arc::new(Self(Mutex::new(command.spawn()?)));
        *current = Arc::downgrade(&watchdog);
        Ok(watchdog)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let child = self.0.get_mut();
        if let Err(error) = child.kill().and_then(|()| child.wait()) {
            eprintln!("shutfast: could not end its watchdog: {error}");
        }
    }
}

/// Waits for the process that started this one to end, and then recovers its sandboxes' folders.
pub fn run_watchdog() -> io::Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(2).collect();
    let [owner, private_parent] = &arguments[..] else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let owner = owner
        .to_string_lossy()
        .parse()
        .ok()
        .and_then(Pid::from_raw)
        .ok_or(io::ErrorKind::InvalidInput)?;
    // A service manager sends these to every process at once.
    let _ignored = Signals::catch(&[Signal::TERM, Signal::INT, Signal::HUP])?;
    rustix::process::chdir("/")?;
    let handle = rustix::process::pidfd_open(owner, PidfdFlags::empty());
    if rustix::process::getppid() == Some(owner) {
        shutfast_sys::is_ready(handle?, PollFlags::IN, Duration::MAX)?;
    }

    let private = PrivateFolder::open_in(Path::new(private_parent))?;
    let abandoned = Journal::lock(&private)?.abandoned()?;
    let mut grace = Duration::ZERO;
    for processes in abandoned
        .iter()
        .filter_map(|baseline| baseline.processes.as_ref())
    {
        // One that has already gone may have been killed along with its owner.
        if processes.wait(Duration::ZERO) {
            grace = grace.max(processes.grace());
        }
        // The journal skips a sandbox that outlasts this, and leaves its undo to the next run.
        processes.wait(SANDBOX_END_TIMEOUT);
    }
    std::thread::sleep(grace);
    Journal::lock(&private)?.neighbours(None, None).map(drop)
}
