//! A tenant's run: gate, record, verify, run, record.

use std::sync::Arc;
use std::time::Instant;

use shutfast_api::{Code, Error, Outcome, RunResult};
use shutfast_backends::capabilities_for;
use shutfast_policy::Verdict;
use shutfast_runtime::{Judged, Observer, RunPlan, lost};
use shutfast_store::{Approval, Store, StoredAnswer, Token};

use crate::approvals::Approvals;
use crate::errors::{log_if_failed, not_found};
use crate::feed::RunEnding;
use crate::feeding::FeedingObserver;
use crate::handle::{PendingRun, RunHandle, RunSummary, RunTerms};
use crate::one_shot::OneShotInstances;
use crate::placement::Placement;
use crate::queue::RunQueue;
use crate::quota::{Permit, Quotas};
use crate::request::RunRequest;
use crate::run_table::RunTable;
use crate::sandboxes::Sandboxes;
use crate::settings::CurrentSettings;

pub struct Ended {
    pub result: RunResult,
    /// The result as JSON, as it was stored.
    pub answer: StoredAnswer,
}

pub enum Executed {
    Ended(Box<Ended>),
    /// Nothing has run. It runs once a person has approved.
    Waiting(Box<Approval>),
}

pub enum Lookup {
    /// It is waiting for a person, or was approved a moment ago.
    Waiting(PendingRun),
    Running(PendingRun),
    Ended(StoredAnswer),
}

/// The runs of all tenants.
pub struct Runs {
    pub(crate) table: Arc<RunTable>,
    pub(crate) store: Arc<Store>,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) queue: Arc<RunQueue>,
    pub(crate) approvals: Arc<Approvals>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) one_shot: Arc<OneShotInstances>,
}

impl Runs {
    /// Takes a request through the gate, and runs and records it unless a person must decide first.
    ///
    /// `permit` is its place in the tenant's quota, if the caller has waited for one.
    ///
    /// The future holds no thread while the run is queued or its program runs. Its other work blocks, so it must be polled on a
    /// thread that may block. It must be polled to its end, which [`RunHandle::cancel`] brings forward.
    pub async fn run(
        &self,
        handle: &Arc<RunHandle>,
        request: RunRequest,
        permit: Option<Permit>,
        observer: &mut dyn Observer,
    ) -> Result<Executed, Error> {
        let executed = self.gate_and_run(handle, request, permit, observer).await;
        handle.feed.end(match &executed {
            Ok(Executed::Ended(ended)) => Ok(RunEnding::from(&ended.result)),
            Ok(Executed::Waiting(_)) => Err(Error::new(
                Code::Conflict,
                "nothing has run yet: a person must approve it",
                "follow the run by its id",
            )),
            Err(error) => Err(error.clone()),
        });
        executed
    }

    async fn gate_and_run(
        &self,
        handle: &Arc<RunHandle>,
        request: RunRequest,
        permit: Option<Permit>,
        observer: &mut dyn Observer,
    ) -> Result<Executed, Error> {
        let who = &handle.who;
        // The quota is taken first, since the gate's work can be long.
        let permit = permit.map_or_else(|| self.quotas.begin_work(who), Ok)?;
        let (mut placement, judged) = self.place(handle, &request)?;
        match judged.decision.verdict {
            Verdict::Ask => {
                let approval = self
                    .approvals
                    .request(handle, &request, &placement, judged)?;
                return Ok(Executed::Waiting(approval.into()));
            }
            Verdict::Deny if self.quotas.denial_is_due(&who.tenant) => {
                placement.details["reason"] = judged.decision.reason.clone().into();
                let details = &placement.details;
                log_if_failed(self.store.record("run_denied", who.actor(), details));
            }
            Verdict::Deny | Verdict::Allow => {}
        }
        // The request may be large, and the placement has its own copy of what is needed.
        drop(request);
        let admitted = judged.admit(|_| Err(lost("no one was asked")))?;
        let plan = placement.plan(admitted)?;
        self.record_run_start(handle, &mut placement)?;
        let ended = self.run_and_record(handle, placement, plan, permit, observer);
        Ok(Executed::Ended(ended.await?.into()))
    }

    pub(crate) fn place(
        &self,
        handle: &RunHandle,
        request: &RunRequest,
    ) -> Result<(Placement, Judged), Error> {
        Placement::new(&self.settings.get(), &self.sandboxes, handle, request)
    }

    fn record_run_start(
        &self,
        handle: &Arc<RunHandle>,
        placement: &mut Placement,
    ) -> Result<(), Error> {
        self.store.start_run(
            handle.id(),
            handle.summary.sandbox.as_deref(),
            handle.who.actor(),
            &placement.details,
            placement.code.take().as_ref(),
            self.settings.get().config.server.flush_audit,
        )?;
        if handle.is_background() {
            // The start has been recorded, so the run must go on to an end.
            log_if_failed(self.store.mark_unread(handle.id()));
        }
        self.table.lock().insert(handle.id().into(), handle.clone());
        Ok(())
    }

    /// Runs a plan whose start has been recorded, and records its end.
    pub(crate) async fn run_and_record(
        &self,
        handle: &RunHandle,
        placement: Placement,
        plan: RunPlan,
        permit: Permit,
        observer: &mut dyn Observer,
    ) -> Result<Ended, Error> {
        let observer = &mut FeedingObserver {
            run: handle,
            caller: observer,
        };
        let ran = self.queue_and_run(handle, placement, plan, observer).await;
        let ended = self.record_end(handle, ran);
        drop(permit);
        self.table.lock().remove(handle.id());
        ended
    }

    async fn queue_and_run(
        &self,
        handle: &RunHandle,
        placement: Placement,
        plan: RunPlan,
        observer: &mut dyn Observer,
    ) -> Result<RunResult, Error> {
        // A sandbox does not become idle while a run waits for it.
        let sandbox = placement.sandbox.clone();
        let _in_use = sandbox.as_ref().map(|sandbox| sandbox.mark_in_use());
        // A pull can be long, so it must not hold a place that other tenants wait for.
        if let Some(image) = &placement.image {
            self.one_shot
                .fetch_image(handle, &placement.profile, &plan, image)?;
        }
        let mut _place = None;
        // A sandbox on another machine takes nothing of this one.
        if capabilities_for(&plan.policy).is_local {
            let memory = plan.limits.memory.0;
            _place = Some(
                self.queue
                    .enter(handle, memory, placement.pace, observer)
                    .await?,
            );
        }
        // A persistent sandbox makes this check itself, against its own limits.
        if sandbox.is_none() {
            placement.check_still_allowed(&self.settings.get(), &handle.who.tenant)?;
        }
        handle.terms.get_or_init(|| RunTerms {
            profile: placement.profile.clone(),
            limits: placement.limits,
            image: placement.image.clone(),
            since: Instant::now(),
        });
        let input = placement.input;
        match placement.sandbox {
            Some(sandbox) => {
                self.sandboxes
                    .run(handle, &sandbox, plan, input, observer)
                    .await
            }
            None => {
                let profile = placement.profile;
                self.one_shot
                    .run(handle, &profile, plan, input, observer)
                    .await
            }
        }
    }

    fn record_end(
        &self,
        handle: &RunHandle,
        ran: Result<RunResult, Error>,
    ) -> Result<Ended, Error> {
        let actor = handle.who.actor();
        let mut result = match ran {
            Ok(result) => result,
            Err(error) => {
                log_if_failed(self.store.fail_run(handle.id(), &error, actor));
                return Err(error);
            }
        };
        if result.outcome == Outcome::Cancelled
            && let Some(cause) = handle.cancel_cause()
        {
            result.notes.insert(0, cause.note().into());
        }
        let answer = match self.store.finish_run(&result, actor) {
            Ok(answer) => answer,
            Err(error) => {
                // The code has run, so the caller is owed its result.
                let note = format!("the end of this run was not recorded: {}", error.message);
                result.notes.push(note);
                log_if_failed(Err(error));
                StoredAnswer::text_of(&result)
            }
        };
        Ok(Ended { result, answer })
    }

    /// Ends a run, or withdraws one that is waiting for approval.
    pub fn cancel(&self, who: &Token, run: &str) -> Result<(), Error> {
        self.approvals.withdraw(who, run)?;
        if let Some(run) = self.running(who, run) {
            run.cancel();
        }
        Ok(())
    }

    /// Looks a run up. For a run that ended with an error, that error is returned.
    pub fn find(&self, who: &Token, id: &str) -> Result<Lookup, Error> {
        // The places are searched in the order that a run passes through them, so that it cannot be missed.
        if let Some(approval) = self.store.unsettled_approval(id, &who.tenant)? {
            return Ok(Lookup::Waiting(PendingRun::waiting_for(&approval)));
        }
        if let Some(run) = self.running(who, id) {
            return Ok(Lookup::Running(run.pending()));
        }
        self.store
            .run_answer(id, &who.tenant)?
            .map(Lookup::Ended)
            .ok_or_else(|| not_found("run"))
    }

    /// As [`Self::find`], for the run's own caller. An answer that it has had may then give up its room.
    pub fn collect(&self, who: &Token, id: &str) -> Result<Lookup, Error> {
        let found = self.find(who, id)?;
        if matches!(found, Lookup::Ended(_)) {
            log_if_failed(self.store.mark_read(id));
        }
        Ok(found)
    }

    /// The tenant's run, if it is in progress. This is quick enough for any thread.
    pub fn running(&self, who: &Token, id: &str) -> Option<Arc<RunHandle>> {
        self.table
            .lock()
            .get(id)
            .filter(|run| run.who.tenant == who.tenant)
            .cloned()
    }

    pub fn queue(&self) -> &Arc<RunQueue> {
        &self.queue
    }

    /// The number of runs in progress, of all tenants.
    pub fn count(&self) -> usize {
        self.table.lock().len()
    }

    /// The tenant's runs in progress, or those in one of its sandboxes, oldest first.
    pub fn handles(
        &self,
        who: &Token,
        sandbox: Option<&str>,
    ) -> Result<Vec<Arc<RunHandle>>, Error> {
        if let Some(id) = sandbox {
            self.sandboxes.find(who, id)?;
        }
        let mut runs = self.table.matching(|run| {
            run.who.tenant == who.tenant
                && sandbox.is_none_or(|id| run.summary.sandbox.as_deref() == Some(id))
        });
        runs.sort_by_key(|run| run.summary.started_at);
        Ok(runs)
    }

    /// Describes the runs that [`Self::handles`] gives.
    pub fn in_progress(
        &self,
        who: &Token,
        sandbox: Option<&str>,
    ) -> Result<Vec<RunSummary>, Error> {
        let runs = self.handles(who, sandbox)?;
        Ok(runs.iter().map(|run| run.listed()).collect())
    }
}
