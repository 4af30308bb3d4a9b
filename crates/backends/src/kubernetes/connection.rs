//! Finds the cluster, and makes a client with this user's credentials and proxy.

use std::fmt::Display;

use hyper_util::client::legacy::Client as HyperClient;
use hyper_util::rt::TokioExecutor;
use kube::client::ConfigExt;
use kube::client::retry::RetryPolicy;
use kube::config::Kubeconfig;
use kube::{Client, Config};
use shutfast_api::Error;
use shutfast_api::text::visible;
use shutfast_http::{TcpConnector, UpstreamProxy};
use tower::{BoxError, ServiceBuilder};

#[derive(Clone)]
pub(super) struct ClusterAccess {
    pub config: Config,
    proxy: Option<UpstreamProxy>,
}

impl ClusterAccess {
    /// Reads KUBECONFIG, or else the service account of the pod that this process runs in.
    pub async fn find() -> Result<Self, Error> {
        // kube uses the process's default provider. This fails only if one is installed already, which will do.
        drop(shutfast_http::tls::cryptography().install_default());
        let mut config = Config::infer()
            .await
            .map_err(|error| failed("find the cluster", error))?;
        // An instance's channel may be silent for hours.
        config.read_timeout = None;
        config.write_timeout = None;
        // kube takes this from the kubeconfig or HTTPS_PROXY, and never compares the server with NO_PROXY.
        let proxy = match config.proxy_url.take() {
            None => None,
            Some(_) => match proxy_in_kubeconfig()? {
                Some(url) => Some(UpstreamProxy::parse("the kubeconfig's proxy-url", &url)?),
                None => UpstreamProxy::for_server(&config.cluster_url)?,
            },
        };
        Ok(Self { config, proxy })
    }

    /// Runs the user's credential plugin, if there is one. It must be called inside a Tokio runtime.
    pub fn client(&self) -> kube::Result<Client> {
        let direct = Client::try_from(self.config.clone())?;
        if self.proxy.is_none() {
            return Ok(direct);
        }
        let tcp = TcpConnector {
            proxy: self.proxy.clone(),
            addresses: None,
        };
        let https = self.config.rustls_https_connector_with_connector(tcp)?;
        let service = ServiceBuilder::new()
            .layer(self.config.base_uri_layer())
            .retry(RetryPolicy::server_retry())
            .option_layer(self.config.auth_layer()?)
            .layer(self.config.extra_headers_layer()?)
            .map_err(BoxError::from)
            .service(HyperClient::builder(TokioExecutor::new()).build(https));
        // Only a client that kube has built tells when a plugin's certificate expires.
        let expiry = *direct.valid_until();
        Ok(Client::new(service, &self.config.default_namespace).with_valid_until(expiry))
    }
}

/// The `proxy-url` of the current context's cluster. As for kubectl, NO_PROXY does not apply to it.
fn proxy_in_kubeconfig() -> Result<Option<String>, Error> {
    let kubeconfig = Kubeconfig::read().map_err(|error| failed("find the cluster", error))?;
    let find = || {
        let current = kubeconfig.current_context.as_ref()?;
        let named = kubeconfig.contexts.iter().find(|it| it.name == *current)?;
        let cluster = &named.context.as_ref()?.cluster;
        let named = kubeconfig.clusters.iter().find(|it| it.name == *cluster)?;
        named.cluster.as_ref()?.proxy_url.clone()
    };
    Ok(find().filter(|url| !url.is_empty()))
}

pub(super) fn failed(action: impl Display, cause: impl Display) -> Error {
    let remedy =
        "check KUBECONFIG or the service account, and that it has the rights in deploy/helm";
    Error::unavailable(visible(&format!("could not {action}: {cause}")), remedy)
}
