//! A fork of the Python template that waits in the sandbox for a job. To the guest it is a workload.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Pid, Signal};
use shutfast_launcher::Company;
use shutfast_protocol::Program;

use crate::context::WarmChild;
use crate::setting::Setting;

/// It goes in one write. A larger job starts cold.
const MAX_JOB_BYTES: usize = 100 << 10;
const MAX_NOTICES: usize = 64;

#[derive(Default)]
pub(crate) struct Spare {
    child: Option<WarmChild>,
    /// It has had a job, and its successor has yet to say who it is.
    is_awaited: bool,
    gone_cold: Vec<Pid>,
    /// Whether the last program was given to a fork.
    pub was_used: bool,
}

impl Spare {
    pub fn new(child: Option<WarmChild>) -> Self {
        Self {
            child,
            ..Self::default()
        }
    }

    /// A fork says its id when it is the successor, and minus its id when it starts Python afresh.
    fn listen(&mut self) {
        let Some(child) = &mut self.child else { return };
        let mut id = [0; 4];
        for _ in 0..MAX_NOTICES {
            if rustix::net::recv(&child.line, &mut id, RecvFlags::DONTWAIT) != Ok((4, 4)) {
                return;
            }
            let id = i32::from_ne_bytes(id);
            match Pid::from_raw(id.saturating_abs()).filter(|pid| !pid.is_init()) {
                Some(pid) if id > 0 => (child.pid, self.is_awaited) = (pid, false),
                gone_cold => {
                    self.gone_cold.truncate(MAX_NOTICES);
                    self.gone_cold.splice(..0, gone_cold);
                }
            }
        }
    }

    pub fn pid(&mut self) -> Option<Pid> {
        self.listen();
        self.child
            .as_ref()
            .filter(|_| !self.is_awaited)
            .map(|child| child.pid)
    }

    pub fn give_up(&mut self) {
        self.is_awaited = true;
    }

    pub fn has_gone_cold(&mut self, fork: Pid) -> bool {
        self.listen();
        self.gone_cold.contains(&fork)
    }

    /// `None` if the program must be started in the usual way, which is then as confined as a fork.
    pub fn start(
        &mut self,
        path: &Path,
        job: &Program,
        setting: Setting,
    ) -> io::Result<Option<Pid>> {
        // An earlier run may have stopped it.
        let is_awake = |pid: &Pid| rustix::process::kill_process(*pid, Signal::CONT).is_ok();
        let pid = self
            .pid()
            .filter(|pid| job.may_fork && is_awake(pid) && self.give(path, job, setting));
        self.was_used = pid.is_some();
        self.is_awaited |= self.was_used;
        let sole = self
            .child
            .as_mut()
            .filter(|child| child.company == Company::Alone && pid.is_none());
        sole.and_then(|child| child.rules.take())
            .as_ref()
            .map(|rules| shutfast_sys::landlock::restrict_self(rules.as_fd()))
            .transpose()?;
        Ok(pid)
    }

    fn give(&mut self, path: &Path, job: &Program, setting: Setting) -> bool {
        let Some(child) = &self.child else {
            return false;
        };
        let (tag, count) = (setting.tag.to_string(), job.argv.len().to_string());
        let has_successor: &[u8] = if child.company == Company::Shared {
            b"yes"
        } else {
            b""
        };
        let env: Vec<_> = job
            .env
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let head = [
            tag.as_bytes(),
            has_successor,
            job.folder.as_bytes(),
            path.as_os_str().as_bytes(),
            count.as_bytes(),
        ];
        let words = head
            .into_iter()
            .chain(job.argv.iter().map(|word| word.as_bytes()));
        let message = words
            .chain(env.iter().map(String::as_bytes))
            .collect::<Vec<_>>()
            .join(&0);
        if message.len() > MAX_JOB_BYTES {
            return false;
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&setting.stdio));
        let length = (message.len() as u32).to_le_bytes();
        let frame = [IoSlice::new(&length), IoSlice::new(&message)];
        let sent = rustix::net::sendmsg(
            &child.line,
            &frame,
            &mut attached,
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        );
        let is_whole = sent == Ok(length.len() + message.len());
        // Nothing more can be said to one that has half of a job.
        self.is_awaited |= !is_whole;
        is_whole
    }
}
