//! How records are packed, shuffled and held out.

use serde_json::{Value, json};

use crate::support::{Desk, FAMILIES, assert_close, pairs};

/// Of `length` tokens with BOS and EOS, of which the last 5 are learned.
fn long_pair(length: usize) -> Value {
    json!({"prompt": "{".repeat(length - 6), "completion": "}|}|"})
}

#[test]
fn a_batch_has_the_loss_and_gradients_of_its_records_one_by_one() {
    // Records are longer than the windows of two of these.
    for family in FAMILIES {
        let (desk, records) = (Desk::new(family), pairs(7));
        let (mut sum, mut total) = (0.0, 0.0);
        for record in &records {
            let targets = record["completion"].as_str().unwrap().len() as f64 + 1.0;
            sum += targets * desk.learn(std::slice::from_ref(record), "--until 1")[0];
            total += targets;
        }
        assert_close(&desk.learn(&records, "--until 1"), &[sum / total], 1e-5);

        // No two of these fit a batch of one sequence, so that each has its own.
        desk.write_records("long.jsonl", (20..26).map(long_pair));
        let run = |flags: &str| {
            desk.run(&format!(
                "--data long.jsonl --validation 0 --in-order {flags}"
            ))
        };
        assert_close(
            &run("--batch 6").losses,
            &run("--batch 1 --accumulate 6").losses,
            1e-5,
        );
    }
}

#[test]
fn the_sequence_grows_to_the_longest_record() {
    let desk = Desk::new("llama3");
    desk.configure(json!({"max_position_embeddings": 700}));
    for (length, sequence) in [(100, 256), (300, 320), (699, 700)] {
        desk.write_records("a.jsonl", [long_pair(length), long_pair(20)]);
        let said = desk.says("--data a.jsonl !--sequence --steps 1 --sample 48");
        assert!(
            said.contains(&format!("of up to {sequence} tokens")),
            "{said}"
        );
    }
}

#[test]
fn a_record_that_does_not_fit_is_refused_or_truncated() {
    let desk = Desk::new("llama3");
    desk.write_records("a.jsonl", [long_pair(32), long_pair(34), long_pair(300)]);
    desk.fails(
        "--data a.jsonl",
        "a.jsonl: line 2: it has 34 tokens, and --sequence is 32",
    );
    desk.fails(
        "--data a.jsonl !--sequence",
        "line 3: it has 300 tokens, and the model's context is 256",
    );

    let flags = "--data a.jsonl --validation 0 --truncate";
    let said = desk.says(flags);
    assert!(
        said.contains("2 records of a.jsonl are truncated"),
        "{said}"
    );
    assert!(said.contains("1 records of a.jsonl are left out"), "{said}");
    let losses = desk.run(flags).losses;
    let (start, mask) = (
        [&[0], &[92; 28][..], &[94, 93, 94]].concat(),
        [&[0; 29][..], &[1; 3]].concat(),
    );
    desk.write_records(
        "a.jsonl",
        [
            long_pair(32),
            json!({"input_ids": start, "completion_mask": mask}),
        ],
    );
    assert_eq!(desk.run(flags).losses, losses);
}

#[test]
fn a_long_unlabelled_record_is_cut_like_a_text() {
    let desk = Desk::new("llama3");
    let bytes = desk.read("text.txt").into_bytes();
    desk.write_records("a.jsonl", [json!({"input_ids": bytes})]);
    let flags = "--random-init --model model/config.json";
    assert_eq!(
        desk.run(&format!("{flags} --data a.jsonl")),
        desk.run(flags)
    );
}

#[test]
fn little_is_padding() {
    let desk = Desk::new("llama3");
    desk.write_records("a.jsonl", pairs(300));
    desk.run("--data a.jsonl --steps 20 --batch 4");
    assert!(desk.json("report.json")["padding"].as_f64().unwrap() < 0.03);
}

/// With a learning rate of 0, each record has its own loss, which then shows where it went.
fn order(desk: &Desk, flags: &str) -> (Vec<f64>, f64) {
    let report = desk.run(&format!(
        "--data a.jsonl --lr 0 --batch 1 --sample 0 !--steps {flags}"
    ));
    (
        report.losses,
        report
            .validation_losses
            .first()
            .map_or(0.0, |(_, loss)| *loss),
    )
}

#[test]
fn epochs_shuffle_whole_records_and_hold_out_a_seeded_sample() {
    let desk = Desk::new("llama3");
    let record = |i: usize| json!({"input_ids": (0..20).map(|at| 2 + (i + 1) * at % 277).collect::<Vec<_>>()});
    desk.write_records("a.jsonl", (0..12).map(record));
    let own: Vec<f64> = (0..12)
        .map(|i| desk.learn(&[record(i)], "--until 1")[0])
        .collect();
    let places = |losses: &[f64]| -> Vec<usize> {
        losses
            .iter()
            .map(|loss| {
                own.iter()
                    .position(|own| (own - loss).abs() < 1e-5)
                    .unwrap()
            })
            .collect()
    };
    let in_order = places(&order(&desk, "--epochs 1.5 --in-order --validation 0").0);
    assert!(in_order.into_iter().eq((0..12).chain(0..6)));

    let held_out = [0, 1].map(|seed| {
        let (losses, validation) =
            order(&desk, &format!("--epochs 2 --validation 4 --seed {seed}"));
        let mut trained = places(&losses);
        let (first, second) = trained.split_at_mut(8);
        assert!(first != second && !first.is_sorted());
        first.sort();
        second.sort();
        assert_eq!(first, second);
        let held_out: Vec<usize> = (0..12).filter(|i| !first.contains(i)).collect();
        assert_close(
            &[held_out.iter().map(|&i| own[i]).sum::<f64>() / 4.0],
            &[validation],
            1e-5,
        );
        held_out
    });
    assert!(held_out[0] != held_out[1] && held_out[0] != [8, 9, 10, 11]);

    desk.write_records("b.jsonl", [record(3)]);
    let (losses, validation) = order(&desk, "--epochs 1 --eval-data b.jsonl");
    assert_eq!(losses.len(), 12);
    assert_close(&[validation], &[own[3]], 1e-5);
    assert_eq!(
        order(&desk, "--epochs 1 --validation 0 --accumulate 5")
            .0
            .len(),
        3
    );
}

#[test]
fn a_prompt_that_is_read_in_parts_gives_the_same_sample() {
    let desk = Desk::new("mistral");
    let prompt = desk.read("text.txt")[..200].replace([' ', '\n'], "_");
    let sample = |sequence: usize| {
        desk.run(&format!(
            "--prompt {prompt} --sample 12 --steps 0 --sequence {sequence}"
        ))
        .samples
    };
    assert_eq!(sample(7), sample(256));
}
