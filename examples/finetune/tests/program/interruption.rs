//! Signals, closed pipes, and a second run beside the first.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use crate::support::{Desk, send_signal};

const ENDLESS: &str =
    "--steps 100000000 --warmup 0 --schedule constant --lr 0.001 --save-every 100000000";

/// A run that has taken a step. It is killed if the test fails.
struct Running(Child);

impl Running {
    fn start(desk: &Desk) -> Self {
        let mut command = desk.command(&format!("{ENDLESS} --output saved"));
        let mut run = Self(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let metrics =
            || std::fs::read_to_string(desk.path("saved/metrics.jsonl")).unwrap_or_default();
        while !metrics().contains("grad_norm") {
            assert!(run.0.try_wait().unwrap().is_none());
            sleep(Duration::from_millis(2));
        }
        run
    }

    /// Its exit code and standard error.
    fn end(mut self, signal: &str) -> (Option<i32>, String) {
        send_signal(&self.0, signal);
        let mut log = String::new();
        self.0
            .stderr
            .take()
            .unwrap()
            .read_to_string(&mut log)
            .unwrap();
        (self.0.wait().unwrap().code(), log)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
    }
}

#[test]
fn a_signal_saves_and_loses_no_step() {
    for (signal, code) in [("INT", 130), ("TERM", 143)] {
        let desk = Desk::new("llama3");
        let (got, log) = Running::start(&desk).end(signal);
        let steps = desk.json("report.json")["losses"].as_array().unwrap().len();
        assert_eq!(got, Some(code), "{log}");
        assert!(log.contains(&format!("saved after step {steps}:")), "{log}");
        let until = format!("{ENDLESS} --until {}", steps + 2);
        assert_eq!(
            desk.run(&format!("{until} --output saved --resume")).losses,
            desk.run(&until).losses[steps..]
        );
    }
}

#[test]
fn a_folder_takes_one_run_at_a_time() {
    let desk = Desk::new("llama3");
    let first = Running::start(&desk);
    desk.fails("--output saved", "saved is in use by another run");
    first.end("KILL");
    desk.run("--output saved");
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let desk = Desk::new("llama3");
    let mut command = desk.command(&format!("{ENDLESS} --output saved --eval-every 2"));
    let mut run = Running(
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let mut lines = BufReader::new(run.0.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("after 2 steps")));
    drop(lines);
    let mut log = String::new();
    run.0
        .stderr
        .take()
        .unwrap()
        .read_to_string(&mut log)
        .unwrap();
    assert_eq!((run.0.wait().unwrap().code(), &*log), (Some(141), ""));
    assert!(desk.path("saved/training-state.safetensors").exists());
}
