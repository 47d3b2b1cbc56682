//! slotguard under the tools that run clusters, each configured by its folder in contrib/.
//! `make test-managers` runs all of these, and `make test-patroni` the main one of Patroni's, and those of its check.

mod auto_failover;
mod drill;
mod machine;
mod patroni;
mod pgbackrest;
mod pre_promote;
mod repmgr;
