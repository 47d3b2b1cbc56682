//! Logical replication slots that survive a physical failover. docs/how-it-works.md has the design
//! and the safety argument.
//!
//! | Module | Job |
//! |---|---|
//! | `model` (a crate) | every decision and format, with no server |
//! | `pg` (a crate) | safe wrappers over the server, and its hooks |
//! | [`worker`] | the background worker, in the role that the node has |
//! | [`primary`] | the recorder and the pin |
//! | [`standby`] | the follower, backfill and promotion |
//! | [`consumer`] | the barrier and the gate, in each consumer's process |
//! | [`api`] | the SQL functions |

mod api;
mod consumer;
mod error;
mod failpoint;
mod files;
mod plugins;
mod primary;
mod settings;
mod shared;
mod standby;
mod survey;
mod tags;
mod worker;

use pgrx::pg_guard;
use slotguard_pg as pg;

use crate::pg::log::Message;

pgrx::pg_module_magic!(name, version);
pgrx::extension_sql_file!("../sql/slotguard--0.1.0.sql", name = "api", bootstrap);

#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    settings::define();
    if pg::server::preloading() != Some(pg::server::Preloading::Postmaster) {
        return;
    }
    if !pg::slots::layout_matches() {
        return Message::new(
            "slotguard is not active: this server's replication slots differ from those it was built for",
        )
        .hint("Build slotguard with this server's pg_config, and restart.")
        .warning();
    }
    settings::warn_of_server_settings();
    install_hooks();
    pg::process::register_worker(pg::process::Workers {
        worker: worker::run,
        fetcher: standby::fetcher::run,
    });
}

fn install_hooks() {
    use pg::hooks::{decode, memory, redo, sql, walreceiver, wire};

    use crate::consumer::{gate, session, subscription, walsender};
    use crate::shared::Shared;
    use crate::standby::replay;

    memory::install(memory::Hooks {
        measure: |arena| drop(Shared::lay_out(arena)),
        place: |arena| Shared::lay_out(arena).install(),
    });
    redo::install(redo::Hooks {
        on_start: replay::on_start,
        on_record: replay::on_record,
        after_database_record: worker::ask::nudge,
        on_end: replay::on_end,
    });
    decode::install(decode::Hooks { before_record: session::before_record });
    wire::install(wire::Hooks {
        on_turn: walsender::on_turn,
        before_reply: walsender::before,
        on_copy_done: walsender::on_copy_done,
        keepalive: walsender::keepalive,
    });
    sql::install(sql::Hooks {
        before_slot_function: gate::before_slot_function,
        before_backup_stop: worker::ask::record_for_backup,
        before_subscription_command: subscription::check,
    });
    walreceiver::install(walreceiver::Hooks { catalog_xmin: standby::copies::catalog_xmin_for_feedback });
}

/// How pgrx-tests sets up the server for the `#[pg_test]`s.
#[cfg(test)]
pub mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        vec![
            "shared_preload_libraries = 'slotguard'",
            "wal_level = logical",
            "max_replication_slots = 64",
            "max_prepared_transactions = 10",
            "fsync = off",
        ]
    }
}
