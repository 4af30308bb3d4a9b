//! Extends a sandbox's lifetime, and removes the sandbox when that runs out.

use serde::Deserialize;
use shutfast_api::{Code, Error, HumanDuration, Time};
use shutfast_store::{Actor, SandboxExpiry, SandboxState, Token};
use utoipa::ToSchema;

use crate::errors::{log_error, not_found};
use crate::sandbox::Halt;
use crate::sandboxes::{SandboxInfo, Sandboxes};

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
        self.change_lifetime(who, id, |old| SandboxExpiry {
            expires: old.expires.max(Time::now().plus(ttl)),
            ..old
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
            }
        })
    }

    /// This counts as a use of the sandbox.
    fn change_lifetime(
        &self,
        who: &Token,
        id: &str,
        change: impl FnOnce(SandboxExpiry) -> SandboxExpiry,
    ) -> Result<SandboxInfo, Error> {
        let sandbox = self.find(who, id)?;
        let _in_use = sandbox.mark_in_use();
        let recording = sandbox.recording.lock();
        if sandbox.state.state() == SandboxState::Removed || sandbox.has_expired() {
            return Err(not_found("sandbox"));
        }
        let old = sandbox.lifetime();
        let new = change(old);
        if new != old {
            self.store.set_lifetime(id, &self.owner, new, who.actor())?;
            sandbox.set_lifetime(new);
        }
        drop(recording);
        Ok(self.describe(&sandbox))
    }

    /// Removes the expired sandboxes of one tenant, or of all. What cannot be removed yet is stopped,
    /// and is removed by a later call.
    pub(crate) fn expire(&self, tenant: Option<&str>) {
        let mut expired = self.matching(|sandbox| {
            tenant.is_none_or(|tenant| tenant == sandbox.record.tenant) && sandbox.has_expired()
        });
        expired.retain(|sandbox| {
            // An extension may be on its way to the disk.
            let _recording = sandbox.recording.lock();
            sandbox.has_expired() && sandbox.state.is_created()
        });
        // All are stopped first, so that none runs on while another's files are removed.
        let mut stops: Vec<_> = expired
            .iter()
            .map(|sandbox| self.halt(sandbox, Halt::Expired))
            .collect();
        for stop in &stops {
            stop.hang_up_after_cancelled_runs();
        }
        // One slow start must not hold up the rest. Its builder closes the instance.
        stops.retain(|stop| !stop.ticket.is_building());
        for stop in &stops {
            stop.ticket.wait_until_closed();
        }
        for stop in stops {
            let actor = Actor::server_for(&stop.sandbox.record.tenant);
            if let Err(error) = self.remove(&stop, actor, "ttl") {
                log_error(&error);
                // Each further write could wait for seconds, while other sandboxes outlive their time.
                if error.code == Code::AuditUnavailable {
                    break;
                }
            }
        }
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
