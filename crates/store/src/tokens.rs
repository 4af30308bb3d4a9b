//! Bearer tokens. Only a hash is stored; a token has 256 random bits, so the hash need not be slow.

use rusqlite::{OptionalExtension, Row, params};
use serde::Serialize;
use serde_json::json;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, HumanDuration, Time};
use shutfast_policy::{Role, check_tenant};

use crate::audit::{Actor, append};
use crate::rows::Table;
use crate::{Flush, Store, damaged, digest, new_id, random_hex, unreadable};

const SELECT: &str =
    "SELECT id, tenant, role, created, expires, revoked, sources, rowid AS row FROM tokens";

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
        let time = |column| row.get::<_, Option<i64>>(column).map(|time| time.map(Time));
        let role = row.get::<_, String>(2)?.parse().map_err(damaged)?;
        let (id, tenant, created_at) = (row.get(0)?, row.get(1)?, Time(row.get(3)?));
        let sources = row.get::<_, Option<String>>(6)?;
        let sources = sources
            .as_deref()
            .map(serde_json::from_str)
            .transpose()
            .map_err(damaged)?;
        Ok(Self {
            id,
            tenant,
            role,
            created_at,
            expires_at: time(4)?,
            revoked_at: time(5)?,
            sources,
        })
    }

    pub fn actor(&self) -> Actor<'_> {
        Actor {
            tenant: Some(&self.tenant),
            token: Some(&self.id),
        }
    }

    pub fn has_role(&self, role: Role) -> bool {
        [role, Role::Admin].contains(&self.role)
    }

    /// The tenant that it oversees, or `None` for an admin, who oversees them all.
    pub fn oversees(&self) -> Option<&str> {
        (self.role != Role::Admin).then_some(&*self.tenant)
    }

    pub fn check_claim(&self, source: &str) -> Result<(), Error> {
        if self
            .sources
            .as_ref()
            .is_some_and(|sources| !sources.iter().any(|own| own == source))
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
        let (id, secret, now) = (
            new_id("tok")?,
            format!("sf_{}", random_hex::<32>()?),
            Time::now(),
        );
        let expires = lifetime.map(|lifetime| now.plus(lifetime));
        self.write(Flush::Now, |transaction| {
            let bound = sources.map(|sources| json!(sources).to_string());
            let values = params![id, digest(&secret), tenant, role.name(), now.0, expires.map(|time| time.0), bound];
            transaction.execute(
                "INSERT INTO tokens (id, hash, tenant, role, created, expires, sources) VALUES (?, ?, ?, ?, ?, ?, ?)",
                values,
            )?;
            let details = json!({ "id": id, "role": role, "expires_at": expires, "sources": sources });
            append(transaction, "token_created", Actor { tenant: Some(tenant), token: None }, &details)
        })?;
        Ok(secret)
    }

    /// Asks the database every time, so that a revocation holds at once.
    pub fn find_token(&self, secret: &str) -> Result<Option<Token>, Error> {
        self.token_where("hash", &digest(secret))
    }

    pub fn token(&self, id: &str) -> Result<Option<Token>, Error> {
        self.token_where("id", id)
    }

    /// A token whose row cannot be read is not found, and so grants nothing.
    fn token_where(&self, column: &str, value: &str) -> Result<Option<Token>, Error> {
        let reader = self.token_reader.lock();
        let mut query = reader
            .prepare_cached(&format!("{SELECT} WHERE {column} = ?"))
            .map_err(unreadable)?;
        let rows = query.query([value]).map_err(unreadable)?;
        Ok(self
            .decode_all(Table::Tokens, rows, Token::read)
            .map_err(unreadable)?
            .pop())
    }

    /// Those whose rows can be read.
    pub fn tokens(&self) -> Result<Vec<Token>, Error> {
        let query = format!("{SELECT} ORDER BY rowid");
        self.read(|reader| {
            self.decode_all(
                Table::Tokens,
                reader.prepare(&query)?.query([])?,
                Token::read,
            )
        })
    }

    /// Takes a token's id, or the token itself.
    pub fn revoke_token(&self, id_or_secret: &str) -> Result<Token, Error> {
        let revoked = self.write(Flush::Now, |transaction| {
            let query = format!("{SELECT} WHERE id = ? OR hash = ?");
            let found = transaction
                .query_row(&query, [id_or_secret, &digest(id_or_secret)], |row| {
                    self.decode(Table::Tokens, row, Token::read)
                })
                .optional()?;
            if let Some(token) = found.as_ref().filter(|token| token.revoked_at.is_none()) {
                transaction.execute(
                    "UPDATE tokens SET revoked = ? WHERE id = ?",
                    params![Time::now().0, token.id],
                )?;
                let actor = Actor {
                    tenant: Some(&token.tenant),
                    token: None,
                };
                append(
                    transaction,
                    "token_revoked",
                    actor,
                    &json!({ "id": token.id }),
                )?;
            }
            Ok(found)
        })?;
        revoked.ok_or_else(|| {
            let name = if id_or_secret.starts_with("sf_") {
                "like that".into()
            } else {
                quoted(id_or_secret)
            };
            Error::new(
                Code::NotFound,
                format!("there is no token {name}"),
                "`shutfast token list` shows the ids",
            )
        })
    }
}
