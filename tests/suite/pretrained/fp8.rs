//! FP8 checkpoints give their weights' values.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor};
use candle_fused::decoder::{Decoder, DecoderConfig};
use candle_fused::{LoraConfig, Pretrained, VarBuilder, VarMap, linear_no_bias};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{assert_error, devices, values};

const SHAPE: [usize; 2] = [130, 200];
/// Codes of both formats, with their values: one, a negative, the largest and the least.
const E4M3: [(u8, f64); 4] = [
    (0x38, 1.0),
    (0xc4, -3.0),
    (0x7e, 448.0),
    (0x01, 1.0 / 512.0),
];
const E5M2: [(u8, f64); 4] = [
    (0x3c, 1.0),
    (0xc2, -3.0),
    (0x7b, 57344.0),
    (0x01, 1.0 / 65536.0),
];

fn code_at(i: usize) -> usize {
    i % 7 % 4
}

/// Writes `fc.weight`, and scales that count from 1.
fn write(folder: &Path, dtype: Dtype, (name, dims): (&str, &[usize]), quantization: Value) {
    let table = if dtype == Dtype::F8_E4M3 { E4M3 } else { E5M2 };
    let codes = Vec::from_iter((0..SHAPE[0] * SHAPE[1]).map(|i| table[code_at(i)].0));
    let scales =
        Vec::from_iter((1..=dims.iter().product()).flat_map(|i: usize| (i as f32).to_le_bytes()));
    let tensors = [
        ("fc.weight", TensorView::new(dtype, SHAPE.into(), &codes)),
        (name, TensorView::new(Dtype::F32, dims.into(), &scales)),
        (
            "fc.input_scale",
            TensorView::new(Dtype::F32, vec![1], &scales[..4]),
        ),
    ];
    let bytes = safetensors::serialize(tensors.map(|(name, view)| (name, view.unwrap())), None);
    std::fs::write(folder.join("model.safetensors"), bytes.unwrap()).unwrap();
    std::fs::write(
        folder.join("config.json"),
        json!({ "quantization_config": quantization }).to_string(),
    )
    .unwrap();
}

#[test]
fn scales_of_the_whole_of_rows_and_of_blocks_are_applied() -> Result<()> {
    let groups = |weights| json!({ "config_groups": { "group_0": { "weights": weights } } });
    let cases: [(&str, &[usize], Value, [usize; 2]); 8] = [
        ("fc.weight_scale", &[], json!(null), SHAPE),
        ("fc.weight_scale_inv", &[1], json!(null), SHAPE),
        ("fc.weight_scale", &[130], json!(null), [1, 200]),
        ("fc.weight_scale", &[130, 1], json!(null), [1, 200]),
        ("fc.weight_scale_inv", &[2, 2], json!(null), [128, 128]),
        (
            "fc.weight_scale_inv",
            &[2, 2],
            json!({ "weight_block_size": [65, 100] }),
            [65, 100],
        ),
        (
            "fc.weight_scale",
            &[3, 2],
            groups(json!({ "block_structure": [64, 150] })),
            [64, 150],
        ),
        (
            "fc.weight_scale",
            &[130, 2],
            groups(json!({ "group_size": 100 })),
            [1, 100],
        ),
    ];
    let folder = tempfile::tempdir()?;
    for (i, (name, dims, config, [height, width])) in cases.into_iter().enumerate() {
        let (dtype, table) = [(Dtype::F8_E4M3, E4M3), (Dtype::F8_E5M2, E5M2)][i % 2];
        write(folder.path(), dtype, (name, dims), config);
        let scale = |i: usize| 1 + i / 200 / height * 200usize.div_ceil(width) + i % 200 / width;
        let expected =
            Vec::from_iter((0..130 * 200).map(|i| table[code_at(i)].1 * scale(i) as f64));
        for device in devices() {
            let (weights, variables) = (
                Pretrained::open(&folder)?.with_trainable(|_| true),
                VarMap::new(),
            );
            let layer = linear_no_bias(
                200,
                130,
                weights
                    .var_builder(&variables, DType::F32, device)?
                    .pp("fc"),
            )?;
            assert!(values(layer.weight()) == expected, "case {i}");
            assert_eq!(variables.all_vars().len(), 1);
        }

        let (weights, variables) = (
            Pretrained::open(&folder)?.with_lora(LoraConfig::new(2, ["fc"]))?,
            VarMap::new(),
        );
        linear_no_bias(
            200,
            130,
            weights
                .var_builder(&variables, DType::BF16, &Device::Cpu)?
                .pp("fc"),
        )?;
        weights.save_merged(&variables, folder.path().join("merged"))?;
        let merged = candle_core::safetensors::load(folder.path().join("merged"), &Device::Cpu)?;
        assert!(
            merged.len() == 1 && values(&merged["fc.weight"]) == expected,
            "case {i}"
        );
    }
    Ok(())
}

#[test]
fn a_scale_is_applied_once_or_that_is_an_error() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let builder =
        || Pretrained::open(&folder)?.var_builder(&VarMap::new(), DType::F32, &Device::Cpu);
    write(
        folder.path(),
        Dtype::F8_E4M3,
        ("fc.weight_scale_inv", &[3, 2]),
        json!(null),
    );
    assert_error(
        builder()?.get_unchecked("fc.weight"),
        &["model.safetensors", "fc.weight_scale_inv has shape [3, 2]"],
    );

    write(
        folder.path(),
        Dtype::F8_E4M3,
        ("fc.weight_scale_inv", &[2, 2]),
        json!(null),
    );
    for names in [
        ["fc.weight", "fc.weight_scale_inv"],
        ["fc.weight_scale_inv", "fc.weight"],
    ] {
        let vb = builder()?;
        vb.get_unchecked(names[0])?;
        assert_error(
            vb.get_unchecked(names[1]),
            &["fc.weight_scale_inv must be read only beside the codes"],
        );
    }
    let vb = builder()?;
    assert_eq!(
        values(
            &vb.get_unchecked_dtype("fc.weight", DType::F8E4M3)?
                .to_dtype(DType::F32)?
        )[130 * 200 - 1],
        -3.0
    );
    assert_eq!(
        values(&vb.get_unchecked("fc.weight_scale_inv")?),
        [1.0, 2.0, 3.0, 4.0]
    );
    Ok(())
}

#[test]
fn the_decoder_takes_fp8_weights_only_with_their_scales() -> Result<()> {
    let (folder, family) = (tempfile::tempdir()?, crate::decoder::family("qwen3"));
    let case = family.case(DType::F32, &Device::Cpu);
    let (mut stored, mut rounded) = (HashMap::new(), HashMap::new());
    for (name, weight) in &case.weights {
        let mut weight = weight.detach();
        stored.insert(name.clone(), weight.clone());
        if name.ends_with("_proj.weight") {
            let codes = (weight * 64.0)?.to_dtype(DType::F8E4M3)?;
            weight = (codes.to_dtype(DType::F32)? / 64.0)?;
            stored.extend([
                (name.clone(), codes),
                (
                    format!("{name}_scale_inv"),
                    Tensor::new(&[[1f32 / 64.0]], &Device::Cpu)?,
                ),
            ]);
        }
        rounded.insert(name.clone(), weight);
    }
    candle_core::safetensors::save(&stored, folder.path().join("model.safetensors"))?;
    let config = |quantization: Value| {
        let mut fields: Value = serde_json::from_str(family.configs[0]).unwrap();
        fields["quantization_config"] = quantization;
        DecoderConfig::from_json(&fields.to_string())
    };
    assert_error(
        config(json!({ "quant_method": "awq" })),
        &["quantization_config", "awq"],
    );
    let config = config(json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }))?;
    let states = |vb| {
        let model = Decoder::new(&config, vb)?;
        Result::Ok(values(
            &model.hidden_states(&model.inputs(&case.expected["tokens"])?)?,
        ))
    };
    let pretrained =
        Pretrained::open(&folder)?.var_builder(&VarMap::new(), DType::F32, &Device::Cpu)?;
    assert_eq!(
        states(pretrained)?,
        states(VarBuilder::from_tensors(rounded, DType::F32, &Device::Cpu))?
    );
    assert_error(
        states(VarBuilder::from_tensors(stored, DType::F32, &Device::Cpu)),
        &["Pretrained", "q_proj.weight_scale_inv"],
    );
    Ok(())
}
