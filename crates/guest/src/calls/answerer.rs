//! Takes the calls that seccomp filters pass to the guest, and answers them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use libc::*;
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit};
use shutfast_sys::seccomp::NotifiedCall;
use shutfast_sys::{errno_of, keyed, procfs};

use super::caller::CallingThread;
use super::open::PendingOpen;
use super::rename::{FolderRename, MovingFork};
use super::{affinity, buffers, chmod, fallocate, memfd, sysinfo};

/// Each holds up to two of the guest's descriptors.
const MAX_WAITING_OPENS: usize = 128;
/// The hard `RLIMIT_RSS` of a process that has Landlock rules of its own. Linux does not enforce this limit. It is
/// inherited as the rules are, and cannot be raised.
const SELF_CONFINED: u64 = 1 << 62;
/// The kernel restarts a call that returns this, or fails it with EINTR, as the signal's handler asks.
const ERESTARTSYS: i32 = 512;

#[derive(Default)]
pub struct CallAnswerer {
    /// The bytes of memory that `sysinfo` reports.
    pub memory: Option<u64>,
    /// The device of a file system that ends with the sandbox.
    pub private_device: Option<u64>,
    /// The device of the root, if that is an image's. Its files are on the host's disk.
    pub image_device: Option<u64>,
    /// The line to the host's `serve_opener`, in a warm instance.
    pub opener: Option<UnixStream>,
    /// One for each filter.
    listeners: Vec<Rc<OwnedFd>>,
    waiting: Vec<(NotifiedCall, PendingOpen)>,
    /// Folders are moved one at a time, since one may be inside another.
    moving: Option<(NotifiedCall, MovingFork)>,
    /// The renames of folders that wait for their turn.
    queued: VecDeque<NotifiedCall>,
}

enum CallReply {
    Done,
    File {
        file: OwnedFd,
        close_on_exec: bool,
    },
    /// The kernel makes the call, which is harmless whatever its arguments are.
    Proceed,
    Open(PendingOpen),
    Move(MovingFork),
    Queue,
}

impl CallAnswerer {
    pub fn listen(&mut self, listener: OwnedFd) {
        self.listeners.push(listener.into());
    }

    /// Each is readable when a workload waits in a call.
    pub(crate) fn listeners(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.listeners.iter().map(|listener| listener.as_fd())
    }

    pub(crate) fn needs_timer(&self) -> bool {
        !self.waiting.is_empty() || self.moving.is_some()
    }

    /// `states` has an entry for each of [`Self::listeners`].
    pub(crate) fn advance(&mut self, states: &[PollFlags]) -> io::Result<()> {
        for (listener, state) in std::mem::take(&mut self.listeners).into_iter().zip(states) {
            if state.contains(PollFlags::IN) {
                let call = NotifiedCall::receive(&listener);
                unless_caller_left(call.and_then(|call| self.answer(call)))?;
            }
            // A hang-up means that no process has that filter any more.
            if !state.contains(PollFlags::HUP) {
                self.listeners.push(listener);
            }
        }
        for (call, open) in std::mem::take(&mut self.waiting) {
            unless_caller_left(self.continue_open(call, open))?;
        }
        if let Some((call, fork)) = self.moving.take() {
            unless_caller_left(self.continue_move(call, fork))?;
        }
        while self.moving.is_none()
            && let Some(call) = self.queued.pop_front()
        {
            unless_caller_left(self.answer(call))?;
        }
        Ok(())
    }

    fn answer(&mut self, call: NotifiedCall) -> io::Result<()> {
        let caller = CallingThread::reach(call.caller, self.opener.as_ref());
        // Until now, the caller's id could have passed to another thread.
        call.confirm_waiting()?;
        match self.decide(&call, caller.as_ref()) {
            Ok(CallReply::Done) => call.return_zero(),
            Ok(CallReply::Proceed) => call.proceed(),
            Ok(CallReply::File {
                file,
                close_on_exec,
            }) => give_file(&call, &file, close_on_exec),
            Ok(CallReply::Open(open)) => {
                self.waiting.push((call, open));
                Ok(())
            }
            Ok(CallReply::Move(fork)) => {
                self.moving = Some((call, fork));
                Ok(())
            }
            Ok(CallReply::Queue) => {
                self.queued.retain(|call| call.confirm_waiting().is_ok());
                self.queued.push_back(call);
                Ok(())
            }
            Err(errno) => call.return_error(errno.raw_os_error()),
        }
    }

    /// If the caller is out of reach, each call gets the answer of a filter that has no listener.
    #[allow(non_upper_case_globals)]
    fn decide(
        &self,
        call: &NotifiedCall,
        caller: Option<&CallingThread>,
    ) -> Result<CallReply, Errno> {
        let arguments = call.arguments;
        match (call.number, caller) {
            (SYS_memfd_create, _) => {
                let flags = arguments[1] as u32;
                return Ok(CallReply::File {
                    file: memfd::create(caller, self.private_folder(), arguments[0], flags)?,
                    close_on_exec: flags & MFD_CLOEXEC != 0,
                });
            }
            (SYS_landlock_restrict_self, _) => {
                mark_self_confined(call.caller)?;
                return Ok(CallReply::Proceed);
            }
            (number, Some(caller)) if is_open(number) && !is_self_confined(call.caller)? => {
                let is_in_image = self.image_device.is_some();
                let open = PendingOpen::new(caller, number, arguments, is_in_image)?;
                return Ok(CallReply::Open(open));
            }
            (SYS_openat2, _) => return Err(Errno::NOSYS),
            (number, _) if is_open(number) => return Err(Errno::PERM),
            (SYS_sysinfo, _) => match caller.zip(self.memory) {
                Some((caller, memory)) => sysinfo::fill_sysinfo(caller, arguments[0], memory)?,
                None => return Ok(CallReply::Proceed),
            },
            (SYS_setsockopt, Some(caller)) => buffers::set_buffer_size(caller, arguments)?,
            (SYS_setsockopt, None) => {}
            (SYS_fallocate, Some(caller)) => {
                fallocate::allocate(caller, arguments, self.private_device)?
            }
            (SYS_fallocate, None) => return Err(Errno::OPNOTSUPP),
            (SYS_sched_setaffinity, Some(caller)) => affinity::set_affinity(caller, arguments)?,
            (SYS_sched_setaffinity, None) => return Err(Errno::PERM),
            (number, _) if keyed::CHMODS.contains(&number) => {
                let caller = caller.ok_or(Errno::PERM)?;
                chmod::change_mode(
                    caller,
                    number,
                    arguments,
                    self.private_device,
                    self.image_device,
                )?
            }
            (number, _) if keyed::RENAMES.contains(&number) => {
                let reply = caller.and_then(|caller| self.help_rename(call, caller));
                return Ok(reply.unwrap_or(CallReply::Proceed));
            }
            _ => return Err(Errno::NOSYS),
        }
        Ok(CallReply::Done)
    }

    /// Returns `None` to leave the call to the kernel, which then also finds any error.
    fn help_rename(&self, call: &NotifiedCall, caller: &CallingThread) -> Option<CallReply> {
        let rename = FolderRename::of(caller, call.number, call.arguments).ok()??;
        if is_self_confined(call.caller).ok()? {
            return None;
        }
        if self.moving.is_some() {
            return Some(CallReply::Queue);
        }
        match rename.attempt() {
            Ok(()) => Some(CallReply::Done),
            Err(Errno::XDEV) => rename.start_fork().ok().map(CallReply::Move),
            Err(_) => None,
        }
    }

    fn continue_move(&mut self, call: NotifiedCall, fork: MovingFork) -> io::Result<()> {
        match fork.outcome() {
            Some(0) => call.return_zero(),
            Some(errno) => call.return_error(errno),
            None => {
                if call.confirm_waiting().is_err() {
                    fork.cancel()?;
                }
                self.moving = Some((call, fork));
                Ok(())
            }
        }
    }

    /// A folder on the file system of [`Self::private_device`].
    fn private_folder(&self) -> &'static str {
        self.image_device.map_or("/", |_| "/run/")
    }

    fn continue_open(&mut self, call: NotifiedCall, mut open: PendingOpen) -> io::Result<()> {
        call.confirm_waiting()?;
        match open.attempt() {
            Ok(Some(file)) => give_file(&call, &file, open.how.flags.contains(OFlags::CLOEXEC)),
            Err(errno) => call.return_error(errno.raw_os_error()),
            Ok(None) if self.waiting.len() >= MAX_WAITING_OPENS => call.return_error(ENFILE),
            Ok(None) => match self.interruption(call.caller) {
                Some(errno) => call.return_error(errno),
                None => {
                    self.waiting.push((call, open));
                    Ok(())
                }
            },
        }
    }

    /// The error with which a waiting call ends, if its thread has a signal to handle. Only a fatal signal wakes
    /// a thread whose call has been received.
    fn interruption(&self, thread: Pid) -> Option<i32> {
        let status = CallingThread::reach(thread, self.opener.as_ref())?
            .status()
            .ok()?;
        let signals = |key| u64::from_str_radix(procfs::field(&status, key)?, 16).ok();
        let unblocked = !signals("SigBlk:")?;
        let is_alone = procfs::number(&status, "Threads:") == Some(1);
        if signals("SigPnd:")? & unblocked != 0 {
            return Some(ERESTARTSYS);
        }
        // Another thread may take the process's signal first, and the kernel would then not replace ERESTARTSYS.
        let errno = if is_alone { ERESTARTSYS } else { EINTR };
        (signals("ShdPnd:")? & unblocked != 0).then_some(errno)
    }
}

fn is_open(call: i64) -> bool {
    call == SYS_openat2 || keyed::OPENS.contains(&call)
}

fn give_file(call: &NotifiedCall, file: &OwnedFd, close_on_exec: bool) -> io::Result<()> {
    // This fails if the caller has no room for another descriptor.
    call.return_file(file.as_fd(), close_on_exec)
        .or_else(|error| call.return_error(errno_of(&error).raw_os_error()))
}

/// A caller that was interrupted or killed needs no answer.
fn unless_caller_left(answered: io::Result<()>) -> io::Result<()> {
    match answered {
        Err(error) if error.raw_os_error() == Some(ENOENT) => Ok(()),
        result => result,
    }
}

fn is_self_confined(thread: Pid) -> Result<bool, Errno> {
    let limit = shutfast_sys::exec::hard_limit_of(thread, Resource::Rss);
    Ok(limit.map_err(|error| errno_of(&error))? <= SELF_CONFINED)
}

fn mark_self_confined(thread: Pid) -> Result<(), Errno> {
    if !is_self_confined(thread)? {
        let mark = Rlimit {
            current: Some(SELF_CONFINED),
            maximum: Some(SELF_CONFINED),
        };
        rustix::process::prlimit(Some(thread), Resource::Rss, mark)?;
    }
    Ok(())
}
