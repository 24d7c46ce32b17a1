//! The probe's exit status and output, against a scripted server.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::thread::JoinHandle;

/// The exit status, then everything printed.
fn run(arguments: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_selvage-probe"));
    let output = command.args(arguments).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code(), text)
}

/// A server's address, and its thread, which returns the request's head.
fn answer_once(answer: &'static str) -> (String, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        stream.write_all(answer.as_bytes()).unwrap();
        head
    });
    (address, server)
}

fn run_against(answer: &'static str) -> (Option<i32>, String) {
    let (address, server) = answer_once(answer);
    let outcome = run(&[&address, "/readyz"]);
    assert_eq!(server.join().unwrap()[0], "GET /readyz HTTP/1.0");
    outcome
}

#[test]
fn only_200_is_healthy() {
    let healthy = run_against("HTTP/1.1 200 OK\r\n\r\nready\n");
    assert_eq!(healthy, (Some(0), "ready\n".into()));
    let draining = run_against("HTTP/1.1 503 Busy\r\nAge: 200\r\n\r\ndraining\n");
    assert_eq!(draining, (Some(1), "draining\nHTTP/1.1 503 Busy\n".into()));
}

#[test]
fn a_cut_off_answer_is_unhealthy() {
    for answer in ["", "HTTP/1.1 200 OK\r\n"] {
        let (status, text) = run_against(answer);
        assert_eq!(status, Some(1));
        assert!(text.contains("did not answer in HTTP"), "{text}");
    }
}

#[test]
fn silence_is_unhealthy() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (status, text) = run(&[&listener.local_addr().unwrap().to_string(), "/readyz"]);
    assert_eq!(status, Some(1));
    assert!(text.starts_with("no answer from 127.0.0.1:"), "{text}");
}

#[test]
fn wrong_arguments_get_the_usage() {
    for arguments in [&[][..], &["9090", "/readyz"], &["127.0.0.1:0", "readyz"]] {
        let (status, text) = run(arguments);
        assert_eq!(status, Some(1));
        assert!(text.starts_with("usage:"), "{text}");
    }
}

#[test]
fn the_status_holds_when_nobody_reads_the_output() {
    for (answer, status) in [
        ("HTTP/1.1 200 OK\r\n\r\nready\n", 0),
        ("HTTP/1.1 503 Busy\r\n\r\ndraining\n", 1),
    ] {
        let (address, server) = answer_once(answer);
        let closed = || std::io::pipe().unwrap().1;
        let mut command = Command::new(env!("CARGO_BIN_EXE_selvage-probe"));
        command.args([&address, "/readyz"]);
        let outcome = command.stdout(closed()).stderr(closed()).status();
        assert_eq!(outcome.unwrap().code(), Some(status));
        server.join().unwrap();
    }
}
