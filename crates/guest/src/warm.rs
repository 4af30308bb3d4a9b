//! A fork of the Python template that waits in the sandbox for a job. To the guest it is a workload.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::Pid;
use shutfast_jail::warm::{Company, WarmChild, take_on_rules};

use crate::protocol::Program;
use crate::start::Setting;

/// It goes in one write. A larger job starts cold.
const MOST_JOB_BYTES: usize = 100 << 10;

#[derive(Default)]
pub(crate) struct Spare {
    child: Option<WarmChild>,
    /// It has had a job, and its successor has yet to say who it is.
    is_awaited: bool,
    /// Whether the last program was given to a fork.
    pub was_used: bool,
}

impl Spare {
    pub fn new(child: Option<WarmChild>) -> Self {
        Self { child, ..Self::default() }
    }

    pub fn pid(&mut self) -> Option<Pid> {
        let child = self.child.as_mut()?;
        if self.is_awaited {
            let mut id = [0; 4];
            let is_whole = rustix::net::recv(&child.line, &mut id, RecvFlags::DONTWAIT) == Ok((4, 4));
            let id = Some(i32::from_ne_bytes(id)).filter(|id| is_whole && *id > 1)?;
            (child.pid, self.is_awaited) = (Pid::from_raw(id)?, false);
        }
        Some(child.pid)
    }

    /// `None` if the program must be started in the usual way, which is then as confined as a fork.
    pub fn start(&mut self, path: &Path, job: &Program, setting: Setting) -> io::Result<Option<Pid>> {
        let pid = if job.may_fork { self.pid().filter(|_| self.give(path, job, setting)) } else { None };
        self.was_used = pid.is_some();
        self.is_awaited |= self.was_used;
        let sole = self.child.take_if(|child| child.company == Company::Alone);
        if let Some(rules) = sole.and_then(|child| child.rules).filter(|_| pid.is_none()) {
            take_on_rules(&rules)?;
        }
        Ok(pid)
    }

    fn give(&mut self, path: &Path, job: &Program, setting: Setting) -> bool {
        let Some(child) = &self.child else { return false };
        let (tag, count) = (setting.tag.to_string(), job.argv.len().to_string());
        let has_successor: &[u8] = if child.company == Company::Shared { b"yes" } else { b"" };
        let env: Vec<_> = job.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let head = [
            tag.as_bytes(),
            has_successor,
            job.folder.as_bytes(),
            path.as_os_str().as_bytes(),
            count.as_bytes(),
        ];
        let words = head.into_iter().chain(job.argv.iter().map(|word| word.as_bytes()));
        let message = words.chain(env.iter().map(String::as_bytes)).collect::<Vec<_>>().join(&0);
        if message.len() > MOST_JOB_BYTES {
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
