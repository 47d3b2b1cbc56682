//! Writes the SQL script of a library that was built with the `pg_test` feature: the hand-written scripts,
//! and a function for each `#[pg_test]`. Usage: schema LIBRARY CONTROL_FILE SCRIPT
//!
//! `cargo pgrx schema` makes the same calls, but takes minutes to install.

use std::error::Error;
use std::path::Path;
use std::{env, fs, iter};

use object::{Object, ObjectSection};
use pgrx_sql_entity_graph::section::{ELF_SECTION_NAME, decode_entities};
use pgrx_sql_entity_graph::{ControlFile, PgrxSql, SqlGraphEntity};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [library, control, script] = &arguments[..] else {
        return Err("usage: schema LIBRARY CONTROL_FILE SCRIPT".into());
    };
    let bytes = fs::read(library)?;
    let library = object::File::parse(&bytes[..])?;
    let section = library.section_by_name(ELF_SECTION_NAME).ok_or("the library has no SQL in it")?;
    let control = ControlFile::from_path_with_cargo_version(Path::new(control), env!("CARGO_PKG_VERSION"))?;

    let entities =
        iter::once(SqlGraphEntity::ExtensionRoot(control)).chain(decode_entities(section.data()?)?);
    Ok(PgrxSql::build(entities, "slotguard".into(), false)?.to_file(script)?)
}
