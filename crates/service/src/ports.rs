//! A tenant's connections to the ports of its sandboxes.

use std::sync::Arc;

use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_runtime::{PortConnector, check_port, port_unreachable};
use shutfast_store::{Label, Token};

use crate::errors::not_found;
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;

/// Past this, a sandbox forgets which uses of its ports it has recorded, and records them again.
const MAX_REMEMBERED_PORTS: usize = 1024;

/// A port of a running sandbox, for one connection.
pub struct SandboxPort {
    sandbox: Arc<Sandbox>,
    pub connector: PortConnector,
}

impl SandboxPort {
    /// Counts as a use of the sandbox, and fails if the connection must end. This is quick enough for any thread.
    pub fn keep_in_use(&self) -> Result<(), Error> {
        if self.sandbox.has_expired() {
            return Err(not_found("sandbox"));
        }
        if self.sandbox.is_paused() {
            return Err(paused());
        }
        drop(self.sandbox.mark_in_use());
        Ok(())
    }
}

impl Sandboxes {
    /// Checks that the caller may reach this port, and records that. Nothing need be listening yet.
    pub fn allow_port(&self, who: &Token, id: &str, port: u16) -> Result<(), Error> {
        let sandbox = self.find(who, id)?;
        self.admit_to_port(who, &sandbox, port)
    }

    /// A paused sandbox is resumed if its creator chose that. A stopped one has no server, so it is not started.
    pub fn port(&self, who: &Token, id: &str, port: u16) -> Result<SandboxPort, Error> {
        let sandbox = self.find(who, id)?;
        self.admit_to_port(who, &sandbox, port)?;
        sandbox.check_usable().map_err(|_| paused())?;
        self.resume_for_use(&sandbox, who)?;
        drop(sandbox.mark_in_use());
        let Some(current) = sandbox.state.instance() else {
            let remedy = "start the server again with a run";
            return Err(port_unreachable(port, "the sandbox is stopped", remedy));
        };
        let connector = current.instance.port(&current.policy, port)?;
        Ok(SandboxPort { sandbox, connector })
    }

    /// Whether the caller still has this sandbox. This is quick enough for any thread.
    pub fn has(&self, who: &Token, id: &str) -> bool {
        self.contains(id) && self.find(who, id).is_ok()
    }

    /// What a compatibility protocol has noted of a sandbox, whoever it belongs to.
    pub fn label_of(&self, id: &str) -> Option<Label> {
        self.lock().get(id)?.record.label.clone()
    }

    /// Each token's first use of each port is recorded before it is let through.
    fn admit_to_port(&self, who: &Token, sandbox: &Sandbox, port: u16) -> Result<(), Error> {
        let (_, policy) = sandbox.policy(&self.settings.get())?;
        check_port(&policy, port)?;
        let key = (who.id.clone(), port);
        let mut recorded = sandbox.recorded_ports.lock();
        if recorded.contains(&key) {
            return Ok(());
        }
        let details = json!({ "sandbox": sandbox.record.id, "port": port });
        self.store.record("port_opened", who.actor(), &details)?;
        if recorded.len() == MAX_REMEMBERED_PORTS {
            recorded.clear();
        }
        recorded.insert(key);
        Ok(())
    }
}

fn paused() -> Error {
    Error::new(Code::Conflict, "the sandbox is paused", "resume it first")
}
