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

/// Whether an expansion could begin an action, or end one early and so uncover the next.
pub fn may_hide_action(arguments: &[Word]) -> bool {
    if arguments.iter().all(|word| word.known().is_some()) {
        return false;
    }
    let may_end_action = |word: &Word| word.may_be(";") || word.may_be("+");
    let last_end = arguments.iter().rposition(may_end_action).unwrap_or(0);
    let first_action = arguments
        .iter()
        .position(|word| ACTIONS.contains(&&*word.text));
    let is_data = data_arguments(arguments);
    arguments.iter().enumerate().any(|(at, word)| {
        if word.may_split {
            return true;
        }
        let has_room_for_command = word.may_repeat || at + 1 < last_end;
        if word.known().is_some() || is_data[at] || !has_room_for_command {
            return false;
        }
        let may_begin = ACTIONS.iter().any(|action| word.may_be(action));
        let follows_action = first_action.is_some_and(|first| at > first);
        may_begin || (follows_action && may_end_action(word))
    })
}

/// For each argument, whether it can only be data: a test's value, or a word of an action's command.
pub fn data_arguments(arguments: &[Word]) -> Vec<bool> {
    // A `+` does not end `-ok` or `-okdir`.
    let prompts = arguments.iter().any(|word| word.text.starts_with("-ok"));
    let mut all = Vec::with_capacity(arguments.len());
    let mut expected = TEST;
    for (at, word) in arguments.iter().enumerate() {
        let mut is_data = expected & TEST == 0;
        let mut next = 0;
        if expected & TWO_VALUES != 0 {
            next |= VALUE;
        }
        if expected & VALUE != 0 {
            next |= TEST;
        }
        if expected & TEST != 0 {
            next |= after_test(word);
        }
        if expected & COMMAND != 0 {
            let after = after_command_word(arguments, at, prompts);
            is_data &= after == COMMAND;
            next |= after;
        }
        if word.may_be_several_words() {
            is_data = false;
            next |= if word.may_hide_option() {
                ANY
            } else {
                expected | TEST
            };
        }
        all.push(is_data);
        expected = next;
    }
    all
}

/// What find may expect after a word that stands where a test could.
fn after_test(word: &Word) -> u8 {
    let among = |names: &str| names.split(' ').any(|name| name == word.text);
    match word.known() {
        // No test has a slash in its name.
        None if word.may_hide_option() && !word.text.contains('/') => ANY,
        Some("-fprintf") => TWO_VALUES,
        Some(text) if ACTIONS.contains(&text) => COMMAND,
        Some(text) if text.starts_with('-') && among(ONE_VALUE) => VALUE,
        Some(text) if text.starts_with('-') && !among(NO_VALUE) => TEST | VALUE,
        _ => TEST,
    }
}

/// What find may expect after a word of an action's command.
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
        None if !word.may_repeat && arguments.get(at + 1).is_some_and(is_no_test) => COMMAND,
        _ if word.may_be(";") || word.may_be("+") => TEST | COMMAND,
        _ => COMMAND,
    }
}
