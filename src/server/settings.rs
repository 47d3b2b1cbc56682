//! The `slotguard.*` settings.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use pgrx::guc::{GucSetting, PostgresGucEnum};
use slotguard_model::barrier::Barrier;
use slotguard_model::filter::Filter;
use slotguard_model::lease::{LONGEST_WINDOW, SHORTEST_WINDOW};
use slotguard_model::reason::Reason;
use slotguard_model::slot::ANCHOR;

use slotguard_pg::guc::{self, Label, Switch, Text, TextValue};
use slotguard_pg::log::Message;
use slotguard_pg::server;

static ENABLED: GucSetting<bool> = GucSetting::<bool>::new(true);
static BARRIER_TIMEOUT: GucSetting<i32> = GucSetting::<i32>::new(0);
static STANDBY_TIMEOUT: GucSetting<i32> = GucSetting::<i32>::new(5_000);
static FAILOVER_WINDOW: GucSetting<i32> = GucSetting::<i32>::new(120_000);
static SHUTDOWN_TIMEOUT: GucSetting<i32> = GucSetting::<i32>::new(5000);
static BARRIER_SUBSCRIPTIONS: GucSetting<bool> = GucSetting::<bool>::new(true);
static SERVE_ON_STANDBY: GucSetting<bool> = GucSetting::<bool>::new(false);
static ON_DIVERGENCE: GucSetting<OnDivergence> = GucSetting::<OnDivergence>::new(OnDivergence::Error);
static TWO_PHASE_GUARD: GucSetting<Switch> = GucSetting::<Switch>::new(Switch::Auto);

#[derive(Clone, Copy, PartialEq, Eq, PostgresGucEnum)]
enum OnDivergence {
    #[name = c"error"]
    Error,
    #[name = c"warning"]
    Warning,
}

struct Slots;

impl Text for Slots {
    const DEFAULT: &'static CStr = c"%";
    const HINT: &'static str = "Write a list such as 'cdc_%, name:orders, plugin:wal2json'.";

    fn storage() -> &'static TextValue {
        static VALUE: TextValue = TextValue::unset();
        &VALUE
    }

    fn check(value: &str) -> Result<(), String> {
        Filter::parse(value).map(drop).map_err(|error| error.to_string())
    }
}

struct PhysicalSlots;

impl Text for PhysicalSlots {
    const DEFAULT: &'static CStr = c"";
    const HINT: &'static str = "Write a list such as 'name:archiver, standby_%'.";

    fn storage() -> &'static TextValue {
        static VALUE: TextValue = TextValue::unset();
        &VALUE
    }

    fn check(value: &str) -> Result<(), String> {
        Slots::check(value)
    }
}

struct Standbys;

impl Text for Standbys {
    const DEFAULT: &'static CStr = c"auto";
    const HINT: &'static str = "Write 'auto', 'ANY 1 (a, b)', 'FIRST 1 (a, b)', 'a, b' or 'SYNCHRONOUS'. A name such as \"node-1\" needs double quotes.";

    fn storage() -> &'static TextValue {
        static VALUE: TextValue = TextValue::unset();
        &VALUE
    }

    fn check(value: &str) -> Result<(), String> {
        Barrier::parse(value).map(drop).map_err(|error| error.to_string())
    }
}

pub fn define() {
    guc::on_assign(changed);
    let label = |name, summary, description| Label { name, summary, description };
    guc::define_bool(
        label(
            c"slotguard.enabled",
            c"Carries logical replication slots to the standbys.",
            c"When off, a primary tells the standbys and drops its pin, and a standby drops its copies. Consumers still wait for a member that has not heard of the change, and a held slot stays held.",
        ),
        &ENABLED,
    );
    guc::define_text::<Slots>(label(
        c"slotguard.slots",
        c"Sets which persistent logical slots are guarded.",
        c"A list of LIKE patterns, or of name:, name_like: and plugin: items. A slot with the failover flag is guarded unless an item excludes it.",
    ));
    guc::define_text::<PhysicalSlots>(label(
        c"slotguard.physical_slots",
        c"Sets which persistent physical slots are carried to the standbys.",
        c"A list like that of slotguard.slots. It has no effect under Patroni or CloudNativePG, which keep physical slots themselves.",
    ));
    guc::define_text::<Standbys>(label(
        c"slotguard.barrier",
        c"Sets the standbys that must have flushed WAL before the consumer of a guarded slot gets it.",
        c"auto means every standby that could take over. Otherwise the grammar is that of synchronous_standby_names, but a bare list means all of its names. SYNCHRONOUS follows that setting. Empty means no barrier.",
    ));
    guc::define_milliseconds(
        label(
            c"slotguard.barrier_timeout",
            c"Sets how long a consumer waits for the barrier before all go on unprotected.",
            c"They stay unprotected until the standbys have caught up. 0 means never. It does not shorten the wait for a member under auto.",
        ),
        &BARRIER_TIMEOUT,
        0..=i32::MAX,
    );
    guc::define_milliseconds(
        label(
            c"slotguard.standby_timeout",
            c"Sets how long consumers wait for a member that a majority can let go.",
            c"It applies when slotguard.barrier is auto, and there are two members or more.",
        ),
        &STANDBY_TIMEOUT,
        100..=LONGEST_WINDOW.as_millis() as i32,
    );
    guc::define_milliseconds(
        label(
            c"slotguard.failover_window",
            c"Sets how long consumers wait for an only member, and for the votes after a failover.",
            c"An only member that is promoted within about this long of losing its primary refuses nobody. It applies when slotguard.barrier is auto.",
        ),
        &FAILOVER_WINDOW,
        SHORTEST_WINDOW.as_millis() as i32..=LONGEST_WINDOW.as_millis() as i32,
    );
    guc::define_milliseconds(
        label(
            c"slotguard.shutdown_timeout",
            c"Sets how long the consumer of a guarded slot may hold up a shutdown.",
            c"Its connection is then closed, and its slot keeps what it has not confirmed. -1 leaves it to the server, which can wait for ever.",
        ),
        &SHUTDOWN_TIMEOUT,
        -1..=i32::MAX,
    );
    guc::define_bool(
        label(
            c"slotguard.barrier_subscriptions",
            c"Makes the barrier also hold what this node's subscriptions confirm to their publishers.",
            c"When off, a failover of this node can lose rows that a publisher will not send again.",
        ),
        &BARRIER_SUBSCRIPTIONS,
    );
    guc::define_bool(
        label(
            c"slotguard.serve_on_standby",
            c"Lets a consumer stream from a guarded slot on this node while it is a standby.",
            c"The standby claims the primary's slot, and passes the consumer's confirmations on. It needs PostgreSQL 16 or later.",
        ),
        &SERVE_ON_STANDBY,
    );
    guc::define_choice(
        label(
            c"slotguard.on_divergence",
            c"Sets what happens to a consumer that has read WAL which a failover lost.",
            c"With error it is refused. With warning it is let in, and misses transactions up to its old position.",
        ),
        &ON_DIVERGENCE,
    );
    guc::define_choice(
        label(
            c"slotguard.two_phase_guard",
            c"Refuses to combine two_phase and failover while the server's own slot sync could lose a transaction.",
            c"auto means on for PostgreSQL 17 alone.",
        ),
        &TWO_PHASE_GUARD,
    );
    guc::reserve_prefix(c"slotguard");
}

#[derive(Default)]
struct Parsed {
    filter: Rc<Filter>,
    physical_filter: Rc<Filter>,
    barrier: Rc<Barrier>,
}

thread_local! {
    static GENERATION: Cell<u64> = const { Cell::new(0) };
    static PARSED: RefCell<Option<Parsed>> = const { RefCell::new(None) };
}

/// A setting that decides who waits for what is about to be assigned.
pub fn changed() {
    GENERATION.set(GENERATION.get() + 1);
    PARSED.take();
    slotguard_pg::hooks::decode::set_pass(None);
}

/// Grows whenever [`enabled`], [`filter`] or [`barrier`] may have changed.
pub fn generation() -> u64 {
    GENERATION.get()
}

fn parsed<T>(part: impl FnOnce(&Parsed) -> T) -> T {
    // The server stores no value that the check has refused.
    PARSED.with_borrow_mut(|parsed| {
        part(parsed.get_or_insert_with(|| Parsed {
            filter: Filter::parse(&Slots::value()).unwrap_or_default().into(),
            physical_filter: Filter::parse(&PhysicalSlots::value()).unwrap_or_default().into(),
            barrier: Barrier::parse(&Standbys::value()).unwrap_or_default().into(),
        }))
    })
}

pub fn enabled() -> bool {
    ENABLED.get()
}

pub fn filter() -> Rc<Filter> {
    parsed(|parsed| parsed.filter.clone())
}

pub fn physical_filter() -> Rc<Filter> {
    parsed(|parsed| parsed.physical_filter.clone())
}

pub fn barrier() -> Rc<Barrier> {
    parsed(|parsed| parsed.barrier.clone())
}

pub fn barrier_timeout() -> Option<Duration> {
    Some(Duration::from_millis(BARRIER_TIMEOUT.get() as u64)).filter(|timeout| !timeout.is_zero())
}

pub fn standby_timeout() -> Duration {
    Duration::from_millis(STANDBY_TIMEOUT.get() as u64)
}

pub fn failover_window() -> Duration {
    Duration::from_millis(FAILOVER_WINDOW.get() as u64)
}

/// How long a guarded slot's walsender may hold up a shutdown, and the setting that says so. The server's own setting,
/// which 19 has added, comes first. The server does not look at it while a walsender waits at the barrier.
pub fn shutdown_timeout() -> Option<(Duration, &'static str)> {
    let servers = server::setting(c"wal_sender_shutdown_timeout").and_then(|value| value.parse().ok());
    let (milliseconds, name) = match servers {
        Some(milliseconds) => (milliseconds, "wal_sender_shutdown_timeout"),
        None => (SHUTDOWN_TIMEOUT.get().try_into().ok()?, "slotguard.shutdown_timeout"),
    };
    Some((Duration::from_millis(milliseconds), name))
}

pub fn barrier_subscriptions() -> bool {
    BARRIER_SUBSCRIPTIONS.get()
}

/// `slotguard.serve_on_standby`, whether or not the server can do that.
pub fn wants_to_serve() -> bool {
    enabled() && SERVE_ON_STANDBY.get()
}

pub fn serves_on_standby() -> bool {
    wants_to_serve() && server::MAJOR >= 16
}

pub fn refuses_divergence() -> bool {
    ON_DIVERGENCE.get() == OnDivergence::Error
}

/// 17 alone has a slot sync that does not carry two_phase_at.
pub fn two_phase_guard() -> bool {
    match TWO_PHASE_GUARD.get() {
        Switch::Auto => server::MAJOR == 17,
        choice => choice == Switch::On,
    }
}

/// The setting of the server's under which it could not start again with a logical slot.
pub fn obstacle(is_standby: bool) -> Option<Reason> {
    if !server::wal_level_allows_decoding() {
        return Some(Reason::WalLevel);
    }
    (is_standby && !server::hot_standby()).then_some(Reason::HotStandbyOff)
}

/// Runs in the postmaster, before the server looks at its slots.
pub fn warn_of_server_settings() {
    let Some(reason) = obstacle(Path::new("standby.signal").exists()) else { return };
    let mut hint = reason.hint();
    if slotguard_engine::files::slot_folder(&ANCHOR).exists() {
        hint += " To start without it, first start once with it and with slotguard.enabled = off, which drops slotguard's slots.";
    }
    Message::new("slotguard cannot guard slots on this node").detail(reason.detail()).hint(hint).warning();
}
