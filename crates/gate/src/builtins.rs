//! Shell builtins that run text as code, change what a name runs, or set variables.

use crate::effect::Effect::{self, Arithmetic, Script, Sets, Unknown};
use crate::options::Options;
use crate::word::{HOLE, Word, joined, name_length};

const COMPUTED_NAME: Effect = Unknown("a variable whose name is computed");

pub fn effects(program: &str, arguments: &[Word]) -> Vec<Effect> {
    let options = |valued| Options::read(program, valued, "", arguments);
    let has = |letters: &[char]| {
        let is_flag = |word: &&Word| word.text.starts_with(['-', '+', HOLE]) && word.text != "--";
        let mut flags = arguments.iter().take_while(is_flag);
        flags.any(|word| word.may_hide_option() || word.text.contains(letters))
    };
    match program {
        "eval" => vec![Unknown("eval"), Script(joined(options("").rest), None)],
        "source" | "." => vec![Unknown("a sourced file")],
        "alias" if !arguments.is_empty() => vec![Unknown("an alias")],
        "hash" if has(&['p']) => vec![Unknown("a name bound to another program")],
        "jobs" if has(&['x']) => vec![Unknown("a builtin that runs text as code")],
        "enable" | "fc" | "bind" | "compgen" | "complete" => {
            vec![Unknown("a builtin that runs text as code")]
        }
        "mapfile" | "readarray" if options("dnOsuCc").get(&["-C"]).is_some() => {
            vec![Unknown("a callback")]
        }
        "set" if has(&['k', 'H']) || arguments.iter().any(|word| is_risky_option(&word.text)) => {
            vec![Unknown("a shell option that changes how commands are read")]
        }
        "trap" => match options("").rest {
            [code, ..] if code.text != "-" => vec![Script(code.text.clone(), None)],
            _ => Vec::new(),
        },
        "let" => arguments
            .iter()
            .map(|word| Arithmetic(word.text.clone()))
            .collect(),
        "declare" | "typeset" | "local" if has(&['n']) => {
            vec![Unknown("a variable that stands for another")]
        }
        "declare" | "typeset" | "local" | "export" | "readonly" => {
            // Given a string in parentheses, an array's declaration expands it again.
            let array = has(&['a', 'A']);
            let again =
                |word: &Word| word.text.contains("=(") || (array && word.text.contains("=\0"));
            let declare = |word: &Word| match word.text.split_once('=') {
                _ if word.splits || again(word) => {
                    Some(Unknown("a declaration that is expanded twice"))
                }
                Some((name, value)) => Some(set(
                    name.trim_end_matches('+'),
                    value.bytes().all(|b| b.is_ascii_digit()),
                )),
                None => named(&word.text),
            };
            let declared = options("").rest;
            // Whatever is assigned to an integer variable is evaluated.
            let integers = if has(&['i']) { declared } else { &[] };
            let counted = integers.iter().map(|word| Arithmetic(word.text.clone()));
            declared.iter().filter_map(declare).chain(counted).collect()
        }
        "read" => filled(&options("adinNptu"), "-a", usize::MAX),
        "mapfile" | "readarray" => filled(&options("dnOsuCc"), "", 1),
        // The format could turn out to be `-v` and a name with a subscript.
        "printf"
            if arguments
                .first()
                .is_some_and(|word| word.splits || word.text.starts_with(HOLE)) =>
        {
            vec![Arithmetic(HOLE.into())]
        }
        "printf" => filled(&options("v"), "-v", 0),
        "wait" => filled(&options("p"), "-p", 0),
        "getopts" => arguments
            .get(1)
            .map(|name| set(&name.text, false))
            .into_iter()
            .collect(),
        "unset" => options("")
            .rest
            .iter()
            .filter_map(|word| named(&word.text))
            .collect(),
        "test" | "[" => {
            let tested = arguments.windows(2).filter(|pair| pair[0].text == "-v");
            tested.filter_map(|pair| named(&pair[1].text)).collect()
        }
        _ => Vec::new(),
    }
}

fn is_risky_option(name: &str) -> bool {
    matches!(name, "keyword" | "histexpand" | "history")
}

/// Bash evaluates the subscript in a variable's name, so only a plain name is harmless.
fn named(name: &str) -> Option<Effect> {
    match &name[name_length(name)..] {
        "" => None,
        subscript if subscript.starts_with('[') => Some(Arithmetic(subscript.into())),
        _ => Some(COMPUTED_NAME),
    }
}

fn set(name: &str, number: bool) -> Effect {
    if name_length(name) < name.len() {
        COMPUTED_NAME
    } else {
        Sets {
            name: name.into(),
            number,
        }
    }
}

/// The variables named by `option` and by the first few operands.
fn filled(options: &Options, option: &str, operands: usize) -> Vec<Effect> {
    let names = options
        .rest
        .iter()
        .take(operands)
        .map(|word| &*word.text)
        .chain(options.get(&[option]));
    names
        .map(|name| set(name, false))
        .chain(options.unsure.then_some(COMPUTED_NAME))
        .collect()
}
