//! What a back end declares that it can do. Other crates ask this, and never which back end they have.

use shutfast_policy::Policy;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// It isolates code from the host. If not, there is no guarantee to verify.
    pub confines: bool,
    pub programs: ProgramSource,
    /// It runs on this machine, so it can be granted folders, and a workspace can outlive an instance.
    pub is_local: bool,
    /// It makes namespaces itself, so the host must allow that.
    pub makes_namespaces: bool,
    /// It can keep code to an allow-list of hosts.
    pub allow_list: bool,
    /// It can give a program a terminal.
    pub terminal: bool,
    /// A fork of a Python template can join its sandboxes.
    pub preload: bool,
    /// A server saves time by building its instances before they are asked for.
    pub pooled: bool,
    /// It can mount layers as an overlay, where the host allows that. `Backends::can_overlay` tries it.
    pub layers: bool,
    /// How many generations of shutfast's own processes stand above the workloads, if the host can see them.
    pub own_generations: Option<u8>,
}

/// Where a sandbox's interpreters and other programs come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgramSource {
    Host,
    Image,
    /// Another shutfast server, which is sent each run as an API request.
    Server,
}

impl Capabilities {
    /// What it can do for this policy. A back end that mounts layers takes an image in place of the host's system.
    pub fn under(self, policy: &Policy) -> Self {
        if !self.layers || policy.image.is_none() {
            return self;
        }
        Self {
            programs: ProgramSource::Image,
            preload: false,
            ..self
        }
    }

    pub fn uses_host_programs(&self) -> bool {
        self.programs == ProgramSource::Host
    }
}
