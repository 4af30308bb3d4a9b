//! The cluster's API, as blocking calls on plain JSON.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use kube::core::Status;
use kube::{Client, Config};
use serde_json::Value;
use shutfast_api::Error;
use shutfast_api::text::visible;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::runtime::Runtime;
use ureq::http::{Method, Request};

const TIMEOUT: Duration = Duration::from_secs(20);
const BUFFER_BYTES: usize = 256 << 10;

pub(super) struct Api {
    pub namespace: String,
    /// The API server's host and port.
    pub server: (String, u16),
    client: Client,
    runtime: Option<Runtime>,
}

fn failed(action: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    let remedy =
        "check KUBECONFIG or the service account, and that it has the rights in deploy/helm";
    Error::unavailable(visible(&format!("could not {action}: {cause}")), remedy)
}

impl Api {
    /// From KUBECONFIG, or else as the pod that it runs in.
    pub fn connect(namespace: Option<String>) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build();
        let runtime = runtime.map_err(|error| failed("start a thread", error))?;
        // kube asks for the process's default, and any that is already there will do.
        drop(shutfast_egress::tls::cryptography().install_default());
        let mut config = runtime
            .block_on(Config::infer())
            .map_err(|error| failed("find the cluster", error))?;
        // A sandbox's channel may be silent for hours.
        (config.read_timeout, config.write_timeout) = (None, None);
        let namespace = namespace.unwrap_or(config.default_namespace.clone());
        if !namespace
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        {
            return Err(Error::invalid(
                "kubernetes.namespace is not a namespace's name",
                "use letters, digits and -",
            ));
        }
        let url = &config.cluster_url;
        let server = (
            url.host()
                .unwrap_or_default()
                .trim_matches(['[', ']'])
                .into(),
            url.port_u16().unwrap_or(443),
        );
        let client = runtime
            .block_on(async { Client::try_from(config) })
            .map_err(|error| failed("use the cluster's config", error))?;
        Ok(Self {
            namespace,
            server,
            client,
            runtime: Some(runtime),
        })
    }

    fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("it is there until the drop")
    }

    fn wait<T>(
        &self,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<kube::Result<T>, &'static str> {
        self.runtime()
            .block_on(async { tokio::time::timeout(TIMEOUT, call).await })
            .map_err(|_| "no answer in 20 seconds")
    }

    /// `path` follows the namespace, as in `pods/NAME`. `None` if it is not there, or on POST if it already is.
    pub fn call(&self, method: Method, path: &str, body: &Value) -> Result<Option<Value>, Error> {
        let group = if path.starts_with("pods") {
            "api/v1"
        } else {
            "apis/networking.k8s.io/v1"
        };
        let (url, action) = (
            format!("/{group}/namespaces/{}/{path}", self.namespace),
            format!("{method} {path}"),
        );
        let harmless = |status: &Status| match method {
            Method::POST => status.reason == "AlreadyExists",
            _ => status.code == 404,
        };
        let body = if body.is_null() {
            Vec::new()
        } else {
            body.to_string().into_bytes()
        };
        let request = Request::builder()
            .method(&method)
            .uri(url)
            .header("content-type", "application/json");
        let request = request.body(body).map_err(|error| failed(&action, error))?;
        let mut answer = self.wait(self.client.request(request.clone()));
        // Pods that are made together race to update a ResourceQuota, and the loser must ask again.
        for attempt in 1..=5 {
            if matches!(&answer, Ok(Err(kube::Error::Api(status))) if status.reason == "Conflict") {
                std::thread::sleep(Duration::from_millis(50 * attempt));
                answer = self.wait(self.client.request(request.clone()));
            }
        }
        match answer {
            Ok(Ok(answer)) => Ok(Some(answer)),
            Ok(Err(kube::Error::Api(status))) if harmless(&status) => Ok(None),
            Ok(Err(kube::Error::Api(status))) => Err(failed(action, &status.message)),
            Ok(Err(error)) => Err(failed(action, error)),
            Err(silence) => Err(failed(action, silence)),
        }
    }

    pub fn list(&self, path: &str) -> Result<Vec<Value>, Error> {
        match self
            .call(Method::GET, path, &Value::Null)?
            .map(|mut list| list["items"].take())
        {
            Some(Value::Array(items)) => Ok(items),
            _ => Err(failed(
                format_args!("list {path}"),
                "the answer is not a list",
            )),
        }
    }

    /// Runs a command in a pod. The socket is its input and output.
    pub fn exec(
        &self,
        pod: &str,
        container: &str,
        command: [&str; 2],
    ) -> Result<UnixStream, Error> {
        let fail = |cause: &dyn std::fmt::Display| failed("connect to the pod", cause);
        let streams = AttachParams::default()
            .container(container)
            .stdin(true)
            .stderr(false);
        let streams = streams
            .max_stdin_buf_size(BUFFER_BYTES)
            .max_stdout_buf_size(BUFFER_BYTES);
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        let mut process = self
            .wait(pods.exec(pod, command, &streams))
            .map_err(|why| fail(&why))?
            .map_err(|why| fail(&why))?;
        let (mut input, output) = process
            .stdin()
            .zip(process.stdout())
            .ok_or_else(|| fail(&"it has no streams"))?;
        let _inside = self.runtime().enter();
        let pair = UnixStream::pair().and_then(|(ours, theirs)| {
            theirs.set_nonblocking(true)?;
            Ok((ours, tokio::net::UnixStream::from_std(theirs)?))
        });
        let (ours, mut theirs) = pair.map_err(|why| fail(&why))?;
        // However it ends, both ends see their channel close.
        tokio::spawn(async move {
            let (from_host, mut to_host) = theirs.split();
            let mut from_host = BufReader::with_capacity(BUFFER_BYTES, from_host);
            let mut output = BufReader::with_capacity(BUFFER_BYTES, output);
            let forward = async {
                tokio::io::copy_buf(&mut from_host, &mut input)
                    .await
                    .and(input.shutdown().await)
            };
            tokio::select! { _ = forward => {}, _ = tokio::io::copy_buf(&mut output, &mut to_host) => {} }
            process.abort();
        });
        Ok(ours)
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        // The last owner may be a thread that is not allowed to wait.
        self.runtime
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}
