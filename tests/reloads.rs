//! Tests of clients that log in while their NATS server reloads its configuration.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread;

use nix::sys::signal::Signal;

use crate::fleet::*;
use crate::python::python;

/// Runs `client` through a proxy, which makes Tokyo's server reload before the first login reaches it.
fn run_during_a_reload(fleet: &Fleet, mut client: Command) -> String {
    let mut file = json(&fleet.read("fleet/client.json"));
    let server = file["urls"][0].as_str().unwrap().trim_start_matches("nats://").to_owned();
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    file["urls"] = serde_json::json!([format!("nats://{}", proxy.local_addr().unwrap())]);
    fleet.write("proxied.json", &file.to_string());
    client.env("SUNWARD_CLIENT", fleet.path("proxied.json"));
    let client = client.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    proxy.set_nonblocking(true).unwrap();
    let (mut first, _) = eventually("a connection", || proxy.accept().ok());
    let mut upstream = TcpStream::connect(&server).unwrap();
    upstream.peek(&mut [0]).unwrap();
    fleet.signal("nats/tokyo", Signal::SIGHUP);
    let refusal = io::read_to_string(&mut upstream).unwrap();
    assert!(refusal.contains("Authorization Violation"), "{refusal}");
    let (greeting, error) = refusal.split_at(refusal.find("-ERR").unwrap());
    first.write_all(greeting.as_bytes()).unwrap();
    first.peek(&mut [0]).unwrap();
    first.write_all(error.as_bytes()).unwrap();

    thread::spawn(move || {
        let (second, _) = eventually("a second connection", || proxy.accept().ok());
        let upstream = TcpStream::connect(&server).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &upstream, &mut &second));
            _ = io::copy(&mut &second, &mut &upstream);
            _ = upstream.shutdown(Shutdown::Both);
        });
    });
    succeeded(client.wait_with_output().unwrap())
}

#[test]
fn the_command_is_not_refused() {
    let fleet = Fleet::start();

    assert_eq!(run_during_a_reload(&fleet, fleet.command("submit -- true")).trim(), "tokyo-1");
}

#[test]
fn the_python_client_is_not_refused() {
    let Some(mut python) = python() else { return };
    let fleet = Fleet::start();
    python.args(["-c", "from sunward.client import Client; print(Client().submit({'command': ['true']}))"]);

    assert_eq!(run_during_a_reload(&fleet, python).trim(), "tokyo-1");
}
