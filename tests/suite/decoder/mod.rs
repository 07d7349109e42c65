//! The decoder against transformers' recorded results, for each family.

mod configuration;

use std::collections::HashMap;

use candle_core::safetensors::load_buffer;
use candle_core::{DType, Device, IndexOp, Result, Tensor};
use candle_fused::decoder::{Decoder, DecoderCache, DecoderConfig, DecoderInputs};
use candle_fused::{VarBuilder, gradients, ops};

use crate::sublayer::case::distance;
use crate::support::{assert_error, own_devices, values, variable};

pub struct Family {
    pub name: &'static str,
    /// As transformers 5 and 4 write it.
    pub configs: [&'static str; 2],
    weights: &'static [u8],
    expected: &'static [u8],
}

macro_rules! families {
    ($($name:literal),+) => {
        [$(Family {
            name: $name,
            configs: [
                include_str!(concat!("../../fixtures/decoder/", $name, "/config.json")),
                include_str!(concat!("../../fixtures/decoder/", $name, "/config-4.json")),
            ],
            weights: include_bytes!(concat!("../../fixtures/decoder/", $name, "/model.safetensors")),
            expected: include_bytes!(concat!("../../fixtures/decoder/", $name, "/expected.safetensors")),
        }),+]
    };
}

static FAMILIES: [Family; 10] = families![
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "phi3",
    "smollm3",
    "mixtral",
    "qwen3_moe"
];

pub fn family(name: &str) -> &'static Family {
    FAMILIES.iter().find(|family| family.name == name).unwrap()
}

pub struct Case {
    pub model: Decoder,
    pub weights: HashMap<String, Tensor>,
    pub expected: HashMap<String, Tensor>,
    what: String,
}

impl Family {
    pub fn case(&self, dtype: DType, device: &Device) -> Case {
        self.case_with(
            &DecoderConfig::from_json(self.configs[0]).unwrap(),
            dtype,
            device,
        )
    }

    fn case_with(&self, config: &DecoderConfig, dtype: DType, device: &Device) -> Case {
        let mut weights = load_buffer(self.weights, device).unwrap();
        weights
            .values_mut()
            .for_each(|weight| *weight = variable(&weight.to_dtype(dtype).unwrap()));
        Case {
            model: Decoder::new(
                config,
                VarBuilder::from_tensors(weights.clone(), dtype, device),
            )
            .unwrap(),
            weights,
            expected: load_buffer(self.expected, device).unwrap(),
            what: format!("{} in {dtype:?} on {device:?}", self.name),
        }
    }
}

impl Case {
    fn padded(&self) -> DecoderInputs {
        let inputs = self.model.inputs(&self.expected["tokens"]).unwrap();
        inputs.with_padding_mask(&self.expected["mask"]).unwrap()
    }

    #[track_caller]
    fn assert_near(&self, name: &str, got: &Tensor, expected: &Tensor, most: f64) {
        assert_eq!(got.dims(), expected.dims(), "{name}; {}", self.what);
        let error = distance(&values(got), &values(expected));
        assert!(error < most, "{name} is off by {error}; {}", self.what);
    }

    #[track_caller]
    fn assert_trains_alike(&self, loss: &Tensor, most: f64) {
        self.assert_near("loss", loss, &self.expected["loss"], most);
        let gradients = gradients(loss).unwrap();
        for (name, weight) in &self.weights {
            self.assert_near(
                name,
                gradients.get(weight).expect(name),
                &self.expected[name],
                most,
            );
        }
    }
}

fn cases() -> impl Iterator<Item = Case> {
    own_devices().into_iter().flat_map(|device| {
        FAMILIES
            .iter()
            .map(move |family| family.case(DType::F32, &device))
    })
}

#[test]
fn the_loss_and_every_gradient_are_those_of_transformers() -> Result<()> {
    for device in &own_devices() {
        for family in &FAMILIES {
            let [five, four] = family
                .configs
                .map(|text| DecoderConfig::from_json(text).expect(family.name));
            let recomputed = five.clone().with_checkpointing(true);
            for (config, dtype) in [
                (&five, DType::F32),
                (&four, DType::F32),
                (&recomputed, DType::F32),
                (&five, DType::F64),
            ] {
                let case = family.case_with(config, dtype, device);
                case.assert_trains_alike(
                    &case.model.loss(&case.padded(), &case.expected["targets"])?,
                    1e-4,
                );
            }
        }
    }
    Ok(())
}

#[test]
fn packed_sequences_train_as_padded_ones() -> Result<()> {
    for case in cases() {
        let [tokens, targets] =
            ["tokens", "targets"].map(|name| case.expected[name].reshape((1, 24)));
        let inputs = case.model.packed_inputs(&tokens?, &[0, 12, 21, 21])?;
        case.assert_trains_alike(&case.model.loss(&inputs, &targets?)?, 1e-4);
    }
    Ok(())
}

#[test]
fn half_precision_stays_near() -> Result<()> {
    for device in &own_devices() {
        for family in &FAMILIES {
            let case = family.case(DType::F16, device);
            case.assert_trains_alike(
                &case.model.loss(&case.padded(), &case.expected["targets"])?,
                0.03,
            );
        }
    }
    Ok(())
}

#[test]
fn logits_and_log_probabilities_are_those_of_transformers() -> Result<()> {
    for case in cases() {
        let (inputs, targets) = (case.padded(), &case.expected["targets"]);
        let logits = case.model.logits(&case.model.hidden_states(&inputs)?)?;
        let expected = case.expected["logits"].get(0)?;
        case.assert_near("logits", &logits.get(0)?, &expected, 1e-5);
        let chosen = ops::log_softmax(&expected, 1)?.gather(&targets.get(0)?.unsqueeze(1)?, 1)?;
        let log_probs = case.model.log_probs(&inputs, targets)?;
        case.assert_near("log_probs", &log_probs.get(0)?, &chosen.squeeze(1)?, 1e-5);
        assert_eq!(values(&log_probs.i((1, 9..))?), [0.0; 3]);
    }
    Ok(())
}

/// Under LongRoPE the sequence outgrows the original context on the way.
#[test]
fn cached_tokens_give_the_logits_of_the_whole() -> Result<()> {
    for case in cases() {
        let (tokens, mut cache) = (&case.expected["tokens"], DecoderCache::new());
        let mut logits = case
            .model
            .next_logits(&tokens.narrow(1, 0, 6)?, &mut cache)?;
        case.assert_near("prefix", &logits, &case.expected["prefix_logits"], 1e-5);
        assert!(
            case.model
                .next_logits(&tokens.i((..1, 6..7))?, &mut cache)
                .is_err()
        );
        for place in 6..12 {
            logits = case
                .model
                .next_logits(&tokens.narrow(1, place, 1)?, &mut cache)?;
        }
        assert!(!logits.track_op() && cache.current_seq_len() == 12);
        case.assert_near(
            "last",
            &logits.get(0)?,
            &case.expected["logits"].i((0, 11))?,
            1e-5,
        );
    }
    Ok(())
}

#[test]
fn padding_before_a_prompt_changes_nothing() -> Result<()> {
    for case in cases() {
        let (tokens, device) = (&case.expected["tokens"], case.model.head().device());
        let padded = Tensor::cat(&[tokens.narrow(1, 10, 2)?, tokens.narrow(1, 0, 5)?], 1)?;
        let mask = Tensor::new(&[[0u8, 0, 1, 1, 1, 1, 1]; 2], device)?;
        let mut cache = DecoderCache::new().with_padding_mask(&mask);
        case.model
            .next_logits(&padded.narrow(1, 0, 4)?, &mut cache)?;
        case.model
            .next_logits(&padded.narrow(1, 4, 3)?, &mut cache)?;
        let logits = case
            .model
            .next_logits(&tokens.narrow(1, 5, 1)?, &mut cache)?;
        case.assert_near("logits", &logits, &case.expected["prefix_logits"], 1e-5);
    }
    Ok(())
}

#[test]
fn generation_follows_the_choices_until_an_end() -> Result<()> {
    for device in &own_devices() {
        let case = family("gemma3_text").case(DType::F32, device);
        // It is longer than one part of a prefill, and than the first tables.
        let prompt: Vec<u32> = (0..600).map(|i| 3 + i * 7 % 37).collect();
        let (mut script, mut last) = ([9, 30, 1, 5].into_iter(), None);
        let choose = |logits: &Tensor| {
            last = Some(logits.clone());
            Ok(script.next())
        };
        assert_eq!(case.model.generate(&prompt, 10, choose)?, [9, 30]);
        let all = Tensor::new([&prompt[..], &[9, 30]].concat(), device)?.unsqueeze(0)?;
        let whole = case
            .model
            .logits(&case.model.hidden_states(&case.model.inputs(&all)?)?)?;
        case.assert_near("logits", &last.unwrap(), &whole.i((0, 601))?, 1e-4);
        assert_eq!(case.model.generate(&[3], 2, |_| Ok(Some(7)))?, [7, 7]);
        assert_error(case.model.generate(&[], 2, |_| Ok(None)), &["prompt"]);
    }
    Ok(())
}

#[test]
fn inputs_that_do_not_fit_are_named() -> Result<()> {
    let Case {
        model, expected, ..
    } = family("llama").case(DType::F32, &Device::Cpu);
    let (tokens, row) = (&expected["tokens"], expected["tokens"].narrow(0, 0, 1)?);
    assert_error(
        model.inputs(&tokens.get(0)?),
        &["tokens", "[batch, tokens]", "[12]"],
    );
    assert_error(model.inputs(&tokens.narrow(1, 0, 0)?), &["not be empty"]);
    assert_error(model.inputs(&expected["logits"]), &["tokens", "f32"]);
    assert_error(model.packed_inputs(tokens, &[0, 12]), &["one row"]);
    for offsets in [&[][..], &[0], &[1, 12], &[0, 13], &[0, 7, 5]] {
        assert_error(
            model.packed_inputs(&row, offsets),
            &["offsets", "at most 12"],
        );
    }
    assert_error(
        model.inputs(tokens)?.with_padding_mask(tokens),
        &["mask", "u8"],
    );
    assert_error(
        model.loss(&model.inputs(tokens)?, &row),
        &["targets", "[2, 12]", "[1, 12]"],
    );
    Ok(())
}
