//! Files in the data directory, which is every server process's working directory.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use slotguard_engine::world::Files;
use slotguard_pg::server;

use super::Server;

fn sync(file: &File) -> io::Result<()> {
    if server::fsync_enabled() { file.sync_all() } else { Ok(()) }
}

impl Files for Server {
    fn read_file(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(path)?.take(limit as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn file_exists(&self, path: &Path) -> io::Result<bool> {
        path.try_exists()
    }

    fn list_folder(&self, path: &Path) -> io::Result<Vec<String>> {
        path.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn write_file(&self, path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
        file.write_all_at(bytes, offset)?;
        sync(&file)
    }

    fn append_to_file(&self, path: &Path, bytes: &[u8]) -> io::Result<u64> {
        let mut file = OpenOptions::new().append(true).create(true).open(path)?;
        file.write_all(bytes)?;
        file.stream_position()
    }

    fn rename_file(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_folder(&self, path: &Path) -> io::Result<()> {
        sync(&File::open(path)?)
    }
}
