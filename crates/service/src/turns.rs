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

impl Turns {
    /// Joins the queue, and returns at its front.
    pub fn wait(
        &self,
        timeout: HumanDuration,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Turn<'_>, Error> {
        let turn = self.join();
        let started = Instant::now();
        let mut queue = self.queue.lock();
        while queue.numbers.front() != Some(&turn.number) {
            if is_cancelled() {
                return Err(Error::new(
                    Code::Conflict,
                    "nothing ran: the run was cancelled while it waited its turn",
                    "send it again",
                ));
            }
            if started.elapsed() >= timeout.0 {
                return Err(Error::new(
                    Code::Conflict,
                    format!(
                        "nothing ran: the interpreter was busy for all of this run's timeout of {timeout}"
                    ),
                    "wait for the earlier run, cancel it, or set `stateful` to false",
                ));
            }
            self.moved.wait_for(&mut queue, CANCEL_POLL_INTERVAL);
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
