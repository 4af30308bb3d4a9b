//! A sandbox's state and its instance, shared between threads.
//!
//! The lock here is held only to read or change a few fields. A thread that must build or close an
//! instance takes a ticket, and does that work with no lock held. The tickets give three guarantees:
//!
//! - A sandbox has at most one instance: a start waits until the previous instance is closed.
//! - A stop takes effect at once, even during a start. The builder then closes what it has built.
//! - Nothing starts while a stop ticket is held, so its holder can remove the sandbox's files.

use parking_lot::{Condvar, Mutex, MutexGuard};
use shutfast_store::{SandboxState, StopReason};

use crate::transitions::Transition;

/// A handle to an instance.
pub(crate) trait Closable: Clone {
    /// Ends everything inside, and waits until nothing is left.
    fn close(&self);
    /// Whether both are handles to one instance.
    fn is(&self, other: &Self) -> bool;
}

pub(crate) struct Lifecycle<I> {
    shared: Mutex<LifecycleFields<I>>,
    /// Signalled when a build or a close ends, and when a stop ticket is dropped.
    settled: Condvar,
}

struct LifecycleFields<I> {
    state: SandboxState,
    /// After a stop, the instance stays here until a thread takes it to close it.
    instance: Option<I>,
    /// Why the last instance went, until a result has said so.
    loss: Option<StopReason>,
    /// False until its first start succeeds.
    is_created: bool,
    is_building: bool,
    is_closing: bool,
    stop_tickets: usize,
}

/// What [`Lifecycle::acquire`] found.
pub(crate) enum Acquired<'a, I: Closable> {
    Running(I),
    /// It was stopped, and the caller is the one to build its instance.
    MustStart(StartTicket<'a, I>),
    Paused(I),
    Removed,
}

/// The sole right to build the sandbox's next instance. Dropping it unfinished gives the start up.
pub(crate) struct StartTicket<'a, I: Closable>(&'a Lifecycle<I>);

/// Keeps the sandbox stopped. Dropping it closes the instance, if no one else has taken that on.
pub(crate) struct StopTicket<'a, I: Closable> {
    lifecycle: &'a Lifecycle<I>,
    /// False if the sandbox was already stopped or removed.
    pub changed_state: bool,
}

impl<I> LifecycleFields<I> {
    fn in_state(state: SandboxState) -> Self {
        Self {
            state,
            instance: None,
            loss: state.stop_reason(),
            is_created: true,
            is_building: false,
            is_closing: false,
            stop_tickets: 0,
        }
    }

    /// Returns false, and changes nothing, if the state does not allow the transition.
    fn apply(&mut self, transition: Transition) -> bool {
        let Some(next) = transition.apply(self.state) else {
            return false;
        };
        self.state = next;
        true
    }

    /// The instance, unless it is on its way out.
    fn live_instance(&self) -> Option<&I> {
        match self.state {
            SandboxState::Running | SandboxState::Paused => self.instance.as_ref(),
            _ => None,
        }
    }
}

impl<I: Closable> Lifecycle<I> {
    /// For a new sandbox, whose creator must call [`Self::first_start`].
    pub fn starting() -> Self {
        Self::with(LifecycleFields {
            is_created: false,
            is_building: true,
            ..LifecycleFields::in_state(SandboxState::Starting)
        })
    }

    /// For a sandbox that an earlier server left.
    pub fn stopped(reason: StopReason) -> Self {
        Self::with(LifecycleFields::in_state(SandboxState::Stopped(reason)))
    }

    fn with(fields: LifecycleFields<I>) -> Self {
        Self {
            shared: Mutex::new(fields),
            settled: Condvar::new(),
        }
    }

    /// If this start is given up, the sandbox is removed.
    pub fn first_start(&self) -> StartTicket<'_, I> {
        StartTicket(self)
    }

    pub fn state(&self) -> SandboxState {
        self.shared.lock().state
    }

    /// The instance of a running or paused sandbox. This never waits.
    pub fn instance(&self) -> Option<I> {
        self.shared.lock().live_instance().cloned()
    }

    pub fn is_created(&self) -> bool {
        self.shared.lock().is_created
    }

    pub fn loss(&self) -> Option<StopReason> {
        self.shared.lock().loss
    }

    pub fn take_loss(&self) -> Option<StopReason> {
        self.shared.lock().loss.take()
    }

    /// Waits for the first start, and says whether it succeeded. It does not wait for a later one.
    pub fn wait_until_created(&self) -> bool {
        self.wait_while(|fields| fields.is_building && !fields.is_created)
            .is_created
    }

    /// Waits for any stop in progress, and says whether the sandbox has been removed.
    pub fn was_removed(&self) -> bool {
        let fields = self.wait_while(|fields| fields.stop_tickets > 0);
        fields.state == SandboxState::Removed
    }

    /// Waits for any start or stop in progress. Of the callers that then find the sandbox stopped,
    /// one gets the ticket to start it, and the rest wait for that start.
    pub fn acquire(&self) -> Acquired<'_, I> {
        let mut fields = self.wait_while(|fields| fields.is_building || fields.stop_tickets > 0);
        if fields.apply(Transition::Start) {
            fields.is_building = true;
            return Acquired::MustStart(StartTicket(self));
        }
        match (fields.state, &fields.instance) {
            (SandboxState::Running, Some(instance)) => Acquired::Running(instance.clone()),
            (SandboxState::Paused, Some(instance)) => Acquired::Paused(instance.clone()),
            _ => Acquired::Removed,
        }
    }

    /// Pauses or resumes it. Returns false if the state does not allow that, or `instance` has been replaced.
    pub fn change(&self, transition: Transition, instance: &I) -> bool {
        let mut fields = self.shared.lock();
        let is_current = fields.live_instance().is_some_and(|own| own.is(instance));
        is_current && fields.apply(transition)
    }

    /// Stops the sandbox, or interrupts its start. This never waits.
    pub fn stop(&self, reason: StopReason) -> StopTicket<'_, I> {
        self.stop_locked(&mut self.shared.lock(), reason)
    }

    /// Stops the sandbox if it has an instance and `decide` gives a reason. No one can acquire the
    /// instance between the decision and the stop, so `decide` must be quick.
    pub fn stop_if(
        &self,
        decide: impl FnOnce(&I) -> Option<StopReason>,
    ) -> Option<StopTicket<'_, I>> {
        let mut fields = self.shared.lock();
        let reason = decide(fields.live_instance()?)?;
        Some(self.stop_locked(&mut fields, reason))
    }

    fn stop_locked(
        &self,
        fields: &mut LifecycleFields<I>,
        reason: StopReason,
    ) -> StopTicket<'_, I> {
        if fields.live_instance().is_some() {
            fields.loss = Some(reason);
        }
        let changed_state = fields.apply(Transition::Stop(reason));
        fields.stop_tickets += 1;
        StopTicket {
            lifecycle: self,
            changed_state,
        }
    }

    fn wait_while(
        &self,
        condition: impl Fn(&LifecycleFields<I>) -> bool,
    ) -> MutexGuard<'_, LifecycleFields<I>> {
        let mut fields = self.shared.lock();
        self.settled
            .wait_while(&mut fields, |fields| condition(fields));
        fields
    }
}

impl<I: Closable> StartTicket<'_, I> {
    /// The reason, if the sandbox has been stopped since this start began.
    pub fn interruption(&self) -> Option<StopReason> {
        self.0.state().stop_reason()
    }

    /// Makes `instance` the sandbox's. If the start was interrupted, this closes it instead, and says why.
    pub fn finish(&self, instance: I) -> Result<(), StopReason> {
        let mut fields = self.0.shared.lock();
        fields.is_created = true;
        if fields.apply(Transition::Started) {
            fields.instance = Some(instance);
            return Ok(());
        }
        let reason = fields.state.stop_reason();
        drop(fields);
        instance.close();
        Err(reason.unwrap_or(StopReason::StartFailed))
    }

    /// Ends a first start with no instance. The sandbox exists from now on, and its first use starts it.
    pub fn put_off(self) {
        let mut fields = self.0.shared.lock();
        fields.is_created = true;
        fields.apply(Transition::Stop(StopReason::NeverStarted));
    }

    /// Marks the sandbox stopped, unless the start has finished or been interrupted.
    pub fn give_up(&self) {
        let mut fields = self.0.shared.lock();
        if fields.state == SandboxState::Starting {
            fields.apply(Transition::Stop(StopReason::StartFailed));
        }
        if !fields.is_created {
            fields.apply(Transition::Remove);
        }
    }
}

impl<I: Closable> Drop for StartTicket<'_, I> {
    fn drop(&mut self) {
        self.give_up();
        self.0.shared.lock().is_building = false;
        self.0.settled.notify_all();
    }
}

impl<I: Closable> StopTicket<'_, I> {
    /// The stopped instance, until a thread takes it to close it.
    pub fn instance(&self) -> Option<I> {
        self.lifecycle.shared.lock().instance.clone()
    }

    /// Returns when nothing is left of any instance, whichever thread had to close it.
    pub fn wait_until_closed(&self) {
        self.close_instance();
        drop(
            self.lifecycle
                .wait_while(|fields| fields.is_building || fields.is_closing),
        );
    }

    /// Call this after [`Self::wait_until_closed`].
    pub fn mark_removed(&self) {
        self.lifecycle.shared.lock().apply(Transition::Remove);
    }

    fn close_instance(&self) {
        let mut fields = self.lifecycle.shared.lock();
        let Some(instance) = fields.instance.take() else {
            return;
        };
        fields.is_closing = true;
        drop(fields);
        let _closing = ClosingGuard(self.lifecycle);
        instance.close();
        // Dropping the last handle is part of closing, so it comes before the guard's drop.
        drop(instance);
    }
}

impl<I: Closable> Drop for StopTicket<'_, I> {
    fn drop(&mut self) {
        self.close_instance();
        self.lifecycle.shared.lock().stop_tickets -= 1;
        self.lifecycle.settled.notify_all();
    }
}

/// Ends a close even if it panics, so that no one waits for it for ever.
struct ClosingGuard<'a, I>(&'a Lifecycle<I>);

impl<I> Drop for ClosingGuard<'_, I> {
    fn drop(&mut self) {
        self.0.shared.lock().is_closing = false;
        self.0.settled.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::sync::{Arc, Barrier};
    use std::thread;
    use std::time::Duration;

    use SandboxState::{Removed, Running, Starting, Stopped};
    use StopReason::{Deleted, Idle, ServerRestarted, ServerStopped, StartFailed};

    use super::*;

    /// Long enough for a thread that does not wait to have finished.
    const PAUSE: Duration = Duration::from_millis(50);

    /// Counts the instances that are open. Closing one needs the lock `may_close`.
    #[derive(Default)]
    struct FakeHost {
        open: AtomicUsize,
        may_close: Mutex<()>,
    }

    type FakeInstance = Arc<FakeHost>;

    impl Closable for FakeInstance {
        fn close(&self) {
            let _allowed = self.may_close.lock();
            self.open.fetch_sub(1, Ordering::SeqCst);
        }

        fn is(&self, other: &Self) -> bool {
            Arc::ptr_eq(self, other)
        }
    }

    fn build(host: &Arc<FakeHost>) -> FakeInstance {
        let already_open = host.open.fetch_add(1, Ordering::SeqCst);
        assert_eq!(already_open, 0, "the sandbox has two instances");
        host.clone()
    }

    fn open_instances(host: &FakeHost) -> usize {
        host.open.load(Ordering::SeqCst)
    }

    fn begin_start(lifecycle: &Lifecycle<FakeInstance>) -> StartTicket<'_, FakeInstance> {
        match lifecycle.acquire() {
            Acquired::MustStart(ticket) => ticket,
            _ => panic!("the sandbox was not stopped"),
        }
    }

    fn running(host: &Arc<FakeHost>) -> Lifecycle<FakeInstance> {
        let lifecycle = Lifecycle::starting();
        lifecycle.first_start().finish(build(host)).unwrap();
        lifecycle
    }

    #[test]
    fn concurrent_callers_share_one_start() {
        let host = Arc::default();
        let lifecycle = Lifecycle::stopped(ServerRestarted);
        let all_ready = Barrier::new(8);
        let starts = AtomicUsize::new(0);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    all_ready.wait();
                    if let Acquired::MustStart(ticket) = lifecycle.acquire() {
                        starts.fetch_add(1, Ordering::SeqCst);
                        thread::sleep(PAUSE);
                        ticket.finish(build(&host)).unwrap();
                    }
                    assert_eq!(lifecycle.state(), Running);
                });
            }
        });
        assert_eq!(starts.into_inner(), 1);
    }

    #[test]
    fn reading_does_not_wait_for_a_start() {
        let lifecycle = Lifecycle::stopped(Idle);
        let _ticket = begin_start(&lifecycle);
        assert_eq!(lifecycle.state(), Starting);
        assert!(lifecycle.instance().is_none());
        assert!(lifecycle.wait_until_created());
        assert!(lifecycle.stop_if(|_| Some(Idle)).is_none());
    }

    #[test]
    fn a_stop_during_a_start_closes_the_new_instance_before_it_returns() {
        for reason in [Deleted, ServerStopped] {
            let host = Arc::default();
            let lifecycle = Lifecycle::stopped(Idle);
            let start = begin_start(&lifecycle);
            let instance = build(&host);
            let stop = lifecycle.stop(reason);
            assert_eq!(start.interruption(), Some(reason));
            thread::scope(|scope| {
                scope.spawn(move || {
                    thread::sleep(PAUSE);
                    assert_eq!(start.finish(instance), Err(reason));
                });
                stop.wait_until_closed();
                assert_eq!(open_instances(&host), 0);
            });
            assert_eq!(lifecycle.state(), Stopped(reason));
        }
    }

    #[test]
    fn nothing_starts_between_a_stop_and_a_removal() {
        let host = Arc::default();
        let lifecycle = running(&host);
        let stop = lifecycle.stop(Deleted);
        stop.wait_until_closed();
        thread::scope(|scope| {
            scope.spawn(|| assert!(matches!(lifecycle.acquire(), Acquired::Removed)));
            scope.spawn(|| assert!(lifecycle.was_removed()));
            thread::sleep(PAUSE);
            stop.mark_removed();
            drop(stop);
        });
    }

    #[test]
    fn a_slow_close_holds_up_a_start_and_a_second_stop_but_no_reader() {
        let host = Arc::default();
        let lifecycle = running(&host);
        let first = lifecycle.stop(Idle);
        thread::scope(|scope| {
            let blocked = host.may_close.lock();
            scope.spawn(|| drop(first));
            thread::sleep(PAUSE);
            let second_stop = scope.spawn(|| lifecycle.stop(Deleted).wait_until_closed());
            let start = scope.spawn(|| drop(begin_start(&lifecycle)));
            thread::sleep(PAUSE);
            assert_eq!(lifecycle.state(), Stopped(Idle));
            assert!(lifecycle.instance().is_none());
            assert!(!second_stop.is_finished());
            assert!(!start.is_finished());
            drop(blocked);
        });
        assert_eq!(open_instances(&host), 0);
    }

    #[test]
    fn a_start_that_is_given_up_keeps_the_loss_and_can_be_tried_again() {
        let lifecycle = Lifecycle::stopped(Idle);
        drop(begin_start(&lifecycle));
        assert_eq!(lifecycle.state(), Stopped(StartFailed));
        begin_start(&lifecycle)
            .finish(build(&Arc::default()))
            .unwrap();
        assert_eq!(lifecycle.take_loss(), Some(Idle));
        assert_eq!(lifecycle.take_loss(), None);
    }

    #[test]
    fn a_sandbox_whose_first_start_fails_is_removed() {
        let lifecycle = Lifecycle::<FakeInstance>::starting();
        drop(lifecycle.first_start());
        assert_eq!(lifecycle.state(), Removed);
        assert!(!lifecycle.wait_until_created());
    }

    #[test]
    fn racing_starts_and_stops_never_give_two_instances_or_leak_one() {
        let host = Arc::default();
        let lifecycle = Lifecycle::stopped(Idle);
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for _ in 0..2000 {
                        if let Acquired::MustStart(ticket) = lifecycle.acquire() {
                            thread::yield_now();
                            let finished = ticket.finish(build(&host));
                            assert!(matches!(finished, Ok(()) | Err(Idle)));
                        }
                    }
                });
                scope.spawn(|| {
                    for _ in 0..2000 {
                        let stop = lifecycle.stop(Idle);
                        stop.wait_until_closed();
                        assert_eq!(open_instances(&host), 0);
                        drop(stop);
                        thread::yield_now();
                    }
                });
            }
        });
        lifecycle.stop(ServerStopped).wait_until_closed();
        assert_eq!(open_instances(&host), 0);
    }
}
