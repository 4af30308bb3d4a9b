//! The queue for a sandbox's interpreter, which takes one run at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_api::{Code, Error, HumanDuration};

const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Turns {
    queue: Mutex<TurnQueue>,
    moved: Condvar,
}

#[derive(Default)]
struct TurnQueue {
    /// The run with the first number has the interpreter.
    numbers: VecDeque<u64>,
    last_number: u64,
}

/// A place in the queue. Dropping it leaves the queue.
pub(crate) struct Turn<'a> {
    turns: &'a Turns,
    number: u64,
}

/// How long to wait for a turn.
#[derive(Clone, Copy)]
pub(crate) struct TurnTimeout<'a> {
    pub length: HumanDuration,
    /// Whether the sandbox is paused. That time does not count.
    pub is_paused: &'a (dyn Fn() -> bool + Sync),
}

impl From<HumanDuration> for TurnTimeout<'_> {
    fn from(length: HumanDuration) -> Self {
        Self {
            length,
            is_paused: &|| false,
        }
    }
}

impl Turns {
    /// Joins the queue, and returns at its front.
    pub fn wait(
        &self,
        TurnTimeout { length, is_paused }: TurnTimeout,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Turn<'_>, Error> {
        let turn = self.join();
        let mut waited = Duration::ZERO;
        let mut queue = self.queue.lock();
        while queue.numbers.front() != Some(&turn.number) {
            if is_cancelled() {
                return Err(Error::new(
                    Code::Conflict,
                    "nothing ran: the run was cancelled while it waited its turn",
                    "send it again",
                ));
            }
            if waited >= length.0 {
                return Err(Error::new(
                    Code::Conflict,
                    format!(
                        "nothing ran: the interpreter was busy for all of this run's timeout of {length}"
                    ),
                    "wait for the earlier run, cancel it, or set `stateful` to false",
                ));
            }
            let began = Instant::now();
            self.moved.wait_for(&mut queue, CANCEL_POLL_INTERVAL);
            if !is_paused() {
                waited += began.elapsed();
            }
        }
        Ok(turn)
    }

    fn join(&self) -> Turn<'_> {
        let mut queue = self.queue.lock();
        queue.last_number += 1;
        let number = queue.last_number;
        queue.numbers.push_back(number);
        Turn {
            turns: self,
            number,
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.turns
            .queue
            .lock()
            .numbers
            .retain(|number| *number != self.number);
        self.turns.moved.notify_all();
    }
}
