use super::*;
use crate::node::TermId;
use crate::record::{Protection, Record};
use crate::slot::Slot;
use crate::testing::{entry, record, state};
use crate::{Timeline, Xid};

const OLD: Term = Term { id: TermId(1), timeline: Timeline(1), since: Lsn(50) };
const NEW: Term = Term { id: TermId(2), timeline: Timeline(2), since: Lsn(500) };
const FORK: Fork = Fork { lsn: NEW.since, from: OLD.timeline, to: NEW.timeline };

fn tagged(life: Life) -> Tagged {
    Tagged::Yes(Box::new(Tag { life, ..Tag::new(SlotId(1), 7) }))
}

fn local(state: SlotState, tagged: Tagged) -> LocalSlot {
    let (persistency, effective_catalog_xmin) = (Persistency::Persistent, state.catalog_xmin);
    let slot = Slot {
        index: 0,
        state,
        persistency,
        active_pid: None,
        synced: false,
        effective_catalog_xmin,
        xmin: Xid::NONE,
    };
    LocalSlot { slot, tagged }
}

fn copy(restart: u64, confirmed: u64) -> LocalSlot {
    local(state("s", restart, confirmed), tagged(Life::Copy(OLD.id)))
}

/// The old primary's whole set.
fn replayed(slots: Vec<Entry>) -> ReplayedSlots {
    let mut replayed = ReplayedSlots::default();
    replayed.apply(record(true, slots), Lsn(100), Lsn(110));
    replayed
}

/// `replayed`, then a promotion, and the new primary's whole set.
fn followed(mut replayed: ReplayedSlots, slots: Vec<Entry>) -> ReplayedSlots {
    replayed.note_restart(NEW.since, Lsn(510));
    replayed.apply(
        Record { term: NEW.id, timeline: NEW.timeline, ..record(true, slots) },
        Lsn(600),
        Lsn(610),
    );
    replayed
}

fn standby(replayed: &ReplayedSlots) -> Standing<'_> {
    Standing { replayed, system_id: 7, server_sync: false, stage: Stage::Standby }
}

fn on_standby(local: &LocalSlot, replayed: &ReplayedSlots) -> Fate {
    fate(&"s".into(), Some(local), standby(replayed))
}

fn failover(was_unguarded: bool) -> Failover {
    Failover { term: NEW, fork: FORK, former: None, was_unguarded, unverified: BTreeSet::new() }
}

fn after(failover: &Failover, local: Option<&LocalSlot>, replayed: &ReplayedSlots) -> Fate {
    fate(&"s".into(), local, Standing { stage: Stage::FailedOver(failover), ..standby(replayed) })
}

fn promoted(local: Option<&LocalSlot>, replayed: &ReplayedSlots) -> Fate {
    after(&failover(false), local, replayed)
}

fn inherited(entry: Entry) -> Entry {
    Entry { fork: Some(FORK), held: Some(Hold::default()), ..entry }
}

#[test]
fn a_slot_that_a_user_made_is_never_claimed() {
    let (users, recorded) = (local(state("s", 50, 60), Tagged::No), entry("s", 10, 20));
    assert_eq!(on_standby(&users, &replayed(vec![recorded])), Fate::Clash(recorded));
    assert_eq!(promoted(Some(&users), &replayed(vec![recorded])), Fate::Clash(inherited(recorded)));
    assert_eq!(promoted(Some(&users), &replayed(vec![])), Fate::Leave);
}

#[test]
fn a_users_slot_that_nobody_has_verified_is_searched_for_a_pruning() {
    let failover = Failover { unverified: ["s".into()].into(), ..failover(false) };
    for tagged in [Tagged::No, tagged(Life::Users)] {
        let fate = after(&failover, Some(&local(state("s", 50, 60), tagged)), &replayed(vec![]));
        let Fate::Keep(kept) = fate else { panic!("{fate:?}") };
        assert_eq!(kept.unpinned(), Some(Unpinned { from: NEW.since, until: Some(NEW.since) }));
    }
}

#[test]
fn a_slot_with_no_tag_in_just_the_recorded_state_is_a_copy() {
    let recorded = entry("s", 10, 20);
    assert_eq!(
        on_standby(&local(recorded.state, Tagged::No), &replayed(vec![recorded])),
        Fate::Follow(recorded)
    );
}

#[test]
fn nothing_is_decided_of_a_slot_whose_folder_cannot_be_read() {
    let unreadable = local(state("s", 50, 60), Tagged::Unreadable("why".into()));
    for known in [replayed(vec![]), replayed(vec![entry("s", 10, 20)])] {
        assert_eq!(on_standby(&unreadable, &known), Fate::Unknown("why".into()));
    }
}

#[test]
fn a_missing_slot_is_made_after_a_failover_but_not_after_a_restart() {
    let known = replayed(vec![entry("s", 10, 20)]);
    assert_eq!(promoted(None, &known), Fate::Follow(inherited(entry("s", 10, 20))));
    assert_eq!(fate(&"s".into(), None, Standing { stage: Stage::Restarted, ..standby(&known) }), Fate::Leave);
}

#[test]
fn only_a_slot_whose_creation_never_finished_gives_up_its_name() {
    let unvouched = entry("s", 10, 0);
    let known = replayed(vec![Entry { unfinished: true, ..unvouched }]);
    assert_eq!((promoted(None, &known), promoted(Some(&copy(5, 8)), &known)), (Fate::Leave, Fate::Drop));
    assert_eq!(promoted(None, &replayed(vec![unvouched])), Fate::Follow(inherited(unvouched)));
}

#[test]
fn a_copy_that_no_record_names_is_dropped_only_if_no_record_is_missing() {
    assert_eq!(promoted(Some(&copy(10, 20)), &replayed(vec![])), Fate::Drop);
    let Fate::Keep(kept) = promoted(Some(&copy(10, 20)), &ReplayedSlots::default()) else { panic!() };
    assert_eq!(kept.unpinned(), Some(Unpinned { from: Lsn(20), until: Some(NEW.since) }));

    let mut switched_off = ReplayedSlots::default();
    switched_off.apply(
        Record { term: NEW.id, protection: Protection::Off, ..record(true, vec![]) },
        Lsn(600),
        Lsn(610),
    );
    assert!(matches!(promoted(Some(&copy(10, 20)), &switched_off), Fate::Keep(_)));
    assert_eq!(on_standby(&copy(10, 20), &switched_off), Fate::Drop);
}

#[test]
fn an_old_primary_keeps_its_slot_until_another_term_has_a_record() {
    let own = local(state("s", 210, 300), tagged(Life::Own(OLD)));
    let behind = entry("s", 210, 250);
    for known in [ReplayedSlots::default(), replayed(vec![behind])] {
        assert!(matches!(on_standby(&own, &known), Fate::Keep(kept) if kept.state == *own.state()));
    }
    assert_eq!(
        on_standby(&own, &followed(replayed(vec![]), vec![behind])),
        Fate::Follow(entry("s", 210, 300))
    );
    assert_eq!(on_standby(&own, &followed(replayed(vec![]), vec![])), Fate::Drop);
}

#[test]
fn a_slot_that_was_never_recorded_does_not_give_way_to_the_one_that_had_its_name() {
    let new = local(state("s", 210, 300), tagged(Life::New(Term { since: Lsn(200), ..OLD })));
    let dropped = Entry { id: SlotId(2), ..entry("s", 10, 20) };
    let known = replayed(vec![dropped]);
    assert!(matches!(on_standby(&new, &known), Fate::Keep(kept) if kept.state == *new.state()));
    assert_eq!(on_standby(&new, &followed(known, vec![dropped])), Fate::Follow(dropped));
}

#[test]
fn a_copy_of_the_primarys_disk_follows_the_records_of_the_same_term() {
    let own = |since| local(state("s", 10, 20), tagged(Life::Own(Term { since: Lsn(since), ..OLD })));
    assert_eq!(on_standby(&own(50), &replayed(vec![entry("s", 10, 30)])), Fate::Follow(entry("s", 10, 30)));
    assert_eq!(on_standby(&own(50), &replayed(vec![])), Fate::Drop);
    assert!(matches!(on_standby(&own(110), &replayed(vec![])), Fate::Keep(_)));
}

#[test]
fn a_flagged_slot_is_the_servers_only_while_its_sync_runs() {
    let mut flagged = entry("s", 10, 20);
    flagged.state.failover = true;
    let mut synced = local(flagged.state, Tagged::No);
    synced.slot.synced = true;
    let (known, unflagged) = (replayed(vec![flagged]), replayed(vec![entry("s", 10, 20)]));
    let is_left =
        |replayed, server_sync| is_left_to_server(&synced, Standing { server_sync, ..standby(replayed) });
    assert_eq!(
        [is_left(&known, true), is_left(&known, false), is_left(&unflagged, true)],
        [true, false, false]
    );
    assert_eq!(on_standby(&synced, &known), Fate::Follow(flagged));
    assert_eq!(on_standby(&synced, &replayed(vec![])), Fate::Leave);
}

#[test]
fn a_copy_that_is_ahead_stays_ahead_only_as_the_same_slot_in_this_history() {
    let recorded = entry("s", 30, 50);
    let known = || replayed(vec![recorded]);
    assert_eq!(on_standby(&copy(10, 90), &known()), Fate::Follow(entry("s", 30, 90)));
    assert_eq!(
        on_standby(&copy(10, 500), &followed(known(), vec![recorded])),
        Fate::Follow(entry("s", 30, 500))
    );
    assert_eq!(on_standby(&copy(10, 501), &followed(known(), vec![recorded])), Fate::Follow(recorded));
    assert_eq!(promoted(Some(&copy(10, 501)), &known()), Fate::Follow(inherited(recorded)));
    let again = Entry { id: SlotId(2), ..recorded };
    assert_eq!(on_standby(&copy(10, 90), &replayed(vec![again])), Fate::Follow(again));
}

#[test]
fn a_copy_beyond_the_fork_has_been_used_only_if_the_server_can_have_run_unguarded() {
    let known = replayed(vec![entry("s", 10, 20)]);
    let Fate::Retag(tag) = after(&failover(true), Some(&copy(10, 501)), &known) else { panic!() };
    assert_eq!((tag.life, tag.fork), (Life::Own(NEW), None));
    assert!(matches!(after(&failover(true), Some(&copy(10, 500)), &known), Fate::Follow(_)));

    let disguised =
        local(SlotState { plugin: HELD_PLUGIN, ..state("s", 10, 501) }, tagged(Life::Copy(OLD.id)));
    assert_eq!(after(&failover(true), Some(&disguised), &known), Fate::Follow(inherited(entry("s", 10, 20))));
}

#[test]
fn a_held_slot_is_what_its_tag_says() {
    let held = inherited(entry("s", 30, 90));
    let slot = local(
        SlotState { plugin: HELD_PLUGIN, ..state("s", 900, 90) },
        tagged(Life::Held(NEW, Box::new(held))),
    );
    assert_eq!(promoted(Some(&slot), &followed(replayed(vec![]), vec![held])), Fate::Keep(held));
    let Fate::Keep(unrecorded) = promoted(Some(&slot), &replayed(vec![])) else { panic!() };
    assert_eq!(unrecorded.unpinned(), Some(Unpinned { from: NEW.since, until: None }));
}

#[test]
fn a_recorded_position_beyond_the_fork_is_held() {
    let Fate::Follow(entry) = promoted(None, &replayed(vec![entry("s", 10, 501)])) else { panic!() };
    assert_eq!(entry.held.unwrap().beyond, Some(FORK.lsn));
}

#[test]
fn another_cluster_drops_the_copies_and_keeps_its_own() {
    let of_another = |inherited| {
        let tag = Tag { inherited, life: Life::Own(OLD), ..Tag::new(SlotId(1), 8) };
        promoted(Some(&local(state("s", 10, 20), Tagged::Yes(Box::new(tag)))), &replayed(vec![]))
    };
    assert_eq!((of_another(true), of_another(false)), (Fate::Drop, Fate::Retag(Tag::new(SlotId(1), 7))));
}
