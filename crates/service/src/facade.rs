//! Passes calls on to the part of the service that does the work. Each is documented there.

use std::sync::Arc;

use shutfast_api::{Enforcement, Error, HumanDuration};
use shutfast_policy::{ApprovalStatus, Policy};
use shutfast_protocol::FileOp;
use shutfast_runtime::call::Source;
use shutfast_runtime::instance::Instance;
use shutfast_store::{Approval, Snapshot, Token};

use crate::lasting::Sandbox;
use crate::lifetimes::SandboxExtension;
use crate::network_audit::record_network;
use crate::profiles::ProfileInfo;
use crate::quota::Permit;
use crate::sandboxes::SandboxInfo;
use crate::service::Service;
use crate::settings::Runtime;

/// Sandboxes.
impl Service {
    pub fn sandbox(&self, who: &Token, id: &str) -> Result<SandboxInfo, Error> {
        let sandbox = self.sandboxes.find(who, id)?;
        Ok(self.sandboxes.describe(&sandbox))
    }

    pub fn sandboxes(&self, who: &Token) -> Vec<SandboxInfo> {
        self.sandboxes.list(who)
    }

    pub fn extend_sandbox(
        &self,
        who: &Token,
        id: &str,
        asked: SandboxExtension,
    ) -> Result<SandboxInfo, Error> {
        self.sandboxes.extend(who, id, asked)
    }

    pub fn prolong(
        &self,
        who: &Token,
        id: &str,
        more: Option<HumanDuration>,
        idle: Option<HumanDuration>,
    ) -> Result<SandboxInfo, Error> {
        self.sandboxes.prolong(who, id, more, idle)
    }

    pub fn stop_sandbox(&self, who: &Token, id: &str) -> Result<(), Error> {
        self.sandboxes.stop(who, id)
    }

    pub fn delete_sandbox(&self, who: &Token, id: &str) -> Result<(), Error> {
        self.sandboxes.delete(who, id)
    }

    pub(crate) fn find(&self, who: &Token, id: &str) -> Result<Arc<Sandbox>, Error> {
        self.sandboxes.find(who, id)
    }

    pub(crate) fn ready(
        &self,
        sandbox: &Sandbox,
        who: &Token,
        planned: &Policy,
    ) -> Result<Arc<Instance>, Error> {
        self.sandboxes.ready(sandbox, who, planned)
    }

    pub(crate) fn check_tenancy(&self, enforcement: &Enforcement) -> Result<(), Error> {
        self.sandboxes.check_tenancy(enforcement)
    }

    pub(crate) fn record_network(
        &self,
        instance: &Instance,
        tenant: &str,
        id_key: &'static str,
        id: &str,
    ) {
        record_network(&self.store, instance, tenant, id_key, id);
    }
}

/// Snapshots.
impl Service {
    pub fn create_snapshot(&self, who: &Token, id: &str) -> Result<Snapshot, Error> {
        let sandbox = self.sandboxes.find(who, id)?;
        self.snapshots.create(who, &sandbox, |sink| {
            self.call(who, id, FileOp::Pack(".".into()), Source::Nothing, sink)
        })
    }

    pub fn snapshots(&self, who: &Token) -> Result<Vec<Snapshot>, Error> {
        self.snapshots.list(who)
    }

    pub fn delete_snapshot(&self, who: &Token, id: &str) -> Result<(), Error> {
        self.snapshots.delete(who, id)
    }
}

/// Approvals.
impl Service {
    pub fn approvals(
        &self,
        who: &Token,
        status: Option<ApprovalStatus>,
    ) -> Result<Vec<Approval>, Error> {
        self.approvals.list(who, status)
    }

    pub fn approvals_in_brief(
        &self,
        who: &Token,
        status: Option<ApprovalStatus>,
    ) -> Result<Vec<Approval>, Error> {
        self.approvals.list_without_requests(who, status)
    }

    pub fn approval(&self, who: &Token, id: &str) -> Result<Approval, Error> {
        self.approvals.find(who, id)
    }

    pub fn decide(
        &self,
        who: &Token,
        id: &str,
        approve: bool,
        note: Option<&str>,
    ) -> Result<Approval, Error> {
        self.approvals.decide(who, id, approve, note)
    }
}

/// Quotas.
impl Service {
    pub fn admit(&self, who: &Token) -> Result<Permit, Error> {
        self.quotas.admit_request(who)
    }

    pub(crate) fn begin_work(&self, who: &Token) -> Result<Permit, Error> {
        self.quotas.begin_work(who)
    }

    pub fn refusal_is_due(&self, who: Option<&Token>) -> Option<u64> {
        self.quotas
            .refusal_is_due(who.map(|who| who.tenant.as_str()))
    }
}

/// Profiles.
impl Service {
    pub fn runtime(&self, who: &Token) -> Runtime {
        self.settings().runtime(who)
    }

    pub fn profiles(&self, who: &Token) -> Vec<(String, ProfileInfo)> {
        self.settings().profiles_for(who)
    }
}
