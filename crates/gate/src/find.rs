//! Which of find's arguments it could take for a test or an action.

use crate::word::Word;

pub const ACTIONS: [&str; 4] = ["-exec", "-execdir", "-ok", "-okdir"];

const NO_VALUE: &str = "-- -H -L -P -not -a -and -o -or -depth -xdev -mount -follow -daystart -empty -readable \
    -writable -executable -nouser -nogroup -true -false -prune -print -print0 -ls -quit -delete";
const ONE_VALUE: &str = "-name -iname -path -ipath -wholename -iwholename -lname -ilname -regex -iregex \
    -regextype -type -xtype -size -perm -links -inum -samefile -atime -amin -ctime -cmin -mtime -mmin -newer \
    -newermt -user -group -uid -gid -maxdepth -mindepth -printf";

// What find may expect next. Expansions leave several open, so these are bits.
const TEST: u8 = 1;
const VALUE: u8 = 2;
const TWO_VALUES: u8 = 4;
const COMMAND: u8 = 8;
const ANY: u8 = 15;

/// For each argument, whether it can only be data: a test's value, or a word of an action's command.
pub fn data(arguments: &[Word]) -> Vec<bool> {
    // To these, a plus ends nothing.
    let prompts = arguments.iter().any(|word| word.text.starts_with("-ok"));
    let mut expected = TEST;
    let read = |(at, word): (usize, &Word)| {
        let mut next = (expected & (VALUE | TWO_VALUES)) >> 1;
        let mut is_data = expected & TEST == 0;
        if expected & TEST != 0 {
            next |= after_test(word);
        }
        if expected & COMMAND != 0 {
            let after = after_command_word(arguments, at, prompts);
            is_data &= after == COMMAND;
            next |= after;
        }
        if word.splits || word.many {
            is_data = false;
            next = if word.splits || word.may_hide_option() {
                ANY
            } else {
                next | expected | TEST
            };
        }
        expected = next;
        is_data
    };
    arguments.iter().enumerate().map(read).collect()
}

fn after_test(word: &Word) -> u8 {
    let among = |names: &str| names.split(' ').any(|name| name == word.text);
    match word.known() {
        // No test has a slash in its name.
        None if word.may_hide_option() && !word.text.contains('/') => ANY,
        Some("-fprintf") => TWO_VALUES,
        Some(text) if ACTIONS.contains(&text) => COMMAND,
        Some(text) if text.starts_with('-') => match (among(ONE_VALUE), among(NO_VALUE)) {
            (true, _) => VALUE,
            (_, true) => TEST,
            _ => TEST | VALUE,
        },
        _ => TEST,
    }
}

fn after_command_word(arguments: &[Word], at: usize, prompts: bool) -> u8 {
    let word = &arguments[at];
    // Were the command to end before such a word, find would refuse it and run nothing.
    let is_no_test = |next: &Word| {
        next.known()
            .is_some_and(|text| !text.starts_with(['-', '(', ')', '!', ',', '+']))
    };
    match word.known() {
        Some(";") => TEST,
        Some("+") if !prompts && arguments[at - 1].text == "{}" => TEST,
        None if !word.many && arguments.get(at + 1).is_some_and(is_no_test) => COMMAND,
        _ if word.may_be(";") || word.may_be("+") => TEST | COMMAND,
        _ => COMMAND,
    }
}
