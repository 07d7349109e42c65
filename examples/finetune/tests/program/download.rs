//! Downloads, from a stand-in for the Hub on this machine.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Mutex};
use std::thread;

use tiny_http::{Header, Request, Response, Server};

use crate::support::{Desk, Report};

const SHARD: &str = "model-00002-of-00002.safetensors";

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone)]
enum State {
    /// The files of each commit. The first has the tag `first`, and the last is `main`.
    Serving(Vec<Files>),
    Refusing,
    Silent,
}

/// It has `owner/model`.
struct Hub {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
}

fn commit_hash(index: usize) -> String {
    index.to_string().repeat(40)
}

fn respond(request: Request, commits: &[Files]) {
    let mut parts = request.url().rsplit('/');
    let (name, revision) = (parts.next().unwrap(), parts.next().unwrap());
    let index = match revision {
        "main" => Some(commits.len() - 1),
        "first" => Some(0),
        _ => (0..commits.len()).find(|&index| commit_hash(index) == revision),
    };
    let header = |name: &str, value: &str| Header::from_bytes(name, value).unwrap();
    let absent = |code| {
        Response::from_data([])
            .with_status_code(404)
            .with_header(header("X-Error-Code", code))
    };
    let response = match index.map(|index| commits[index].get(name)) {
        None => absent("RevisionNotFound"),
        Some(None) => absent("EntryNotFound"),
        Some(Some(bytes)) => {
            let tag = format!("\"{:x}\"", twox_hash::XxHash3_64::oneshot(bytes));
            let is_known =
                |given: &Header| given.field.equiv("If-None-Match") && given.value == *tag;
            let response = match request.headers().iter().any(is_known) {
                true => Response::from_data([]).with_status_code(304),
                false => Response::from_data(bytes.clone()).with_chunked_threshold(usize::MAX),
            };
            response.with_header(header("ETag", &tag))
        }
    };
    let commit = header("X-Repo-Commit", &commit_hash(index.unwrap_or(0)));
    request.respond(response.with_header(commit)).unwrap();
}

impl Hub {
    fn new(state: State) -> Self {
        let (server, state) = (
            Arc::new(Server::http("127.0.0.1:0").unwrap()),
            Arc::new(Mutex::new(state)),
        );
        let (serving, shared) = (server.clone(), state.clone());
        thread::spawn(move || {
            let mut unanswered = Vec::new();
            for request in serving.incoming_requests() {
                match &*shared.lock().unwrap() {
                    State::Serving(commits) => respond(request, commits),
                    State::Refusing => request.respond(Response::empty(403)).unwrap(),
                    State::Silent => unanswered.push(request),
                }
            }
        });
        Self { server, state }
    }

    fn set(&self, state: State) {
        *self.state.lock().unwrap() = state;
    }

    fn run(&self, desk: &Desk, flags: &str, variables: &[(&str, &str)]) -> Result<Report, String> {
        let model = if flags.contains("--model") {
            ""
        } else {
            "--model owner/model"
        };
        let mut command = desk.command(&format!("{model} {flags}"));
        for name in [
            "HF_HUB_CACHE",
            "HF_TOKEN",
            "HF_HUB_OFFLINE",
            "HF_HUB_DOWNLOAD_TIMEOUT",
        ] {
            command.env_remove(name);
        }
        command.env(
            "HF_ENDPOINT",
            format!("http://{}", self.server.server_addr()),
        );
        command
            .env("HF_HOME", desk.path("cache"))
            .env("NO_PROXY", "127.0.0.1");
        desk.outcome(command.envs(variables.iter().copied()))
    }

    #[track_caller]
    fn fails(&self, desk: &Desk, flags: &str, variables: &[(&str, &str)], expected: &str) {
        let complaint = self.run(desk, flags, variables).unwrap_err();
        assert!(complaint.contains(expected), "{complaint}");
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

#[test]
fn a_name_gives_what_its_folder_gives() {
    for family in ["llama3", "mistral"] {
        let desk = Desk::new(family);
        let hub = Hub::new(State::Serving(vec![desk.files("model")]));
        assert_eq!(hub.run(&desk, "", &[]), Ok(desk.run("")));
    }
}

#[test]
fn a_failed_download_is_named() {
    let (desk, hub) = (Desk::new("mistral"), Hub::new(State::Refusing));
    hub.fails(&desk, "", &[], "cannot download config.json of owner/model");

    let mut files = desk.files("model");
    files.remove(SHARD).unwrap();
    hub.set(State::Serving(vec![files]));
    hub.fails(&desk, "", &[], &format!("owner/model has no {SHARD}"));
    hub.fails(&desk, "--revision absent", &[], "at the revision absent");
    hub.fails(
        &desk,
        "--revision ../../up",
        &[],
        "not the name of a branch",
    );
}

#[test]
fn new_weights_under_the_same_configuration_are_found_and_a_run_keeps_its_own() {
    let desk = Desk::new("llama3");
    let (old, first) = (desk.run("--output tuned"), desk.files("model"));
    let hub = Hub::new(State::Serving(vec![first.clone()]));
    hub.run(&desk, "--output saved --until 2", &[]).unwrap();

    fs::copy(
        desk.path("tuned/model.safetensors"),
        desk.path("model/model.safetensors"),
    )
    .unwrap();
    hub.set(State::Serving(vec![first, desk.files("model")]));
    assert_eq!(hub.run(&desk, "", &[]), Ok(desk.run("")));
    assert_eq!(
        hub.run(&desk, "--output saved --resume", &[])
            .unwrap()
            .losses,
        old.losses[2..]
    );
    assert_eq!(hub.run(&desk, "--revision first", &[]), Ok(old));

    let adapted = hub
        .run(&desk, "--revision first --lora 2 --output adapter", &[])
        .unwrap();
    assert_eq!(
        desk.json("adapter/adapter_config.json")["revision"],
        commit_hash(0)
    );
    let reloaded = hub.run(&desk, "--model adapter --steps 0", &[]).unwrap();
    assert_eq!(
        reloaded.validation_losses[0].1,
        adapted.validation_losses[1].1
    );
}

#[test]
fn a_cache_that_python_has_filled_works_offline() {
    // It would refuse any request.
    let (desk, hub) = (Desk::new("mistral"), Hub::new(State::Refusing));
    let offline = [("HF_HUB_OFFLINE", "1")];
    hub.fails(
        &desk,
        "",
        &offline,
        "HF_HUB_OFFLINE is set, and the cache does not have it",
    );

    let (repository, commit) = ("cache/hub/models--owner--model", commit_hash(7));
    for folder in ["refs", &format!("snapshots/{commit}")] {
        fs::create_dir_all(desk.path(repository).join(folder)).unwrap();
    }
    desk.write(&format!("{repository}/refs/main"), &commit);
    for (name, bytes) in desk.files("model") {
        desk.write(&format!("{repository}/snapshots/{commit}/{name}"), bytes);
    }
    assert_eq!(hub.run(&desk, "", &offline), Ok(desk.run("")));
    fs::remove_file(desk.path(&format!("{repository}/snapshots/{commit}/{SHARD}"))).unwrap();
    hub.fails(&desk, "", &offline, &format!("has no {SHARD} in the cache"));
}

#[test]
fn a_silent_hub_is_given_up_for_the_cache() {
    let (desk, hub) = (Desk::new("llama3"), Hub::new(State::Silent));
    let impatient = [("HF_HUB_DOWNLOAD_TIMEOUT", "1")];
    hub.fails(&desk, "", &impatient, "nothing came from the Hub for 1 s");
    hub.set(State::Serving(vec![desk.files("model")]));
    let expected = hub.run(&desk, "", &[]).unwrap();
    hub.set(State::Silent);
    assert_eq!(hub.run(&desk, "", &impatient), Ok(expected));
}
