//! The console's sessions, which are kept in memory. A session stands for a token, which is looked up
//! again at every request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use parking_lot::Mutex;
use shutfast_api::Error;
use shutfast_runtime::CONSOLE_COOKIE;
use shutfast_store::{digest, new_id};

use crate::app::App;
use crate::cookies::{cookie_name, cookie_values};

pub(super) const SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);
const MAX_SESSIONS_PER_TOKEN: usize = 32;

/// The state of the console's router.
pub(super) struct ConsoleState {
    pub app: Arc<App>,
    pub sessions: SessionTable,
}

/// Every session, by its key.
#[derive(Default)]
pub(super) struct SessionTable(Mutex<HashMap<String, ConsoleSession>>);

#[derive(Clone)]
pub(super) struct ConsoleSession {
    /// The digest of the cookie's value.
    pub key: String,
    pub token_id: String,
    pub csrf_secret: String,
    began: Instant,
}

impl ConsoleSession {
    fn has_expired(&self) -> bool {
        self.began.elapsed() >= SESSION_LIFETIME
    }
}

impl SessionTable {
    /// Starts a session, and returns the cookie's value. A token that is at its limit loses its oldest.
    pub fn begin(&self, token_id: &str) -> Result<String, Error> {
        let cookie = new_secret()?;
        let csrf_secret = new_secret()?;
        let mut sessions = self.0.lock();
        let mut start_times: Vec<_> = sessions
            .values()
            .filter(|session| session.token_id == token_id)
            .map(|session| session.began)
            .collect();
        start_times.sort();
        if let Some(&cutoff) = start_times.iter().rev().nth(MAX_SESSIONS_PER_TOKEN - 1) {
            sessions.retain(|_, session| session.token_id != token_id || session.began > cutoff);
        }
        sessions.retain(|_, session| !session.has_expired());
        let session = ConsoleSession {
            key: digest(&cookie),
            token_id: token_id.into(),
            csrf_secret,
            began: Instant::now(),
        };
        sessions.insert(session.key.clone(), session);
        Ok(cookie)
    }

    /// Returns the first live session that one of the request's cookies names.
    pub fn find(&self, app: &App, headers: &HeaderMap) -> Option<ConsoleSession> {
        let name = cookie_name(CONSOLE_COOKIE, has_host_only_cookie(app));
        let sessions = self.0.lock();
        let mut named =
            cookie_values(headers, &name).filter_map(|value| sessions.get(&digest(value)));
        named.find(|it| !it.has_expired()).cloned()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.lock().contains_key(key)
    }

    pub fn end(&self, key: &str) {
        self.0.lock().remove(key);
    }
}

/// A sandbox's page can set an ordinary cookie for every host that shares a parent domain with it, and so could sign
/// someone in to a session of its own choosing.
pub(super) fn has_host_only_cookie(app: &App) -> bool {
    let transport = app.transport.read();
    let domain = transport.sandbox_domain.as_ref();
    domain.is_some_and(|domain| domain.is_https)
}

/// A secret with the randomness of two ids.
fn new_secret() -> Result<String, Error> {
    Ok(digest(new_id("a")? + &new_id("b")?))
}
