//! Authenticates callers, and records the requests that were refused.

use std::sync::Arc;

use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_store::{Store, Token};

use crate::errors::log_if_failed;
use crate::signing_key::SigningKey;

/// Those who send requests, known by their tokens.
pub struct Callers {
    pub(crate) store: Arc<Store>,
    pub(crate) signing_key: SigningKey,
}

impl Callers {
    /// This is quick enough for any thread.
    pub fn authenticate(&self, secret: &str) -> Result<Token, Error> {
        require_valid(self.store.find_token(secret)?)
    }

    pub fn signing_key(&self) -> &SigningKey {
        &self.signing_key
    }

    /// Makes a secret that stands for `who`, but only for this purpose and this subject, such as a sandbox.
    /// It is stored nowhere, is the same each time, and is valid for as long as `who` is.
    /// Neither `purpose` nor `subject` may hold a dot.
    pub fn derive_secret(
        &self,
        who: &Token,
        purpose: &str,
        subject: &str,
    ) -> Result<String, Error> {
        let claim = format!("{purpose}.{subject}.{}", who.id);
        let signature = self.signing_key.sign(&claim)?;
        Ok(format!("{claim}.{signature}"))
    }

    /// Returns the token and the subject of a secret that was derived for `purpose`.
    pub fn authenticate_derived<'a>(
        &self,
        secret: &'a str,
        purpose: &str,
    ) -> Result<(Token, &'a str), Error> {
        let (claim, signature) = secret.rsplit_once('.').ok_or_else(invalid_token)?;
        if !self.signing_key.has_signed(claim, signature)? {
            return Err(invalid_token());
        }
        match claim.split('.').collect::<Vec<_>>()[..] {
            [claimed, subject, token_id] if claimed == purpose => {
                Ok((require_valid(self.store.token(token_id)?)?, subject))
            }
            _ => Err(invalid_token()),
        }
    }

    /// Whether this is a token or a derived secret of this server's. If that cannot be told, it is taken for one.
    pub fn is_credential(&self, text: &str) -> bool {
        let is_token = !matches!(self.store.find_token(text), Ok(None));
        let derived = text.rsplit_once('.');
        let is_signed = |(claim, signature)| self.signing_key.has_signed(claim, signature);
        is_token || derived.is_some_and(|parts| is_signed(parts) != Ok(false))
    }

    /// Checks the token of a request that was authenticated earlier. This is quick enough for any thread.
    pub fn check_still_valid(&self, token_id: &str) -> Result<(), Error> {
        require_valid(self.store.token(token_id)?)?;
        Ok(())
    }

    /// The refusal's message is left out, since it may quote what the caller sent.
    pub fn record_refusal(&self, who: Option<&Token>, route: &str, code: Code, skipped: u64) {
        let actor = who.map(Token::actor).unwrap_or_default();
        let details = json!({ "route": route, "code": code, "skipped": skipped });
        log_if_failed(self.store.record("refused", actor, &details));
    }
}

fn require_valid(token: Option<Token>) -> Result<Token, Error> {
    token.filter(Token::is_valid).ok_or_else(invalid_token)
}

fn invalid_token() -> Error {
    Error::new(
        Code::Unauthorized,
        "the token is unknown, expired or revoked",
        "ask the operator for one: shutfast token create --state DIR --tenant NAME",
    )
}
