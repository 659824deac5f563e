//! A real S3 server, SeaweedFS, with the bucket `jobs`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};

use crate::deployed::*;
use crate::fleet::*;

pub struct S3 {
    pub port: u16,
}

impl S3 {
    /// Starts the server as the fleet's process `s3`, and gives the fleet's processes its address.
    pub fn start(fleet: &mut Deployed) -> Self {
        let s3 = Self { port: free_ports() };
        fleet.env.extend(s3.variables());
        s3.start_again(fleet);
        eventually("the bucket", || s3.aws("mb s3://jobs").status.success().then_some(()));
        // A new SeaweedFS accepts one write, and then blocks the others for a while as it creates its volumes.
        let write = format!("cp {} s3://jobs/ready", fleet.path("policy.toml").display());
        for _ in 0..2 {
            eventually("a write", || s3.aws(&write).status.success().then_some(()));
        }
        s3
    }

    pub fn start_again(&self, fleet: &mut Deployed) {
        let ports = ["s3", "master", "volume", "filer"]
            .iter()
            .zip(self.port..)
            .map(|(part, port)| format!("-{part}.port={port} -{part}.port.grpc={}", port + 5));
        let flags = format!(
            "server -s3 -ip=127.0.0.1 -s3.port.iceberg=0 -master.volumeSizeLimitMB=500 -volume.max=20 -dir={} {}",
            fleet.path("").display(),
            ports.collect::<Vec<_>>().join(" ")
        );
        fleet.spawn("s3", Command::new("weed").args(flags.split(' ')));
    }

    /// Gives the fleet's processes a proxy as the server's address, and returns all that they will send to it.
    pub fn record_requests(&self, fleet: &mut Deployed) -> Arc<Mutex<String>> {
        let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
        fleet.env.insert("AWS_ENDPOINT", format!("http://{}", proxy.local_addr().unwrap()));
        let (port, requests) = (self.port, Arc::<Mutex<String>>::default());
        let recorded = requests.clone();
        std::thread::spawn(move || {
            for client in proxy.incoming().flatten().map(Arc::new) {
                let server = Arc::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
                let (from_server, to_client, requests) = (server.clone(), client.clone(), requests.clone());
                std::thread::spawn(move || std::io::copy(&mut &*from_server, &mut &*to_client));
                std::thread::spawn(move || {
                    let mut buffer = [0; 1 << 16];
                    while let Ok(length @ 1..) = (&*client).read(&mut buffer) {
                        requests.lock().unwrap().push_str(&text(&buffer[..length]));
                        _ = (&*server).write_all(&buffer[..length]);
                    }
                });
            }
        });
        recorded
    }

    fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    fn variables(&self) -> [(&'static str, String); 4] {
        [
            ("AWS_ACCESS_KEY_ID", "id".into()),
            ("AWS_SECRET_ACCESS_KEY", "hunter2".into()),
            ("AWS_ENDPOINT", self.endpoint()),
            ("AWS_ALLOW_HTTP", "true".into()),
        ]
    }

    /// Runs `aws s3 WORDS` against the server.
    pub fn aws(&self, words: &str) -> Output {
        let mut aws = Command::new("aws");
        aws.args(["--endpoint-url", &self.endpoint(), "s3"]).args(words.split(' '));
        aws.envs(self.variables()).env("AWS_EC2_METADATA_DISABLED", "true").output().unwrap()
    }
}
