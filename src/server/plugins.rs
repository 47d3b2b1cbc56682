//! Whether this node could load an output plugin. None is loaded to find out: that would run its code.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use slotguard_model::Name;

use slotguard_pg::server;

/// Whether `output_plugin_libraries`, which recent minors have, lets the plugin be used.
pub fn is_allowed(plugin: &Name) -> bool {
    server::setting_list(c"output_plugin_libraries")
        .is_none_or(|list| list.iter().any(|item| item == plugin.as_bytes()))
}

/// Looks where the server would: along `dynamic_library_path`, unless the name is a path.
pub fn is_installed(plugin: &Name) -> bool {
    let expand = |path: &[u8]| {
        let path = PathBuf::from(OsStr::from_bytes(path));
        path.strip_prefix("$libdir").map_or(path.clone(), |rest| server::library_folder().join(rest))
    };
    let name = plugin.as_bytes();
    let places: Vec<PathBuf> = if name.contains(&b'/') {
        vec![expand(name)]
    } else {
        let search = server::setting_bytes(c"dynamic_library_path").unwrap_or_default();
        search
            .split(|&byte| byte == b':')
            .map(|folder| expand(folder).join(OsStr::from_bytes(name)))
            .collect()
    };
    places.iter().any(|place| {
        place.is_file() || ["so", "dylib"].iter().any(|suffix| place.with_added_extension(suffix).is_file())
    })
}
