//! Runs that wait for a person: asking, deciding, and starting what was approved.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use serde_json::{Value, json};
use shutfast_api::{Code, Error, Size, Time};
use shutfast_policy::ApprovalStatus;
use shutfast_runtime::Judged;
use shutfast_runtime::run::Plan;
use shutfast_store::{Approval, ApprovalFilter, Question, Token, digest, new_id};

use crate::handle::RunHandle;
use crate::planning::Placement;
use crate::profiles::Profile;
use crate::request::RunRequest;
use crate::runs::Ended;
use crate::{Permit, Service, quota, report};

const MAX_REQUEST_BYTES: usize = 8 << 20;
const POLICY_CHANGED: &str = "the policy changed after it was asked for";

/// An approved run that has a place in its tenant's quota.
pub struct Due {
    approval: String,
    handle: Arc<RunHandle>,
    permit: Permit,
}

/// Of all that the profile gives a run. The approval's id is the salt.
fn binding(approval: &str, profile: &Profile) -> String {
    digest(json!([approval, profile.name, profile.policy, profile.policy.env]).to_string())
}

fn request_digest(handle: &RunHandle, request: &Value) -> String {
    digest(json!([handle.who.tenant, handle.summary.sandbox, request]).to_string())
}

fn without_nulls(mut value: Value) -> Value {
    match &mut value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields
                .values_mut()
                .for_each(|field| *field = without_nulls(field.take()));
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| *item = without_nulls(item.take())),
        _ => {}
    }
    value
}

/// That someone else settled it first is no fault.
fn report_decision(decided: Result<Approval, Error>) {
    report(decided.map(drop).or_else(|refusal| {
        if refusal.code == Code::Conflict {
            Ok(())
        } else {
            Err(refusal)
        }
    }));
}

impl Service {
    pub(crate) fn request_approval(
        &self,
        handle: &RunHandle,
        request: &RunRequest,
        placement: &Placement,
        judged: Judged,
    ) -> Result<Approval, Error> {
        let (settings, now, id, decision) = (
            self.settings(),
            Time::now(),
            new_id("apr")?,
            judged.decision.clone(),
        );
        let outline = judged.outline();
        // No one is asked about a request that could not run. The plan is thrown away.
        placement.plan(judged.admit(|_| Ok(()))?)?;
        let stored = without_nulls(json!(request));
        if stored.to_string().len() > MAX_REQUEST_BYTES {
            let message = format!(
                "a request that needs approval is over {}",
                Size(MAX_REQUEST_BYTES as u64)
            );
            return Err(Error::new(
                Code::TooLarge,
                message,
                "upload the data to a lasting sandbox first",
            ));
        }
        let Placement {
            profile,
            policy,
            limits,
            lasting,
            ..
        } = placement;
        let approval = Approval {
            run: handle.id().into(),
            status: ApprovalStatus::Pending,
            tenant: handle.who.tenant.clone(),
            asked_by: handle.who.id.clone(),
            created_at: now,
            expires_at: now.plus(settings.config.server.approval_timeout),
            decided_at: None,
            decided_by: None,
            note: None,
            question: Question {
                source: request.source.clone(),
                reason: decision.reason,
                outline,
                findings: json!(decision.findings),
                sandbox: handle.summary.sandbox.clone(),
                profile: profile.name.clone(),
                limits: *limits,
                enforcement: profile.proved.enforcement_of(lasting.is_some()).clone(),
                policy_digest: policy.digest(),
                request_digest: request_digest(handle, &stored),
            },
            request: Some(stored),
            binding: binding(&id, profile),
            settled: false,
            id,
        };
        let most = settings.config.tenant(&approval.tenant).pending_approvals.0;
        if !self.store.add_approval(&approval, most)? {
            return Err(quota::exceeded(
                most.into(),
                "pending approvals",
                "wait for a decision, or cancel a run",
            ));
        }
        Ok(approval)
    }

    pub fn approvals(
        &self,
        who: &Token,
        status: Option<ApprovalStatus>,
    ) -> Result<Vec<Approval>, Error> {
        self.store.approvals(ApprovalFilter {
            tenant: who.oversees(),
            status,
            with_requests: true,
        })
    }

    /// Cheaper: without their requests.
    pub fn approvals_in_brief(
        &self,
        who: &Token,
        status: Option<ApprovalStatus>,
    ) -> Result<Vec<Approval>, Error> {
        self.store.approvals(ApprovalFilter {
            tenant: who.oversees(),
            status,
            with_requests: false,
        })
    }

    pub fn approval(&self, who: &Token, id: &str) -> Result<Approval, Error> {
        self.store.approval(id, who.oversees())
    }

    /// An approved run starts at the next call of [`Self::due_runs`].
    pub fn decide(
        &self,
        who: &Token,
        id: &str,
        approve: bool,
        note: Option<&str>,
    ) -> Result<Approval, Error> {
        let approval = self.approval(who, id)?;
        self.void_if_outdated(&approval);
        if approval
            .question
            .sandbox
            .as_ref()
            .is_some_and(|id| !self.sandboxes.lock().contains_key(id))
        {
            self.void(&approval.id, "its sandbox is gone");
        }
        let status = if approve {
            ApprovalStatus::Approved
        } else {
            ApprovalStatus::Denied
        };
        self.store.decide(&approval.id, status, Some(&who.id), note)
    }

    /// Ends a run, or withdraws one that has not started.
    pub fn cancel(&self, who: &Token, run: &str) -> Result<(), Error> {
        if let Some(approval) = self.store.unsettled_approval(run, &who.tenant)? {
            report_decision(self.store.decide(
                &approval.id,
                ApprovalStatus::Withdrawn,
                Some(&who.id),
                None,
            ));
        }
        self.running(who, run).inspect(|run| run.cancel());
        Ok(())
    }

    fn void(&self, approval: &str, why: &str) {
        report_decision(
            self.store
                .decide(approval, ApprovalStatus::Voided, None, Some(why)),
        );
    }

    fn void_if_outdated(&self, approval: &Approval) {
        let profile = self
            .settings()
            .profile(&approval.tenant, Some(&approval.question.profile));
        if !approval.settled
            && !profile.is_ok_and(|profile| binding(&approval.id, &profile) == approval.binding)
        {
            self.void(&approval.id, POLICY_CHANGED);
        }
    }

    /// At once, so that changing the policy back does not revive them.
    pub(crate) fn void_outdated_approvals(&self) -> Result<(), Error> {
        self.store
            .unsettled_approvals()?
            .iter()
            .for_each(|approval| self.void_if_outdated(approval));
        Ok(())
    }

    /// Call a few times a second, since the operator's command decides through the database alone.
    /// Denies what has expired, and returns what is to be given to [`Self::execute_approved`].
    pub fn due_runs(&self) -> Result<Vec<Due>, Error> {
        let mut due = Vec::new();
        for approval in self.store.unsettled_approvals()? {
            match approval.status {
                ApprovalStatus::Expired => {
                    report_decision(self.store.decide(&approval.id, approval.status, None, None))
                }
                ApprovalStatus::Approved if approval.is_stale() => {
                    self.void(
                        &approval.id,
                        "it could not be started within five minutes of its approval",
                    );
                }
                ApprovalStatus::Approved => {
                    report(self.claim(approval).map(|claimed| due.extend(claimed)))
                }
                _ => {}
            }
        }
        report(self.store.void_unreadable_approvals());
        Ok(due)
    }

    fn claim(&self, approval: Approval) -> Result<Option<Due>, Error> {
        let Some(who) = self
            .store
            .token(&approval.asked_by)?
            .filter(Token::is_valid)
        else {
            self.void(
                &approval.id,
                "the token that asked has expired or was revoked",
            );
            return Ok(None);
        };
        // With no room, or while the server stops, it waits for a later call.
        let Ok(permit) = self.begin_work(&who) else {
            return Ok(None);
        };
        let request = self.store.approval(&approval.id, None)?.request;
        let background = request.is_some_and(|request| request["background"] == true);
        let handle = RunHandle::with_id(approval.run, who, approval.question.sandbox, background);
        let mut runs = self.runs.lock();
        let Entry::Vacant(place) = runs.entry(handle.id().into()) else {
            return Ok(None);
        };
        Ok(Some(Due {
            approval: approval.id,
            handle: place.insert(handle).clone(),
            permit,
        }))
    }

    /// `None` if it did not run. Its caller hears why from [`Self::find_run`].
    pub fn execute_approved(
        &self,
        Due {
            approval,
            handle,
            permit,
        }: Due,
    ) -> Option<Ended> {
        let started = self
            .replan(&approval, &handle)
            .and_then(|(placement, plan)| {
                let is_ours = self.store.start_approved_run(
                    &approval,
                    handle.who.actor(),
                    &placement.details,
                )?;
                Ok(is_ours.then_some((placement, plan)))
            });
        match started {
            Ok(Some((placement, plan))) => {
                return self
                    .complete(&handle, placement, plan, permit, &mut ())
                    .into_iter()
                    .next();
            }
            Ok(None) => {}
            Err(refusal) if refusal.code == Code::AuditUnavailable => report(Err(refusal)),
            // Other messages may quote the request.
            Err(refusal) if refusal.message == POLICY_CHANGED => {
                self.void(&approval, POLICY_CHANGED)
            }
            Err(refusal) => self.void(
                &approval,
                &format!("it can no longer run as asked ({})", refusal.code),
            ),
        }
        self.runs.lock().remove(handle.id());
        None
    }

    /// The stored request takes the whole path again, and must come to just what was approved.
    fn replan(&self, id: &str, handle: &RunHandle) -> Result<(Placement, Plan), Error> {
        let approval = self.store.approval(id, None)?;
        let changed = |what| Error::new(Code::Conflict, what, "send it again");
        let stored = approval
            .request
            .filter(|stored| request_digest(handle, stored) == approval.question.request_digest);
        let request = stored.into_iter().flat_map(serde_json::from_value).next();
        let (mut placement, judged) = self.place(
            handle,
            &request.ok_or_else(|| changed("the request changed"))?,
        )?;
        let admitted = judged.admit(|_| Ok(()));
        if binding(id, &placement.profile) != approval.binding {
            return Err(changed(POLICY_CHANGED));
        }
        // The person saw all of its input.
        placement.open_stdin = false;
        placement.details["approval"] = id.into();
        placement.plan(admitted?).map(|plan| (placement, plan))
    }
}
