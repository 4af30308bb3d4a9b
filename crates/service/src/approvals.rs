//! Approvals: how they are listed and decided, when they become void, and which runs are due to start.

use std::collections::HashSet;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_policy::{ApprovalStatus, Role};
use shutfast_store::{Approval, ApprovalFilter, Store, Token, digest};

use crate::errors::{log_error, log_if_failed};
use crate::handle::RunHandle;
use crate::profile::Profile;
use crate::quota::{self, Permit, Quotas};
use crate::run_table::RunTable;
use crate::sandboxes::Sandboxes;
use crate::settings::CurrentSettings;

/// The runs that wait for a person, and the decisions on them.
pub struct Approvals {
    pub(crate) store: Arc<Store>,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) runs: Arc<RunTable>,
    pub(crate) sandboxes: Arc<Sandboxes>,
}

/// An approved run that has a place in its tenant's quota.
pub struct DueRun {
    pub(crate) approval: String,
    pub(crate) handle: Arc<RunHandle>,
    pub(crate) permit: Permit,
}

/// Why an approval can no longer lead to a run.
pub(crate) enum VoidReason {
    PolicyChanged,
    SandboxGone,
    TokenInvalid,
    NotStartedInTime,
    /// Its request is now refused with this code. The message is left out, since it may quote the request.
    Refused(Code),
}

impl VoidReason {
    fn note(&self) -> String {
        match self {
            Self::PolicyChanged => "the policy changed after it was asked for".into(),
            Self::SandboxGone => "its sandbox is gone".into(),
            Self::TokenInvalid => "the token that asked has expired or was revoked".into(),
            Self::NotStartedInTime => {
                "it could not be started within five minutes of its approval".into()
            }
            Self::Refused(code) => format!("it can no longer run as asked ({code})"),
        }
    }
}

/// A digest of all that the profile gives a run. The approval's id is the salt.
pub(crate) fn profile_binding(approval: &str, profile: &Profile) -> String {
    digest(json!([approval, profile.name, profile.policy, profile.policy.env]).to_string())
}

impl Approvals {
    pub(crate) fn add(&self, approval: &Approval) -> Result<(), Error> {
        let quota = self
            .settings
            .get()
            .config
            .tenant(&approval.tenant)
            .pending_approvals
            .0;
        if !self.store.add_approval(approval, quota)? {
            return Err(quota::exceeded(
                quota.into(),
                "pending approvals",
                "wait for a decision, or cancel a run",
            ));
        }
        Ok(())
    }

    pub fn list(
        &self,
        who: &Token,
        status: Option<ApprovalStatus>,
    ) -> Result<Vec<Approval>, Error> {
        self.list_current(ApprovalFilter {
            tenant: who.oversees(),
            status,
            with_requests: true,
        })
    }

    pub fn list_without_requests(
        &self,
        who: &Token,
        status: Option<ApprovalStatus>,
    ) -> Result<Vec<Approval>, Error> {
        self.list_current(ApprovalFilter {
            tenant: who.oversees(),
            status,
            with_requests: false,
        })
    }

    fn list_current(&self, filter: ApprovalFilter) -> Result<Vec<Approval>, Error> {
        let listed = self.store.approvals(filter)?;
        if self.void_orphans(&listed)? {
            return self.store.approvals(filter);
        }
        Ok(listed)
    }

    /// Only a token that may decide gets the whole request.
    pub fn find(&self, who: &Token, id: &str) -> Result<Approval, Error> {
        let mut found = self.store.approval(id, who.oversees())?;
        if self.void_orphans(std::slice::from_ref(&found))? {
            found = self.store.approval(id, who.oversees())?;
        }
        if !who.has_role(Role::Approve) {
            found.keep_only_code();
        }
        Ok(found)
    }

    /// Voids the pending ones whose sandbox or token has gone, and says whether there were any.
    fn void_orphans(&self, approvals: &[Approval]) -> Result<bool, Error> {
        let mut valid_tokens = HashSet::new();
        let mut has_orphans = false;
        for approval in approvals {
            if approval.status != ApprovalStatus::Pending {
                continue;
            }
            let asker = &approval.asked_by;
            if !valid_tokens.contains(asker)
                && self
                    .store
                    .token(asker)?
                    .is_some_and(|token| token.is_valid())
            {
                valid_tokens.insert(asker);
            }
            let reason = match &approval.question.sandbox {
                Some(sandbox) if !self.sandboxes.contains(sandbox) => VoidReason::SandboxGone,
                _ if !valid_tokens.contains(asker) => VoidReason::TokenInvalid,
                _ => continue,
            };
            self.void(&approval.id, reason);
            has_orphans = true;
        }
        Ok(has_orphans)
    }

    /// An approved run starts after the next call of [`Self::due_runs`].
    pub fn decide(
        &self,
        who: &Token,
        id: &str,
        approve: bool,
        note: Option<&str>,
    ) -> Result<Approval, Error> {
        let approval = self.find(who, id)?;
        self.void_if_outdated(&approval);
        let status = if approve {
            ApprovalStatus::Approved
        } else {
            ApprovalStatus::Denied
        };
        self.store.decide(&approval.id, status, Some(&who.id), note)
    }

    /// Withdraws the approval that one of the tenant's runs is waiting for, if there is one.
    pub(crate) fn withdraw(&self, who: &Token, run: &str) -> Result<(), Error> {
        if let Some(approval) = self.store.unsettled_approval(run, &who.tenant)? {
            self.settle(&approval.id, ApprovalStatus::Withdrawn, Some(&who.id), None);
        }
        Ok(())
    }

    pub(crate) fn void(&self, id: &str, reason: VoidReason) {
        self.settle(id, ApprovalStatus::Voided, None, Some(&reason.note()));
    }

    /// Ends an approval without a run.
    fn settle(&self, id: &str, status: ApprovalStatus, token: Option<&str>, note: Option<&str>) {
        // A conflict means that someone else settled it first, which is no fault.
        if let Err(error) = self.store.decide(id, status, token, note)
            && error.code != Code::Conflict
        {
            log_error(&error);
        }
    }

    /// Call this as soon as the config changes, so that changing it back does not revive an approval.
    pub(crate) fn void_outdated(&self) -> Result<(), Error> {
        for approval in self.store.unsettled_approvals()? {
            self.void_if_outdated(&approval);
        }
        Ok(())
    }

    fn void_if_outdated(&self, approval: &Approval) {
        let settings = self.settings.get();
        let is_current = settings
            .profile(&approval.tenant, Some(&approval.question.profile))
            .is_ok_and(|profile| profile_binding(&approval.id, &profile) == approval.binding);
        if !approval.settled && !is_current {
            self.void(&approval.id, VoidReason::PolicyChanged);
        }
    }

    /// Settles the approvals that have run out of time, and returns the runs that are to start now. This
    /// must be polled, because the operator's command decides through the database alone.
    pub fn due_runs(&self) -> Result<Vec<DueRun>, Error> {
        let mut due = Vec::new();
        let unsettled = self.store.unsettled_approvals()?;
        self.void_orphans(&unsettled)?;
        for approval in unsettled {
            match approval.status {
                ApprovalStatus::Expired => self.settle(&approval.id, approval.status, None, None),
                ApprovalStatus::Approved if approval.is_stale() => {
                    self.void(&approval.id, VoidReason::NotStartedInTime);
                }
                ApprovalStatus::Approved => match self.claim(approval) {
                    Ok(Some(run)) => due.push(run),
                    Ok(None) => {}
                    Err(error) => log_error(&error),
                },
                _ => {}
            }
        }
        log_if_failed(self.store.void_unreadable_approvals());
        Ok(due)
    }

    /// Returns `None` if the run cannot start now, or has already been claimed.
    fn claim(&self, approval: Approval) -> Result<Option<DueRun>, Error> {
        let Some(who) = self
            .store
            .token(&approval.asked_by)?
            .filter(Token::is_valid)
        else {
            self.void(&approval.id, VoidReason::TokenInvalid);
            return Ok(None);
        };
        // If its tenant has no room, or the server is stopping, the run waits for a later call.
        let Ok(permit) = self.quotas.begin_work(&who) else {
            return Ok(None);
        };
        let request = self.store.approval(&approval.id, None)?.request;
        let background = request.is_some_and(|request| request["background"] == true);
        let handle = RunHandle::with_id(approval.run, who, approval.question.sandbox, background);
        let mut runs = self.runs.lock();
        let Entry::Vacant(entry) = runs.entry(handle.id().into()) else {
            return Ok(None);
        };
        entry.insert(handle.clone());
        Ok(Some(DueRun {
            approval: approval.id,
            handle,
            permit,
        }))
    }
}
