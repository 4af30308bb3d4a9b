//! Announces a pending approval to the operator's address, signed as Standard Webhooks describes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{Request, StatusCode, Uri, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_util::rt::TokioIo;
use ring::hmac;
use serde_json::json;
use shutfast_api::decoding::read_text;
use shutfast_api::text::quoted;
use shutfast_api::{Error, Time};
use shutfast_policy::ServerSettings;
use shutfast_store::{Approval, Question};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before each attempt.
const ATTEMPTS: [Duration; 3] = [
    Duration::ZERO,
    Duration::from_secs(1),
    Duration::from_secs(10),
];
const MAX_UNDELIVERED: usize = 256;
const MIN_SECRET_BYTES: usize = 16;
const MAX_SECRET_BYTES: u64 = 4096;

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(crate) struct Webhook {
    url: Uri,
    key: hmac::Key,
    tls: Option<TlsConnector>,
    room: Arc<Semaphore>,
}

impl Webhook {
    pub fn new(settings: &ServerSettings) -> Result<Option<Arc<Self>>, Error> {
        let (url, secret_file) = match (&settings.webhook_url, &settings.webhook_secret_file) {
            (None, None) => return Ok(None),
            (Some(url), Some(file)) => (url, file),
            _ => {
                let message =
                    "only one of server.webhook_url and server.webhook_secret_file is set";
                return Err(Error::invalid(message, "set both"));
            }
        };
        let is_web = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url
                    .authority()
                    .is_some_and(|authority| !authority.as_str().contains('@'))
        };
        let url = url.trim().parse().into_iter().find(is_web).ok_or_else(|| {
            Error::invalid(
                "server.webhook_url cannot be used",
                "write https://HOST/PATH, with no user name",
            )
        })?;
        let tls = (url.scheme_str() == Some("https"))
            .then(connector)
            .transpose()?;
        let (key, room) = (
            read_key(secret_file)?,
            Arc::new(Semaphore::new(MAX_UNDELIVERED)),
        );
        Ok(Some(Arc::new(Self {
            url,
            key,
            tls,
            room,
        })))
    }

    /// It carries no code. The approval stands whether or not it is delivered.
    pub fn announce(self: Arc<Self>, approval: &Approval) {
        let Approval {
            id,
            run,
            tenant,
            created_at,
            expires_at,
            ..
        } = approval;
        let Question {
            source,
            reason,
            profile,
            ..
        } = &approval.question;
        let data = json!({
            "id": id, "run": run, "tenant": tenant, "source": source, "reason": reason, "profile": profile,
            "expires_at": expires_at,
        });
        let body = json!({ "type": "approval.requested", "timestamp": created_at, "data": data })
            .to_string();
        let Ok(place) = self.room.clone().try_acquire_owned() else {
            return tracing::warn!(
                approval = id,
                "not announced: too many webhook calls are undelivered"
            );
        };
        let id = id.clone();
        tokio::spawn(async move {
            let _place = place;
            for pause in ATTEMPTS {
                tokio::time::sleep(pause).await;
                let cause = match tokio::time::timeout(TIMEOUT, self.deliver(&id, &body)).await {
                    Ok(Ok(status)) if status.is_success() => return,
                    Ok(Ok(status)) => status.to_string(),
                    Ok(Err(error)) => error.to_string(),
                    Err(_) => "no answer in time".into(),
                };
                tracing::warn!(approval = id, cause, "the webhook failed");
            }
        });
    }

    async fn deliver(&self, id: &str, body: &str) -> Result<StatusCode, Failure> {
        let seconds = Time::now().0 / 1000;
        let signature = hmac::sign(&self.key, format!("{id}.{seconds}.{body}").as_bytes());
        let request = Request::post(self.url.path_and_query().map_or("/", |path| path.as_str()))
            .header(
                header::HOST,
                self.url
                    .authority()
                    .map_or("", |authority| authority.as_str()),
            )
            .header(header::CONTENT_TYPE, "application/json")
            .header(
                header::USER_AGENT,
                concat!("shutfast/", env!("CARGO_PKG_VERSION")),
            )
            .header("webhook-id", id)
            .header("webhook-timestamp", seconds)
            .header(
                "webhook-signature",
                format!("v1,{}", BASE64_STANDARD.encode(signature)),
            )
            .body(body.to_owned())?;
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = self
            .url
            .port_u16()
            .unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let socket = TcpStream::connect((host, port)).await?;
        match &self.tls {
            None => exchange(socket, request).await,
            Some(tls) => {
                exchange(
                    tls.connect(ServerName::try_from(host.to_owned())?, socket)
                        .await?,
                    request,
                )
                .await
            }
        }
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<String>,
) -> Result<StatusCode, Failure> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let mut answer = std::pin::pin!(sender.send_request(request));
    let answer = tokio::select! { answer = &mut answer => answer, _ = connection => answer.await };
    Ok(answer?.status())
}

fn connector() -> Result<TlsConnector, Error> {
    shutfast_egress::tls::connector().ok_or_else(|| {
        let message = "server.webhook_url needs TLS, and this host trusts no certificate authority";
        Error::invalid(message, "install ca-certificates, or set SSL_CERT_FILE")
    })
}

/// The file's text, or for `whsec_` and base64 the bytes that those stand for.
fn read_key(file: &Path) -> Result<hmac::Key, Error> {
    let unusable = |cause: String| {
        let message = format!(
            "server.webhook_secret_file: {} {cause}",
            quoted(&file.to_string_lossy())
        );
        Error::invalid(
            message,
            "make one with: echo whsec_$(openssl rand -base64 32) > FILE",
        )
    };
    let text = read_text(file, MAX_SECRET_BYTES as usize)
        .map_err(|error| unusable(format!("cannot be read: {error}")))?;
    let secret = match text.trim_ascii().strip_prefix("whsec_") {
        Some(encoded) => BASE64_STANDARD
            .decode(encoded)
            .map_err(|_| unusable("is not base64 after whsec_".into()))?,
        None => text.trim_ascii().into(),
    };
    if secret.len() < MIN_SECRET_BYTES {
        return Err(unusable(format!(
            "must hold {MIN_SECRET_BYTES} to {MAX_SECRET_BYTES} bytes"
        )));
    }
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &secret))
}
