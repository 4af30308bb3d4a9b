//! Creating, finding and rebuilding lasting sandboxes.

use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use shutfast_api::{Code, Enforcement, Error, HumanDuration, Time};
use shutfast_policy::{Limits, Policy};
use shutfast_runtime::instance::Instance;
use shutfast_store::{Label, Lifetime, SandboxRecord, Token, new_id};
use utoipa::ToSchema;

use crate::lasting::Sandbox;
use crate::pools::Purpose;
use crate::request::NewSandbox;
use crate::{Service, not_found, quota, report};

#[derive(Serialize, ToSchema)]
pub struct SandboxInfo {
    pub id: String,
    pub profile: String,
    /// Absent if the tenant no longer has the profile.
    pub limits: Option<Limits>,
    /// `running`, or `stopped` until its next use.
    pub status: &'static str,
    pub created_at: Time,
    pub expires_at: Time,
    /// Absent while it is stopped: nothing has been proved of its next box.
    pub enforcement: Option<Enforcement>,
    #[serde(skip)]
    pub label: Option<Label>,
    #[serde(skip)]
    pub idle: HumanDuration,
    #[serde(skip)]
    pub used_at: Time,
}

impl Service {
    pub fn create_sandbox(&self, who: &Token, request: NewSandbox) -> Result<SandboxInfo, Error> {
        self.create(who, request, None)
    }

    /// If the tenant already has a sandbox with this label, that one is returned as it is.
    pub(crate) fn create(
        &self,
        who: &Token,
        request: NewSandbox,
        label: Option<Label>,
    ) -> Result<SandboxInfo, Error> {
        let (settings, now) = (self.settings(), Time::now());
        let (profile, limits) = (
            settings.profile(&who.tenant, request.profile.as_deref())?,
            request.limits.unwrap_or_default(),
        );
        profile.policy.limits.narrowed(limits)?;
        let record = SandboxRecord {
            id: new_id("sbx")?,
            tenant: who.tenant.clone(),
            profile: profile.name.clone(),
            limits,
            created: now,
            label,
        };
        let lifetime = Lifetime {
            expires: now.plus(at_most(
                "ttl",
                request.ttl,
                settings.config.server.sandbox_ttl,
            )?),
            idle: at_most("idle", request.idle, settings.config.server.sandbox_idle)?,
        };
        let snapshot = request
            .snapshot
            .as_deref()
            .map(|id| self.open_snapshot(who, id))
            .transpose()?;
        let _permit = self.begin_work(who)?;
        self.expire_sandboxes(Some(&who.tenant));
        let lasting = Arc::new(Sandbox::new(record, lifetime));
        let _in_use = lasting.mark_in_use();
        // Held until it is recorded, so that no other request can use it sooner.
        let mut state = lasting.state.lock();
        if let Some(earlier) =
            self.reserve(&lasting, settings.config.tenant(&who.tenant).sandboxes.0)?
        {
            return Ok(self.describe(&earlier));
        }
        self.make_room_for_lasting(&who.tenant);
        let (id, protocol) = (
            &lasting.record.id,
            lasting.record.label.as_ref().map(|label| &label.protocol),
        );
        let build = || {
            let (profile, policy) = lasting.policy(&self.settings())?;
            if snapshot.is_some() {
                crate::snapshots::check_own_workspace(&profile.name, &policy)?;
            }
            let sandbox = profile.open(
                &self.backends,
                &who.tenant,
                &policy,
                Some(&self.state.workspace(id)?),
                Purpose::Sandbox,
            )?;
            self.check_tenancy(&sandbox.enforcement)?;
            self.record_network(&sandbox, &who.tenant, "sandbox", id);
            snapshot
                .map(|archive| crate::snapshots::restore(&sandbox, archive))
                .transpose()?;
            let details = json!({
                "sandbox": id, "profile": profile.name, "snapshot": request.snapshot, "protocol": protocol,
                "enforcement": sandbox.enforcement,
            });
            self.store
                .add_sandbox(&lasting.record, lifetime, who.actor(), &details)?;
            Ok((sandbox, policy))
        };
        state.running = Some(build().inspect_err(|_: &Error| {
            state.removed = true;
            self.sandboxes.lock().remove(id);
            report(self.state.remove_workspace(id));
        })?);
        drop(state);
        Ok(self.describe(&lasting))
    }

    /// Returns the sandbox that already has its label, if one does.
    fn reserve(&self, lasting: &Arc<Sandbox>, most: u32) -> Result<Option<Arc<Sandbox>>, Error> {
        let mut sandboxes = self.sandboxes.lock();
        if let SandboxRecord {
            tenant,
            label: Some(Label { protocol, name, .. }),
            ..
        } = &lasting.record
            && let Some(earlier) = sandboxes
                .values()
                .find(|other| other.answers_to(tenant, protocol, name))
        {
            return Ok(Some(earlier.clone()));
        }
        let counts = |other: &&Arc<Sandbox>| other.record.tenant == lasting.record.tenant;
        if sandboxes.values().filter(counts).count() >= most as usize {
            return Err(quota::exceeded(most.into(), "sandboxes", "delete one"));
        }
        sandboxes.insert(lasting.record.id.clone(), lasting.clone());
        Ok(None)
    }

    pub(crate) fn find(&self, who: &Token, id: &str) -> Result<Arc<Sandbox>, Error> {
        let found = self.sandboxes.lock().get(id).cloned();
        if found.is_none() {
            self.store.check_sandbox_readable(id, &who.tenant)?;
        }
        found
            .filter(|found| found.record.tenant == who.tenant && !found.has_expired())
            .ok_or_else(|| not_found("sandbox"))
    }

    pub fn sandbox(&self, who: &Token, id: &str) -> Result<SandboxInfo, Error> {
        Ok(self.describe(&*self.find(who, id)?))
    }

    pub fn sandboxes(&self, who: &Token) -> Vec<SandboxInfo> {
        let own = self
            .lasting()
            .into_iter()
            .filter(|each| each.record.tenant == who.tenant && !each.has_expired());
        let mut described: Vec<_> = own.map(|each| self.describe(&each)).collect();
        described.sort_by_key(|each| each.created_at);
        described
    }

    pub(crate) fn describe(&self, lasting: &Sandbox) -> SandboxInfo {
        let running = lasting
            .state
            .lock()
            .running
            .as_ref()
            .map(|(sandbox, _)| sandbox.clone())
            .filter(|sandbox| sandbox.is_alive());
        let SandboxRecord {
            id,
            profile,
            created,
            label,
            ..
        } = lasting.record.clone();
        let Lifetime { expires, idle } = *lasting.lifetime.lock();
        SandboxInfo {
            id,
            profile,
            limits: lasting
                .policy(&self.settings())
                .map_or(None, |(_, policy)| Some(policy.limits)),
            status: if running.is_some() {
                "running"
            } else {
                "stopped"
            },
            created_at: created,
            expires_at: expires,
            enforcement: running.map(|sandbox| sandbox.enforcement.clone()),
            label,
            idle,
            used_at: Time(Time::now().0 - lasting.unused_for().0.as_millis() as i64),
        }
    }

    /// Its box, if that answers and was proved under today's policy. Otherwise a new one, freshly proved.
    /// The work was planned under `planned`, and is refused if that is no longer the policy.
    pub(crate) fn ready(
        &self,
        lasting: &Sandbox,
        who: &Token,
        planned: &Policy,
    ) -> Result<Arc<Instance>, Error> {
        let mut state = lasting.state.lock();
        if state.removed {
            return Err(not_found("sandbox"));
        }
        let (profile, policy) = lasting.policy(&self.settings())?;
        if policy != *planned {
            let message = "nothing ran: the sandbox's profile was changed while this waited";
            return Err(Error::new(Code::Conflict, message, "send it again"));
        }
        let id = &lasting.record.id;
        let workspace = self.state.workspace(id)?;
        let stale = match &state.running {
            Some((_, proved)) if *proved != policy => state.stop("its profile was changed"),
            Some((sandbox, _)) if !sandbox.hides_every_secret() => {
                state.stop("a secret in its granted folders had to be hidden")
            }
            Some((sandbox, _)) if sandbox.answers() => {
                return self
                    .check_tenancy(&sandbox.enforcement)
                    .map(|()| sandbox.clone());
            }
            _ => state.stop("the sandbox failed its health check"),
        };
        stale.inspect(|sandbox| sandbox.close());
        self.check_open()?;
        let sandbox = profile.open(
            &self.backends,
            &who.tenant,
            &policy,
            Some(&workspace),
            Purpose::Sandbox,
        )?;
        self.check_tenancy(&sandbox.enforcement)?;
        self.record_network(&sandbox, &who.tenant, "sandbox", id);
        let details =
            json!({ "sandbox": id, "reason": state.loss, "enforcement": sandbox.enforcement });
        self.store
            .record("sandbox_rebuilt", who.actor(), &details)?;
        state.running = Some((sandbox.clone(), policy));
        Ok(sandbox)
    }
}

pub(crate) fn at_most(
    field: &str,
    asked: Option<HumanDuration>,
    most: HumanDuration,
) -> Result<HumanDuration, Error> {
    match asked {
        Some(asked) if asked > most => Err(Error::invalid(
            format!("the `{field}` of {asked} is above the {most} that is allowed"),
            "ask for less",
        )),
        asked => Ok(asked.unwrap_or(most)),
    }
}
