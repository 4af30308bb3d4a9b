//! A process that outlives a shutfast that is killed, to undo what its runs left.

use std::ffi::{CStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal};
use serde::{Deserialize, Serialize};
use shutfast_sys::is_ready;
use shutfast_sys::process::{self, Child};
use shutfast_sys::signals::Signals;

use crate::journal::Journal;
use crate::private::PrivateFolder;

/// The first argument with which the binary must call [`run_watchdog`].
pub const WATCHDOG: &str = "__watchdog";
/// It lacks the word "shutfast", so that `pkill -9 shutfast` spares it.
const NAME: &CStr = c"undo-watchdog";
/// A service manager sends these to every process at once.
const GROUP_SIGNALS: [Signal; 3] = [Signal::TERM, Signal::INT, Signal::HUP];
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
pub(crate) struct Watchdog {
    process: Child,
    /// A watchdog that is a fork waits for this to close.
    _lifeline: Option<UnixStream>,
}

/// How to execute the watchdog.
#[derive(Serialize, Deserialize)]
struct WatchdogCommand {
    arguments: [OsString; 2],
    env: Vec<(String, OsString)>,
}

impl WatchdogCommand {
    fn new(private: &PrivateFolder) -> Self {
        let folder = private.path().parent().unwrap_or(private.path());
        let inherited = |name: &str| Some((name.into(), std::env::var_os(name)?));
        Self {
            arguments: [std::process::id().to_string().into(), folder.into()],
            env: INHERITED.into_iter().filter_map(inherited).collect(),
        }
    }

    fn build(self) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("shutfast").arg(WATCHDOG).args(self.arguments);
        command.env_clear().envs(self.env);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command
    }
}

impl Watchdog {
    pub fn get(private: &PrivateFolder) -> io::Result<Arc<Self>> {
        let mut current = CURRENT.lock();
        if let Some(watchdog) = current.upgrade()
            && !watchdog.process.ends_within(Duration::ZERO)?
        {
            return Ok(watchdog);
        }
        let command = WatchdogCommand::new(private);
        let watchdog = if process::has_one_thread()? {
            Self::fork(&command)?
        } else {
            Self::execute(command)?
        };
        let watchdog = Arc::new(watchdog);
        *current = Arc::downgrade(&watchdog);
        Ok(watchdog)
    }

    fn execute(command: WatchdogCommand) -> io::Result<Self> {
        // In a group of its own, it is spared when the caller's whole group is killed.
        let child = command.build().process_group(0).spawn()?;
        Ok(Self {
            process: Child::own(Pid::from_child(&child)),
            _lifeline: None,
        })
    }

    /// Loading the binary again would add a fifth to a short run, so a fork does that only if it is needed.
    fn fork(command: &WatchdogCommand) -> io::Result<Self> {
        let (mut lifeline, theirs) = UnixStream::pair()?;
        lifeline.write_all(&postcard::to_stdvec(command).map_err(io::Error::other)?)?;
        let pid = process::fork_detached(0, None, theirs, |lifeline, detached| {
            let executed = detached.and_then(|()| execute_on_hang_up(lifeline));
            i32::from(executed.is_err())
        })?;
        let process = Child::own(pid);
        // Until it has its own session, a kill of the caller's group would take it too.
        lifeline.read_exact(&mut [0])?;
        Ok(Self {
            process,
            _lifeline: Some(lifeline),
        })
    }
}

fn execute_on_hang_up(mut lifeline: UnixStream) -> io::Result<()> {
    let _ignored = Signals::catch(&GROUP_SIGNALS)?;
    rustix::thread::set_name(NAME)?;
    rustix::process::chdir("/")?;
    lifeline.write_all(&[0])?;
    let mut message = Vec::new();
    lifeline.read_to_end(&mut message)?;
    let command: WatchdogCommand = postcard::from_bytes(&message).map_err(io::Error::other)?;
    Err(command.build().exec())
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
    let _ignored = Signals::catch(&GROUP_SIGNALS)?;
    rustix::thread::set_name(NAME)?;
    rustix::process::chdir("/")?;
    let handle = rustix::process::pidfd_open(owner, PidfdFlags::empty());
    if rustix::process::getppid() == Some(owner) {
        is_ready(handle?, PollFlags::IN, Duration::MAX)?;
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
