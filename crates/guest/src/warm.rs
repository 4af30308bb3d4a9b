//! A fork of the Python template that waits in the instance for a program. To the guest it is a workload.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Pid, Signal};
use shutfast_protocol::{Lifetime, Program};

use crate::context::WarmChild;
use crate::program_setup::ProgramSetup;

/// A request goes in one write. A program that needs a larger one starts cold.
const MAX_REQUEST_BYTES: usize = 100 << 10;
const MAX_NOTICES: usize = 64;

#[derive(Default)]
pub(crate) struct WarmFork {
    child: Option<WarmChild>,
    /// The fork has been used or given up, and no successor has yet sent its id.
    is_unavailable: bool,
    /// The forks that had to start Python afresh, the latest first.
    gone_cold: Vec<Pid>,
    /// Whether the last program was given to a fork.
    pub was_used: bool,
}

impl WarmFork {
    pub fn new(child: Option<WarmChild>) -> Self {
        Self {
            child,
            ..Self::default()
        }
    }

    /// A fork sends its id when it is the successor, and minus its id when it starts Python afresh.
    fn read_notices(&mut self) {
        let Some(child) = &mut self.child else { return };
        let mut id = [0; 4];
        for _ in 0..MAX_NOTICES {
            if rustix::net::recv(&child.line, &mut id, RecvFlags::DONTWAIT) != Ok((4, 4)) {
                return;
            }
            let id = i32::from_ne_bytes(id);
            match Pid::from_raw(id.saturating_abs()).filter(|pid| !pid.is_init()) {
                Some(pid) if id > 0 => {
                    child.pid = pid;
                    self.is_unavailable = false;
                }
                Some(pid) => {
                    self.gone_cold.truncate(MAX_NOTICES);
                    self.gone_cold.insert(0, pid);
                }
                None => {}
            }
        }
    }

    /// The id of the fork that is waiting, if one is.
    pub fn pid(&mut self) -> Option<Pid> {
        self.read_notices();
        self.child
            .as_ref()
            .filter(|_| !self.is_unavailable)
            .map(|child| child.pid)
    }

    pub fn give_up(&mut self) {
        self.is_unavailable = true;
    }

    pub fn has_gone_cold(&mut self, fork: Pid) -> bool {
        self.read_notices();
        self.gone_cold.contains(&fork)
    }

    /// Gives a program to the fork. Returns `None` if the program must be started in the usual way, which is then as confined as a fork.
    pub fn start(
        &mut self,
        path: &Path,
        program: &Program,
        setup: ProgramSetup,
    ) -> io::Result<Option<Pid>> {
        self.was_used = false;
        if let Some(pid) = self.pid()
            && program.may_fork
        {
            // An earlier run may have stopped the fork. One that cannot be signalled is not used.
            let is_running = rustix::process::kill_process(pid, Signal::CONT).is_ok();
            if is_running && self.send_request(path, program, setup) {
                self.was_used = true;
                self.is_unavailable = true;
                return Ok(Some(pid));
            }
        }
        // The guest takes on the fork's rules, so that the program inherits them.
        if let Some(child) = &mut self.child
            && child.lifetime == Lifetime::OneShot
            && let Some(rules) = child.rules.take()
        {
            shutfast_sys::keyed::restrict_self(rules.as_fd())?;
        }
        Ok(None)
    }

    /// Returns whether the fork was sent the whole request.
    fn send_request(&mut self, path: &Path, program: &Program, setup: ProgramSetup) -> bool {
        let Some(child) = &self.child else {
            return false;
        };
        let tag = setup.tag.to_string();
        let count = program.argv.len().to_string();
        let has_successor: &[u8] = if child.lifetime == Lifetime::Persistent {
            b"yes"
        } else {
            b""
        };
        let env: Vec<_> = program
            .env
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let mut words = vec![
            tag.as_bytes(),
            has_successor,
            program.folder.as_bytes(),
            path.as_os_str().as_bytes(),
            count.as_bytes(),
        ];
        words.extend(program.argv.iter().map(|word| word.as_bytes()));
        words.extend(env.iter().map(String::as_bytes));
        let message = words.join(&0);
        if message.len() > MAX_REQUEST_BYTES {
            return false;
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&setup.stdio));
        let length = (message.len() as u32).to_le_bytes();
        let frame = [IoSlice::new(&length), IoSlice::new(&message)];
        let sent = rustix::net::sendmsg(
            &child.line,
            &frame,
            &mut attached,
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        );
        let is_whole = sent == Ok(length.len() + message.len());
        // A fork that has half of a request cannot be sent another.
        self.is_unavailable |= !is_whole;
        is_whole
    }
}
