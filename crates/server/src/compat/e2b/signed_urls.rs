//! Checks the signature in a URL that downloads or uploads one file.
//!
//! A client signs with a sandbox's access token. The URL names neither that token nor, unless its host does,
//! the sandbox. So each token that could have been given out is tried.

use std::sync::Arc;

use axum::http::{Method, Uri};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use shutfast_api::{Code, Error, Time};
use shutfast_policy::Role;
use shutfast_store::Token;
use tokio::sync::Semaphore;

use super::errors::expired_signature;
use super::ids::is_same_secret;
use super::paths::PROTOCOL_NAME;
use crate::app::App;
use crate::error::internal_error;
use crate::query::Query;

/// The most that the path and the user's name may take together.
const MAX_SIGNED_BYTES: usize = 4200;
/// Anyone can ask for a search, so all of them together get one thread.
static SEARCHES: Semaphore = Semaphore::const_new(1);

/// Gives the access token of a sandbox, by its own id, for one API key.
type AccessTokenOf = fn(&App, &Token, &str) -> Result<String, Error>;

pub(super) struct UrlSignature {
    /// What was signed before the access token, and after it.
    before: String,
    after: String,
    signature: String,
}

impl UrlSignature {
    /// Returns `None` if the URL has no signature, and fails if it has expired.
    pub fn of(method: &Method, uri: &Uri) -> Result<Option<Self>, Error> {
        let query = Query::of(uri);
        let Some(signature) = query.value("signature")? else {
            return Ok(None);
        };
        let operation = match *method {
            Method::GET | Method::HEAD => "read",
            _ => "write",
        };
        let path: String = query.value("path")?.unwrap_or_default();
        let user: String = query.value("username")?.unwrap_or_default();
        // With a colon in the name, the same text could be split into another path and operation.
        if path.len() + user.len() > MAX_SIGNED_BYTES || user.contains(':') {
            return Err(invalid_signature());
        }
        let expiry: Option<i64> = query.value("signature_expiration")?;
        if expiry.is_some_and(|seconds| seconds < Time::now().0 / 1000) {
            return Err(expired_signature());
        }
        Ok(Some(Self {
            before: format!("{path}:{operation}:{user}:"),
            after: expiry
                .map(|seconds| format!(":{seconds}"))
                .unwrap_or_default(),
            signature,
        }))
    }

    /// Returns the API key's token and the sandbox's own id. `named` is the only sandbox to try, if it is given.
    pub async fn find_signer(
        self,
        app: &Arc<App>,
        named: Option<String>,
        access_token: AccessTokenOf,
    ) -> Result<(Token, String), Error> {
        let turn = SEARCHES.acquire().await.map_err(|_| internal_error())?;
        app.blocking(move |app| {
            let _turn = turn;
            let mut sandboxes = app.service.sandboxes().session_ids(PROTOCOL_NAME);
            if let Some(named) = named {
                sandboxes.retain(|(_, id)| *id == named);
            }
            let mut tokens = app.service.store().tokens()?;
            tokens.retain(|token| token.is_valid() && token.has_role(Role::Run));
            for (tenant, id) in sandboxes {
                for who in tokens.iter().filter(|token| token.tenant == tenant) {
                    if self.was_made_with(&access_token(app, who, &id)?) {
                        return Ok((who.clone(), id));
                    }
                }
            }
            Err(invalid_signature())
        })
        .await
    }

    fn was_made_with(&self, access_token: &str) -> bool {
        let signed = format!("{}{access_token}{}", self.before, self.after);
        let encoded = BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, signed.as_bytes()));
        is_same_secret(&format!("v1_{encoded}"), &self.signature)
    }
}

fn invalid_signature() -> Error {
    Error::new(
        Code::Unauthorized,
        "invalid signature",
        "ask the client for a new URL; the sandbox or the API key may be gone",
    )
}
