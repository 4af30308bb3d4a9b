//! A task that is stopped in a system call, and what the tracer can make it do: run another call, take a
//! descriptor, or give one.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::io::{Errno, Result};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags, SocketType,
};
use rustix::process::Pid;
use shutfast_guest::calls::CallingThread;
use shutfast_sys::errno_of;
use shutfast_sys::ptrace::{self, TraceEvent, TracedCall};
use shutfast_sys::registers::Registers;

use super::events::Events;
use super::path_calls::PathCall;

/// The filter sends `dup3` to its listener if this is the new descriptor, which no process can have.
pub(crate) const HAND_OVER_DESCRIPTOR: u32 = 0x7FFF_5F5F;
/// Go's stacks are small, and promise about this much beneath the pointer.
const MAX_STACK_BYTES: u64 = 320;
/// With these results the kernel starts an interrupted call again. They never reach a program.
const RESTART_RESULTS: std::ops::RangeInclusive<i64> = -516..=-512;

/// How a call ends.
pub(super) enum Answer {
    /// The kernel makes the call. Either Landlock judges it, or it was judged from its registers alone.
    Proceed,
    /// The call is not made, and returns this.
    Return(Result<u64>),
    /// The kernel makes this call instead. It too must be safe whatever the task's memory holds by then.
    Replace(TracedCall, FollowUp),
    /// The task makes its call again.
    Repeat,
}

/// What the tracer does when a replacement returns.
#[derive(Clone, Copy)]
pub(super) enum FollowUp {
    Nothing,
    /// It makes this call itself if Landlock denied it only for want of a rule.
    MakeIfDenied(PathCall),
    /// It tells the caller the address from which a connection was accepted.
    GivePeerAddress,
}

/// A call whose replacement is running.
pub(super) struct ReplacedCall {
    call: TracedCall,
    registers: Registers,
    mappings: Vec<[u64; 2]>,
    pub follow_up: FollowUp,
}

pub(super) struct Tracee<'a> {
    /// The call as the task made it.
    pub call: TracedCall,
    /// They are read before the first change, which most calls never need.
    registers: Option<Registers>,
    /// `None` if the task is undumpable.
    thread: Option<Rc<CallingThread<'static>>>,
    events: &'a mut Events,
    /// The task is stopped at the end of a call, and not at the start.
    has_returned: bool,
    /// The task was killed meanwhile, or did not come back to its call.
    is_lost: bool,
    /// Job control stopped the task meanwhile, and it was made to go on.
    owes_stop: bool,
    /// The task's own signal mask, while all signals are blocked.
    signal_mask: Option<u64>,
    stack_used: u64,
    /// The address and length of each mapping that holds the tracer's data.
    mappings: Vec<[u64; 2]>,
}

impl<'a> Tracee<'a> {
    pub fn at_return(
        replaced: ReplacedCall,
        thread: Option<Rc<CallingThread<'static>>>,
        events: &'a mut Events,
    ) -> Self {
        Self {
            has_returned: true,
            mappings: replaced.mappings,
            registers: Some(replaced.registers),
            ..Self::at_start(replaced.call, thread, events)
        }
    }

    pub fn at_start(
        call: TracedCall,
        thread: Option<Rc<CallingThread<'static>>>,
        events: &'a mut Events,
    ) -> Self {
        Self {
            call,
            registers: None,
            thread,
            events,
            has_returned: false,
            is_lost: false,
            owes_stop: false,
            signal_mask: None,
            stack_used: 0,
            mappings: Vec::new(),
        }
    }

    fn id(&self) -> Pid {
        self.call.caller
    }

    fn registers(&mut self) -> io::Result<Registers> {
        let registers = self
            .registers
            .map_or_else(|| Registers::read(self.id()), Ok)?;
        self.registers = Some(registers);
        Ok(registers)
    }

    /// The task's memory and descriptors.
    pub fn thread(&self) -> Result<&CallingThread<'static>> {
        self.thread.as_deref().ok_or(Errno::PERM)
    }

    /// Copies bytes into the task's memory, for the rest of this call. The task's other threads can change them.
    pub fn write_data(&mut self, bytes: &[u8]) -> Result<u64> {
        let length = bytes.len() as u64;
        let used = self.stack_used + length.next_multiple_of(16);
        let registers = self.registers().map_err(|error| errno_of(&error))?;
        let address = (registers.stack_end() & !15).wrapping_sub(used);
        // The write fails where the stack has not yet grown that far.
        if used <= MAX_STACK_BYTES && self.thread()?.write(address, bytes).is_ok() {
            self.stack_used = used;
            return Ok(address);
        }
        let protection = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let address = self.run(libc::SYS_mmap, [0, length, protection, flags, u64::MAX, 0])?;
        self.mappings.push([address, length]);
        self.thread()?.write(address, bytes)?;
        Ok(address)
    }

    pub fn write_path(&mut self, path: &[u8]) -> Result<u64> {
        self.write_data(&[path, b"\0"].concat())
    }

    /// Puts a copy of `file` among the task's descriptors, and returns its number.
    pub fn give_file(&mut self, file: BorrowedFd, close_on_exec: bool) -> Result<u64> {
        loop {
            self.begin(libc::SYS_dup3, [0, HAND_OVER_DESCRIPTOR.into(), 0, 0, 0, 0])?;
            let handed = self.events.hand_over(self.call.caller, file, close_on_exec);
            self.is_lost = handed.is_err();
            handed.map_err(|error| errno_of(&error))?;
            match self.await_result() {
                // Job control interrupted the wait for the listener.
                Err(errno) if RESTART_RESULTS.contains(&-i64::from(errno.raw_os_error())) => {}
                result => return result,
            }
        }
    }

    /// The open file behind one of the task's descriptors. Docker denies `pidfd_getfd`, so the task is made to
    /// send it. Another thread can have some other file of the task's sent instead.
    pub fn take_file(&mut self, descriptor: i32) -> Result<OwnedFd> {
        // A datagram socket, which the task could keep, would reach any socket of the host by name.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        let message = self.write_message(descriptor)?;
        let socket = self.give_file(theirs.as_fd(), true)?;
        let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as u64;
        let sent = self.run(libc::SYS_sendmsg, [socket, message, flags, 0, 0, 0]);
        self.run(libc::SYS_close, [socket, 0, 0, 0, 0, 0])?;
        sent?;
        receive_descriptor(&ours)
    }

    /// Writes a `struct msghdr` that sends one byte and this descriptor.
    fn write_message(&mut self, descriptor: i32) -> Result<u64> {
        const CONTROL_BYTES: u64 = 20;
        let kind = u64::from(libc::SOL_SOCKET as u32) | u64::from(libc::SCM_RIGHTS as u32) << 32;
        let control = self.write_words(&[CONTROL_BYTES, kind, (descriptor as u32).into()])?;
        let vector = self.write_words(&[control, 1])?;
        self.write_words(&[0, 0, vector, 1, control, CONTROL_BYTES, 0])
    }

    pub fn write_words(&mut self, words: &[u64]) -> Result<u64> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.write_data(&bytes)
    }

    /// Has the task make a call that does not block.
    fn run(&mut self, number: i64, arguments: [u64; 6]) -> Result<u64> {
        self.begin(number, arguments)?;
        self.await_result()
    }

    fn begin(&mut self, number: i64, arguments: [u64; 6]) -> Result<()> {
        let begun = self.return_to_start().and_then(|()| {
            self.registers()?.replace_call(number, arguments)?;
            ptrace::resume_until_return(self.id())
        });
        begun.map_err(|error| errno_of(&error))
    }

    fn await_result(&mut self) -> Result<u64> {
        let returned = self
            .await_event(TraceEvent::Returned)
            .and_then(|()| ptrace::call_result(self.id()));
        self.has_returned = true;
        match returned.map_err(|error| errno_of(&error))? {
            errno @ -4095..0 => Err(Errno::from_raw_os_error(-errno as i32)),
            value => Ok(value as u64),
        }
    }

    /// Brings the task to the start of its own call, with its signals blocked so that no handler runs on the way.
    fn return_to_start(&mut self) -> io::Result<()> {
        if self.is_lost {
            return Err(Errno::SRCH.into());
        }
        if self.signal_mask.is_none() {
            self.signal_mask = Some(ptrace::swap_signal_mask(self.id(), u64::MAX)?);
        }
        if self.has_returned {
            self.registers()?.rewind()?;
            ptrace::resume(self.id(), 0)?;
            self.await_event(TraceEvent::Asked)?;
            self.has_returned = false;
        }
        Ok(())
    }

    /// Any other event is left for the tracer's loop, and ends the work on this call.
    fn await_event(&mut self, expected: TraceEvent) -> io::Result<()> {
        let task = self.id();
        self.is_lost = true;
        let event = loop {
            match self.events.wait_for(task)? {
                // Only SIGSTOP and SIGCONT cannot be blocked. Half of the work may be done, so they must wait.
                TraceEvent::Paused(signal @ (0 | libc::SIGSTOP)) => ptrace::resume(task, signal)?,
                TraceEvent::Stopped => {
                    self.owes_stop = true;
                    ptrace::resume(task, 0)?;
                }
                event => break event,
            }
        };
        if event == expected {
            self.is_lost = false;
            return Ok(());
        }
        self.events.keep(task, event);
        // After an exec, the id is another thread's.
        if !matches!(event, TraceEvent::Ended | TraceEvent::Executed) {
            self.restore_signals()?;
        }
        Err(Errno::SRCH.into())
    }

    /// Gives the task back its signal mask, and any stop that it was kept from.
    fn restore_signals(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.owes_stop) {
            ptrace::interrupt(self.id())?;
        }
        if let Some(mask) = self.signal_mask.take() {
            ptrace::swap_signal_mask(self.id(), mask)?;
        }
        Ok(())
    }

    /// Lets the task go on. The result is to be kept until the task's next [`TraceEvent::Returned`].
    pub fn finish(mut self, answer: Answer) -> io::Result<Option<ReplacedCall>> {
        let result = match answer {
            _ if self.is_lost => return Ok(None),
            Answer::Replace(call, follow_up) => return self.replace(call, follow_up).map(Some),
            Answer::Proceed if self.has_returned => {
                let call = self.call;
                return self.replace(call, FollowUp::Nothing).map(Some);
            }
            Answer::Proceed => return ptrace::resume(self.id(), 0).map(|()| None),
            Answer::Return(Ok(value)) => Some(value as i64),
            Answer::Return(Err(errno)) => Some(-i64::from(errno.raw_os_error())),
            Answer::Repeat => None,
        };
        self.unmap();
        if self.is_lost {
            return Ok(None);
        }
        self.restore_signals()?;
        match result.filter(|result| !RESTART_RESULTS.contains(result)) {
            Some(result) => self.registers()?.skip_call(result)?,
            None => self.registers()?.rewind()?,
        }
        ptrace::resume(self.id(), 0).map(|()| None)
    }

    /// Lets the task go on with the result of the replacement that has just returned.
    pub fn finish_with(mut self, result: i64) -> io::Result<Option<ReplacedCall>> {
        if !RESTART_RESULTS.contains(&result) {
            return self.finish(Answer::Return(Ok(result as u64)));
        }
        // Only the kernel knows whether the signal's handler allows a restart. Any mapping stays.
        self.registers()?.restore(result)?;
        ptrace::resume(self.id(), 0).map(|()| None)
    }

    fn replace(mut self, call: TracedCall, follow_up: FollowUp) -> io::Result<ReplacedCall> {
        if self.has_returned {
            self.return_to_start()?;
        }
        self.restore_signals()?;
        self.registers()?
            .replace_call(call.number, call.arguments)?;
        ptrace::resume_until_return(self.id())?;
        Ok(ReplacedCall {
            call: self.call,
            registers: self.registers()?,
            mappings: self.mappings,
            follow_up,
        })
    }

    fn unmap(&mut self) {
        while let Some([address, length]) = self.mappings.pop() {
            // The task's own filter may deny this, which costs only the task a page.
            if self
                .run(libc::SYS_munmap, [address, length, 0, 0, 0, 0])
                .is_err()
            {
                return;
            }
        }
    }
}

/// Any others that came with it are closed.
fn receive_descriptor(socket: &OwnedFd) -> Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0])],
        &mut attached,
        flags,
    )?;
    match attached.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next().ok_or(Errno::BADF),
        _ => Err(Errno::BADF),
    }
}
