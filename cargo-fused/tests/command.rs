//! Runs the command on small projects that depend on this checkout. Cargo resolves them, and builds
//! nothing; scripts/check-package builds and trains one.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use walkdir::WalkDir;

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

struct Project(TempDir);

impl Project {
    /// `FUSED` in a manifest stands for this checkout's path.
    fn new(manifests: &[(&str, &str)]) -> Self {
        let project = Self(TempDir::new().unwrap());
        for (folder, text) in manifests {
            let text = text.replace("FUSED", &format!("{:?}", checkout()));
            project.write(&format!("{folder}Cargo.toml"), &text);
            project.write(&format!("{folder}src/lib.rs"), "// Mine.\n");
        }
        fs::copy(checkout().join("Cargo.lock"), project.path("Cargo.lock")).unwrap();
        project.packages();
        project
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn write(&self, file: &str, text: &str) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        fs::write(self.path(file), text).unwrap();
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    fn edit(&self, file: &str, old: &str, new: &str) {
        assert!(self.read(file).contains(old));
        self.write(file, &self.read(file).replacen(old, new, 1));
    }

    /// Every file and folder.
    fn snapshot(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        let paths = WalkDir::new(self.0.path())
            .into_iter()
            .map(|entry| entry.unwrap().into_path());
        paths
            .map(|path| (path.clone(), fs::read(path).ok()))
            .collect()
    }

    /// The direct users of each published package of candle's.
    fn packages(&self) -> BTreeMap<String, Vec<String>> {
        let metadata = cargo_metadata::MetadataCommand::new()
            .current_dir(self.0.path())
            .exec()
            .unwrap();
        let mut users = BTreeMap::<_, Vec<_>>::new();
        for node in &metadata.resolve.as_ref().unwrap().nodes {
            let used = node.dependencies.iter().map(|id| &metadata[id]);
            for package in used.filter(|p| p.name.starts_with("candle-") && p.source.is_some()) {
                users
                    .entry(package.name.to_string())
                    .or_default()
                    .push(metadata[&node.id].name.to_string());
            }
        }
        users
    }

    fn assert_patched(&self) {
        assert_eq!(
            self.packages(),
            BTreeMap::from([("candle-nn".into(), vec!["candle-fused".into()])])
        );
    }

    /// Runs it in `folder`, and checks its exit status and its output.
    #[track_caller]
    fn run_in(&self, folder: &str, arguments: &[&str], status: i32, parts: &[&str]) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cargo-fused"));
        let output = command
            .arg("fused")
            .args(arguments)
            .current_dir(self.path(folder))
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{text}");
        assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    }

    #[track_caller]
    fn changes_nothing(&self, arguments: &[&str], status: i32, parts: &[&str]) {
        let before = self.snapshot();
        self.run_in("", arguments, status, parts);
        assert!(self.snapshot() == before);
    }
}

const CRATE: &str = r#"# My model.
[package]
name = "user"
edition = "2024"

[dependencies]
candle-core = "0.11" # Tensors.
candle-nn = { package = "candle-fused", path = FUSED }
"#;
const TRANSFORMERS: &str = "candle-transformers   =   '0.11'\n";

#[test]
fn a_crate_is_patched_once_and_restored_byte_for_byte() {
    for newline in ["\n", "\r\n"] {
        let project = Project::new(&[("", &[CRATE, TRANSFORMERS].concat().replace('\n', newline))]);
        let (original, manifest) = (project.snapshot(), project.read("Cargo.toml"));
        let report = [
            "fused/candle-core",
            "fused/candle-transformers",
            "edit   Cargo.toml",
        ];
        project.changes_nothing(&["--check"], 1, &report);
        project.changes_nothing(&["--undo"], 0, &["is not patched"]);

        project.run_in("src", &[], 0, &report);
        assert!(project.read("Cargo.toml").starts_with(&manifest));
        project.changes_nothing(&[], 0, &["up to date"]);
        project.changes_nothing(&["--check"], 0, &["up to date"]);
        project.assert_patched();

        project.run_in("", &["--undo"], 0, &["remove fused/candle-core"]);
        assert!(project.snapshot() == original);
    }
}

#[test]
fn a_workspace_with_both_names_is_swapped_in_every_table() {
    let root = "[workspace]\nmembers = ['a', 'b'] # Both.\nresolver = '3'\n\n\
        [workspace.dependencies]\ncandle-nn = \"0.11\" # Shared.\n";
    let a = "[package]\nname = 'a'\nedition = '2024'\n[dependencies]\ncandle-nn.workspace = true\n\
        candle-fused.path = FUSED\n";
    let b = "[package]\nname = 'b'\nedition = '2024'\n\
        [dependencies.nn]\npackage = 'candle-nn' # Renamed.\nversion = '0.11'\n\
        [target.'cfg(unix)'.dev-dependencies]\nnn = { package = 'candle-nn', version = '0.11' }\n\
        [build-dependencies]\nnn.package = 'candle-nn'\nnn.version = '0.11'\n";
    let project = Project::new(&[("", root), ("a/", a), ("b/", b)]);
    let original = project.snapshot();
    project.run_in("a", &[], 0, &["edit   Cargo.toml", "edit   b/Cargo.toml"]);
    project.assert_patched();
    assert!(
        project
            .read("Cargo.toml")
            .contains("path = \"fused/candle-nn\" } # Shared.")
    );
    assert_eq!(
        project
            .read("b/Cargo.toml")
            .matches("\"../fused/candle-nn\"")
            .count(),
        3
    );
    project.run_in("", &["--undo", "--manifest-path", "b/Cargo.toml"], 0, &[]);
    assert!(project.snapshot() == original);
}

#[test]
fn a_later_run_follows_the_dependencies() {
    let project = Project::new(&[("", CRATE)]);
    project.run_in("", &[], 0, &[]);
    project.edit(
        "Cargo.toml",
        "candle-core =",
        &[TRANSFORMERS, "candle-core ="].concat(),
    );
    project.changes_nothing(&["--check"], 1, &["write  fused/candle-transformers"]);
    project.run_in("", &[], 0, &["write  fused/candle-transformers"]);
    project.assert_patched();
    project.edit("Cargo.toml", TRANSFORMERS, "");
    project.run_in("", &[], 0, &["remove fused/candle-transformers"]);
    assert!(!project.read("Cargo.toml").contains("transformers"));
    assert!(!project.path("fused/candle-transformers").exists());
}

#[test]
fn a_clone_has_every_file_whatever_git_ignores_or_converts() {
    let project = Project::new(&[("", &[CRATE, TRANSFORMERS].concat())]);
    project.write(".gitignore", "models/\n*.md\n");
    project.write(".gitattributes", "*.rs text eol=crlf\n");
    project.run_in("", &[], 0, &[]);
    let clone = Project(TempDir::new().unwrap());
    let commit = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "-m",
        "Patch",
    ];
    for arguments in [
        &["init"][..],
        &["add", "."],
        &commit,
        &["clone", ".", clone.0.path().to_str().unwrap()],
    ] {
        let output = Command::new("git")
            .args(arguments)
            .current_dir(project.path(""))
            .output();
        assert!(output.unwrap().status.success());
    }
    drop(project);
    clone.changes_nothing(&["--check"], 0, &["up to date"]);
    clone.assert_patched();
}

#[test]
fn hand_edited_copies_are_refused_and_kept() {
    let project = Project::new(&[("", CRATE)]);
    project.run_in("", &[], 0, &[]);
    project.edit(
        "fused/candle-core/src/lib.rs",
        "pub mod npy;",
        "pub mod npy; // Mine.",
    );
    for arguments in [&[][..], &["--check"], &["--undo"]] {
        project.changes_nothing(arguments, 2, &["fused/candle-core has been edited"]);
    }
    project.edit("fused/candle-core/src/lib.rs", " // Mine.", "");
    project.edit("fused/record.toml", "seams = ", "seams = 99");
    project.changes_nothing(&[], 2, &["another version", "--undo"]);

    // A file that it did not write outlives the copies.
    project.write("fused/notes.txt", "Mine.");
    project.run_in("", &["--undo"], 0, &[]);
    assert_eq!(project.read("fused/notes.txt"), "Mine.");
    project.changes_nothing(&[], 2, &["has no record.toml"]);
}

#[test]
fn what_it_cannot_patch_is_refused() {
    let core = |version| {
        format!("[package]\nname = 'candle-core'\nversion = '{version}'\nedition = '2024'\n")
    };
    let other = [CRATE, "old = { package = 'candle-core', path = 'old' }\n"].concat();
    let project = Project::new(&[("", &other), ("old/", &core("0.9.1"))]);
    project.changes_nothing(&[], 2, &["candle-core 0.9.1", "knows 0.11.1 alone"]);

    let project = Project::new(&[("", CRATE), ("mine/", &core("0.11.1"))]);
    project.edit(
        "Cargo.toml",
        "# My model.",
        "patch.crates-io.candle-core.path = 'mine'",
    );
    project.changes_nothing(&[], 2, &["candle-core is already patched"]);

    let project = Project::new(&[("", CRATE.split("candle-nn").next().unwrap())]);
    project.changes_nothing(&[], 2, &["does not depend on candle-fused"]);
}

#[test]
fn a_failure_after_writing_restores_everything() {
    // Cargo refuses a second crate with the patched candle-core's `links`.
    let clashing = CRATE.replace(
        "edition",
        "links = 'candle-seams'\nbuild = 'src/lib.rs'\nedition",
    );
    Project::new(&[("", &clashing)]).changes_nothing(
        &[],
        2,
        &["candle-seams", "Nothing was changed"],
    );
}
