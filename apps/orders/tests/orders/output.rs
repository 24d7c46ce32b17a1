//! A command's exit status describes its work, whatever becomes of its output.

use std::{fs::File, io::pipe, process::Stdio};

use serde_json::json;

use crate::site::{Run, Site, mug};

fn closed_pipe() -> Stdio {
    pipe().unwrap().1.into()
}

fn full_disk() -> Stdio {
    File::create("/dev/full").unwrap().into()
}

#[test]
fn the_status_holds_when_the_output_cannot_be_written() {
    for broken in [closed_pipe, full_disk] {
        let site = Site::sqlite();
        let api = site.serve();
        let status = |arguments: &[&str]| {
            let mut command = site.command(arguments);
            let status = command.stdout(broken()).stderr(broken()).status();
            status.unwrap().code().unwrap()
        };
        site.write("in.csv", "sku,name,price,stock\nMUG,Mug,2.50,1\n");
        assert_eq!(status(&["import", "in.csv"]), 0);
        assert_eq!(status(&["import", "missing.csv"]), 1);

        let submit = |key| {
            let line = json!({"key": key, "customer": "ada", "items": mug()["items"]});
            site.write("in.jsonl", line.to_string());
            status(&["submit", "in.jsonl", "--url", &api.url])
        };
        assert_eq!((submit("first"), submit("sold out")), (0, 1));
        assert_eq!(site.count("orders"), 1);

        assert_eq!(status(&["audit"]), 0);
        site.sql("UPDATE products SET available = 7");
        assert_eq!(status(&["audit"]), 1);

        assert_eq!((status(&["--help"]), status(&["--version"])), (0, 0));
        assert_eq!(status(&["--wrong"]), 2);
        site.configure("wrong = 1");
        assert_eq!(status(&["serve"]), 1);
    }
}

#[test]
fn a_result_that_cannot_be_written_goes_to_standard_error() {
    let site = Site::sqlite();
    drop(site.serve());
    let audit = |stdout: Stdio| Run::of(site.command(&["audit"]).stdout(stdout));
    let text = audit(full_disk()).succeeds_with("audit passed");
    assert!(text.contains("standard output failed: No space"), "{text}");
    assert!(!audit(closed_pipe()).succeeds_with("").contains("audit"));
}

#[test]
fn the_demo_serves_when_nobody_reads_its_welcome() {
    let site = Site::sqlite();
    let mut api = site.start_with(site.command(&["serve", "--demo"]), Some(closed_pipe()));
    api.insist("key", &mug()).is(201);
    api.stop();
}
