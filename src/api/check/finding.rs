//! What a check finds, and the statements that its hints are made of.

use pgrx::spi::{self, Spi, SpiHeapTupleData, quote_literal};
use slotguard_model::Name;

pub struct Finding {
    pub severity: &'static str,
    pub message: String,
    pub hint: String,
}

pub fn error(message: impl Into<String>, hint: impl Into<String>) -> Finding {
    Finding { severity: "error", message: message.into(), hint: hint.into() }
}

pub fn warning(message: impl Into<String>, hint: impl Into<String>) -> Finding {
    Finding { severity: "warning", ..error(message, hint) }
}

pub fn set_and_reload(setting: &str, value: &str) -> String {
    format!("ALTER SYSTEM SET {setting} = {}; SELECT pg_reload_conf();", quote_literal(value))
}

pub fn set_and_restart(setting: &str, value: impl ToString) -> String {
    format!("ALTER SYSTEM SET {setting} = {}; -- then restart", quote_literal(value.to_string()))
}

pub fn drop_slot(name: &Name) -> String {
    format!("SELECT pg_drop_replication_slot('{name}');")
}

/// What `read` makes of each row of a query.
pub fn select<T>(query: &str, read: impl Fn(SpiHeapTupleData<'_>) -> spi::Result<T>) -> Vec<T> {
    Spi::connect(|client| client.select(query, None, &[])?.map(read).collect::<spi::Result<_>>())
        .unwrap_or_else(|error| pgrx::error!("{error}"))
}

pub fn unless(is_fine: bool, finding: impl FnOnce() -> Finding) -> Vec<Finding> {
    if is_fine { Vec::new() } else { vec![finding()] }
}
