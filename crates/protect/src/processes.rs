//! A sandbox's processes, seen from the host: whether they have ended, and whether any has run.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// An engine's command can be killed a moment before its container ends.
const CONTAINER_GRACE: Duration = Duration::from_millis(500);
/// A sandbox with more tasks is taken to be busy.
const MAX_TASKS: usize = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessTree {
    top: u32,
    /// Tells the process from a later one with the same id.
    started: Option<String>,
    /// How many generations, from the top, are shutfast's own. `None` if the workloads do not descend from it.
    own_generations: Option<u8>,
}

/// Each sleeping task's id, and how often it has left a CPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SleepingTasks(Vec<(u32, u64)>);

impl SleepingTasks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl ProcessTree {
    pub fn new(top: u32, own_generations: Option<u8>) -> Self {
        Self {
            top,
            // Without it, any process with this id counts as the same one.
            started: start_time(top).unwrap_or(None),
            own_generations,
        }
    }

    /// Returns whether every process has ended within `timeout`.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        while !self.has_ended() {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        true
    }

    /// A process whose state cannot be read is taken to be running, so that nothing is undone beneath it.
    fn has_ended(&self) -> bool {
        match start_time(self.top) {
            Ok(None) => true,
            // Another start time means that the id has been reused.
            Ok(now) => self.started.is_some() && now != self.started,
            Err(_) => false,
        }
    }

    /// How long after [`Self::wait`] a workload may still be running.
    pub(crate) fn grace(&self) -> Duration {
        if self.own_generations.is_none() {
            CONTAINER_GRACE
        } else {
            Duration::ZERO
        }
    }

    /// The workloads' tasks, if all are known to be asleep. Two equal answers prove that none ran in between.
    pub(crate) fn asleep(&self) -> Option<SleepingTasks> {
        // A list of children can skip one while another exits, so it is read twice.
        let first = self.sample()?;
        (self.sample()? == first).then_some(first)
    }

    /// As [`Self::asleep`], but waits for an interpreter that has just answered to go back to sleep.
    pub(crate) fn asleep_within(&self, timeout: Duration) -> Option<SleepingTasks> {
        let deadline = Instant::now() + timeout;
        loop {
            let asleep = self.asleep();
            if asleep.is_some() || self.own_generations.is_none() || Instant::now() >= deadline {
                return asleep;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Reads every task's state once. Any error, such as from a task that exits meanwhile, gives `None`, which
    /// callers take to mean that the sandbox is busy.
    fn sample(&self) -> Option<SleepingTasks> {
        let own_generations = self.own_generations?;
        let mut tasks = Vec::new();
        let mut pending = vec![(self.top, 1u8)];
        while let Some((process, generation)) = pending.pop() {
            for task in fs::read_dir(format!("/proc/{process}/task")).ok()? {
                let task = task.ok()?.path();
                if generation > own_generations {
                    let Ok(Some(sleeping)) = sleeping_task(&task) else {
                        return None;
                    };
                    tasks.push(sleeping);
                }
                for child in fs::read_to_string(task.join("children"))
                    .ok()?
                    .split_whitespace()
                {
                    pending.push((child.parse().ok()?, generation.saturating_add(1)));
                }
            }
            if tasks.len() > MAX_TASKS {
                return None;
            }
        }
        Some(SleepingTasks(tasks))
    }
}

/// When a process started, in clock ticks. `None` once it has ended, even if nobody has reaped it.
fn start_time(process: u32) -> io::Result<Option<String>> {
    const START_TIME_FIELD: usize = 19;
    let stat = match fs::read(format!("/proc/{process}/stat")) {
        Err(error)
            if matches!(
                Errno::from_io_error(&error),
                Some(Errno::NOENT | Errno::SRCH)
            ) =>
        {
            return Ok(None);
        }
        read => read?,
    };
    let stat = String::from_utf8_lossy(&stat);
    let (_, after_name) = stat.rsplit_once(')').ok_or(io::ErrorKind::InvalidData)?;
    let fields: Vec<_> = after_name.split_whitespace().collect();
    if matches!(fields.first(), Some(&"Z" | &"X")) {
        return Ok(None);
    }
    let ticks = fields
        .get(START_TIME_FIELD)
        .ok_or(io::ErrorKind::InvalidData)?;
    Ok(Some(ticks.to_string()))
}

fn sleeping_task(task: &Path) -> io::Result<Option<(u32, u64)>> {
    let status = fs::read(task.join("status"))?;
    let status = String::from_utf8_lossy(&status);
    let field = |name: &str| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .map(str::trim)
    };
    let number = |name: &str| field(name)?.parse::<u64>().ok();
    if !field("State:").is_some_and(|state| state.starts_with(['S', 'Z'])) {
        return Ok(None);
    }
    let Some(id) = number("Pid:") else {
        return Ok(None);
    };
    let voluntary = number("voluntary_ctxt_switches:");
    let forced = number("nonvoluntary_ctxt_switches:");
    let (Some(voluntary), Some(forced)) = (voluntary, forced) else {
        return Ok(None);
    };
    Ok(Some((id as u32, voluntary + forced)))
}
