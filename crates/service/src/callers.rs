//! Authenticates callers, and records the requests that were refused.

use std::sync::Arc;

use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_store::{Store, Token};

use crate::errors::log_if_failed;

/// Those who send requests, known by their tokens.
pub struct Callers {
    pub(crate) store: Arc<Store>,
}

impl Callers {
    /// This is quick enough for any thread.
    pub fn authenticate(&self, secret: &str) -> Result<Token, Error> {
        require_valid(self.store.find_token(secret)?)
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
    token.filter(Token::is_valid).ok_or_else(|| {
        Error::new(
            Code::Unauthorized,
            "the token is unknown, expired or revoked",
            "ask the operator for one: shutfast token create --state DIR --tenant NAME",
        )
    })
}
