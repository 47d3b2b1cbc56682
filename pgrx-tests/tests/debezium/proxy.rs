//! A TCP port that leads to the primary, as a virtual address or HAProxy does. JDBC cannot use a Unix socket.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use slotguard_tests::{Cluster, Node};

pub struct Proxy {
    pub port: u16,
    /// Any local user can reach the port, and the servers ask for no password. So only a client that
    /// knows this random name is passed on.
    pub role: String,
    folder: PathBuf,
    socket: Arc<Mutex<PathBuf>>,
}

impl Proxy {
    pub fn start(cluster: &Cluster, primary: &Node) -> Proxy {
        let role: String = primary.get("select 'cdc_' || md5(gen_random_uuid()::text)");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy =
            Proxy { port, role: role.clone(), folder: cluster.folder().into(), socket: Arc::default() };
        proxy.lead_to(primary);
        let socket = proxy.socket.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (socket, role) = (socket.lock().unwrap().clone(), role.clone());
                thread::spawn(move || relay(client, socket, &role));
            }
        });
        proxy
    }

    pub fn lead_to(&self, primary: &Node) {
        *self.socket.lock().unwrap() = self.folder.join(format!(".s.PGSQL.{}", primary.port()));
    }
}

/// The end of either direction ends both.
fn relay(mut client: TcpStream, socket: PathBuf, role: &str) -> io::Result<()> {
    let (mut length, mut startup) = ([0; 4], Vec::new());
    client.read_exact(&mut length)?;
    (&client).take(u32::from_be_bytes(length).saturating_sub(4).into()).read_to_end(&mut startup)?;
    if !startup.split(|&byte| byte == 0).any(|word| word == role.as_bytes()) {
        return Ok(());
    }
    let server = UnixStream::connect(socket)?;
    (&server).write_all(&[&length[..], &startup].concat())?;
    client.set_nodelay(true)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = io::copy(&mut &client, &mut &server);
            server.shutdown(Shutdown::Both)
        });
        let _ = io::copy(&mut &server, &mut &client);
        client.shutdown(Shutdown::Both)
    })
}
