//! The flags that save memory.

use candle_core::{DType, Device, safetensors};

use crate::support::{Desk, assert_close};

#[test]
fn qlora_learns_resumes_and_merges_into_16_bits() {
    let (desk, flags) = (
        Desk::new("llama3"),
        "--lora 4 --quantize nf4 --steps 6 --lr 0.01",
    );
    let (whole, plain) = (desk.run(flags), desk.run("--lora 4 --steps 6 --lr 0.01"));
    let [before, after] = [0, 1].map(|i| whole.validation_losses[i].1);
    assert!(
        after < before && whole.losses[0] != plain.losses[0],
        "{whole:?}"
    );
    assert_close(&whole.losses, &plain.losses, 0.05);
    assert_ne!(
        desk.run(&format!("{flags} --no-double-quant")).losses,
        whole.losses
    );

    let first = desk.run(&format!(
        "{flags} --offload --merge --output saved --until 3"
    ));
    let resume = "!--steps !--lr --output saved --resume";
    desk.fails(
        &format!("{resume} --no-double-quant"),
        "has --quantize nf4, not nf4 --no-double-quant",
    );
    assert_eq!(
        [first.losses, desk.run(resume).losses].concat(),
        whole.losses
    );
    let merged =
        safetensors::load(desk.path("saved/merged/model.safetensors"), &Device::Cpu).unwrap();
    assert!(merged.values().all(|tensor| tensor.dtype() == DType::BF16));
    for (model, most) in [("saved/merged", 2e-3), ("saved --quantize nf4", 1e-5)] {
        let (_, again) = desk
            .run(&format!("--model {model} --until 0"))
            .validation_losses[0];
        assert_close(&[again], &[after], most);
    }

    desk.run("--lora 4 --output unquantised --until 1");
    desk.fails(
        "--output unquantised --resume --quantize nf4",
        "has --quantize off, not nf4",
    );
    desk.fails("--quantize nf4", "need --lora");
    desk.fails("--lora 4 --no-double-quant", "needs --quantize");
    desk.fails("--lora 4 --quantize nf4 --fp8", "cannot be used with");
}

#[test]
fn small_state_follows_f32_state_and_resumes() {
    let (desk, flags) = (
        Desk::new("llama3"),
        "--dtype bf16 --steps 6 --lr 0.003 --accumulate 2",
    );
    let plain = desk.run(flags).losses;
    for state in ["bf16", "8bit"] {
        let flags = format!("{flags} --optimizer-state {state}");
        let whole = desk.run(&flags).losses;
        assert_ne!(whole, plain);
        assert_close(&whole, &plain, 0.01);
        let first = desk
            .run(&format!("{flags} --output {state} --until 3"))
            .losses;
        let second = desk
            .run(&format!(
                "!--steps !--lr !--dtype --output {state} --resume"
            ))
            .losses;
        assert_eq!([first, second].concat(), whole);
    }
}

#[test]
fn the_expected_memory_is_announced_and_falls_with_each_flag() {
    let desk = Desk::new("llama3");
    let expected = |flags: &str| {
        let said = desk.says(&format!("{flags} --steps 1 --report memory.json"));
        assert!(said.contains("expecting to need about"), "{said}");
        desk.json("memory.json")["expected_bytes"].as_u64().unwrap()
    };
    let whole = [
        "--accumulate 2",
        "",
        "--optimizer-state bf16",
        "--optimizer-state 8bit",
    ]
    .map(expected);
    let adapted = ["--lora 1", "--lora 1 --quantize nf4"].map(expected);
    assert!(
        whole.is_sorted_by(|a, b| a > b) && adapted[0] > adapted[1],
        "{whole:?}, {adapted:?}"
    );
}
