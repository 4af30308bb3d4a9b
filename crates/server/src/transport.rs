//! Where the server listens, its TLS certificate, and its webhook.

use std::net::SocketAddr;
use std::sync::Arc;

use shutfast_api::Error;
use shutfast_policy::{SandboxDomain, ServerSettings};

use crate::certificate::ServerCertificate;
use crate::webhook::Webhook;

#[derive(Clone)]
pub(crate) struct Transport {
    pub address: SocketAddr,
    pub tls: Option<Arc<ServerCertificate>>,
    pub sandbox_domain: Option<SandboxDomain>,
    pub public_ports: bool,
    pub webhook: Option<Arc<Webhook>>,
}

impl Transport {
    pub fn new(settings: &ServerSettings, listen_flag: Option<SocketAddr>) -> Result<Self, Error> {
        let address = listen_flag.unwrap_or(settings.listen);
        let tls = match (&settings.tls_certificate, &settings.tls_key) {
            (Some(chain), Some(key)) => Some(Arc::new(ServerCertificate::load(chain, key)?)),
            (None, None)
                if address.ip().to_canonical().is_loopback() || settings.allow_plain_http =>
            {
                None
            }
            (None, None) => {
                return Err(Error::invalid(
                    format!(
                        "{address} is not loopback, and without TLS tokens would cross the network in the clear"
                    ),
                    "set tls_certificate and tls_key under [server], or allow_plain_http = true behind a proxy that does TLS",
                ));
            }
            _ => {
                return Err(Error::invalid(
                    "only one of server.tls_certificate and server.tls_key is set",
                    "set both",
                ));
            }
        };
        Ok(Self {
            address,
            tls,
            sandbox_domain: settings.sandbox_domain.clone(),
            public_ports: settings.public_ports,
            webhook: Webhook::new(settings)?,
        })
    }

    /// The transport after a reload, which can change all but the address and whether there is TLS.
    pub fn reloaded(
        &self,
        settings: &ServerSettings,
        listen_flag: Option<SocketAddr>,
    ) -> Result<Self, Error> {
        let next = Self::new(settings, listen_flag)?;
        if next.address != self.address || next.tls.is_some() != self.tls.is_some() {
            return Err(Error::invalid(
                "a reload cannot change server.listen, or turn TLS on or off",
                "restart the server",
            ));
        }
        Ok(next)
    }
}
