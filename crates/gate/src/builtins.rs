//! Shell builtins that run text as code, change what a name runs, or set variables.

use crate::effect::CommandEffect::{self, Arithmetic, Script, Sets, Unknown};
use crate::options::ParsedOptions;
use crate::word::{EXPANSION_MARK, Word, joined, name_length};

const COMPUTED_NAME: CommandEffect = Unknown("a variable whose name is computed");

/// What a builtin does, or nothing if `program` is not one that matters.
pub fn effects(program: &str, arguments: &[Word]) -> Vec<CommandEffect> {
    let options = |valued| ParsedOptions::read(program, valued, "", arguments);
    let has = |letters: &[char]| may_have_flag(arguments, letters);
    match program {
        "eval" => vec![Unknown("eval"), Script(joined(options("").rest), None)],
        "source" | "." => vec![Unknown("a sourced file")],
        "alias" if !arguments.is_empty() => vec![Unknown("an alias")],
        "hash" if has(&['p']) => vec![Unknown("a name bound to another program")],
        "jobs" if has(&['x']) => vec![Unknown("a builtin that runs text as code")],
        "enable" | "fc" | "bind" | "compgen" | "complete" => {
            vec![Unknown("a builtin that runs text as code")]
        }
        "mapfile" | "readarray" if options("dnOsuCc").has(&["-C"]) => {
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
            declaration_effects(arguments, options("").rest)
        }
        "read" => assignments(&options("adinNptu"), "-a", usize::MAX),
        "mapfile" | "readarray" => assignments(&options("dnOsuCc"), "", 1),
        // The format could turn out to be `-v` and a name with a subscript.
        "printf"
            if arguments
                .first()
                .is_some_and(|word| word.may_split || word.text.starts_with(EXPANSION_MARK)) =>
        {
            vec![Arithmetic(EXPANSION_MARK.into())]
        }
        "printf" => assignments(&options("v"), "-v", 0),
        "wait" => assignments(&options("p"), "-p", 0),
        "getopts" => match arguments.get(1) {
            Some(name) => vec![assignment(&name.text, false)],
            None => Vec::new(),
        },
        "unset" => options("")
            .rest
            .iter()
            .filter_map(|word| name_effect(&word.text))
            .collect(),
        "test" | "[" => {
            let tested = arguments.windows(2).filter(|pair| pair[0].text == "-v");
            tested
                .filter_map(|pair| name_effect(&pair[1].text))
                .collect()
        }
        _ => Vec::new(),
    }
}

/// Whether one of these letters may be among the leading flags.
fn may_have_flag(arguments: &[Word], letters: &[char]) -> bool {
    let is_flag =
        |word: &&Word| word.text.starts_with(['-', '+', EXPANSION_MARK]) && word.text != "--";
    let mut flags = arguments.iter().take_while(is_flag);
    flags.any(|word| word.may_hide_option() || word.text.contains(letters))
}

/// What `declare` and its like do. `declared` is the arguments after the options.
fn declaration_effects(arguments: &[Word], declared: &[Word]) -> Vec<CommandEffect> {
    let is_array = may_have_flag(arguments, &['a', 'A']);
    let mut effects = Vec::new();
    for word in declared {
        // Given a string in parentheses, an array's declaration expands it again.
        let is_expanded_again = word.text.contains("=(") || (is_array && word.text.contains("=\0"));
        if word.may_split || is_expanded_again {
            effects.push(Unknown("a declaration that is expanded twice"));
        } else if let Some((name, value)) = word.text.split_once('=') {
            let is_number = value.bytes().all(|b| b.is_ascii_digit());
            effects.push(assignment(name.trim_end_matches('+'), is_number));
        } else if let Some(effect) = name_effect(&word.text) {
            effects.push(effect);
        }
    }
    // Whatever is assigned to an integer variable is evaluated.
    if may_have_flag(arguments, &['i']) {
        effects.extend(declared.iter().map(|word| Arithmetic(word.text.clone())));
    }
    effects
}

fn is_risky_option(name: &str) -> bool {
    matches!(name, "keyword" | "histexpand" | "history")
}

/// The effect of naming a variable. Bash evaluates a subscript in the name, so only a plain name has none.
fn name_effect(name: &str) -> Option<CommandEffect> {
    match &name[name_length(name)..] {
        "" => None,
        subscript if subscript.starts_with('[') => Some(Arithmetic(subscript.into())),
        _ => Some(COMPUTED_NAME),
    }
}

fn assignment(name: &str, is_number: bool) -> CommandEffect {
    if name_length(name) < name.len() {
        COMPUTED_NAME
    } else {
        Sets {
            name: name.into(),
            is_number,
        }
    }
}

/// The effects of setting the variables that `option` and the first `max_operands` operands name.
fn assignments(options: &ParsedOptions, option: &str, max_operands: usize) -> Vec<CommandEffect> {
    let operands = options.rest.iter().take(max_operands);
    let mut effects: Vec<_> = operands.map(|word| assignment(&word.text, false)).collect();
    if let Some(name) = options.get(&[option]) {
        effects.push(assignment(name, false));
    }
    if options.is_uncertain {
        effects.push(COMPUTED_NAME);
    }
    effects
}
