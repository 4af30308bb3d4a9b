use std::thread;

use serde_json::json;
use shutfast_api::Code;
use shutfast_policy::ApprovalStatus::Approved;

use crate::samples::{
    ACME, Open, RACERS, add_approval, approval, events, finished_run, is_intact, race, snapshot,
};

pub fn several_may_be_the_first_to_open_a_store(open: Open) {
    thread::scope(|scope| {
        for _ in 0..RACERS {
            scope.spawn(|| open().record("opened", ACME, &json!({})).unwrap());
        }
    });
    assert_eq!(events(&open()), ["opened"; RACERS]);
}

pub fn threads_and_connections_make_one_unbroken_chain(open: Open) {
    let shared = open();
    let saw_an_intact_chain = race(open, |own| {
        for _ in 0..10 {
            finished_run(own, ACME, "");
            finished_run(&shared, ACME, "");
        }
        is_intact(own)
    });
    assert_eq!(saw_an_intact_chain, RACERS);
    assert_eq!(events(&shared).len(), RACERS * 10 * 4);
    assert!(is_intact(&shared));
}

pub fn an_approval_is_decided_once_and_used_once(open: Open) {
    let id = add_approval(&open(), ACME).id;
    let decisions = race(open, |store| {
        match store.decide(&id, Approved, None, None) {
            Ok(_) => true,
            Err(error) => {
                assert_eq!(error.code, Code::Conflict);
                false
            }
        }
    });
    assert_eq!(decisions, 1);
    let starts = race(open, |store| {
        store.start_approved_run(&id, ACME, &json!({})).unwrap()
    });
    assert_eq!(starts, 1);
}

pub fn a_race_cannot_pass_a_quota(open: Open) {
    assert_eq!(
        race(open, |store| store
            .add_approval(&approval(ACME), 2)
            .unwrap()),
        2
    );
    assert_eq!(
        race(open, |store| store
            .add_snapshot(&snapshot("sbx_1"), 2, ACME)
            .unwrap()),
        2
    );
}
