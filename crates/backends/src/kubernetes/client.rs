//! The calls that the back end makes to one namespace of a cluster. They block.

use std::fmt::Display;
use std::io;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{
    AttachParams, AttachedProcess, DeleteParams, ListParams, PostParams, WatchEvent, WatchParams,
};
use kube::{Api, Client};
use parking_lot::Mutex;
use shutfast_api::{Error, Time};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::runtime::Runtime;
use tokio::time::timeout_at;

use super::connection::{ClusterAccess, failed};
use super::lossless::Lossless;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CONFLICT_RETRIES: u32 = 5;
const CONFLICT_BACKOFF: Duration = Duration::from_millis(50);
const REWATCH_DELAY: Duration = Duration::from_millis(100);
/// How long before its expiry a certificate is replaced, since the cluster's clock may be ahead of ours.
const EXPIRY_MARGIN_SECONDS: i64 = 10;
const UNAUTHORIZED: u16 = 401;
const EXEC_BUFFER_BYTES: usize = 256 << 10;

pub(super) struct ClusterClient {
    pub server_host: String,
    pub server_port: u16,
    namespace: String,
    access: ClusterAccess,
    /// It is `None` until its first use, and after the cluster has rejected its credentials.
    client: Mutex<Option<Client>>,
    /// It is `None` only while the client is dropped.
    runtime: Option<Runtime>,
}

impl ClusterClient {
    /// Finds the cluster from KUBECONFIG, or else from the service account of the pod that this process runs in.
    pub fn connect(namespace: Option<&str>) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .map_err(|error| failed("start a thread", error))?;
        let access = runtime.block_on(ClusterAccess::find())?;
        let config = &access.config;
        let namespace = namespace.unwrap_or(&config.default_namespace).to_owned();
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
        if !namespace.bytes().all(is_allowed) {
            return Err(Error::invalid(
                "kubernetes.namespace is not a namespace's name",
                "use letters, digits and -",
            ));
        }
        let host = config.cluster_url.host().unwrap_or_default();
        let server_host = host.trim_matches(['[', ']']).to_owned();
        let server_port = config.cluster_url.port_u16().unwrap_or(443);
        Ok(Self {
            server_host,
            server_port,
            namespace,
            access,
            client: Mutex::default(),
            runtime: Some(runtime),
        })
    }

    pub fn list_policies(&self) -> Result<Vec<Lossless<NetworkPolicy>>, Error> {
        let params = ListParams::default();
        match self.call(async |client| self.policies(client).list(&params).await) {
            Ok(list) => Ok(list.items),
            Err(error) => Err(api_failed("list networkpolicies", error)),
        }
    }

    /// It is no error if a policy of that name exists.
    pub fn create_policy(&self, policy: &Lossless<NetworkPolicy>) -> Result<(), Error> {
        let params = PostParams::default();
        match self.call(async |client| self.policies(client).create(&params, policy).await) {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            Err(error) => Err(api_failed("create a NetworkPolicy", error)),
        }
    }

    pub fn list_pods(&self, label_selector: &str) -> Result<Vec<Lossless<Pod>>, Error> {
        let params = ListParams::default().labels(label_selector);
        match self.call(async |client| self.pods(client).list(&params).await) {
            Ok(list) => Ok(list.items),
            Err(error) => Err(api_failed("list pods", error)),
        }
    }

    /// The pod may exist even if this fails, since an answer can be lost or unreadable.
    pub fn create_pod(&self, pod: &Lossless<Pod>) -> Result<(), Error> {
        let params = PostParams::default();
        match self.call(async |client| self.pods(client).create(&params, pod).await) {
            Ok(_) => Ok(()),
            // Its name is random, so an earlier try of this request made it. kube tries again after a 503 or 504.
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            Err(error) => Err(api_failed("create a pod", error)),
        }
    }

    /// It is no error if the pod is gone already.
    pub fn delete_pod(&self, name: &str) -> Result<(), Error> {
        let params = DeleteParams::default();
        match self.call(async |client| self.pods(client).delete(name, &params).await) {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            Err(error) => Err(api_failed(format_args!("delete pods/{name}"), error)),
        }
    }

    /// Watches the pod until `is_settled` holds for it, or `timeout` has passed, and returns the pod as it then is.
    /// Returns `None` as soon as the pod is deleted or marked for deletion.
    pub fn watch_pod(
        &self,
        name: &str,
        timeout: Duration,
        is_settled: fn(&Pod) -> bool,
    ) -> Result<Option<Lossless<Pod>>, Error> {
        let deadline = Instant::now() + timeout;
        let selector = format!("metadata.name={name}");
        let fail = |error| api_failed(format_args!("watch pods/{name}"), error);
        loop {
            // A watch starts from a list's version, so that no change is missed between the two.
            let params = ListParams::default().fields(&selector);
            let mut list = self
                .call(async |client| self.pods(client).list(&params).await)
                .map_err(fail)?;
            let Some(mut pod) = list.items.pop().filter(is_live) else {
                return Ok(None);
            };
            if is_settled(&pod) || Instant::now() >= deadline {
                return Ok(Some(pod));
            }
            let params = WatchParams::default().fields(&selector);
            let version = list.metadata.resource_version.unwrap_or_default();
            let watch = self.call(async |client| self.pods(client).watch(&params, &version).await);
            let mut events = pin!(watch.map_err(fail)?);
            let cause = loop {
                let next = async { timeout_at(deadline.into(), events.next()).await };
                let Ok(event) = self.runtime().block_on(next) else {
                    return Ok(Some(pod));
                };
                match event {
                    Some(Ok(WatchEvent::Added(changed) | WatchEvent::Modified(changed))) => {
                        pod = changed;
                    }
                    Some(Ok(WatchEvent::Deleted(_))) => return Ok(None),
                    Some(Ok(WatchEvent::Bookmark(_))) => continue,
                    Some(Ok(WatchEvent::Error(status))) => break status.message,
                    Some(Err(error)) => break error.to_string(),
                    None => break "the server closed it".into(),
                }
                if !is_live(&pod) {
                    return Ok(None);
                }
                if is_settled(&pod) {
                    return Ok(Some(pod));
                }
            };
            // A watch may end at any time. If the cause persists, the next list reports it.
            tracing::debug!(cause, "a pod's watch ended");
            std::thread::sleep(REWATCH_DELAY);
        }
    }

    /// Runs a command in a pod, and returns a socket that is the command's standard input and output.
    pub fn exec(
        &self,
        pod: &str,
        container: &str,
        command: [&str; 2],
    ) -> Result<UnixStream, Error> {
        const ACTION: &str = "connect to the pod";
        let params = AttachParams::default()
            .container(container)
            .stdin(true)
            .stderr(false)
            .max_stdin_buf_size(EXEC_BUFFER_BYTES)
            .max_stdout_buf_size(EXEC_BUFFER_BYTES);
        let process = self
            .call(async |client| {
                let pods: Api<Pod> = Api::namespaced(client, &self.namespace);
                pods.exec(pod, command, &params).await
            })
            .map_err(|error| api_failed(ACTION, error))?;
        let _context = self.runtime().enter();
        relay_to_socket(process).map_err(|error| failed(ACTION, error))
    }

    fn pods(&self, client: Client) -> Api<Lossless<Pod>> {
        Api::namespaced(client, &self.namespace)
    }

    fn policies(&self, client: Client) -> Api<Lossless<NetworkPolicy>> {
        Api::namespaced(client, &self.namespace)
    }

    /// kube renews a token by itself, but a client keeps the certificate that it was made with.
    fn current_client(&self) -> kube::Result<Client> {
        let mut cached = self.client.lock();
        let soon = Time::now().0 / 1000 + EXPIRY_MARGIN_SECONDS;
        if let Some(client) = &*cached
            && client
                .valid_until()
                .is_none_or(|expiry| expiry.as_second() > soon)
        {
            return Ok(client.clone());
        }
        let _context = self.runtime().enter();
        Ok(cached.insert(self.access.client()?).clone())
    }

    fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("it is there until the drop")
    }

    fn wait<T>(&self, request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
        self.runtime().block_on(async {
            match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
                Ok(response) => response,
                Err(_elapsed) => Err(kube::Error::Service("no answer in 20 seconds".into())),
            }
        })
    }

    /// Sends a request, and sends it again where the cluster has refused it for a cause that passes.
    fn call<T>(&self, request: impl AsyncFn(Client) -> kube::Result<T>) -> kube::Result<T> {
        let mut conflicts = 0;
        let mut has_renewed = false;
        loop {
            let response = self.wait(request(self.current_client()?));
            let Err(kube::Error::Api(status)) = &response else {
                return response;
            };
            if status.code == UNAUTHORIZED && !has_renewed {
                // A plugin need not say when its certificate expires, and a certificate's file may have been replaced.
                *self.client.lock() = None;
                has_renewed = true;
            } else if status.reason == "Conflict" && conflicts < MAX_CONFLICT_RETRIES {
                // Pods that are created together race to update a ResourceQuota.
                conflicts += 1;
                std::thread::sleep(CONFLICT_BACKOFF * conflicts);
            } else {
                return response;
            }
        }
    }
}

impl Drop for ClusterClient {
    fn drop(&mut self) {
        // The last owner may be an asynchronous task, which must not wait for the runtime's threads.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn is_live(pod: &Lossless<Pod>) -> bool {
    pod.metadata.deletion_timestamp.is_none()
}

/// Starts a task that copies between `process` and the socket that is returned.
fn relay_to_socket(mut process: AttachedProcess) -> io::Result<UnixStream> {
    let (Some(mut stdin), Some(stdout)) = (process.stdin(), process.stdout()) else {
        return Err(io::Error::other("it has no streams"));
    };
    let (host_end, relay_end) = UnixStream::pair()?;
    relay_end.set_nonblocking(true)?;
    let mut relay_end = tokio::net::UnixStream::from_std(relay_end)?;
    tokio::spawn(async move {
        let (from_host, mut to_host) = relay_end.split();
        let mut from_host = BufReader::with_capacity(EXEC_BUFFER_BYTES, from_host);
        let mut stdout = BufReader::with_capacity(EXEC_BUFFER_BYTES, stdout);
        let copy_input = async {
            let copied = tokio::io::copy_buf(&mut from_host, &mut stdin).await;
            let closed = stdin.shutdown().await;
            closed.and(copied)
        };
        let copied = tokio::select! {
            copied = copy_input => copied,
            copied = tokio::io::copy_buf(&mut stdout, &mut to_host) => copied,
        };
        // However the copy ends, both the host and the guest see their channel close.
        if let Err(error) = copied {
            tracing::debug!(%error, "a pod's channel broke");
        }
        process.abort();
    });
    Ok(host_end)
}

fn api_failed(action: impl Display, error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) => failed(action, &status.message),
        kube::Error::Service(cause) => failed(action, cause),
        error => failed(action, error),
    }
}
