//! The output folder.

use serde_json::{Value, json};

use crate::support::{Desk, FAMILIES, assert_close};

#[test]
fn a_saved_model_is_a_model() {
    for family in FAMILIES {
        let desk = Desk::new(family);
        let trained = desk.run("--output saved");
        let reloaded = desk.run("--model saved --steps 0");
        let losses = [
            &reloaded.validation_losses[0],
            &trained.validation_losses[1],
        ];
        assert_close(&[losses[0].1], &[losses[1].1], 1e-6);
        assert_eq!(reloaded.samples[0], trained.samples[1]);
        assert_eq!(desk.json("saved/config.json")["dtype"], "float32");
    }
}

#[test]
fn an_adapter_names_its_base_and_its_settings() {
    let desk = Desk::new("mistral");
    desk.run("--output saved --lora 3 --lora-alpha 12 --lora-targets v_proj");
    let config = desk.json("saved/adapter_config.json");
    let base = desk.path("model").canonicalize().unwrap();
    assert_eq!(config["base_model_name_or_path"], json!(base));
    assert_eq!(config["r"], 3);
    assert_eq!(config["lora_alpha"].as_f64(), Some(12.0));
    assert_eq!(config["target_modules"], json!(["v_proj"]));
    assert!(!desk.path("saved/model.safetensors").exists());
}

#[test]
fn all_linear_is_every_projection() {
    let desk = Desk::new("mistral");
    let named = "--lora-targets q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj";
    assert_eq!(
        desk.run("--lora 2 --lora-targets all-linear"),
        desk.run(&format!("--lora 2 {named}"))
    );
}

#[test]
fn an_adapter_and_its_merged_model_are_models() {
    for family in FAMILIES {
        let desk = Desk::new(family);
        let trained = desk
            .run("--lora 2 --output adapter --merge")
            .validation_losses[1]
            .1;
        let further = desk.run("--model adapter --output further");
        let merged = desk.run("--model adapter/merged --steps 0");
        assert_close(
            &[
                further.validation_losses[0].1,
                merged.validation_losses[0].1,
            ],
            &[trained; 2],
            1e-5,
        );
        let base = |folder| desk.json(folder)["base_model_name_or_path"].take();
        assert_eq!(
            base("further/adapter_config.json"),
            base("adapter/adapter_config.json")
        );
        let reloaded = desk.run("--model further --steps 0").validation_losses[0].1;
        assert!(reloaded == further.validation_losses[1].1 && reloaded != trained);
        desk.fails("--model adapter --lora 2", "adapter is an adapter");
    }
}

#[test]
fn the_best_model_is_kept_across_a_resume() {
    let desk = Desk::new("llama3");
    // At this rate it soon learns the text by heart, and gets worse on the rest.
    let flags = "--steps 60 --lr 0.03 --eval-every 4 --validation 6 --sample 0";
    let losses = desk
        .run(&format!("{flags} --output whole"))
        .validation_losses;
    assert!(losses.iter().map(|(step, _)| *step).eq((0..=60).step_by(4)));
    let &(step, least) = losses[1..]
        .iter()
        .min_by(|a, b| a.1.total_cmp(&b.1))
        .unwrap();
    assert!(step < 56, "{losses:?}");
    desk.run(&format!("{flags} --output parts --until 56"));
    desk.run(&format!("{flags} --output parts --resume"));
    for folder in ["whole", "parts"] {
        assert_eq!(
            desk.json(&format!("{folder}/best/validation.json"))["step"],
            step
        );
        let reloaded = desk.run(&format!("--model {folder}/best --steps 0 --validation 6"));
        assert_close(&[reloaded.validation_losses[0].1], &[least], 1e-6);
    }
}

#[test]
fn the_metrics_have_each_step_and_validation() {
    for clip in [0, 1] {
        let desk = Desk::new("llama3");
        let flags = "--schedule linear --steps 4 --gradients first.safetensors --output saved";
        let report = desk.run(&format!("{flags} --clip {clip}"));
        let lines = desk.records("saved/metrics.jsonl");
        let column = |name: &str| -> Vec<f64> {
            lines
                .iter()
                .filter_map(|line: &Value| line[name].as_f64())
                .collect()
        };
        assert_eq!(column("step"), [0., 1., 2., 3., 4., 4.]);
        assert_eq!(column("loss"), report.losses);
        assert_eq!(column("validation_loss")[1], report.validation_losses[1].1);
        assert_close(
            &column("learning_rate"),
            &[0.01, 0.0075, 0.005, 0.0025],
            1e-12,
        );
        assert_close(
            &column("grad_norm")[..1],
            &[desk.gradient_norm("first.safetensors")],
            1e-5,
        );
        assert_eq!(column("tokens_per_second").len(), 4);
    }
}

#[test]
fn a_refused_or_failed_run_leaves_every_file_as_it_was() {
    let desk = Desk::new("llama3");
    desk.run("--output saved --until 2");
    desk.write("other.txt", "Other words, and enough of them. ".repeat(20));
    std::fs::hard_link(desk.path("text.txt"), desk.path("link.txt")).unwrap();
    let files = || {
        let mut files = ["saved", "model"].map(|folder| desk.files(folder));
        // It shows how a run has failed.
        files[0].remove("metrics.jsonl");
        (files, desk.read("text.txt"), desk.read("other.txt"))
    };
    let before = files();
    for (flags, expected) in [
        ("--output saved", "saved has a run: add --resume"),
        ("--output model", "model is not empty"),
        ("--output model --resume", "there is no run to resume"),
        ("--output text.txt", "cannot create text.txt"),
        ("--output saved --resume --batch 3", "--batch 2, not 3"),
        (
            "--output saved --resume --data other.txt",
            "the run in saved has",
        ),
        ("--output saved --resume --lora 2", "--lora-alpha 0, not 4"),
        ("--output saved --resume --lr 1e38", "try a lower --lr"),
        (
            "--output saved --resume --lr 1e39 --until 3",
            "try a lower --lr",
        ),
        (
            "--output saved --resume --model saved",
            "--output would write over saved/",
        ),
        (
            "--output saved --resume --data saved/metrics.jsonl",
            "--output would write over saved/metrics.jsonl",
        ),
        (
            "--output saved --resume --report saved/config.json",
            "cannot write over",
        ),
        ("--report model/model.safetensors", "cannot write over"),
        (
            "--report ./model/../model/tokenizer.json",
            "cannot write over",
        ),
        ("--report link.txt", "cannot write over"),
        ("--report model", "cannot write over"),
        (
            "--eval-data other.txt --gradients other.txt",
            "cannot write over",
        ),
        (
            "--chat-template other.txt --report other.txt",
            "cannot write over",
        ),
        ("--gradients ./report.json", "name the same file"),
        (
            "--report absent/report.json",
            "cannot write absent/report.json",
        ),
    ] {
        desk.fails(flags, expected);
        assert!(files() == before, "{flags}");
    }
}

#[test]
fn a_folder_is_free_again_after_a_run_that_saved_nothing() {
    let desk = Desk::new("llama3");
    desk.fails("--output saved --lr 1e38", "try a lower --lr");
    desk.write("saved/.tmpAb12Cd", "the start of a file");
    desk.run("--output saved --until 1");
    assert_eq!(desk.records("saved/metrics.jsonl").len(), 3);
    assert!(!desk.path("saved/.tmpAb12Cd").exists());

    desk.write("saved/.tmpAb12Cd", "the start of a file");
    desk.write("saved/.tmp-notes", "the user's");
    desk.run("--output saved --resume");
    assert!(!desk.path("saved/.tmpAb12Cd").exists() && desk.path("saved/.tmp-notes").exists());
}
