//! `chunkwise run` refuses a file or reads a consistent layer from it, and never panics.

#![no_main]
#![allow(dead_code, reason = "only the command's reader is used")]

#[path = "../../crates/chunkwise-cli/src/file.rs"]
mod file;
#[path = "../../crates/chunkwise-cli/src/host.rs"]
mod host;
#[path = "../../crates/chunkwise-cli/src/layer.rs"]
mod layer;

use chunkwise_fuzz::Choices;

const DTYPES: [(&str, usize); 7] =
    [("F32", 4), ("BF16", 2), ("F16", 2), ("I32", 4), ("I64", 8), ("F64", 8), ("BOOL", 1)];

/// A file that is nearly a layer's, since random bytes seldom get past the header.
fn compose(choices: &Choices<'_>) -> Option<Vec<u8>> {
    let [batch, tokens, key_heads, heads, key_dim, value_dim, taps, offsets] =
        [(); 8].map(|()| choices.size());
    let keys = key_heads.wrapping_mul(key_dim).wrapping_mul(2);
    let channels = keys.wrapping_add(heads.wrapping_mul(value_dim));
    let tensors: [(&str, &[usize], &[usize]); 9] = [
        ("qkv", &[batch, tokens, channels], &[]),
        ("conv_weight", &[channels, taps], &[]),
        ("conv_bias", &[channels], &[]),
        ("a", &[batch, tokens, heads], &[]),
        ("b", &[batch, tokens, heads], &[]),
        ("A_log", &[heads], &[]),
        ("dt_bias", &[heads], &[]),
        ("head_dims", &[2], &[key_dim, value_dim]),
        ("cu_seqlens", &[offsets], &[0, choices.size(), tokens, tokens]),
    ];
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for (name, shape, integers) in tensors {
        if choices.rarely() || name == "cu_seqlens" && !choices.flag() {
            continue;
        }
        let usual = if integers.is_empty() { &DTYPES[..3] } else { &DTYPES[3..5] };
        let (dtype, size) = choices.pick(if choices.rarely() { &DTYPES } else { usual });
        let (shape, start) = (choices.near(shape), data.len());
        let bytes = shape.iter().fold(size, |bytes, &len| bytes.wrapping_mul(len));
        (bytes <= 1 << 16).then_some(())?;
        data.extend(integers.iter().flat_map(|x| x.to_le_bytes().into_iter().take(size)));
        data.resize(start + bytes, 0);
        let span = [start, data.len()];
        entries.push(format!(
            r#""{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":{span:?}}}"#
        ));
    }
    let header = format!("{{{}}}", entries.join(","));
    let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    while choices.flag() {
        let place = (choices.below(256) << 8 | choices.below(256)) % bytes.len();
        bytes[place] = choices.byte();
    }
    Some(bytes)
}

fn read(bytes: &[u8]) -> anyhow::Result<()> {
    let layer = layer::Layer::read(&mut file::Contents::parse(bytes)?)?;
    let sizes = layer.sizes;
    assert_eq!(layer.qkv.shape, [sizes.batch, sizes.tokens, sizes.channels()], "{layer}");
    assert!(layer.sequences().all(|x| x.start <= x.end && x.end <= sizes.batch * sizes.tokens));
    for tensor in [&layer.qkv, &layer.conv_weight, &layer.a, &layer.b, &layer.a_log] {
        tensor.view().unwrap();
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = read(bytes);
    let _ = compose(&Choices::new(bytes)).map(|bytes| read(&bytes));
});
