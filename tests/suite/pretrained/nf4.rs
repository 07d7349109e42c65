//! NF4 weights, against what tests/fixtures/nf4/make.py has recorded of bitsandbytes and PEFT.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use candle_core::safetensors::{load, load_buffer, save};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::decoder::{Decoder, DecoderConfig};
use candle_fused::{
    Linear, LoraConfig, MoeConfig, Nf4Options, Pretrained, VarBuilder, VarMap, gradients, linear_b,
    linear_no_bias, moe,
};
use tempfile::TempDir;
use testkit::models;

use crate::drop_in::{self, SMALL};
use crate::sampling::is_left_out;
use crate::sublayer::case::{distance, rounding};
use crate::support::{assert_error, devices, everywhere, random, values, variable};

type Tensors = HashMap<String, Tensor>;

macro_rules! files {
    ($($name:literal),+) => {
        [$(($name, &include_bytes!(concat!("../../fixtures/nf4/", $name))[..])),+]
    };
}

const MATRICES: &[u8] = include_bytes!("../../fixtures/nf4/matrices.safetensors");
const RESULTS: &[u8] = include_bytes!("../../fixtures/nf4/results.safetensors");

fn recorded_models() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files![
        "base/config.json",
        "base/model.safetensors",
        "quantised/config.json",
        "quantised/model.safetensors",
        "adapter/adapter_config.json",
        "adapter/adapter_model.safetensors"
    ] {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    folder
}

fn written(tensors: &Tensors) -> Result<(TempDir, PathBuf)> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    save(tensors, &path).map(|()| (folder, path))
}

fn builder(weights: &Pretrained, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
    weights.var_builder(&VarMap::new(), dtype, device)
}

fn decoder(folder: &Path, vb: VarBuilder) -> Result<Decoder> {
    Decoder::new(&DecoderConfig::open(folder)?, vb)
}

/// Equal values in f32 mean equal codes and scales.
#[test]
fn the_codes_and_their_values_are_those_of_bitsandbytes() -> Result<()> {
    let recorded = load_buffer(MATRICES, &Device::Cpu)?;
    let (_folder, path) = written(&recorded)?;
    for device in devices() {
        for (name, [outputs, inputs]) in [("long", [67, 259]), ("short", [3, 5])] {
            for (kind, is_double) in [("plain", false), ("double", true)] {
                let weights = Pretrained::open(&path)?
                    .with_nf4(Nf4Options::new().with_double_quantisation(is_double));
                let vb = builder(&weights, DType::F32, device)?;
                let [ours, theirs] =
                    [name.into(), format!("{kind}.{name}")].map(|layer: String| {
                        let layer = linear_no_bias(inputs, outputs, vb.pp(layer)).unwrap();
                        assert!(layer.is_quantised());
                        values(layer.weight())
                    });
                assert!(ours == theirs, "{kind} {name} on {device:?}");
                assert_eq!(
                    theirs == values(&recorded[&format!("values.{name}.weight")]),
                    is_double || name == "short"
                );
                // A model that reads the tensor itself gets the values, and never the codes.
                assert!(
                    values(&vb.get((outputs, inputs), &format!("{kind}.{name}.weight"))?) == theirs
                );
            }
        }
    }
    Ok(())
}

/// The output, and the gradient of `x`.
fn passes(layer: &impl Module, x: &Tensor) -> Result<[Vec<f64>; 2]> {
    let x = variable(x);
    let y = layer.forward(&x)?;
    let dy = random(9, y.shape(), y.dtype(), y.device());
    Ok([values(&y), values(gradients(&(y * dy)?)?.get(&x).unwrap())])
}

/// Up to four rows, at widths in multiples of 32, the codes are multiplied as they are.
#[test]
fn a_layer_multiplies_by_its_weights_values() -> Result<()> {
    for (case, [rows, inputs, outputs]) in [[1, 2080, 37], [4, 96, 130], [3, 35, 7], [150, 64, 300]]
        .into_iter()
        .enumerate()
    {
        let draw = |name: &str, dims: &[usize]| {
            (
                name.to_string(),
                random(dims.len() as u64, dims, DType::F32, &Device::Cpu),
            )
        };
        let (_folder, path) = written(
            &[
                draw("layer.weight", &[outputs, inputs]),
                draw("layer.bias", &[outputs]),
            ]
            .into(),
        )?;
        let mut weights = Pretrained::open(path)?
            .with_nf4(Nf4Options::new().with_double_quantisation(case % 2 == 0));
        if case > 0 {
            weights = weights.with_lora(LoraConfig::new(4, ["layer"]))?;
        }
        for (device, dtype) in everywhere().filter(|(_, dtype)| !is_left_out((case, *dtype))) {
            let variables = VarMap::new();
            let vb = weights.var_builder(&variables, dtype, device)?;
            let layer = linear_b(inputs, outputs, case != 1, vb.pp("layer"))?;
            for matrix in variables.all_vars() {
                matrix.set(&(random(5, matrix.shape(), matrix.dtype(), device) * 0.2)?)?;
            }
            let x = random(3, (rows, inputs + 1), dtype, device).narrow(1, 1, inputs)?;
            let (got, mut dense) = (
                passes(&layer, &x)?,
                Linear::new(layer.weight().clone(), layer.bias().cloned()),
            );
            if let Some(lora) = layer.lora() {
                dense = dense.with_lora(lora.clone())?;
            }
            assert!(values(layer.merged()?.weight()) == values(dense.merged()?.weight()));
            let expected = passes(&dense, &x)?;
            let error = distance(&got[0], &expected[0]);
            assert!(
                error < 2.0 * rounding(dtype) + 1e-6 && got[1] == expected[1],
                "{error}: case {case}, {dtype:?} on {device:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn an_adapter_has_pefts_logits_and_gradients_and_merges() -> Result<()> {
    let models = recorded_models();
    let at = |name: &str| models.path().join(name);
    for device in devices() {
        let expected = load_buffer(RESULTS, device)?;
        let [tokens, targets] =
            ["inputs", "targets"].map(|name| expected[name].to_dtype(DType::U32).unwrap());
        let error_of = |model: &Decoder| {
            let logits = model.logits(&model.hidden_states(&model.inputs(&tokens)?)?)?;
            Result::Ok(distance(&values(&logits), &values(&expected["logits"])))
        };
        for (name, weights) in [
            ("quantised", Pretrained::open(at("quantised"))?),
            (
                "base",
                Pretrained::open(at("base"))?.with_nf4(Nf4Options::new()),
            ),
        ] {
            let (weights, variables) = (weights.with_adapter(at("adapter"))?, VarMap::new());
            let model = decoder(
                &at(name),
                weights.var_builder(&variables, DType::F32, device)?,
            )?;
            assert!(error_of(&model)? < 1e-5, "{name} on {device:?}");
            let found = gradients(&model.loss(&model.inputs(&tokens)?, &targets)?)?;
            assert_eq!(variables.all_vars().len(), expected.len() - 3);
            for (name, matrix) in variables.data().lock().unwrap().iter() {
                let error = distance(
                    &values(found.get(matrix).unwrap()),
                    &values(&expected[name]),
                );
                assert!(error < 1e-4, "{name}: {error}");
            }
            for (dtype, most) in [(DType::F32, 1e-5), (DType::BF16, 0.02)] {
                weights.save_merged_as(&variables, at("merged"), dtype)?;
                let merged = load(at("merged"), device)?;
                assert!(
                    merged.len() == 21 && merged.values().all(|tensor| tensor.dtype() == dtype)
                );
                let error = error_of(&decoder(
                    &at("base"),
                    VarBuilder::from_tensors(merged, DType::F32, device),
                )?)?;
                assert!(error < most, "{error}: {name} in {dtype:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn unchanged_models_get_them_from_the_builder() -> Result<()> {
    for (device, name) in devices()
        .iter()
        .flat_map(|device| ["qwen2", "bert"].map(|name| (device, name)))
    {
        let (folder, path) = written(&drop_in::weights(name, SMALL, &Device::Cpu)?)?;
        let output = |weights: &Pretrained| {
            let mut model = models::fused(name, SMALL, builder(weights, DType::F32, device)?)?;
            model(&drop_in::input(name, device)?, 0).map(|y| values(&y))
        };
        let (quantised, dense) = (
            Pretrained::open(&path)?.with_nf4(Nf4Options::new()),
            folder.path().join("dense"),
        );
        let got = output(&quantised)?;
        quantised.save_merged(&VarMap::new(), &dense)?;
        let [of_values, of_original] = [dense, path]
            .map(|path| distance(&got, &output(&Pretrained::open(path).unwrap()).unwrap()));
        assert!(
            of_values < 1e-5 && (0.01..0.5).contains(&of_original),
            "{of_values}, {of_original}: {name}"
        );
    }
    Ok(())
}

/// With enough tokens for Hopper's gated products, and with a projection of which one layer is skipped.
#[test]
fn the_sublayers_have_the_bits_of_unquantised_ones_with_those_values() -> Result<()> {
    let models = recorded_models();
    let (base, dense) = (models.path().join("base"), models.path().join("dense"));
    for (device, dtype) in everywhere().filter(|&(_, dtype)| dtype != DType::F64) {
        for skipped in [&["lm_head"][..], &["k_proj", "0.mlp.up_proj"]] {
            let quantised = Pretrained::open(&base)?
                .with_nf4(Nf4Options::new().with_skipped(skipped.iter().copied()));
            let results = |weights: &Pretrained, offloads: bool| {
                let (weights, variables) = (
                    weights
                        .clone()
                        .with_adapter(models.path().join("adapter"))?,
                    VarMap::new(),
                );
                let config = DecoderConfig::open(&base)?.with_offload(offloads);
                let model = Decoder::new(&config, weights.var_builder(&variables, dtype, device)?)?;
                let tokens =
                    Tensor::from_iter((0..180).map(|i| i * i % 50u32), device)?.reshape((2, 90))?;
                let loss = model.loss(&model.inputs(&tokens)?, &tokens)?;
                let first = variables.data().lock().unwrap()["model.layers.0.self_attn.q_proj.lora_A.weight"].clone();
                let bits = [
                    values(&loss),
                    values(gradients(&loss)?.get(&first).unwrap()),
                ];
                Result::Ok((bits, model.expected_memory(180).weights))
            };
            let (got, stored) = results(&quantised, true)?;
            quantised.save_merged(&VarMap::new(), &dense)?;
            let (expected, whole) = results(&Pretrained::open(&dense)?, false)?;
            assert!(
                got == expected && stored + 30_000 < whole,
                "{skipped:?}, {dtype:?} on {device:?}"
            );
        }
    }
    Ok(())
}

/// One token takes the kernel that reads the codes. The router keeps its precision.
#[test]
fn experts_multiply_by_their_weights_values() -> Result<()> {
    for experts in [3, 37] {
        let (config, drawn) = (MoeConfig::qwen(64, 96, experts, 2), VarMap::new());
        moe(
            config,
            VarBuilder::from_varmap(&drawn, DType::F32, &Device::Cpu),
        )?;
        let mut names = Vec::from_iter(drawn.data().lock().unwrap().clone());
        names.sort_by(|a, b| a.0.cmp(&b.0));
        let seeded = (0..).zip(names).map(|(seed, (name, weight))| {
            (
                name,
                random(seed, weight.shape(), DType::F32, &Device::Cpu)
                    .affine(0.1, -0.025)
                    .unwrap(),
            )
        });
        let (folder, path) = written(&seeded.collect())?;
        for (device, dtype) in everywhere().filter(|(_, dtype)| !is_left_out((experts, *dtype))) {
            let (weights, dense) = (
                Pretrained::open(&path)?.with_nf4(Nf4Options::new()),
                folder.path().join("dense"),
            );
            let layer = moe(config, builder(&weights, dtype, device)?)?;
            weights.save_merged(&VarMap::new(), &dense)?;
            let [before, after] = [&path, &dense].map(|path| load(path, &Device::Cpu).unwrap());
            assert!(before.iter().all(
                |(name, own)| (values(own) == values(&after[name])) == (name == "gate.weight")
            ));
            let dense = moe(config, builder(&Pretrained::open(dense)?, dtype, device)?)?;
            for tokens in [1, 5, 100] {
                let x = random(tokens as u64, (tokens, 64), dtype, device);
                for (got, expected) in passes(&layer, &x)?.iter().zip(passes(&dense, &x)?) {
                    let error = distance(got, &expected);
                    assert!(
                        error < 4.0 * rounding(dtype) + 1e-6,
                        "{error}: {tokens} tokens, {dtype:?} on {device:?}"
                    );
                }
            }
        }
    }
    Ok(())
}

#[test]
fn what_is_trained_tied_or_skipped_keeps_its_precision() -> Result<()> {
    let names = ["frozen", "trained", "lm_head", "first", "second"];
    let weight = random(0, (8, 16), DType::F32, &Device::Cpu);
    let (_folder, path) = written(
        &names
            .map(|name| (format!("{name}.weight"), weight.clone()))
            .into(),
    )?;
    let weights = Pretrained::open(path)?.with_tie("second.weight", "first.weight")?;
    let weights = weights
        .with_trainable(|name| name.starts_with("trained"))
        .with_nf4(Nf4Options::new());
    let vb = builder(&weights, DType::F32, &Device::Cpu)?;
    for name in names {
        assert_eq!(
            linear_no_bias(16, 8, vb.pp(name))?.is_quantised(),
            name == "frozen"
        );
    }
    assert_error(
        linear_no_bias(8, 16, vb.pp("frozen")),
        &["shape mismatch for frozen.weight"],
    );
    Ok(())
}

#[test]
fn a_damaged_or_unknown_checkpoint_is_an_error_that_names_it() -> Result<()> {
    const WEIGHT: &str = "double.long.weight";
    const STATE: &str = ".quant_state.bitsandbytes__nf4";
    let recorded = load_buffer(MATRICES, &Device::Cpu)?;
    let part = |ending: &str| recorded[&[WEIGHT, ending].concat()].clone();
    let state = |from: &str, to: &str| {
        let text = String::from_utf8(part(STATE).to_vec1().unwrap()).unwrap();
        assert!(text.contains(from));
        Tensor::new(text.replace(from, to).into_bytes(), &Device::Cpu).ok()
    };
    let shorter = |ending| part(ending).narrow(0, 0, part(ending).dims()[0] - 1).ok();
    let cases = [
        (
            "",
            shorter(""),
            "double.long.weight has 8676 elements, not 8677",
        ),
        ("", None, "double.long.weight is missing"),
        (".absmax", shorter(".absmax"), ".absmax has 271 elements"),
        (
            ".absmax",
            part(".absmax").to_dtype(DType::F32).ok(),
            ".absmax is F32",
        ),
        (".nested_absmax", None, ".nested_absmax is missing"),
        (
            ".nested_absmax",
            (part(".nested_absmax") * f64::NAN).ok(),
            ".nested_absmax is not finite",
        ),
        (
            ".quant_map",
            part(".quant_map").neg().ok(),
            ".quant_map has other levels",
        ),
        (STATE, None, "but no double.long.weight.quant_state"),
        (STATE, shorter(STATE), "is not as expected"),
        (STATE, state("\"nf4\"", "\"fp4\""), "in fp4"),
        (
            STATE,
            state("\"blocksize\": 64", "\"blocksize\": 128"),
            "blocks of 128",
        ),
        (STATE, state("[67, 259]", "[68, 259]"), "of shape [68, 259]"),
        (
            STATE,
            state("[67, 259]", "[18446744073709551615, 259]"),
            "impossible",
        ),
        (STATE, state("nested_offset", "other"), "nested_offset"),
    ];
    let open = |tensors: &Tensors, layer: &str| {
        let (_folder, path) = written(tensors)?;
        let weights = Pretrained::open(path)?.with_nf4(Nf4Options::new());
        linear_no_bias(
            259,
            67,
            builder(&weights, DType::F16, &Device::Cpu)?.pp(layer),
        )
    };
    for (ending, replacement, cause) in cases {
        let (mut tensors, name) = (recorded.clone(), [WEIGHT, ending].concat());
        tensors.remove(&name);
        tensors.extend(replacement.map(|tensor| (name, tensor)));
        assert_error(open(&tensors, "double.long"), &["model.safetensors", cause]);
    }
    let large = (recorded["long.weight"].to_dtype(DType::F32)? * 1e6)?;
    let others = [
        ("gptq.qweight".into(), part("")),
        ("large.weight".into(), large),
    ]
    .into();
    assert_error(
        open(&others, "gptq"),
        &["is quantised with", "gptq.qweight"],
    );
    assert_error(open(&others, "large"), &["large.weight", "finite in f16"]);

    let config = std::fs::read_to_string(recorded_models().path().join("quantised/config.json"))?;
    for (from, to, cause) in [
        ("\"nf4\"", "\"fp4\"", "in fp4"),
        (
            "\"load_in_8bit\": false",
            "\"load_in_8bit\": true",
            "in int8",
        ),
    ] {
        assert_error(
            DecoderConfig::from_json(&config.replace(from, to)),
            &["bitsandbytes", cause],
        );
    }
    Ok(())
}
