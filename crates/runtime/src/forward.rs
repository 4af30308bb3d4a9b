//! Work as another server's HTTP API takes it, so that its own gate and log see what ours did.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde_json::json;
use shutfast_api::Error;
use shutfast_policy::Policy;

use crate::prepare::Manner;
use crate::{Request, Streams, Work};

impl Request<Work> {
    pub fn as_api_body(&self, policy: &Policy, manner: Manner) -> Result<String, Error> {
        let not_text = || {
            Error::invalid(
                "nothing ran: the `remote` back end takes only UTF-8 code and arguments",
                "convert them",
            )
        };
        let text = |word: &OsString| word.to_str().map(str::to_owned).ok_or_else(not_text);
        let words = |words: &[OsString]| words.iter().map(text).collect::<Result<Vec<_>, _>>();
        let mut body = match &self.work {
            Work::Command(argv) => json!({ "command": words(argv)? }),
            Work::Code {
                language,
                source,
                arguments,
                filename,
            } => json!({
                "code": str::from_utf8(source).map_err(|_| not_text())?, "language": language,
                "args": words(arguments)?, "filename": filename, "stateful": manner == Manner::Cell,
            }),
        };
        body["env"] = json!(
            self.env
                .iter()
                .cloned()
                .chain(policy.env.clone())
                .collect::<BTreeMap<_, _>>()
        );
        body["cwd"] = json!(self.folder.as_ref().map(text).transpose()?);
        body["merge_stderr"] = (self.streams != Streams::Separate).into();
        Ok(body.to_string())
    }
}
