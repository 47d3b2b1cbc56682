//! slotguard under the tools that run clusters, each configured by its folder in contrib/.
//! `make test-managers` runs all of these, and `make test-patroni` those of Patroni's default mode.

mod drill;
mod machine;
mod patroni;
mod pre_promote;
