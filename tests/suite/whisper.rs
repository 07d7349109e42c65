//! candle-transformers' Whisper, unchanged, gets the gradients that transformers recorded at batch 2.

use std::path::PathBuf;

use candle_core::safetensors::load_buffer;
use candle_core::{DType, Result};
use candle_fused::{VarBuilder, loss};
use candle_transformers::models::whisper::model::Whisper;

use crate::sublayer::case::distance;
use crate::support::{own_devices, values, variable};

/// A folder that tests/fixtures/whisper/make.py wrote for another model.
const SETTING: &str = "CANDLE_FUSED_TEST_WHISPER";

macro_rules! recorded {
    ($file:literal) => {
        match std::env::var_os(SETTING) {
            Some(folder) => std::fs::read(PathBuf::from(folder).join($file))?,
            None => include_bytes!(concat!("../fixtures/whisper/", $file)).to_vec(),
        }
    };
}

#[test]
fn gradients_are_those_of_transformers() -> Result<()> {
    for device in &own_devices() {
        let mut weights = load_buffer(&recorded!("model.safetensors"), device)?;
        weights
            .values_mut()
            .for_each(|weight| *weight = variable(weight));
        let vb = VarBuilder::from_tensors(weights.clone(), DType::F32, device);
        let mut model = Whisper::load(
            &vb,
            serde_json::from_slice(&recorded!("config.json")).unwrap(),
        )?;
        let batch = load_buffer(&recorded!("batch.safetensors"), device)?;
        let audio = model.encoder.forward(&batch["mel"], true)?;
        let hidden = model.decoder.forward(&batch["inputs"], &audio, true)?;
        let logits = model.decoder.final_linear(&hidden)?.flatten_to(1)?;
        let store = loss::cross_entropy(&logits, &batch["targets"].flatten_all()?)?.backward()?;

        let expected = load_buffer(&recorded!("gradients.safetensors"), device)?;
        assert!(expected.contains_key("model.encoder.conv1.weight"));
        let mut errors = Vec::from_iter(expected.iter().map(|(name, expected)| {
            (
                distance(
                    &values(store.get(&weights[name]).expect(name)),
                    &values(expected),
                ),
                name,
            )
        }));
        errors.sort_by(|a, b| b.0.total_cmp(&a.0));
        let of_convolutions = errors.iter().find(|(_, name)| name.contains(".conv"));
        println!(
            "the worst is {:?}, and of the convolutions {of_convolutions:?}",
            errors[0]
        );
        assert!(errors[0].0 < 1e-4, "{:?}", errors[0]);
    }
    Ok(())
}
