//! Changes a sandbox's lifetime, and removes the sandbox when that runs out.

use std::sync::atomic::{AtomicBool, Ordering};

use serde::Deserialize;
use serde_json::{Value, json};
use shutfast_api::{Code, Error, HumanDuration, Time};
use shutfast_store::{Actor, AuditEvent, SandboxExpiry, SandboxState, Token};
use utoipa::ToSchema;

use crate::errors::{log_error, not_found};
use crate::sandbox::{Halt, Sandbox};
use crate::sandboxes::{SandboxInfo, Sandboxes};
use crate::sweep::sweep;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxExtension {
    /// How long it is to live from now. The server's `sandbox_ttl` is the default and the most.
    pub ttl: Option<HumanDuration>,
}

impl Sandboxes {
    /// Never shortens the sandbox's life, and does not start it if it is stopped.
    pub fn extend(
        &self,
        who: &Token,
        id: &str,
        asked: SandboxExtension,
    ) -> Result<SandboxInfo, Error> {
        let ttl = at_most(
            "ttl",
            asked.ttl,
            self.settings.get().config.server.sandbox_ttl,
        )?;
        self.change_lifetime(who, id, |old| old.lasting_at_least(ttl))
    }

    /// The longest that a sandbox may be given to live.
    pub fn max_ttl(&self) -> HumanDuration {
        self.settings.get().config.server.sandbox_ttl
    }

    /// Has it expire `ttl` from now, even if that is sooner, as far as the operator allows. For a paused sandbox,
    /// that counts from its resume.
    pub fn set_ttl(&self, who: &Token, id: &str, ttl: HumanDuration) -> Result<SandboxInfo, Error> {
        let ttl = ttl.min(self.max_ttl());
        self.change_lifetime(who, id, |old| match old.paused_with {
            Some(_) => SandboxExpiry {
                paused_with: Some(ttl),
                ..old
            },
            None => SandboxExpiry {
                expires: Time::now().plus(ttl),
                ..old
            },
        })
    }

    /// Adds `more` to the sandbox's life and sets how long it may idle, as far as the operator allows.
    /// With `idle`, it also lives for at least that long from now.
    pub fn prolong(
        &self,
        who: &Token,
        id: &str,
        more: Option<HumanDuration>,
        idle: Option<HumanDuration>,
    ) -> Result<SandboxInfo, Error> {
        let settings = self.settings.get();
        let server = &settings.config.server;
        self.change_lifetime(who, id, |old| {
            let now = Time::now();
            let mut wanted = more.map_or(old.expires, |more| old.expires.plus(more));
            if let Some(idle) = idle {
                wanted = wanted.max(now.plus(idle));
            }
            SandboxExpiry {
                expires: wanted.min(now.plus(server.sandbox_ttl)).max(old.expires),
                idle: idle.map_or(old.idle, |idle| idle.min(server.sandbox_idle)),
                ..old
            }
        })
    }

    /// This counts as a use of the sandbox.
    pub(crate) fn change_lifetime(
        &self,
        who: &Token,
        id: &str,
        change: impl FnOnce(SandboxExpiry) -> SandboxExpiry,
    ) -> Result<SandboxInfo, Error> {
        let sandbox = self.find(who, id)?;
        let _in_use = sandbox.mark_in_use();
        self.store_lifetime(&sandbox, "sandbox_extended", who.actor(), json!({}), change)?;
        Ok(self.describe(&sandbox))
    }

    /// Records the change as the audit event `name`, unless there is neither a change nor a detail.
    pub(crate) fn store_lifetime(
        &self,
        sandbox: &Sandbox,
        name: &'static str,
        actor: Actor,
        details: Value,
        change: impl FnOnce(SandboxExpiry) -> SandboxExpiry,
    ) -> Result<(), Error> {
        let _recording = sandbox.recording.lock();
        if sandbox.state.state() == SandboxState::Removed || sandbox.has_expired() {
            return Err(not_found("sandbox"));
        }
        let old = sandbox.lifetime();
        let new = change(old);
        if new != old || details != json!({}) {
            let event = AuditEvent {
                name,
                actor,
                details,
            };
            let id = &sandbox.record.id;
            self.store.set_lifetime(id, &self.owner, new, event)?;
            sandbox.set_lifetime(new);
        }
        Ok(())
    }

    /// Removes the expired sandboxes. What cannot be removed yet is stopped, and is removed by a later call.
    pub(crate) fn expire(&self) {
        let store_has_failed = AtomicBool::new(false);
        sweep(self.matching(Sandbox::has_expired), |sandbox| {
            let Some(_only_thread) = sandbox.expiring.try_lock() else {
                return;
            };
            // An extension may be on its way to the disk.
            let recording = sandbox.recording.lock();
            if !sandbox.has_expired() || !sandbox.state.is_created() {
                return;
            }
            drop(recording);
            let stop = self.halt(&sandbox, Halt::Expired);
            stop.hang_up_after_cancelled_runs();
            // Each further write would only fail as well.
            if store_has_failed.load(Ordering::Relaxed) {
                return;
            }
            let actor = Actor::server_for(&sandbox.record.tenant);
            let reason = match sandbox.is_paused() {
                true => "paused_ttl",
                false => "ttl",
            };
            if let Err(error) = self.remove(&stop, actor, reason) {
                log_error(&error);
                store_has_failed.fetch_or(error.code == Code::AuditUnavailable, Ordering::Relaxed);
            }
        });
    }
}

/// The duration that was asked for, or `max` if none was. More than `max` is refused.
pub(crate) fn at_most(
    field: &str,
    asked: Option<HumanDuration>,
    max: HumanDuration,
) -> Result<HumanDuration, Error> {
    match asked {
        Some(asked) if asked > max => Err(Error::invalid(
            format!("the `{field}` of {asked} is above the {max} that is allowed"),
            "ask for less",
        )),
        asked => Ok(asked.unwrap_or(max)),
    }
}
