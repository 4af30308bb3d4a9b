use serde_json::json;
use shutfast_api::Code;
use shutfast_store::{Actor, BuildFailure, BuildStatus, Store, TemplateBuild, new_id};

use crate::samples::{ACME, OTHER, Open, code_of, events, snapshot};

fn waiting(store: &Store, actor: Actor) -> TemplateBuild {
    let build = TemplateBuild {
        id: new_id("build").unwrap(),
        template: "app".into(),
        status: BuildStatus::Waiting,
        snapshot: None,
        settings: json!({ "cwd": "é" }),
        failure: None,
    };
    store.add_build(&build, actor).unwrap();
    build
}

/// A build in progress that has taken its snapshot.
fn saved(store: &Store, actor: Actor) -> TemplateBuild {
    let mut build = waiting(store, actor);
    store.start_build(&build, actor).unwrap();
    let taken = snapshot("sbx_1");
    assert!(store.add_snapshot(&taken, 100, actor).unwrap());
    build.snapshot = Some(taken.id);
    assert!(store.save_build(&build).unwrap());
    build
}

fn ready(store: &Store, actor: Actor, tag: &str) -> TemplateBuild {
    let mut build = saved(store, actor);
    store
        .finish_build(&build, Ok(&[tag.into()]), actor)
        .unwrap();
    build.status = BuildStatus::Ready;
    build
}

fn failure() -> BuildFailure {
    BuildFailure {
        message: "why".into(),
        step: Some("2".into()),
    }
}

fn stored(store: &Store, build: &TemplateBuild) -> Option<TemplateBuild> {
    store.build("acme", "app", &build.id).unwrap()
}

fn tagged(store: &Store, tag: &str) -> Option<TemplateBuild> {
    store.tagged_build("acme", "app", tag).unwrap()
}

fn snapshot_count(store: &Store) -> usize {
    store.snapshots("acme").unwrap().len()
}

pub fn a_build_starts_once_and_gets_its_tags_when_it_succeeds(open: Open) {
    let store = open();
    let first = ready(&store, ACME, "v1");
    let second = saved(&store, ACME);
    assert_eq!(code_of(store.start_build(&second, ACME)), Code::Conflict);
    assert_eq!(tagged(&store, &second.id), None);
    store.finish_build(&second, Err(&failure()), ACME).unwrap();

    let store = open();
    let failed = stored(&store, &second).unwrap();
    assert_eq!(
        (failed.status, failed.snapshot, failed.failure),
        (BuildStatus::Error, None, Some(failure()))
    );
    assert_eq!(tagged(&store, &first.id).as_ref(), Some(&first));
    assert_eq!(tagged(&store, "v1"), Some(first));
    assert_eq!(snapshot_count(&store), 1);
}

pub fn a_snapshot_goes_with_its_builds_last_tag(open: Open) {
    let store = open();
    let first = ready(&store, ACME, "v1");
    let stable = ["stable".into()];
    store.assign_tags("app", &first.id, &stable, ACME).unwrap();
    let second = ready(&store, ACME, "v1");
    saved(&store, ACME);
    assert_eq!(snapshot_count(&store), 3);

    store.remove_tags("app", &stable, ACME).unwrap();
    assert_eq!(events(&store).last().unwrap(), "snapshot_removed");
    assert_eq!(
        (snapshot_count(&store), tagged(&store, &first.id)),
        (2, None)
    );
    assert_eq!(
        code_of(store.assign_tags("app", &first.id, &["v1".into()], ACME)),
        Code::NotFound
    );
    assert_eq!(tagged(&store, "v1"), Some(second));
}

pub fn a_template_is_hidden_from_other_tenants(open: Open) {
    let store = open();
    let ours = ready(&store, ACME, "v1");
    let tags = ["v1".into()];
    assert_eq!(store.build("other", "app", &ours.id).unwrap(), None);
    assert_eq!(store.tagged_build("other", "app", &ours.id).unwrap(), None);
    assert_eq!(store.template_tags("other", "app").unwrap(), []);
    assert_eq!(
        code_of(store.assign_tags("app", &ours.id, &tags, OTHER)),
        Code::NotFound
    );
    assert_eq!(
        code_of(store.start_build(&waiting(&store, ACME), OTHER)),
        Code::Conflict
    );
    assert!(!store.remove_template("app", OTHER).unwrap());

    ready(&store, OTHER, "v1");
    store.remove_tags("app", &tags, OTHER).unwrap();
    assert!(store.remove_template("app", OTHER).unwrap());
    assert_eq!(
        (tagged(&store, "v1"), snapshot_count(&store)),
        (Some(ours), 1)
    );
}

pub fn a_build_whose_template_was_removed_cannot_come_back(open: Open) {
    let store = open();
    let build = saved(&store, ACME);
    store
        .add_build_log(&build.id, &[json!(1), json!(2), json!(3)])
        .unwrap();
    assert_eq!(store.build_log(&build, 1, 1).unwrap(), [json!(2)]);
    assert!(store.remove_template("app", ACME).unwrap());

    assert!(!store.save_build(&build).unwrap());
    store.add_build_log(&build.id, &[json!(4)]).unwrap();
    store
        .finish_build(&build, Ok(&["v1".into()]), ACME)
        .unwrap();
    assert!(store.build_log(&build, 0, 10).unwrap().is_empty());
    assert_eq!(store.template_tags("acme", "app").unwrap(), []);
    assert_eq!((stored(&store, &build), snapshot_count(&store)), (None, 0));
}

pub fn a_tenant_has_eight_builds_in_progress_until_a_restart(open: Open) {
    let store = open();
    let started = [(); 8].map(|()| saved(&store, ACME));
    let ninth = waiting(&store, ACME);
    assert_eq!(
        code_of(store.start_build(&ninth, ACME)),
        Code::QuotaExceeded
    );
    saved(&store, OTHER);

    store.fail_unfinished_builds(&failure()).unwrap();
    assert_eq!(
        stored(&store, &started[0]).unwrap().failure,
        Some(failure())
    );
    assert_eq!(snapshot_count(&store), 0);
    store.start_build(&ninth, ACME).unwrap();
}

pub fn only_the_oldest_untagged_builds_are_forgotten(open: Open) {
    let store = open();
    let kept = [ready(&store, ACME, "v1"), saved(&store, ACME)];
    let untagged: Vec<_> = (0..101).map(|_| waiting(&store, ACME)).collect();
    assert_eq!(stored(&store, &untagged[0]), None);
    assert!(
        kept.iter()
            .chain(&untagged[1..])
            .all(|build| stored(&store, build).is_some())
    );
}
