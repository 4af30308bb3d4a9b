//! The line for a sandbox's interpreter, which takes one run at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_api::{Code, Error, HumanDuration};

const CANCEL_NOTICED_WITHIN: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Turns {
    /// The tickets in line, and the last one given out.
    line: Mutex<(VecDeque<u64>, u64)>,
    moved: Condvar,
}

/// Dropping it leaves the line.
pub(crate) struct Turn<'a>(&'a Turns, u64);

impl Turns {
    pub fn wait(
        &self,
        timeout: HumanDuration,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Turn<'_>, Error> {
        let turn = self.join();
        let (started, mut line) = (Instant::now(), self.line.lock());
        while line.0.front() != Some(&turn.1) {
            let (what, remedy) = match is_cancelled() {
                true => (
                    "the run was cancelled while it waited its turn".into(),
                    "send it again",
                ),
                false if started.elapsed() >= timeout.0 => (
                    format!("the interpreter was busy for all of this run's timeout of {timeout}"),
                    "wait for the earlier run, cancel it, or set `stateful` to false",
                ),
                false => {
                    self.moved.wait_for(&mut line, CANCEL_NOTICED_WITHIN);
                    continue;
                }
            };
            return Err(Error::new(
                Code::Conflict,
                format!("nothing ran: {what}"),
                remedy,
            ));
        }
        Ok(turn)
    }

    fn join(&self) -> Turn<'_> {
        let (tickets, last) = &mut *self.line.lock();
        *last += 1;
        tickets.push_back(*last);
        Turn(self, *last)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.line.lock().0.retain(|ticket| *ticket != self.1);
        self.0.moved.notify_all();
    }
}
