//! The names by which `kubernetes` uses `container`.

pub(crate) use crate::container::{
    Failure, await_greeting, layout, question, random, report, wanted,
};
