//! Starts, reaps and kills the processes that the host has asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Pid, Signal};
use shutfast_meter::write_counter;
use shutfast_protocol::{
    ExitStatus, FileOp, GuestMessage, HostMessage, ProcessId, Program, Start, Stream, Streams, Task,
};
use shutfast_sys::clock::cpu_time_of;
use shutfast_sys::errno_of;
use shutfast_sys::exec::{self, Reaped};

use crate::channel::HostChannel;
use crate::cpu_budget::CpuBudget;
use crate::descendants::Descendants;
use crate::interpreter::Interpreter;
use crate::own_replies::{OwnReplies, report_end};
use crate::process::{GuestProcess, report_without_process};
use crate::program_setup::ProgramSetup;
use crate::warm::WarmFork;
use crate::{files, process_calls, start, streams};

pub(crate) struct ProcessSet {
    processes: BTreeMap<ProcessId, GuestProcess>,
    own_replies: OwnReplies,
    descendants: Descendants,
    /// By name.
    interpreters: BTreeMap<String, Interpreter>,
    /// The interpreters that ended between cells. The next cell of each is to report that.
    lost_interpreters: BTreeSet<String>,
    warm_fork: WarmFork,
    through_shell: bool,
    has_one_shot_ended: bool,
}

impl ProcessSet {
    pub fn new(descendants: Descendants, warm_fork: WarmFork, through_shell: bool) -> Self {
        Self {
            processes: BTreeMap::new(),
            own_replies: OwnReplies::default(),
            descendants,
            interpreters: BTreeMap::new(),
            lost_interpreters: BTreeSet::new(),
            warm_fork,
            through_shell,
            has_one_shot_ended: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    pub fn has_tracer(&self) -> bool {
        self.descendants.has_tracer()
    }

    /// The guest's own forks, which run no code of a workload's.
    pub fn file_call_pids(&self) -> Vec<i32> {
        let all = self.processes.values();
        let calls = all.filter(|process| process.is_living_file_call());
        calls.map(|process| process.pid.as_raw_pid()).collect()
    }

    /// Whether the instance is one-shot, and its process has ended.
    pub fn has_one_shot_ended(&self) -> bool {
        self.has_one_shot_ended
    }

    /// Whether to call [`Self::advance`] again soon, even if no descriptor becomes ready.
    pub fn needs_timer(&self, now: Instant) -> bool {
        self.processes
            .values()
            .any(|process| process.needs_timer(now))
    }

    /// When the CPU time of a process is next to be counted.
    pub fn next_cpu_count(&self) -> Option<Instant> {
        let budgets = self
            .processes
            .values()
            .filter_map(|process| process.cpu_budget.as_ref());
        budgets.filter_map(|budget| budget.next_count).min()
    }

    /// Adds what to wait for before [`Self::advance`] can do more.
    pub fn add_interests<'a>(
        &'a self,
        now: Instant,
        interests: &mut Vec<(BorrowedFd<'a>, PollFlags)>,
    ) {
        for process in self.processes.values() {
            process.add_interests(now, interests);
        }
        interests.extend(self.interpreters.values().filter_map(Interpreter::interest));
    }

    /// Handles a message about one process. The process may have ended while the message was on its way.
    pub fn handle(
        &mut self,
        id: ProcessId,
        message: HostMessage,
        channel: &mut HostChannel,
    ) -> io::Result<()> {
        let Some(process) = self.processes.get_mut(&id) else {
            self.own_replies.handle(id, &message, channel);
            return Ok(());
        };
        match message {
            HostMessage::Signal(number) => self.descendants.signal(id, number),
            message => process.handle(message, &mut |reply| channel.send(id, reply)),
        }
    }

    /// Begins a task, or tells the host why it could not.
    pub fn start(&mut self, id: ProcessId, start: &Start, channel: &mut HostChannel) {
        self.descendants.note_start(id);
        if let Err(error) = self.try_start(id, start, channel) {
            let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
            report_without_process(id, ExitStatus::NotStarted { errno }, channel);
        }
    }

    fn try_start(
        &mut self,
        id: ProcessId,
        start: &Start,
        channel: &mut HostChannel,
    ) -> io::Result<()> {
        match &start.task {
            Task::FileOp {
                call: FileOp::Processes,
                ..
            } => {
                let workloads = self.workloads()?;
                self.own_replies.begin(id, process_calls::list(workloads));
            }
            Task::FileOp {
                call: FileOp::Kill { pid },
                ..
            } => process_calls::kill(id, *pid, &self.workloads()?, channel),
            Task::FileOp {
                call: FileOp::EndInterpreter(name),
                ..
            } => report_end(id, self.end_interpreter(name), channel),
            Task::FileOp { folder, call } => match self.spawn(id, start) {
                Ok(process) => self.processes.extend(process.map(|process| (id, process))),
                Err(error) if matches!(errno_of(&error), Errno::AGAIN | Errno::NOMEM) => {
                    let pieces = files::unforked::begin(folder.as_ref(), call).ok_or(error)?;
                    self.own_replies.begin(id, pieces);
                }
                Err(error) => return Err(error),
            },
            _ => match self.spawn(id, start)? {
                Some(process) => {
                    if !start.is_one_shot {
                        let pid = process.pid.as_raw_pid().unsigned_abs();
                        channel.send(id, GuestMessage::Pid(pid));
                    }
                    self.processes.insert(id, process);
                    if self.awaits_interpreter(id) {
                        channel.send(id, GuestMessage::InterpreterStarting);
                    }
                }
                None => report_without_process(id, ExitStatus::NotFound, channel),
            },
        }
        Ok(())
    }

    fn awaits_interpreter(&self, cell: ProcessId) -> bool {
        let mut interpreters = self.interpreters.values();
        interpreters.any(|interpreter| interpreter.cell == Some(cell) && !interpreter.is_ready)
    }

    /// A cell that it is running ends when it is reaped.
    fn end_interpreter(&mut self, name: &str) -> Result<(), Errno> {
        self.lost_interpreters.remove(name);
        let Some(interpreter) = self.interpreters.remove(name) else {
            return Ok(());
        };
        if let Some(cell) = interpreter.cell.and_then(|id| self.processes.get_mut(&id)) {
            cell.state_lost = true;
        }
        rustix::process::kill_process(interpreter.pid, Signal::KILL)
    }

    /// The processes that may be listed or killed.
    fn workloads(&mut self) -> io::Result<Vec<Pid>> {
        let mut workloads = self.descendants.all()?;
        workloads.retain(|pid| Some(*pid) != self.warm_fork.pid());
        Ok(workloads)
    }

    /// Returns `None` if there is no such program.
    fn spawn(&mut self, id: ProcessId, start: &Start) -> io::Result<Option<GuestProcess>> {
        let (mut guest_ends, program_ends) = streams::make(start.streams)?;
        let setup = ProgramSetup {
            stdio: program_ends.borrow(),
            terminal: matches!(start.streams, Streams::Terminal { .. }),
            tag: self.descendants.tag(id)?,
            through_shell: self.through_shell,
        };
        if !start.is_one_shot
            && let Some(fork) = self.warm_fork.pid()
            && self.descendants.is_dying(fork)
        {
            self.warm_fork.give_up();
        }
        let begin_budget = |limit| CpuBudget::begin(id, limit, &self.descendants);
        let mut cpu_budget = start.cpu_limit.as_ref().map(begin_budget).transpose()?;
        let forks_time = self.warm_fork.pid().map(cpu_time_of);
        let pid = match &start.task {
            Task::Program(program) => start::start(program, setup, &mut self.warm_fork)?,
            Task::Cell {
                name,
                interpreter,
                message,
            } => {
                let results = guest_ends.add_output(Stream::Results)?;
                self.start_cell(name, interpreter, setup, |interpreter| {
                    interpreter.send_cell(id, message, setup, results.as_fd())
                })?
            }
            Task::FileOp { folder, call } => Some(self.start_file_operation(folder, call, setup)?),
            Task::Request(_) => return Err(Errno::INVAL.into()),
        };
        let Some(pid) = pid else {
            return Ok(None);
        };
        let mut process = GuestProcess::new(start, pid, guest_ends);
        if let Some(budget) = &mut cpu_budget {
            budget.first = Some(pid);
            if self.awaits_interpreter(id) {
                budget.next_count = None;
            }
        }
        process.cpu_budget = cpu_budget;
        match &start.task {
            Task::Cell { name, .. } => {
                process.state_lost = self.lost_interpreters.remove(name);
                process.warm = self.interpreters[name].warm;
            }
            Task::Program(_) => {
                process.warm = self.warm_fork.was_used;
                if process.warm
                    && let Some(Ok(time)) = forks_time
                {
                    process.earlier_cpu = time;
                }
            }
            Task::FileOp { .. } | Task::Request(_) => {}
        }
        Ok(Some(process))
    }

    fn start_file_operation(
        &mut self,
        folder: &OsStr,
        operation: &FileOp,
        setup: ProgramSetup,
    ) -> io::Result<Pid> {
        exec::fork_helper(setup.stdio, setup.tag, |streams| {
            // A tracer must read this child's memory to set a file's mode. The child has closed the guest's
            // descriptors by now.
            if self.descendants.has_tracer()
                && let Err(errno) =
                    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)
            {
                return errno.raw_os_error();
            }
            files::run(folder, operation, streams)
        })
    }

    /// Sends a cell to the interpreter of this name, which is started first if none can take it.
    fn start_cell(
        &mut self,
        name: &str,
        program: &Program,
        setup: ProgramSetup,
        send_cell: impl Fn(&mut Interpreter) -> io::Result<()>,
    ) -> io::Result<Option<Pid>> {
        if let Some(interpreter) = self.interpreters.get_mut(name) {
            if interpreter.cell.is_some() {
                return Err(Errno::BUSY.into());
            }
            // An interpreter that cannot take the cell is replaced, and the cell reports the lost state.
            if !self.descendants.is_dying(interpreter.pid) && send_cell(interpreter).is_ok() {
                return Ok(Some(interpreter.pid));
            }
            rustix::process::kill_process(interpreter.pid, Signal::KILL)?;
            self.interpreters.remove(name);
            self.lost_interpreters.insert(name.into());
        }
        let Some(started) = Interpreter::start(program, setup, &mut self.warm_fork)? else {
            return Ok(None);
        };
        let interpreter = self.interpreters.entry(name.into()).or_insert(started);
        send_cell(interpreter)?;
        Ok(Some(interpreter.pid))
    }

    /// Reaps every child that has ended, and charges what it used to its process.
    pub fn reap(&mut self) -> io::Result<()> {
        while let Some(child) = exec::reap()? {
            write_counter::publish(child.written_bytes)?;
            for process in self.processes.values_mut() {
                if let Some(budget) = &mut process.cpu_budget {
                    budget.record_reaped(&child, &self.descendants);
                }
            }
            self.forget_interpreter(child.pid);
            if let Some(id) = self.owner_of(&child)
                && let Some(process) = self.processes.get_mut(&id)
            {
                process.record_reaped(&child);
            }
        }
        Ok(())
    }

    /// Notes the loss of state, if the child that has ended was an interpreter.
    fn forget_interpreter(&mut self, child: Pid) {
        let mut interpreters = self.interpreters.iter();
        let Some((name, interpreter)) = interpreters.find(|(_, each)| each.pid == child) else {
            return;
        };
        let name = name.clone();
        match interpreter.cell.and_then(|id| self.processes.get_mut(&id)) {
            Some(cell) => cell.state_lost = true,
            None => {
                self.lost_interpreters.insert(name.clone());
            }
        }
        self.interpreters.remove(&name);
    }

    /// The process that `child` is, or else the one that it descends from.
    fn owner_of(&self, child: &Reaped) -> Option<ProcessId> {
        for (id, process) in &self.processes {
            if process.pid == child.pid && process.is_running() {
                return Some(*id);
            }
        }
        self.descendants.owner_of_tag(child.tag)
    }

    /// Goes on with kills, moves what bytes it can without waiting, and reports the processes that have ended.
    pub fn advance(&mut self, channel: &mut HostChannel) -> io::Result<()> {
        self.advance_interpreters(channel)?;
        self.continue_kills()?;
        for (id, process) in &mut self.processes {
            if process.warm && !process.is_running() && self.warm_fork.has_gone_cold(process.pid) {
                process.warm = false;
            }
            let mut send = |message| channel.send(*id, message);
            process.check_cpu_time(&self.descendants, &mut send)?;
            process.advance(&mut send);
            self.has_one_shot_ended |= process.is_one_shot && process.is_over();
        }
        self.processes.retain(|_, process| !process.is_over());
        self.own_replies.advance(channel);
        Ok(())
    }

    fn advance_interpreters(&mut self, channel: &mut HostChannel) -> io::Result<()> {
        for interpreter in self.interpreters.values_mut() {
            let waiting_cell = interpreter.cell.filter(|_| !interpreter.is_ready);
            if let Some(outcome) = interpreter.advance()
                && let Some(cell) = self.processes.get_mut(&outcome.cell)
            {
                cell.record_cell_outcome(&outcome);
            }
            if interpreter.is_ready
                && let Some(id) = waiting_cell
                && let Some(cell) = self.processes.get_mut(&id)
            {
                channel.send(id, GuestMessage::InterpreterReady);
                if let Some(budget) = &mut cell.cpu_budget {
                    budget.restart(&self.descendants)?;
                }
            }
        }
        Ok(())
    }

    fn continue_kills(&mut self) -> io::Result<()> {
        let mut has_kill_finished = false;
        for (id, process) in &mut self.processes {
            if process.dying {
                let mut interpreters = self.interpreters.values_mut();
                let own = interpreters.find(|interpreter| interpreter.pid == process.pid);
                continue_kill(*id, process, own, &self.descendants)?;
                has_kill_finished |= !process.dying;
            }
        }
        // The host would take a zombie for a process that was left running.
        if has_kill_finished {
            self.reap()?;
        }
        Ok(())
    }

    /// Kills every workload, and waits until none is left.
    pub fn kill_all(&mut self) -> io::Result<()> {
        while self.descendants.kill_all()? {
            std::thread::sleep(Duration::from_millis(1));
            self.reap()?;
        }
        Ok(())
    }
}

/// Signals a dying process and its descendants once more. It stops dying when they are all gone.
fn continue_kill(
    id: ProcessId,
    process: &mut GuestProcess,
    interpreter: Option<&mut Interpreter>,
    descendants: &Descendants,
) -> io::Result<()> {
    let spared = interpreter.as_ref().map(|interpreter| interpreter.pid);
    match interpreter {
        Some(interpreter) if interpreter.cell == Some(id) => interpreter.interrupt()?,
        // The process may have changed its tag. But it is our child and not yet reaped, so its id is still its own.
        _ if process.is_running() => rustix::process::kill_process(process.pid, Signal::KILL)?,
        _ => {}
    }
    let found_descendants = if process.is_one_shot && process.warm {
        // A large fork leaves its memory to another process, which takes milliseconds to free it.
        descendants.kill_all()? && !descendants.are_only_exiting()?
    } else if process.is_one_shot {
        descendants.kill_all()?
    } else {
        descendants.kill(id, spared)?
    };
    process.dying = found_descendants || process.is_running();
    Ok(())
}
