//! Pretrained weights and adapters, through a model that knows of neither.

mod fp8;
mod nf4;
mod saving;
mod ties;

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Module, Result, Tensor, safetensors};
use candle_fused::{
    AdamW, Embedding, Linear, LoraConfig, MoeConfig, Optimizer, Pretrained, RmsNorm, SGD,
    VarBuilder, VarMap, without_gradient,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_close, assert_error, devices, own_devices, random, tensor, values};

struct Model {
    embedding: Embedding,
    layers: Vec<Linear>,
    norm: RmsNorm,
}

impl Model {
    fn new(vb: VarBuilder) -> Result<Self> {
        let layer = |name: &str| {
            candle_fused::linear_b(8, 8, vb.pp(name).contains_tensor("bias"), vb.pp(name))
        };
        Ok(Self {
            embedding: candle_fused::embedding(6, 8, vb.pp("embed"))?,
            layers: ["0.q_proj", "0.xq_proj", "1.q_proj"]
                .into_iter()
                .map(layer)
                .collect::<Result<_>>()?,
            norm: candle_fused::rms_norm(8, 1e-5, vb.pp("norm"))?,
        })
    }

    fn output(&self) -> Result<Tensor> {
        let x = self
            .embedding
            .forward(&Tensor::new(&[5u32, 0], self.norm.weight().device())?)?;
        self.norm.forward(
            &self
                .layers
                .iter()
                .try_fold(x, |x, layer| layer.forward(&x))?,
        )
    }
}

/// Two f32 shards and their index.
fn checkpoint() -> Result<TempDir> {
    let shards: [&[(&str, &[usize])]; 2] = [
        &[
            ("embed.weight", &[6, 8]),
            ("0.q_proj.weight", &[8, 8]),
            ("0.q_proj.bias", &[8]),
        ],
        &[
            ("0.xq_proj.weight", &[8, 8]),
            ("0.xq_proj.bias", &[8]),
            ("1.q_proj.weight", &[8, 8]),
            ("norm.weight", &[8]),
        ],
    ];
    let (folder, mut index) = (tempfile::tempdir()?, HashMap::new());
    for (i, shard) in shards.into_iter().enumerate() {
        let file = format!("model-{i}.safetensors");
        let draw = |&(name, dims): &(&str, &[usize])| {
            (
                name.to_string(),
                random(name.len() as u64, dims, DType::F32, &Device::Cpu),
            )
        };
        safetensors::save(&shard.iter().map(draw).collect(), folder.path().join(&file))?;
        index.extend(shard.iter().map(|(name, _)| (*name, file.clone())));
    }
    std::fs::write(
        folder.path().join("model.safetensors.index.json"),
        format!("\u{feff}{}", json!({"weight_map": index})),
    )?;
    Ok(folder)
}

fn build(weights: &Pretrained, dtype: DType, device: &Device) -> Result<(Model, VarMap)> {
    let variables = VarMap::new();
    Ok((
        Model::new(weights.var_builder(&variables, dtype, device)?)?,
        variables,
    ))
}

fn names(variables: &VarMap) -> Vec<String> {
    without_gradient(variables, &Default::default())
}

#[test]
fn chosen_names_are_variables_and_the_rest_is_frozen() -> Result<()> {
    let folder = checkpoint()?;
    let files = [0, 1].map(|i| folder.path().join(format!("model-{i}.safetensors")));
    for device in devices() {
        // SAFETY: nothing changes the files.
        let expected = Model::new(unsafe {
            VarBuilder::from_mmaped_safetensors(&files, DType::BF16, device)?
        })?
        .output()?;
        let (frozen, variables) = build(&Pretrained::from_files(&files)?, DType::BF16, device)?;
        assert!(!frozen.output()?.track_op() && names(&variables).is_empty());

        let weights = Pretrained::open(&folder)?
            .with_trainable(|name| name.starts_with("0.q") || name.contains("norm"));
        let (model, variables) = build(&weights, DType::BF16, device)?;
        assert_eq!(values(&model.output()?), values(&expected));
        assert_eq!(
            names(&variables),
            ["0.q_proj.bias", "0.q_proj.weight", "norm.weight"]
        );
        assert!(
            variables
                .all_vars()
                .iter()
                .all(|variable| variable.dtype() == DType::BF16)
        );
        assert!(without_gradient(&variables, &model.output()?.backward()?).is_empty());
        let partial = model
            .norm
            .forward(model.embedding.embeddings())?
            .backward()?;
        assert_eq!(
            without_gradient(&variables, &partial),
            ["0.q_proj.bias", "0.q_proj.weight"]
        );

        // A tied weight is one variable.
        let vb = weights.var_builder(&variables, DType::BF16, device)?;
        assert_eq!(vb.get(8, "norm.weight")?.id(), model.norm.weight().id());
        assert!(vb.contains_tensor("embed.weight") && !vb.contains_tensor("1.q_proj.bias"));
    }
    Ok(())
}

#[test]
fn only_new_names_may_be_missing() -> Result<()> {
    let (folder, variables) = (checkpoint()?, VarMap::new());
    let weights = Pretrained::open(&folder)?
        .with_trainable(|_| true)
        .with_new(|name| name.starts_with("embed") || name.starts_with("head"));
    let vb = weights.var_builder(&variables, DType::F32, &Device::Cpu)?;
    assert_error(vb.get(8, "absent"), &["cannot find tensor absent"]);
    assert_error(
        vb.get(9, "norm.weight"),
        &["shape mismatch for norm.weight", "[9]", "[8]"],
    );
    candle_fused::linear(8, 2, vb.pp("head"))?;
    candle_fused::embedding(7, 8, vb.pp("embed"))?;
    assert_eq!(
        names(&variables),
        ["embed.weight", "head.bias", "head.weight"]
    );
    assert!(!vb.contains_tensor("head.weight"));
    Ok(())
}

#[test]
fn adapters_train_save_load_and_merge() -> Result<()> {
    let folder = checkpoint()?;
    let [adapter, again, merged] =
        ["adapter", "again", "merged.safetensors"].map(|name| folder.path().join(name));
    for device in &own_devices() {
        let base = Pretrained::open(&folder)?;
        let weights = base
            .clone()
            .with_lora(LoraConfig::new(2, ["q_proj"]).with_alpha(3.0))?
            .with_trainable(|name| name == "0.xq_proj.bias");
        let (model, variables) = build(&weights, DType::F32, device)?;
        assert_eq!(
            model
                .layers
                .iter()
                .map(|l| l.lora().map(|lora| lora.scale()))
                .collect::<Vec<_>>(),
            [Some(1.5), None, Some(1.5)]
        );
        let before = values(&model.output()?);
        assert_close(
            &build(&base, DType::F32, device)?.0.output()?,
            &before,
            1e-6,
        );
        let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.05)?;
        (0..5).try_for_each(|_| optimizer.backward_step(&model.output()?.sum_all()?))?;
        let after = values(&model.output()?);
        assert!(after.iter().sum::<f64>() < before.iter().sum::<f64>() - 0.1);

        weights.save_adapter(&variables, &adapter)?;
        let saved = safetensors::load(adapter.join("adapter_model.safetensors"), &Device::Cpu)?;
        let mut keys: Vec<_> = saved
            .keys()
            .map(|key| key.strip_prefix("base_model.model.").unwrap())
            .collect();
        keys.sort_unstable();
        assert_eq!(
            keys,
            [
                "0.q_proj.lora_A.weight",
                "0.q_proj.lora_B.weight",
                "0.xq_proj.bias",
                "0.xq_proj.weight",
                "1.q_proj.lora_A.weight",
                "1.q_proj.lora_B.weight"
            ]
        );
        let config = json!({"peft_type": "LORA", "r": 2, "lora_alpha": 3.0, "target_modules": ["q_proj"], "modules_to_save": ["0.xq_proj"]});
        assert_eq!(read_config(&adapter), config);

        let loaded = base.with_adapter(&adapter)?;
        let (model, variables) = build(&loaded, DType::F32, device)?;
        assert_eq!(values(&model.output()?), after);
        loaded.save_adapter(&variables, &again)?;
        assert_eq!(read_config(&again), config);
        loaded.save_merged(&variables, &merged)?;
        assert_eq!(safetensors::load(&merged, &Device::Cpu)?.len(), 7);
        assert_close(
            &build(&Pretrained::open(&merged)?, DType::F32, device)?
                .0
                .output()?,
            &after,
            1e-5,
        );

        let (model, variables) = build(&loaded, DType::BF16, device)?;
        let (lora, gradients) = (model.layers[0].lora().unwrap(), model.output()?.backward()?);
        assert_eq!(
            (
                model.layers[0].weight().dtype(),
                gradients.get(lora.a()).unwrap().dtype()
            ),
            (DType::BF16, DType::F32)
        );
        assert!(without_gradient(&variables, &gradients).is_empty());
    }
    Ok(())
}

fn read_config(folder: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(folder.join("adapter_config.json")).unwrap()).unwrap()
}

#[test]
fn no_adapter_is_dropped_silently() -> Result<()> {
    let folder = checkpoint()?;
    let with = |targets: &[&str]| {
        Pretrained::open(&folder)?.with_lora(LoraConfig::new(2, targets.iter().copied()))
    };
    assert_error(
        with(&["q_proj", "proj"]),
        &["each target must match a layer whose weight is a matrix, got proj"],
    );
    assert_error(with(&["norm"]), &["got norm"]);
    assert_error(with(&[]), &["targets must name a layer"]);

    // One layer reads its weight without the adapter, and the other is never built.
    let untaken = |layer| ["each adapter must be taken by a layer", layer];
    assert_error(
        build(&with(&["embed", "1.q_proj"])?, DType::F32, &Device::Cpu),
        &untaken("embed"),
    );
    let (weights, variables) = (with(&["q_proj"])?, VarMap::new());
    let vb = weights.var_builder(&variables, DType::F32, &Device::Cpu)?;
    let layer = candle_fused::linear(8, 8, vb.pp("0.q_proj"))?;
    let loss = layer.forward(layer.weight())?;
    for outcome in [
        candle_nn::linear_no_bias(8, 8, vb.pp("1.q_proj")).map(drop),
        AdamW::new_lr(variables.all_vars(), 0.1)?.backward_step(&loss),
        SGD::new(variables.all_vars(), 0.1)?.backward_step(&loss),
        weights.save_adapter(&variables, &folder),
        weights.save_merged(&variables, folder.path().join("m")),
    ] {
        assert_error(outcome, &untaken("1.q_proj"));
    }
    assert_error(
        weights.save_adapter(&VarMap::new(), &folder),
        &["variables must be those of var_builder"],
    );
    assert_error(
        weights.save_merged(&VarMap::new(), folder.path().join("m")),
        &["no adapter for 0.q_proj"],
    );

    let vb = weights.var_builder(&variables, DType::F32, &Device::Cpu)?;
    let renamed = vb.rename_f(|name| name.replace("experts.0.w1", "1.q_proj"));
    assert!(
        candle_fused::linear_no_bias(8, 8, renamed.pp("experts.0.w1"))?
            .lora()
            .is_some()
    );
    assert_error(
        candle_fused::moe(MoeConfig::mixtral(8, 8, 1, 1), renamed),
        &["moe: experts.0.w1 must have no adapter"],
    );

    let weights = with(&["0.q_proj"])?.with_trainable(|name| name == "0.q_proj.bias");
    assert_error(
        weights.save_adapter(&build(&weights, DType::F32, &Device::Cpu)?.1, &folder),
        &["save_merged", "0.q_proj"],
    );
    Ok(())
}

#[test]
fn adapters_from_peft() -> Result<()> {
    let folder = checkpoint()?;
    let load = |changes: Value, tensors: &[(&str, [usize; 2])]| {
        let mut config = json!({"peft_type": "LORA", "r": 4, "lora_alpha": 8, "lora_dropout": 0.05, "use_dora": false, "alpha_pattern": {}, "init_lora_weights": true, "target_modules": ".*q_proj"});
        config
            .as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        std::fs::write(
            folder.path().join("adapter_config.json"),
            config.to_string(),
        )?;
        let ones = |(name, dims): &(&str, [usize; 2])| {
            (
                format!("base_model.model.{name}"),
                tensor(
                    &vec![1.0; dims[0] * dims[1]],
                    dims,
                    DType::F16,
                    &Device::Cpu,
                ),
            )
        };
        safetensors::save(
            &tensors.iter().map(ones).collect(),
            folder.path().join("adapter_model.safetensors"),
        )?;
        let (model, _) = build(
            &Pretrained::open(&folder)?.with_adapter(&folder)?,
            DType::F32,
            &Device::Cpu,
        )?;
        Ok::<_, candle_core::Error>(
            model
                .layers
                .iter()
                .map(|layer| layer.lora().map(|lora| lora.scale()))
                .collect::<Vec<_>>(),
        )
    };
    let good = [
        ("1.q_proj.lora_A.weight", [4, 8]),
        ("1.q_proj.lora_B.weight", [8, 4]),
    ];
    assert_eq!(load(json!({}), &good)?, [None, None, Some(2.0)]);
    assert_eq!(
        load(json!({"use_rslora": true}), &good)?,
        [None, None, Some(4.0)]
    );
    for (key, value) in [
        ("use_dora", json!(true)),
        ("alpha_pattern", json!({"q": 1})),
        ("init_lora_weights", json!("pissa")),
        ("peft_type", json!("IA3")),
    ] {
        assert_error(
            load(json!({key: value}), &good),
            &["adapter_config.json has", key, "not supported"],
        );
    }
    assert_error(
        load(json!({}), &good[..1]),
        &["has no base_model.model.1.q_proj.lora_B.weight"],
    );
    assert_error(
        load(json!({}), &[good[0], (good[1].0, [9, 4])]),
        &["is for another model: 1.q_proj has [4, 8] and [9, 4]"],
    );
    assert_error(
        load(json!({}), &[("embed.lora_embedding_A", [4, 6])]),
        &["not part of a linear layer's adapter"],
    );
    Ok(())
}

#[test]
fn unusable_files_are_named() -> Result<()> {
    let (folder, empty) = (checkpoint()?, tempfile::tempdir()?);
    let shard = folder.path().join("model-1.safetensors");
    assert_error(
        Pretrained::open(&empty),
        &["has neither model.safetensors nor"],
    );
    assert_error(
        Pretrained::from_files(&[&shard, &shard]),
        &["and so has another shard"],
    );
    let (opened, bytes) = (Pretrained::open(&folder)?, std::fs::read(&shard)?);
    std::fs::write(&shard, &bytes[..bytes.len() - 1])?;
    assert_error(
        Pretrained::open(&folder),
        &["model-1.safetensors is truncated"],
    );
    assert_error(
        build(&opened, DType::F32, &Device::Cpu),
        &["model-1.safetensors cannot be read"],
    );
    std::fs::remove_file(&shard)?;
    assert_error(
        Pretrained::open(&folder),
        &["model-1.safetensors cannot be read"],
    );
    std::fs::write(folder.path().join("model.safetensors.index.json"), "{}")?;
    assert_error(
        Pretrained::open(&folder),
        &["index.json is not as expected", "weight_map"],
    );
    Ok(())
}
