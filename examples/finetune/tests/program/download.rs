//! Downloads, from a stand-in for the Hub on this machine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use tiny_http::{Header, Response, Server};

use crate::support::{Desk, Report};

const SHARD: &str = "model-00002-of-00002.safetensors";

/// Runs on `owner/model`, which has `files`. With `None` every request is refused.
fn run_from_hub(desk: &Desk, files: Option<BTreeMap<String, Vec<u8>>>) -> Result<Report, String> {
    let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
    let mut command = desk.command("--model owner/model");
    command.env("HF_ENDPOINT", format!("http://{}", server.server_addr()));
    command
        .env("HF_HOME", desk.path("cache"))
        .env("NO_PROXY", "127.0.0.1");
    for name in ["HF_HUB_CACHE", "HF_TOKEN"] {
        command.env_remove(name);
    }
    let serving = server.clone();
    let thread = thread::spawn(move || {
        for request in serving.incoming_requests() {
            let name = request.url().rsplit('/').next().unwrap();
            let header = |name: &str, value: String| Header::from_bytes(name, value).unwrap();
            let response = match files.as_ref().map(|files| files.get(name)) {
                None => Response::from_data([]).with_status_code(403),
                Some(None) => (Response::from_data([]).with_status_code(404))
                    .with_header(header("X-Error-Code", "EntryNotFound".into())),
                Some(Some(bytes)) => (Response::from_data(bytes.clone()))
                    .with_chunked_threshold(usize::MAX)
                    .with_header(header("ETag", format!("\"{name}\""))),
            };
            let commit = header("X-Repo-Commit", "a".repeat(40));
            request.respond(response.with_header(commit)).unwrap();
        }
    });
    let outcome = desk.outcome(&mut command);
    server.unblock();
    thread.join().unwrap();
    outcome
}

#[test]
fn a_name_gives_what_its_folder_gives() {
    for family in ["llama3", "mistral"] {
        let desk = Desk::new(family);
        let downloaded = run_from_hub(&desk, Some(desk.files("model")));
        assert_eq!(downloaded, Ok(desk.run("")));
    }
}

#[test]
fn a_failed_download_is_named() {
    let desk = Desk::new("mistral");
    let complaint = run_from_hub(&desk, None).unwrap_err();
    let expected = "cannot download config.json of owner/model";
    assert!(complaint.contains(expected), "{complaint}");

    let mut files = desk.files("model");
    files.remove(SHARD).unwrap();
    let complaint = run_from_hub(&desk, Some(files)).unwrap_err();
    let expected = format!("cannot download {SHARD} of owner/model");
    assert!(complaint.contains(&expected), "{complaint}");
}
