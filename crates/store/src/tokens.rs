//! Bearer tokens. Only a hash is stored; a token has 256 random bits, so the hash need not be slow.

use rusqlite::{Row, params};
use serde::Serialize;
use serde_json::json;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, HumanDuration, Time};
use shutfast_policy::{Role, check_tenant};

use crate::audit::{Actor, append};
use crate::database::{Flush, Store};
use crate::ids::{digest, new_id, random_hex};
use crate::rows::{Table, bad_value, optional_json_column, optional_time_column};

const SECRET_PREFIX: &str = "sf_";
/// E2B's older clients send only keys that start so. A token may be written with either prefix.
const E2B_PREFIX: &str = "e2b_";
const SELECT: &str =
    "SELECT id, tenant, role, created, expires, revoked, sources, rowid AS row FROM tokens";

/// What a bearer token grants. It does not hold the secret.
#[derive(Clone, Debug, Serialize)]
pub struct Token {
    pub id: String,
    pub tenant: String,
    pub role: Role,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    pub revoked_at: Option<Time>,
    /// The sources that it may claim. Any, if absent.
    pub sources: Option<Vec<String>>,
}

impl Token {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let role: String = row.get("role")?;
        Ok(Self {
            id: row.get("id")?,
            tenant: row.get("tenant")?,
            role: role.parse().map_err(bad_value)?,
            created_at: Time(row.get("created")?),
            expires_at: optional_time_column(row, "expires")?,
            revoked_at: optional_time_column(row, "revoked")?,
            sources: optional_json_column(row, "sources")?,
        })
    }

    pub fn actor(&self) -> Actor<'_> {
        Actor {
            tenant: Some(&self.tenant),
            token: Some(&self.id),
        }
    }

    pub fn has_role(&self, role: Role) -> bool {
        self.role == role || self.role == Role::Admin
    }

    /// Whether it may see what a token with `role` sees.
    pub fn may_read(&self, role: Role) -> bool {
        self.has_role(role) || self.role == Role::Audit
    }

    /// The tenant that it oversees, or `None` for an admin or an auditor, who oversees them all.
    pub fn oversees(&self) -> Option<&str> {
        (!self.has_role(Role::Audit)).then_some(&*self.tenant)
    }

    pub fn check_claim(&self, source: &str) -> Result<(), Error> {
        if let Some(sources) = &self.sources
            && !sources.iter().any(|own| own == source)
        {
            let message = format!(
                "nothing ran: this token may not claim the source {}",
                quoted(source)
            );
            return Err(Error::new(
                Code::Denied,
                message,
                "use a token that was made with that --source",
            ));
        }
        Ok(())
    }

    pub fn is_valid(&self) -> bool {
        self.revoked_at.is_none() && self.expires_at.is_none_or(|expiry| expiry > Time::now())
    }
}

impl Store {
    /// Returns the secret, which cannot be had again.
    pub fn create_token(
        &self,
        tenant: &str,
        role: Role,
        lifetime: Option<HumanDuration>,
        sources: Option<&[String]>,
    ) -> Result<String, Error> {
        check_tenant(tenant)?;
        let id = new_id("tok")?;
        let secret = format!("{SECRET_PREFIX}{}", random_hex::<32>()?);
        let now = Time::now();
        let expires = lifetime.map(|lifetime| now.plus(lifetime));
        let insert = "INSERT INTO tokens (id, hash, tenant, role, created, expires, sources) \
                      VALUES (?, ?, ?, ?, ?, ?, ?)";
        let values = params![
            id,
            digest(&secret),
            tenant,
            role.name(),
            now.0,
            expires.map(|time| time.0),
            sources.map(|sources| json!(sources).to_string()),
        ];
        let details = json!({ "id": id, "role": role, "expires_at": expires, "sources": sources });
        self.write(Flush::Now, |transaction| {
            transaction.execute(insert, values)?;
            append(
                transaction,
                "token_created",
                Actor::server_for(tenant),
                &details,
            )
        })?;
        Ok(secret)
    }

    /// Asks the database every time, so that a revocation holds at once.
    pub fn find_token(&self, secret: &str) -> Result<Option<Token>, Error> {
        self.token_where("hash", &secret_digest(secret))
    }

    pub fn token(&self, id: &str) -> Result<Option<Token>, Error> {
        self.token_where("id", id)
    }

    /// A token whose row cannot be read is not found, and so grants nothing.
    fn token_where(&self, column: &str, value: &str) -> Result<Option<Token>, Error> {
        let sql = format!("{SELECT} WHERE {column} = ?");
        self.read_tokens(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            let mut readable =
                self.decoder
                    .all(Table::Tokens, query.query([value])?, Token::read)?;
            Ok(readable.pop())
        })
    }

    /// Every token, oldest first, apart from those whose rows cannot be read.
    pub fn tokens(&self) -> Result<Vec<Token>, Error> {
        self.read(|reader| {
            let mut query = reader.prepare(&format!("{SELECT} ORDER BY rowid"))?;
            self.decoder
                .all(Table::Tokens, query.query([])?, Token::read)
        })
    }

    /// Takes a token's id or its secret, and returns the token as it was before.
    pub fn revoke_token(&self, id_or_secret: &str) -> Result<Token, Error> {
        self.write(Flush::Now, |transaction| {
            let mut query = transaction.prepare(&format!("{SELECT} WHERE id = ? OR hash = ?"))?;
            let rows = query.query([id_or_secret, &secret_digest(id_or_secret)])?;
            let Some(token) = self.decoder.first(Table::Tokens, rows, Token::read)? else {
                return Err(no_such_token(id_or_secret).into());
            };
            if token.revoked_at.is_none() {
                let update = "UPDATE tokens SET revoked = ? WHERE id = ?";
                transaction.execute(update, params![Time::now().0, token.id])?;
                let actor = Actor::server_for(&token.tenant);
                append(
                    transaction,
                    "token_revoked",
                    actor,
                    &json!({ "id": token.id }),
                )?;
            }
            Ok(token)
        })
    }
}

fn secret_digest(secret: &str) -> String {
    match secret.strip_prefix(E2B_PREFIX) {
        Some(random) => digest(format!("{SECRET_PREFIX}{random}")),
        None => digest(secret),
    }
}

fn no_such_token(id_or_secret: &str) -> Error {
    // A secret is never repeated in a message.
    let name = if id_or_secret.starts_with(SECRET_PREFIX) || id_or_secret.starts_with(E2B_PREFIX) {
        "like that".into()
    } else {
        quoted(id_or_secret)
    };
    Error::new(
        Code::NotFound,
        format!("there is no token {name}"),
        "`shutfast token list` shows the ids",
    )
}
