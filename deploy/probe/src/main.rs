//! `selvage-probe IP:PORT PATH` prints the answer to one GET, and succeeds only if it is 200.
//!
//! Every failure exits with 1, because Docker reserves 2.
#![forbid(unsafe_code)]

use std::error::Error;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::ExitCode;
use std::time::Duration;

const USAGE: &str = "usage: selvage-probe IP:PORT /PATH";
const TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: u64 = 16 << 20;

fn main() -> ExitCode {
    match probe() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "{error}");
            ExitCode::FAILURE
        }
    }
}

fn probe() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [address, path] = arguments.as_slice() else {
        return Err(USAGE.into());
    };
    let address: SocketAddr = address.parse().map_err(|_| USAGE)?;
    if !path.starts_with('/') || !path.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(USAGE.into());
    }

    let answer =
        get(address, path).map_err(|error| format!("no answer from {address}: {error}"))?;
    let answer = String::from_utf8_lossy(&answer);
    let (head, body) = answer
        .split_once("\r\n\r\n")
        .ok_or_else(|| format!("{address} did not answer in HTTP"))?;
    // The status is the answer, whether or not anyone reads the body.
    let _ = std::io::stdout().write_all(body.as_bytes());
    let status = head.lines().next().unwrap_or_default();
    match status.split(' ').nth(1) {
        Some("200") => Ok(()),
        _ => Err(status.into()),
    }
}

fn get(address: SocketAddr, path: &str) -> std::io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect_timeout(&address, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    // HTTP/1.0 rules out chunks, so the body is whatever comes before the close.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut answer = Vec::new();
    stream.take(LONGEST_ANSWER).read_to_end(&mut answer)?;
    Ok(answer)
}
