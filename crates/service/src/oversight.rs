//! Finds and ends runs and sandboxes for a person: those of every tenant for an admin, and otherwise their own.

use std::collections::BTreeSet;

use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_policy::Role;
use shutfast_store::{
    Actor, Approval, KeptCode, RunFilter, RunPage, RunRecord, RunStatistics, StopReason, Token,
};

use crate::errors::not_found;
use crate::handle::CancelCause;
use crate::runs::Lookup;
use crate::service::Service;

/// What one token may see of the server, and do to it. Every call blocks.
#[derive(Clone, Copy)]
pub struct Oversight<'a> {
    pub(crate) service: &'a Service,
    who: &'a Token,
}

/// All that is kept of one run.
pub struct RunDetail {
    pub record: RunRecord,
    pub code: Option<KeptCode>,
    /// Without its request.
    pub approval: Option<Approval>,
    /// The error is the one that the run ended with.
    pub state: Result<Lookup, Error>,
}

impl Service {
    pub fn oversight<'a>(&'a self, who: &'a Token) -> Oversight<'a> {
        Oversight { service: self, who }
    }
}

impl<'a> Oversight<'a> {
    /// The one tenant to look at, if any. A token that oversees only its own gets that one.
    pub(crate) fn scope<'b>(self, asked: Option<&'b str>) -> Option<&'b str>
    where
        'a: 'b,
    {
        self.who.oversees().or(asked)
    }

    /// The token as the tenant's own. The audit log then names that tenant, and this token.
    fn acting_for(self, tenant: &str) -> Token {
        Token {
            tenant: tenant.into(),
            ..self.who.clone()
        }
    }

    fn check_may_act(self) -> Result<(), Error> {
        if self.who.has_role(Role::Run) {
            return Ok(());
        }
        Err(Error::new(
            Code::Denied,
            format!("the role `{}` cannot end a run or a sandbox", self.who.role),
            "use a token made with --role admin",
        ))
    }

    /// The tenants that it may look at, in alphabetical order.
    pub fn tenants(self) -> Result<BTreeSet<String>, Error> {
        if let Some(own) = self.who.oversees() {
            return Ok([own.to_owned()].into());
        }
        let tokens = self.service.store.tokens()?;
        Ok(tokens.into_iter().map(|token| token.tenant).collect())
    }

    /// The list holds the start of each run's code, so an operator's look at it is audited.
    pub fn runs(self, mut filter: RunFilter, limit: u32) -> Result<RunPage, Error> {
        filter.tenant = self.scope(filter.tenant.as_deref()).map(String::from);
        if self.who.oversees().is_none() {
            let actor = Actor {
                tenant: filter.tenant.as_deref(),
                token: Some(&self.who.id),
            };
            self.record_view("runs_listed", actor, &json!({}))?;
        }
        let mut page = self.service.store.runs(&filter, limit)?;
        for record in &mut page.runs {
            self.mark_if_queued(record);
        }
        Ok(page)
    }

    /// The stored record of one of the runs that it oversees.
    pub fn stored_run(self, id: &str) -> Result<Option<RunRecord>, Error> {
        let mut found = self.service.store.run(id, self.who.oversees())?;
        if let Some(record) = &mut found {
            self.mark_if_queued(record);
        }
        Ok(found)
    }

    fn mark_if_queued(self, record: &mut RunRecord) {
        let in_progress = self.service.runs.table.lock();
        let handle = in_progress.get(&record.id);
        record.queued = record.ended.is_none() && handle.is_some_and(|run| run.is_queued());
    }

    fn record_view(
        self,
        event: &str,
        actor: Actor,
        details: &serde_json::Value,
    ) -> Result<(), Error> {
        let Service { views, store, .. } = self.service;
        views.record(store, event, actor, details)
    }

    pub fn statistics(
        self,
        tenant: Option<&str>,
        interval_ms: i64,
        count: i64,
    ) -> Result<RunStatistics, Error> {
        let store = &self.service.store;
        store.run_statistics(self.scope(tenant), interval_ms, count)
    }

    /// A run's record, and its approval without the request.
    fn find_run(self, id: &str) -> Result<(RunRecord, Option<Approval>), Error> {
        let store = &self.service.store;
        // A run gets its record when its approval is settled, so in this order it cannot be missed.
        let approval = match store.approval(id, self.who.oversees()) {
            Ok(approval) if approval.run == id => Some(Approval {
                request: None,
                ..approval
            }),
            // An approval that cannot be read has been logged, and does not hide its run.
            Err(error) if !matches!(error.code, Code::NotFound | Code::Internal) => {
                return Err(error);
            }
            _ => None,
        };
        let record = match (self.stored_run(id)?, &approval) {
            (Some(record), _) => record,
            (None, Some(waiting)) if !waiting.settled => record_of_waiting_run(waiting),
            (None, _) => return Err(not_found("run")),
        };
        Ok((record, approval))
    }

    /// This needs no audit entry, so a run can be found and cancelled when the log cannot be written.
    pub fn run_without_code(self, id: &str) -> Result<RunRecord, Error> {
        let (record, _) = self.find_run(id)?;
        Ok(RunRecord {
            preview: None,
            ..record
        })
    }

    /// This does not count as the caller's reading of a background run's result.
    pub fn run(self, id: &str) -> Result<RunDetail, Error> {
        let (mut record, approval) = self.find_run(id)?;
        let owner = self.acting_for(&record.tenant);
        if self.who.oversees().is_none() {
            self.record_view("run_viewed", owner.actor(), &json!({ "run": id }))?;
        }
        let store = &self.service.store;
        let state = self.service.runs.find(&owner, id);
        // The run may have ended since its record was read.
        if record.ended.is_none()
            && let Some(latest) = self.stored_run(id)?
        {
            record = latest;
        }
        Ok(RunDetail {
            code: store.run_code(id, &owner.tenant)?,
            record,
            approval,
            state,
        })
    }

    /// Ends a run, or withdraws its approval. A log that cannot be written does not keep it running.
    /// Returns the token as the run's tenant's, with which to wait for the end.
    pub fn cancel_run(self, id: &str) -> Result<Token, Error> {
        self.check_may_act()?;
        let record = self.run_without_code(id)?;
        let owner = self.acting_for(&record.tenant);
        if record.ended.is_some() {
            return Ok(owner);
        }
        if self.who.oversees().is_none()
            && let Some(run) = self.service.runs.running(&owner, id)
        {
            run.cancel_for(CancelCause::Operator);
        }
        self.service.runs.cancel(&owner, id)?;
        let details = json!({ "run": id, "sandbox": record.sandbox });
        self.service
            .store
            .record("run_cancelled", owner.actor(), &details)?;
        Ok(owner)
    }

    fn acting_for_owner_of(self, sandbox: &str) -> Result<Token, Error> {
        self.check_may_act()?;
        let found = self.service.sandboxes.lock().get(sandbox).cloned();
        let owner = found.as_ref().map(|found| found.record.tenant.as_str());
        Ok(self.acting_for(self.scope(owner).unwrap_or(&self.who.tenant)))
    }

    /// Ends the sandbox's runs and processes, and keeps its workspace.
    pub fn stop_sandbox(self, id: &str) -> Result<(), Error> {
        let owner = self.acting_for_owner_of(id)?;
        self.service.sandboxes.stop(&owner, id)?;
        let details = json!({ "sandbox": id, "reason": StopReason::Requested });
        self.service
            .store
            .record("sandbox_stopped", owner.actor(), &details)
    }

    pub fn delete_sandbox(self, id: &str) -> Result<(), Error> {
        let owner = self.acting_for_owner_of(id)?;
        self.service.sandboxes.delete(&owner, id)
    }
}

fn record_of_waiting_run(approval: &Approval) -> RunRecord {
    RunRecord {
        id: approval.run.clone(),
        tenant: approval.tenant.clone(),
        sandbox: approval.question.sandbox.clone(),
        source: approval.question.source.clone(),
        token: Some(approval.asked_by.clone()),
        profile: Some(approval.question.profile.clone()),
        started: approval.created_at,
        ended: None,
        outcome: None,
        exit_code: None,
        queued: false,
        preview: None,
    }
}
