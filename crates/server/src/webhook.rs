//! Announces a pending approval to the operator's URL, signed as Standard Webhooks describes.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde_json::json;
use shutfast_api::decoding::read_text;
use shutfast_api::text::quoted;
use shutfast_api::{Error, Time};
use shutfast_http::{ConnectionSettings, HttpClient, Request, StatusCode, Uri, header, parse_url};
use shutfast_policy::ServerSettings;
use shutfast_store::Approval;
use tokio::sync::Semaphore;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
/// There is one attempt after each of these.
const PAUSES: [Duration; 3] = [
    Duration::ZERO,
    Duration::from_secs(1),
    Duration::from_secs(10),
];
const MAX_UNDELIVERED: usize = 256;
const MIN_SECRET_BYTES: usize = 16;
const MAX_SECRET_BYTES: usize = 4096;

pub(crate) struct Webhook {
    url: Uri,
    key: hmac::Key,
    client: HttpClient,
    /// Each undelivered announcement holds a permit.
    undelivered: Arc<Semaphore>,
}

impl Webhook {
    /// Returns `None` if no webhook is configured.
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
        let url = parse_url(url.trim()).ok_or_else(|| {
            Error::invalid(
                "server.webhook_url cannot be used",
                "write https://HOST/PATH, with no user name",
            )
        })?;
        let connections = ConnectionSettings {
            connect_timeout: ATTEMPT_TIMEOUT,
            keep_idle: None,
        };
        let client = HttpClient::new(&url, connections).map_err(|error| {
            let message = format!("server.webhook_url cannot be called: {}", error.message);
            Error { message, ..error }
        })?;
        Ok(Some(Arc::new(Self {
            url,
            key: read_key(secret_file)?,
            client,
            undelivered: Arc::new(Semaphore::new(MAX_UNDELIVERED)),
        })))
    }

    /// Sends the announcement in the background. The approval stands whether or not it is delivered.
    pub fn announce(self: Arc<Self>, approval: &Approval) {
        let id = approval.id.clone();
        let Ok(permit) = self.undelivered.clone().try_acquire_owned() else {
            tracing::warn!(
                approval = id,
                "not announced: too many webhook calls are undelivered"
            );
            return;
        };
        let body = announcement(approval);
        tokio::spawn(async move {
            self.deliver(&id, &body).await;
            drop(permit);
        });
    }

    async fn deliver(&self, id: &str, body: &str) {
        for pause in PAUSES {
            tokio::time::sleep(pause).await;
            let cause = match tokio::time::timeout(ATTEMPT_TIMEOUT, self.post(id, body)).await {
                Ok(Ok(status)) if status.is_success() => return,
                Ok(Ok(status)) => status.to_string(),
                Ok(Err(error)) => error.to_string(),
                Err(_elapsed) => "no answer in time".into(),
            };
            tracing::warn!(approval = id, cause, "the webhook failed");
        }
    }

    async fn post(&self, id: &str, body: &str) -> io::Result<StatusCode> {
        let seconds = Time::now().0 / 1000;
        let signature = hmac::sign(&self.key, format!("{id}.{seconds}.{body}").as_bytes());
        let signature = format!("v1,{}", BASE64_STANDARD.encode(signature));
        let request = Request::post(&self.url)
            .header(header::CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", signature)
            .body(body.into())
            .map_err(io::Error::other)?;
        Ok(self.client.send(request).await?.status())
    }
}

/// The event's JSON. It leaves out the code that waits for approval.
fn announcement(approval: &Approval) -> String {
    let event = json!({
        "type": "approval.requested",
        "timestamp": approval.created_at,
        "data": {
            "id": approval.id,
            "run": approval.run,
            "tenant": approval.tenant,
            "source": approval.question.source,
            "reason": approval.question.reason,
            "profile": approval.question.profile,
            "expires_at": approval.expires_at,
        },
    });
    event.to_string()
}

/// Reads the signing key: the file's text, or the decoded bytes if the text is `whsec_` and base64.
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
    let text = read_text(file, MAX_SECRET_BYTES)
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
