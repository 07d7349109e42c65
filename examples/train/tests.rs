use approx::{abs_diff_eq, assert_abs_diff_eq};

use super::*;

fn train(flags: &str, text: Option<&[u8]>) -> Result<Outcome> {
    let usual = ["train", "--batch=4"].into_iter();
    let sample = (!flags.contains("--sample")).then_some("--sample=1");
    let small = std::env::var_os("CANDLE_FUSED_TEST_SMALL").map(|_| "--validation=16");
    let words = usual.chain(sample).chain(small).chain(flags.split(' '));
    let mut options = Options::try_parse_from(words)?;
    let folder = tempfile::tempdir()?;
    if let Some(text) = text {
        std::fs::write(options.text.insert(folder.path().join("corpus.txt")), text)?;
    }
    run(&options)
}

struct ShortRun {
    steps: u32,
    /// A loss that it gets below. Guessing bytes at random scores 5.55.
    learnt: f32,
    /// The least by which adapters then lower it, in as many steps.
    adapters_gain: f32,
}

fn short_run() -> ShortRun {
    // Under racecheck a step takes seconds, and later steps launch no other kernels.
    let is_tiny = std::env::var("CANDLE_FUSED_TEST_SMALL").is_ok_and(|level| level == "2");
    let (steps, learnt, adapters_gain) = if is_tiny {
        (2, 5.0, 0.003)
    } else {
        (12, 4.0, 0.02)
    };
    ShortRun {
        steps,
        learnt,
        adapters_gain,
    }
}

fn short_run_loss(flags: &str) -> Result<f32> {
    Ok(train(&format!("--steps={} {flags}", short_run().steps), None)?.validation_loss)
}

const IN_F32: (&str, f32) = ("f32", 1e-3);
const IN_F16: (&str, f32) = ("f16", 1e-2);
const IN_BF16: (&str, f32) = ("bf16", 5e-2);

fn learns_as_stock_candle_does(model: &str, tolerances: &[(&str, f32)]) -> Result<()> {
    let stock = short_run_loss(&format!("{model} --stock"))?;
    assert!(stock < short_run().learnt, "{stock}");
    for &(dtype, tolerance) in tolerances {
        let fused = short_run_loss(&format!("{model} --dtype={dtype}"))?;
        assert!(
            abs_diff_eq!(fused, stock, epsilon = tolerance),
            "{dtype}: {fused} against {stock}"
        );
    }
    Ok(())
}

#[test]
fn rms_norm_learns_in_every_dtype() -> Result<()> {
    learns_as_stock_candle_does("--norm=rms", &[IN_F32, IN_F16, IN_BF16])
}

#[test]
fn layer_norm_learns_in_every_dtype() -> Result<()> {
    learns_as_stock_candle_does("--norm=layer", &[IN_F32, IN_F16, IN_BF16])
}

#[test]
fn poly_norm_learns_in_every_dtype() -> Result<()> {
    learns_as_stock_candle_does("--norm=poly", &[IN_F32, IN_F16, IN_BF16])
}

#[test]
fn experts_learn_in_half_precision() -> Result<()> {
    learns_as_stock_candle_does("--experts=4", &[IN_F16, IN_BF16])
}

#[test]
fn experts_follow_stock_candle_in_most_f32_runs() -> Result<()> {
    // In some runs a near tie sends a token to another expert, and the two drift apart.
    let mut gaps = Vec::new();
    for seed in 0..5 {
        let loss = |flag: &str| short_run_loss(&format!("--experts=4 --seed={seed}{flag}"));
        gaps.push((loss("")? - loss(" --stock")?).abs());
    }
    gaps.sort_by(f32::total_cmp);
    assert!(gaps[0] < 1e-5 && gaps[2] < 1e-3, "{gaps:?}");
    Ok(())
}

#[test]
fn experts_need_a_silu_gate_and_one_is_enough() -> Result<()> {
    assert!(short_run_loss("--experts=1")? < short_run().learnt);
    assert!(short_run_loss("--experts=4 --norm=poly").is_err());
    assert!(short_run_loss("--experts=0").is_err());
    Ok(())
}

/// Dropout's seed is the process's, and resuming sets it, so one test has all that do either.
#[test]
fn runs_resume_and_fine_tune() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [base, tuned] =
        ["base", "tuned"].map(|name| folder.path().join(name).display().to_string());
    let loss = |flags: &str| train(flags, None).map(|outcome| outcome.validation_loss);
    let error = |flags: &str| format!("{:#}", loss(flags).unwrap_err());

    let ShortRun {
        steps,
        learnt,
        adapters_gain,
    } = short_run();
    let flags = &format!("--steps={steps} --dtype=f16 --dropout=0.1 --accumulate=2");
    let unbroken = loss(flags)?;
    assert!(unbroken < learnt);
    assert_abs_diff_eq!(
        loss(&format!("{flags} --checkpoint"))?,
        unbroken,
        epsilon = 1e-3
    );
    let stop = (steps / 2).min(5);
    assert!(loss(&format!("{flags} --until={stop} --save={base}"))? > unbroken);
    assert_eq!(
        loss(&format!("{flags} --resume={base} --save={base}"))?,
        unbroken
    );
    assert_eq!(loss(&format!("{flags} --resume={base}"))?, unbroken);
    assert!(
        error(&format!("{flags} --resume={base} --seed=1"))
            .ends_with("was saved with --seed 0, not 1")
    );
    assert!(
        error(&format!("{flags} --resume={base} --norm=layer")).contains("is from another model")
    );
    assert!(error(&format!("--save={base}/run")).contains("cannot be written"));

    let flags = format!("--steps={steps} --init={base} --lora=4");
    let adapted = loss(&format!("{flags} --save={tuned}"))?;
    assert!(
        adapted < unbroken - adapters_gain,
        "{adapted} against {unbroken}"
    );
    assert!(std::fs::metadata(&tuned)?.len() < std::fs::metadata(&base)?.len() / 5);
    assert_eq!(loss(&format!("{flags} --resume={tuned}"))?, adapted);
    assert!(loss(&format!("--steps={steps} --init={base}"))? < adapted);
    Ok(())
}

#[test]
fn checkpointing_changes_no_result() -> Result<()> {
    for flags in ["--steps=4", "--steps=4 --experts=4"] {
        let [plain, recomputed] =
            ["", " --checkpoint"].map(|more| train(&format!("{flags}{more}"), None));
        assert_abs_diff_eq!(
            plain?.validation_loss,
            recomputed?.validation_loss,
            epsilon = 1e-5
        );
    }
    Ok(())
}

#[test]
fn bytes_that_are_not_utf8_are_learnt() -> Result<()> {
    let pattern = b"\xff\xfeh\0\xe9\0\r\0\n\0";
    let outcome = train("--steps=40 --sample=70", Some(&pattern.repeat(33)))?;
    assert!(outcome.validation_loss < 0.2, "{}", outcome.validation_loss);
    assert_eq!(outcome.sample.len(), 16 + 70, "the prompt comes first");
    assert!(!printable(&outcome.sample).contains(['\0', '\r']));
    Ok(())
}

#[test]
fn unusable_files_are_named_with_the_cause() {
    let error = |flags, text| format!("{:#}", train(flags, text).err().unwrap());
    assert!(error("--text=absent.txt", None).starts_with("cannot read absent.txt: "));
    assert!(error("--steps=1", Some(b"")).ends_with("corpus.txt is empty"));
    let short = error("--steps=1", Some(&[b'a'; 329]));
    assert!(short.ends_with("corpus.txt is too short: it has 329 bytes, and training needs 330"));
}
