//! A name or a setting with characters outside ASCII gets a proper error, in a database of any encoding. And no
//! error shows the library's insides.

use slotguard_tests::Cluster;

#[test]
fn text_outside_ascii_gets_a_proper_error() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    for (encoding, word) in [
        ("UTF8", r"caf\303\251"),
        ("LATIN1", r"caf\351"),
        ("SQL_ASCII", r"caf\303\251"),
        ("EUC_JP", r"caf\244\242"),
    ] {
        let database = encoding.to_lowercase();
        a.sql(format!("create database {database} template template0 encoding '{encoding}' locale 'C'"));
        let mut session = a.try_connect(&[("database", &database), ("client_encoding", "UTF8")]).unwrap();
        session.sql("create extension slotguard");
        for (statement, sqlstate) in [
            ("select slotguard.create_slot(E'?', 'test_decoding')", "22023"),
            ("select slotguard.enable_failover(E'?')", "42704"),
            ("select slotguard.disable_failover(E'?')", "42704"),
            ("select slotguard.accept_position(E'?')", "42704"),
            ("alter system set slotguard.slots = E'?'", "22023"),
            ("alter system set slotguard.barrier = E'a ?'", "22023"),
            ("select pg_create_logical_replication_slot(E'?', 'test_decoding')", "42602"),
            ("select pg_logical_slot_get_changes(E'?', null, null)", "42704"),
        ] {
            let error = session.try_sql(statement.replace('?', word)).expect_err(statement);
            assert_eq!(error.sqlstate(), sqlstate, "in {encoding}, {statement}: {error}");
        }
    }
}

/// The harness starts every server with RUST_BACKTRACE=1. This error is the server's, and passes through Rust.
#[test]
fn no_detail_holds_a_backtrace() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.create_slot("s");

    let error = a.try_sql("select slotguard.create_slot('s', 'test_decoding')").unwrap_err();

    assert_eq!((error.sqlstate(), error.report().detail.as_str()), ("42710", ""));
}
