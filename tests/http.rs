//! A minimal HTTP client and server for the tests, on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

pub struct Reply {
    pub status: u16,
    /// The status line and the headers.
    pub head: String,
    pub body: String,
}

pub fn get(url: &str) -> Reply {
    ask("GET", url, "").unwrap()
}

/// Sends a request, and returns `None` if nothing is listening. Each line of `headers` must include
/// its line ending.
pub fn ask(method: &str, url: &str, headers: &str) -> Option<Reply> {
    let (address, path) = url.strip_prefix("http://").unwrap().split_once('/').unwrap();
    let mut stream = TcpStream::connect(address).ok()?;
    let mut reply = String::new();
    write!(stream, "{method} /{path} HTTP/1.0\r\n{headers}\r\n").ok()?;
    stream.read_to_string(&mut reply).ok()?;
    let (head, body) = reply.split_once("\r\n\r\n")?;
    Some(Reply { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() })
}

/// Starts a server and returns its URL. `answer` maps each request's head and body to a status and
/// a body.
pub fn serve(mut answer: impl FnMut(&str, &str) -> (u16, String) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut request = BufReader::new(&stream);
            let mut body = String::new();
            let head: Vec<_> =
                request.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length = head
                .iter()
                .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
            _ = request.take(length.unwrap_or(0)).read_to_string(&mut body);
            let (status, body) = answer(&head.join("\n"), &body);
            _ = write!(
                stream,
                "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    url
}
