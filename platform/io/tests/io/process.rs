use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;

use selvage_io::process::{Command, Stdio, pipe};
use selvage_runtime::thread;

use crate::*;

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

/// A process that outlasts the test, with its output piped.
fn sleeper() -> Command {
    let mut command = Command::new("sleep");
    command.arg("60").stdout(Stdio::piped());
    command
}

#[test]
fn output_drains_both_pipes_at_once() -> Result {
    on_both_kinds_of_thread(|| {
        let script = "head -c 300000 /dev/zero >&2; head -c 200000 /dev/zero; cat; exit 3";
        let output = shell(script).output()?;
        assert_eq!(output.stdout.len(), 200_000);
        assert_eq!(output.stderr.len(), 300_000);
        assert_eq!(output.status.code(), Some(3));
        Ok(())
    })
}

#[test]
fn output_respects_the_callers_settings_and_leaves_none_of_its_own() -> Result {
    on_one_carrier(|| {
        let mut command = shell("echo \"$WORD $PWD\" >&2; echo hidden");
        command
            .env("WORD", "a b")
            .current_dir("/")
            .stdout(Stdio::null());
        let output = command.output()?;
        assert_eq!(output.stdout, b"");
        assert_eq!(output.stderr, b"a b /\n");
        let mut command = Command::new("true");
        command.output()?;
        let mut child = command.spawn()?;
        assert!(child.stdout.is_none() && child.wait()?.success());
        Ok(())
    })
}

#[test]
fn pipes_carry_more_than_they_hold() -> Result {
    on_one_carrier(|| {
        let mut cat = Command::new("cat")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut input = cat.stdin.take().unwrap();
        thread::spawn(move || input.write_all(&noise(1 << 20)));
        assert!(cat.wait_with_output()?.stdout == noise(1 << 20));
        Ok(())
    })
}

#[test]
fn a_wait_that_gives_up_leaves_the_child_running() -> Result {
    on_both_kinds_of_thread(|| {
        let mut child = sleeper().spawn()?;
        assert_fails(child.wait_timeout(BRIEF), TimedOut);
        assert_waits(|| child.wait());
        assert_waits(|| child.stdout.as_ref().unwrap().read(&mut [0]));
        assert_eq!(child.try_wait()?, None);
        child.kill()?;
        assert_eq!(child.wait()?.signal(), Some(9));
        assert_eq!(child.wait()?.signal(), Some(9), "it can be asked again");
        Ok(())
    })
}

#[test]
fn a_cancelled_wait_that_owns_the_child_kills_and_reaps_it() -> Result {
    on_one_carrier(|| {
        let child = sleeper().stderr(Stdio::piped()).spawn()?;
        let process = format!("/proc/{}", child.id());
        assert_waits(|| child.wait_with_output());
        assert!(!std::fs::exists(process)?);
        assert_waits(|| Command::new("sleep").arg("60").status());
        Ok(())
    })
}

#[test]
fn a_pipe_handed_to_a_child_blocks_there() -> Result {
    on_one_carrier(|| {
        let (reader, mut writer) = pipe()?;
        let mut cat = Command::new("cat")
            .stdin(reader.into_stdio()?)
            .stdout(Stdio::piped())
            .spawn()?;
        for _ in 0..2 {
            assert_fails(cat.wait_timeout(BRIEF), TimedOut);
            writer.write_all(b"x")?;
            cat.stdout.as_ref().unwrap().read_exact(&mut [0])?;
        }
        drop(writer);
        assert!(cat.wait()?.success());
        Ok(())
    })
}

#[test]
fn failures_name_their_cause() -> Result {
    let error = Command::new("/no/such/program").spawn().unwrap_err();
    assert_eq!(error.kind(), NotFound);
    assert!(error.to_string().contains("/no/such/program"), "{error}");
    let (_, mut writer) = pipe()?;
    assert_fails(io::copy(&mut io::repeat(0), &mut writer), BrokenPipe);
    Ok(())
}
