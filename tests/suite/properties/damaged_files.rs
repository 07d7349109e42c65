//! A damaged file is refused, or it loads and can be used.

use std::fs;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::{LoraConfig, Pretrained, VarMap};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::holds;
use crate::resume::{VERSION_1, small, step};
use crate::support::{random, values};

#[derive(Clone, Debug)]
enum Damage {
    Byte(Index, u8),
    Cut(Index),
    /// Replaces a number or a name in the JSON, and leaves the rest well formed.
    Word(Index, &'static str),
}

fn damages() -> impl Strategy<Value = Vec<Damage>> {
    const WORDS: &[&str] = &[
        "",
        "0",
        "1",
        "2",
        "-1",
        "0,0",
        "4294967296",
        "18446744073709551615",
        "9223372036854775808,2",
        "1e400",
        "NaN",
        "inf",
        "null",
        "true",
        "[]",
        "{}",
        "U8",
        "I64",
        "F64",
        "F4",
        "F8_E4M3",
        "BOOL",
        "é",
    ];
    let damage = prop_oneof![
        2 => any::<(Index, u8)>().prop_map(|(place, byte)| Damage::Byte(place, byte)),
        1 => any::<Index>().prop_map(Damage::Cut),
        6 => (any::<Index>(), select(WORDS)).prop_map(|(place, word)| Damage::Word(place, word)),
    ];
    vec(damage, 1..3)
}

fn replace_word(text: &[u8], place: Index, word: &str) -> Vec<u8> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let mut runs: Vec<&[u8]> = text.chunk_by(|a, b| is_word(a) == is_word(b)).collect();
    let words: Vec<usize> = (0..runs.len()).filter(|&i| is_word(&runs[i][0])).collect();
    if !words.is_empty() {
        runs[*place.get(&words)] = word.as_bytes();
    }
    runs.concat()
}

fn damaged(bytes: &[u8], damages: &[Damage]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for damage in damages {
        let header_len = bytes
            .first_chunk()
            .map(|len| u64::from_le_bytes(*len) as usize);
        let header = header_len.and_then(|len| bytes[8..].split_at_checked(len));
        match (damage, header) {
            _ if bytes.is_empty() => {}
            (Damage::Byte(place, byte), _) => *place.get_mut(&mut bytes) = *byte,
            (Damage::Cut(place), _) => bytes.truncate(place.index(bytes.len())),
            (Damage::Word(place, word), None) => bytes = replace_word(&bytes, *place, word),
            (Damage::Word(place, word), Some((header, data))) => {
                let header = replace_word(header, *place, word);
                bytes = [&(header.len() as u64).to_le_bytes(), &header[..], data].concat();
            }
        }
    }
    bytes
}

#[test]
fn a_saved_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    holds(3000, damages(), |damages| {
        fs::write(&path, damaged(VERSION_1, &damages))?;
        let (variables, mut optimizer) = small(&Device::Cpu)?;
        if optimizer.load(&variables, &path).is_err() {
            let is_untouched = |v: &candle_core::Var| values(v).iter().all(|&value| value == 1.0);
            prop_assert!(optimizer.steps() == 0 && variables.all_vars().iter().all(is_untouched));
        }
        step(&variables, &mut optimizer, 1.0)?;
        Ok(())
    });
}

fn use_layer(weights: &Pretrained, variables: &VarMap) -> Result<()> {
    let vb = weights.var_builder(variables, DType::F32, &Device::Cpu)?;
    let layer = candle_fused::linear_no_bias(3, 2, vb.pp("layer.q_proj"))?;
    let y = layer.forward(&Tensor::ones(3, DType::F32, &Device::Cpu)?)?;
    y.backward().map(drop)
}

#[test]
fn weights_and_adapters() -> Result<()> {
    const FILES: [&str; 4] = [
        "shard.safetensors",
        "model.safetensors.index.json",
        "adapter_model.safetensors",
        "adapter_config.json",
    ];
    let folder = tempfile::tempdir()?;
    let path = |name| folder.path().join(name);
    random(0, (2, 3), DType::F32, &Device::Cpu)
        .save_safetensors("layer.q_proj.weight", path(FILES[0]))?;
    fs::write(
        path(FILES[1]),
        r#"{"weight_map": {"layer.q_proj.weight": "shard.safetensors"}}"#,
    )?;
    let weights = Pretrained::open(&folder)?.with_lora(LoraConfig::new(2, ["q_proj"]))?;
    let variables = VarMap::new();
    use_layer(&weights, &variables)?;
    weights.save_adapter(&variables, &folder)?;

    let load = || {
        let (weights, variables) = (
            Pretrained::open(&folder)?.with_adapter(&folder)?,
            VarMap::new(),
        );
        use_layer(&weights, &variables)?;
        weights.save_merged(&variables, path("merged"))
    };
    load()?;
    holds(2000, (select(&FILES), damages()), |(name, damages)| {
        let whole = fs::read(path(name))?;
        fs::write(path(name), damaged(&whole, &damages))?;
        let outcome = std::panic::catch_unwind(load);
        fs::write(path(name), whole)?;
        prop_assert!(outcome.is_ok());
        Ok(())
    });
    Ok(())
}
