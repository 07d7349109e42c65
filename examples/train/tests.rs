use super::*;

fn train(flags: &str, text: Option<&[u8]>) -> Result<Outcome> {
    let mut options =
        Options::try_parse_from(["train", "--batch=4"].into_iter().chain(flags.split(' ')))?;
    let folder = tempfile::tempdir()?;
    if let Some(text) = text {
        std::fs::write(options.text.insert(folder.path().join("corpus.txt")), text)?;
    }
    run(&options)
}

#[test]
fn every_norm_and_dtype_learns_as_stock_candle_does() -> Result<()> {
    for norm in ["rms", "layer", "poly"] {
        let loss = |flag: &str| {
            train(&format!("--steps=12 --norm={norm} {flag}"), None).map(|o| o.validation_loss)
        };
        let stock = loss("--stock")?;
        // Guessing bytes at random scores 5.55.
        assert!(stock < 4.0, "{norm}: {stock}");
        for (dtype, tolerance) in [("f32", 1e-3), ("f16", 1e-2), ("bf16", 5e-2)] {
            let fused = loss(&format!("--dtype={dtype}"))?;
            assert!(
                (fused - stock).abs() < tolerance,
                "{norm}, {dtype}: {fused} against {stock}"
            );
        }
    }
    Ok(())
}

#[test]
fn experts_learn_as_stock_candle_does() -> Result<()> {
    let loss = |flags: &str| train(&format!("--steps=12 {flags}"), None).map(|o| o.validation_loss);
    let stock = loss("--experts=4 --stock")?;
    assert!(stock < 4.0 && loss("--experts=1")? < 4.0, "{stock}");
    for (dtype, tolerance) in [("f32", 1e-3), ("f16", 1e-2), ("bf16", 5e-2)] {
        let fused = loss(&format!("--experts=4 --dtype={dtype}"))?;
        assert!(
            (fused - stock).abs() < tolerance,
            "{dtype}: {fused} against {stock}"
        );
    }
    assert!(loss("--experts=4 --norm=poly").is_err() && loss("--experts=0").is_err());
    Ok(())
}

#[test]
fn bytes_that_are_not_utf8_are_learnt() -> Result<()> {
    let pattern = b"\xff\xfeh\0\xe9\0\r\0\n\0";
    let outcome = train("--steps=40", Some(&pattern.repeat(33)))?;
    assert!(outcome.validation_loss < 0.2, "{}", outcome.validation_loss);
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
