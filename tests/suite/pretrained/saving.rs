//! What was learned survives saving, and what cannot be right is refused.

use std::path::PathBuf;

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var, safetensors};
use candle_fused::{
    AdamW, LoraConfig, Optimizer, Pretrained, SaveOptions, VarMap, batch_norm, linear_no_bias,
    no_grad, without_adapters,
};
use tempfile::TempDir;

use super::{build, checkpoint, read_config};
use crate::support::{assert_close, assert_error, devices, tensor, values};

/// A file of tensors, each with one value throughout.
fn file_of(tensors: &[(&str, &[usize], f32, DType)]) -> Result<(TempDir, PathBuf)> {
    let folder = tempfile::tempdir()?;
    let fill = |&(name, dims, value, dtype): &(&str, &[usize], f32, DType)| {
        let values = vec![value; dims.iter().product()];
        (name.to_string(), tensor(&values, dims, dtype, &Device::Cpu))
    };
    let path = folder.path().join("model.safetensors");
    safetensors::save(&tensors.iter().map(fill).collect(), &path)?;
    Ok((folder, path))
}

fn with_batch_norm(dtype: DType) -> Result<(TempDir, PathBuf)> {
    file_of(&[
        ("bn.weight", &[1], 1.0, dtype),
        ("bn.bias", &[1], 0.0, dtype),
        ("bn.running_mean", &[1], 0.0, dtype),
        ("bn.running_var", &[1], 1.0, dtype),
        ("fc.weight", &[1, 1], 1.0, dtype),
    ])
}

#[test]
fn running_statistics_are_saved_as_they_are_in_memory() -> Result<()> {
    for (device, dtype) in devices()
        .iter()
        .flat_map(|d| [(d, DType::F32), (d, DType::BF16)])
    {
        let (folder, path) = with_batch_norm(dtype)?;
        let [merged, adapter] =
            ["merged.safetensors", "adapter"].map(|name| folder.path().join(name));
        let x = tensor(&[9.0, 11.0], (2, 1), dtype, device);
        let affine = Pretrained::open(&path)?
            .with_trainable(|name| name.ends_with("weight") || name.ends_with("bias"));
        let adapted = Pretrained::open(&path)?.with_lora(LoraConfig::new(1, ["fc"]))?;
        for (weights, has_adapter) in [(affine, false), (adapted, true)] {
            let variables = VarMap::new();
            let vb = weights.var_builder(&variables, dtype, device)?;
            let (layer, _) = (
                batch_norm(1, 1e-5, vb.pp("bn"))?,
                linear_no_bias(1, 1, vb.pp("fc"))?,
            );
            if has_adapter {
                weights.save_adapter(&variables, &adapter)?;
                assert!(read_config(&adapter).get("modules_to_save").is_none());
            }
            layer.forward_t(&x, true)?;
            // Models that fold the layer by hand get constants of their own dtype.
            assert!(layer.running_mean().dtype() == dtype && !layer.running_mean().track_op());
            assert_close(layer.running_mean(), &[1.0], 0.0);

            weights.save_merged(&variables, &merged)?;
            let saved = safetensors::load(&merged, &Device::Cpu)?;
            assert_close(&saved["bn.running_mean"], &[1.0], 1e-6);
            assert_close(&saved["bn.running_var"], &[1.1], 1e-6);
            if has_adapter {
                weights.save_adapter(&variables, &adapter)?;
                assert_eq!(read_config(&adapter)["modules_to_save"][0], "bn");
                let vb = Pretrained::open(&path)?
                    .with_adapter(&adapter)?
                    .var_builder(&VarMap::new(), dtype, device)?;
                assert_close(
                    batch_norm(1, 1e-5, vb.pp("bn"))?.running_var(),
                    &[1.1],
                    1e-6,
                );
            }
        }
    }
    Ok(())
}

#[test]
fn frozen_half_precision_statistics_keep_small_updates() -> Result<()> {
    for device in devices() {
        let (_folder, path) = with_batch_norm(DType::BF16)?;
        let vb = Pretrained::open(&path)?.var_builder(&VarMap::new(), DType::BF16, device)?;
        let config = candle_fused::BatchNormConfig {
            momentum: 0.001,
            ..Default::default()
        };
        let (layer, x) = (
            batch_norm(1, config, vb.pp("bn"))?,
            tensor(&[-1.0, 1.0], (2, 1), DType::BF16, device),
        );
        (0..100).try_for_each(|_| layer.forward_t(&x, true).map(drop))?;
        assert_close(
            layer.running_var(),
            &[2.0 - 0.999f64.powi(100)],
            2f64.powi(-8),
        );
    }
    Ok(())
}

#[test]
fn a_run_that_was_saved_without_frozen_statistics_resumes() -> Result<()> {
    let (folder, path) = with_batch_norm(DType::F32)?;
    let (run, before, after) = (folder.path().join("run"), VarMap::new(), VarMap::new());
    before.get(
        1,
        "bn.bias",
        candle_fused::Init::Const(7.0),
        DType::F32,
        &Device::Cpu,
    )?;
    AdamW::new_lr(before.all_vars(), 0.1)?.save_with(
        &before,
        &run,
        &SaveOptions::new().with_variables(true),
    )?;
    let weights = Pretrained::open(&path)?.with_trainable(|name| name == "bn.bias");
    let layer = batch_norm(
        1,
        1e-5,
        weights
            .var_builder(&after, DType::F32, &Device::Cpu)?
            .pp("bn"),
    )?;
    AdamW::new_lr(after.all_vars(), 0.1)?.load(&after, &run)?;
    assert_close(layer.weight_and_bias().unwrap().1, &[7.0], 0.0);
    assert_close(layer.running_var(), &[1.0], 0.0);
    Ok(())
}

#[test]
fn a_small_update_survives_merging_into_a_bf16_checkpoint() -> Result<()> {
    const SMALL: f32 = 1.0 / 1024.0;
    let (folder, path) = file_of(&[
        ("fc.weight", &[1, 1], 1.0, DType::BF16),
        ("other", &[2], 3.0, DType::BF16),
    ])?;
    let [merged, adapter] = ["merged.safetensors", "adapter"].map(|name| folder.path().join(name));
    for device in devices() {
        let (weights, mut variables) = (
            Pretrained::open(&path)?.with_lora(LoraConfig::new(1, ["fc"]))?,
            VarMap::new(),
        );
        linear_no_bias(
            1,
            1,
            weights
                .var_builder(&variables, DType::BF16, device)?
                .pp("fc"),
        )?;
        variables.set_one("fc.lora_A.weight", Tensor::new(&[[1f32]], device)?)?;
        variables.set_one("fc.lora_B.weight", Tensor::new(&[[SMALL]], device)?)?;
        let described = || {
            let saved = safetensors::load(&merged, &Device::Cpu).unwrap();
            ["fc.weight", "other"].map(|name| (saved[name].dtype(), values(&saved[name])[0] as f32))
        };
        weights.save_merged_as(&variables, &merged, DType::F16)?;
        assert_eq!(described(), [(DType::F16, 1.0 + SMALL), (DType::F16, 3.0)]);
        weights.save_merged(&variables, &merged)?;
        weights.save_adapter(&variables, &adapter)?;

        let good = std::fs::read(adapter.join("adapter_model.safetensors"))?;
        variables.set_one("fc.lora_B.weight", Tensor::new(&[[1e6f32]], device)?)?;
        assert_error(
            weights.save_merged_as(&variables, &merged, DType::F16),
            &["fc.weight is not finite"],
        );
        variables.set_one("fc.lora_B.weight", Tensor::new(&[[f32::NAN]], device)?)?;
        assert_error(
            weights.save_merged(&variables, &merged),
            &["fc.lora_B.weight is not finite"],
        );
        assert_error(
            weights.save_adapter(&variables, &adapter),
            &["fc.lora_B.weight is not finite"],
        );
        assert_eq!(described(), [(DType::F32, 1.0 + SMALL), (DType::BF16, 3.0)]);
        assert!(std::fs::read(adapter.join("adapter_model.safetensors"))? == good);
    }
    Ok(())
}

#[test]
fn quantised_weights_are_not_read_without_their_scales() -> Result<()> {
    for (dtype, scale) in [
        (DType::U8, "fc.weight_scale"),
        (DType::F8E4M3, "fc.scale_weight"),
        (DType::U8, "fc.weight.absmax"),
    ] {
        let (_folder, path) = file_of(&[
            ("fc.weight", &[2, 2], 2.0, dtype),
            (scale, &[1], 0.5, DType::F32),
            ("plain.weight", &[2, 2], 2.0, dtype),
        ])?;
        let vb = Pretrained::open(&path)?.var_builder(&VarMap::new(), DType::F32, &Device::Cpu)?;
        assert_error(
            linear_no_bias(2, 2, vb.pp("fc")),
            &["model.safetensors is quantised", scale],
        );
        assert_close(&vb.get((2, 2), "plain.weight")?, &[2.0; 4], 0.0);
        // Whoever asks for the codes themselves gets them.
        assert_eq!(vb.get_unchecked_dtype("fc.weight", dtype)?.dtype(), dtype);
    }
    Ok(())
}

#[test]
fn a_second_adapter_needs_a_map_of_its_own() -> Result<()> {
    let (folder, device) = (checkpoint()?, &Device::Cpu);
    let new = |target| Pretrained::open(&folder)?.with_lora(LoraConfig::new(2, [target]));
    let first = new("q_proj")?;
    let (_, variables) = build(&first, DType::F32, device)?;
    first.save_adapter(&variables, &folder)?;
    first.clone().var_builder(&variables, DType::BF16, device)?;
    for second in [
        new("q_proj")?,
        new("xq_proj")?,
        Pretrained::open(&folder)?.with_adapter(&folder)?,
    ] {
        let outcome = second.var_builder(&variables, DType::F32, device);
        assert_error(
            outcome,
            &[
                "variables must hold no other adapter",
                "0.q_proj.lora_A.weight",
            ],
        );
    }
    assert_eq!(variables.all_vars().len(), 4);
    Ok(())
}

#[test]
fn a_choice_that_leaves_nothing_to_train_is_refused() -> Result<()> {
    let folder = checkpoint()?;
    let weights = Pretrained::open(&folder)?.with_trainable(|name| name.contains("q_porj"));
    let message = ["with_trainable must accept a name in the files, such as 0.q_proj.bias"];
    assert_error(build(&weights, DType::F32, &Device::Cpu), &message);
    Ok(())
}

#[test]
fn adapters_are_switched_off_only_if_that_gives_the_base_model() -> Result<()> {
    let (folder, device) = (checkpoint()?, &Device::Cpu);
    let base = values(
        &build(&Pretrained::open(&folder)?, DType::F32, device)?
            .0
            .output()?,
    );
    let weights = Pretrained::open(&folder)?.with_lora(LoraConfig::new(2, ["q_proj"]))?;
    let (model, variables) = build(
        &weights.clone().with_new(|name| name == "value_head"),
        DType::F32,
        device,
    )?;
    AdamW::new_lr(variables.all_vars(), 0.5)?.backward_step(&model.output()?.sum_all()?)?;
    assert_ne!(values(&model.output()?), base);
    assert_eq!(values(&without_adapters(|| model.output())?), base);

    let (model, _) = build(
        &weights.with_trainable(|name| name == "norm.weight"),
        DType::F32,
        device,
    )?;
    assert_error(
        without_adapters(|| model.output()),
        &["differ from its base by adapters alone"],
    );
    Ok(())
}

#[test]
fn a_loaded_adapter_has_dropout_only_on_request() -> Result<()> {
    let (folder, path) = file_of(&[("fc.weight", &[1, 1], 1.0, DType::F32)])?;
    let x = Tensor::new(&[[1f32]], &Device::Cpu)?;
    let outputs = |weights: &Pretrained, variables: &VarMap| {
        let layer = linear_no_bias(
            1,
            1,
            weights
                .var_builder(variables, DType::F32, &Device::Cpu)?
                .pp("fc"),
        )?;
        variables
            .all_vars()
            .iter()
            .try_for_each(|matrix| Var::set(matrix, &x))?;
        Result::Ok([layer.forward(&x)?, no_grad(|| layer.forward(&x))?].map(|y| values(&y)[0]))
    };
    let (new, variables) = (
        Pretrained::open(&path)?.with_lora(LoraConfig::new(1, ["fc"]).with_dropout(1.0))?,
        VarMap::new(),
    );
    assert_eq!(outputs(&new, &variables)?, [1.0, 2.0]);
    new.with_base_model("base")
        .with_base_revision("v2")
        .with_task_type("SEQ_CLS")
        .save_adapter(&variables, &folder)?;
    let config = read_config(folder.path());
    assert!(config["lora_dropout"] == 1.0 && config["task_type"] == "SEQ_CLS");
    assert_eq!(config["revision"], "v2");
    let loaded = Pretrained::open(&path)?.with_adapter(&folder)?;
    assert_eq!(outputs(&loaded, &VarMap::new())?, [2.0, 2.0]);
    assert_eq!(
        outputs(&loaded.with_adapter_dropout(1.0)?, &VarMap::new())?,
        [1.0, 2.0]
    );
    Ok(())
}
