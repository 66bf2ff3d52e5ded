//! The command as users run it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn floats(shape: &[usize], value: f32) -> (Dtype, Vec<usize>, Vec<u8>) {
    (Dtype::F32, shape.to_vec(), value.to_le_bytes().repeat(shape.iter().product()))
}

fn integers(values: &[i64]) -> (Dtype, Vec<usize>, Vec<u8>) {
    (Dtype::I64, vec![values.len()], values.iter().flat_map(|x| x.to_le_bytes()).collect())
}

/// Four tokens and two value heads of 1 x 1. The conv gives 32 everywhere, so q = k = 1 after the
/// norm and v = 32. Beta is 0.5, and so is the decay.
fn layer() -> Tensors {
    let tensors = [
        ("qkv", floats(&[1, 4, 4], 16.0)),
        ("conv_weight", floats(&[4, 1, 1], 1.5)),
        ("conv_bias", floats(&[4], 8.0)),
        ("a", floats(&[1, 4, 2], 1.0)),
        ("b", floats(&[1, 4, 2], 0.0)),
        ("A_log", floats(&[2], 0.0)),
        ("dt_bias", floats(&[2], -1.0)),
        ("head_dims", integers(&[1, 1])),
    ];
    tensors.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect()
}

fn changed(name: &str, tensor: (Dtype, Vec<usize>, Vec<u8>)) -> Tensors {
    let mut tensors = layer();
    tensors.insert(name.to_owned(), tensor);
    tensors
}

fn serialize(tensors: &Tensors) -> Vec<u8> {
    let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// A folder to run in, which holds the file `in`.
struct Folder(TempDir);

impl Folder {
    fn with(input: &[u8]) -> Self {
        let folder = Self(TempDir::new().unwrap());
        fs::write(folder.path("in"), input).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_chunkwise"));
        command.args(arguments).current_dir(&self.0);
        command
    }

    /// What it prints on success, or else its error.
    fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let output = self.command(arguments).output().unwrap();
        let [out, error] = [output.stdout, output.stderr].map(|x| String::from_utf8(x).unwrap());
        match output.status.code() {
            Some(0) => Ok(out),
            Some(1) => Err(error),
            _ => panic!("{}: {error}", output.status),
        }
    }

    /// Requires a refusal that leaves `out` and the rest of the folder alone, and returns it.
    fn refusal(&self) -> String {
        fs::write(self.path("out"), "precious").unwrap();
        let error = self.run(&["run", "in", "-o", "out"]).unwrap_err();
        assert_eq!(fs::read(self.path("out")).unwrap(), b"precious");
        assert_eq!(fs::read_dir(&self.0).unwrap().count(), 2);
        error
    }

    #[track_caller]
    fn assert_result(&self, name: &str, shape: &[usize], expected: &[f32]) {
        let bytes = fs::read(self.path("out")).unwrap();
        let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        assert_eq!((tensor.dtype(), tensor.shape()), (Dtype::F32, shape));
        let actual: Vec<f32> = bytemuck::pod_collect_to_vec(tensor.data());
        assert!(actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 1e-4), "{actual:?}");
    }
}

#[test]
fn the_built_in_layer_is_checked_and_timed() {
    let text = Folder::with(b"").run(&["run"]).unwrap();
    assert!(text.contains("16 key and 32 value heads of 128 x 128, bf16"), "{text}");
    for operation in ["conv ", "attention "] {
        let row = text.lines().find(|line| line.starts_with(operation)).unwrap();
        assert!(row.contains("% of ") && (row.contains(" ms") || row.contains(" µs")), "{text}");
        let other = if row.contains("_bf16") { "multiply-adds" } else { "dot products" };
        assert!(!row.contains(other), "{text}");
    }
    assert!(text.contains("agrees with the f64 reference"), "{text}");
}

#[test]
fn a_file_gives_the_known_answer() {
    let folder = Folder::with(&serialize(&layer()));
    fs::write(folder.path("out"), "older").unwrap();
    folder.run(&["run", "in", "-o", "out"]).unwrap();
    let expected = [16.0, 20.0, 21.0, 21.25].map(|x| [x; 2]);
    folder.assert_result("out", &[1, 4, 2, 1], expected.as_flattened());
    folder.assert_result("state", &[1, 2, 1, 1], &[21.25; 2]);
}

#[test]
fn beta_scale_multiplies_beta() {
    let folder = Folder::with(&serialize(&changed("beta_scale", floats(&[], 2.0))));
    folder.run(&["run", "in", "-o", "out"]).unwrap();
    folder.assert_result("out", &[1, 4, 2, 1], &[32.0; 8]);
}

/// One token and one head of 96 x 192 have as many channels as with a head of 128 x 128.
#[test]
fn head_dims_tell_apart_heads_with_equal_channels() {
    let mut tensors = layer();
    tensors.remove("conv_bias");
    let shapes = [("qkv", &[1, 1, 384][..]), ("conv_weight", &[384, 1]), ("a", &[1, 1, 1])];
    let shapes =
        shapes.into_iter().chain([("b", &[1, 1, 1][..]), ("A_log", &[1]), ("dt_bias", &[1])]);
    tensors.extend(shapes.map(|(name, shape)| (name.to_owned(), floats(shape, 1.0))));
    tensors.insert("head_dims".to_owned(), integers(&[96, 192]));
    let text = Folder::with(&serialize(&tensors)).run(&["run", "in"]).unwrap();
    assert!(text.contains("heads of 96 x 192") && !text.contains("assumed"), "{text}");
    tensors.remove("head_dims");
    let text = Folder::with(&serialize(&tensors)).run(&["run", "in"]).unwrap();
    assert!(text.contains("assumed heads of 128 x 128"), "{text}");
}

#[test]
fn a_nan_outside_the_sample_fails_the_check() {
    for (name, element, place) in [
        ("qkv", 11, "the conv has values that are not finite, first at [0, 2, 3] of its output"),
        ("b", 5, "the attention has values that are not finite, first at [0, 2, 1, 0]"),
    ] {
        let mut tensors = changed("cu_seqlens", integers(&[0, 1, 3, 4]));
        tensors.get_mut(name).unwrap().2[4 * element..][..4]
            .copy_from_slice(&f32::NAN.to_le_bytes());
        let error = Folder::with(&serialize(&tensors)).refusal();
        assert!(error.contains(place), "{error}");
    }
}

#[test]
fn packed_sequences_start_afresh_and_padding_is_zero() {
    let folder = Folder::with(&serialize(&changed("cu_seqlens", integers(&[0, 0, 2, 3]))));
    folder.run(&["run", "in", "-o", "out"]).unwrap();
    let expected = [16.0, 20.0, 16.0, 0.0].map(|x| [x; 2]);
    folder.assert_result("out", &[1, 4, 2, 1], expected.as_flattened());
    folder.assert_result("state", &[3, 2, 1, 1], &[0.0, 0.0, 20.0, 20.0, 16.0, 16.0]);
    let mode = |name| fs::metadata(folder.path(name)).unwrap().permissions();
    assert_eq!(mode("out"), mode("in"));
}

#[test]
fn a_damaged_or_missing_file_is_named() {
    let whole = serialize(&layer());
    let longer = [&whole[..], b"x"].concat();
    for bytes in
        [&[][..], b"some text, not tensors", &whole[..40], &whole[..whole.len() - 1], &longer]
    {
        let error = Folder::with(bytes).refusal();
        assert!(error.starts_with("error: cannot use in: it is damaged"), "{error}");
    }
    let error = Folder::with(b"").run(&["run", "absent"]).unwrap_err();
    assert!(error.starts_with("error: cannot use absent: "), "{error}");
}

#[test]
fn a_missing_tensor_is_named() {
    for name in ["qkv", "conv_weight", "a", "b", "A_log", "dt_bias"] {
        let mut tensors = layer();
        tensors.remove(name);
        let error = Folder::with(&serialize(&tensors)).refusal();
        assert!(error.contains(&format!("`{name}` is missing")), "{error}");
    }
}

#[test]
fn a_misshapen_or_mistyped_tensor_is_named() {
    let mut cases = vec![
        ("qkv", floats(&[1, 4, 5], 0.0)),
        ("qkv", floats(&[1, 4, 2], 0.0)),
        ("qkv", floats(&[1, 0, 4], 0.0)),
        ("conv_weight", floats(&[4, 17], 0.0)),
        ("conv_weight", floats(&[4, 2, 1], 0.0)),
        ("a", floats(&[1, 4, 3], 0.0)),
        ("b", floats(&[1, 3, 2], 0.0)),
        ("beta_scale", floats(&[], 3.0)),
        ("beta_scale", floats(&[2], 1.0)),
        ("head_dims", integers(&[0, 1])),
        ("head_dims", integers(&[1, 1025])),
        ("head_dims", integers(&[1])),
        ("cu_seqlens", integers(&[0, 5])),
        ("cu_seqlens", integers(&[0, 3, 2])),
        ("cu_seqlens", integers(&[0])),
        ("cu_seqlens", integers(&[])),
    ];
    for name in ["qkv", "conv_weight", "conv_bias", "a", "b", "A_log", "dt_bias"] {
        let wrong = [floats(&[], 0.0), floats(&[3], 0.0), floats(&[1; 9], 0.0), integers(&[0, 0])];
        cases.extend(wrong.map(|tensor| (name, tensor)));
    }
    cases.extend(["head_dims", "cu_seqlens"].map(|name| (name, floats(&[2], 1.0))));
    for (name, tensor) in cases {
        let error = Folder::with(&serialize(&changed(name, tensor))).refusal();
        assert!(error.starts_with(&format!("error: cannot use in: `{name}` ")), "{name}: {error}");
    }
}

#[test]
fn a_failed_check_is_an_error_and_writes_nothing() {
    let error = Folder::with(&serialize(&changed("b", floats(&[1, 4, 2], f32::NAN)))).refusal();
    assert!(error.contains("the attention has values that are not finite"), "{error}");

    // Outputs of about 1e-7 are finite, but f16 has only a bit or two for them.
    let tiny = chunkwise::f16::from_f32(2e-7).to_le_bytes().repeat(16);
    let mut tensors = changed("qkv", (Dtype::F16, vec![1, 4, 4], tiny));
    tensors.remove("conv_bias");
    let error = Folder::with(&serialize(&tensors)).refusal();
    assert!(error.contains("the check failed: the conv is off by"), "{error}");
}

#[test]
fn an_unfit_destination_is_refused() {
    let input = serialize(&layer());
    let folder = Folder::with(&input);
    let mut cases =
        vec![("in", "the input"), ("./in", "the input"), (".", "regular"), ("no/out", "no folder")];
    #[cfg(unix)]
    for (link, to, reason) in [("link", "in", "the input"), ("loose", "nothing", "a link")] {
        std::os::unix::fs::symlink(to, folder.path(link)).unwrap();
        cases.push((link, reason));
    }
    for (out, reason) in cases {
        let error = folder.run(&["run", "in", "-o", out]).unwrap_err();
        assert!(
            error.contains(&format!("cannot write {out}: ")) && error.contains(reason),
            "{error}"
        );
    }
    assert_eq!(fs::read(folder.path("in")).unwrap(), input);
}

#[test]
fn names_from_a_file_stay_text() {
    const SHOWN: &str = r"\u{1b}[2J\nforged";
    let bytes = serialize(&changed("\u{1b}[2J\nforged", floats(&[1], 0.0)));
    let text = Folder::with(&bytes).run(&["run", "in"]).unwrap();
    assert!(text.contains(&format!("unused  `{SHOWN}`")), "{text}");

    let header = br#"{"\u001b[2J\nforged":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}}"#;
    let damaged = [&(header.len() as u64).to_le_bytes()[..], header, &[0, 0]].concat();
    let error = Folder::with(&damaged).refusal();
    assert!(error.contains(SHOWN) && error.lines().count() == 1, "{error}");
}

#[test]
fn the_doctor_says_why_no_gpu_is_used() {
    let folder = Folder::with(b"");
    let mut command = folder.command(&["doctor"]);
    command.env("CUDA_VISIBLE_DEVICES", "").env("CHUNKWISE_NVRTC", "no-such-nvrtc");
    let output = command.env("CHUNKWISE_CACHE_DIR", "in/cache").output().unwrap();
    assert!(output.status.success());
    let text = String::from_utf8(output.stdout).unwrap();
    let finding = |label| text.lines().find_map(|line| line.strip_prefix(label)).unwrap().trim();
    assert_eq!(finding("runs on"), "cpu");
    assert!(finding("because").contains("driver"), "{text}");
    assert!(finding("compiler").contains("no-such-nvrtc"), "{text}");
    assert!(finding("cache").contains("cannot be written"), "{text}");
}

#[test]
fn warmup_lists_the_kernels_of_the_described_model() {
    let folder = Folder::with(b"");
    let list = |arguments: &str| {
        folder.run(&Vec::from_iter(["warmup", "--list"].into_iter().chain(arguments.split(' '))))
    };
    let usual = list("--arch 90,80").unwrap();
    for (start, wanted) in [
        ("sm_90a attention_hopper", true),
        ("sm_90a step_fused", true),
        ("sm_80 attention_general", true),
        ("sm_80 attention_hopper", false),
        ("sm_90a projection", false),
    ] {
        assert_eq!(usual.lines().any(|line| line.starts_with(start)), wanted, "{start}: {usual}");
    }
    let conv = "--arch 90 --operations causal_conv --conv-width 7 --conv-activation none";
    assert!(list(conv).unwrap().lines().all(|line| line.contains(" kWidth=7 kSilu=false")));
    let error = list("--arch 90 --key-heads 5").unwrap_err();
    assert!(error.contains("`value_heads` must be a multiple of `key_heads`"), "{error}");
}

#[test]
fn warmup_fills_the_cache_without_a_gpu_or_says_why_not() {
    let folder = Folder::with(b"");
    let warmup = |cache: &str, arch: &[&str]| {
        let mut command = folder.command(&["warmup", "--operations", "sample", "--dtype", "f32"]);
        command.args(arch).env("CHUNKWISE_CACHE_DIR", cache).env("CUDA_VISIBLE_DEVICES", "");
        let output = command.output().unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let (succeeded, text) = warmup("cache", &[]);
    assert!(!succeeded && text.contains("`--arch` can name one"), "{text}");
    if let Err(error) = chunkwise_cuda::runtime::Nvrtc::get() {
        return eprintln!("SKIPPED the rest: {error}");
    }
    let (succeeded, text) = warmup("in/cache", &["--arch", "80"]);
    assert!(!succeeded && text.contains("in/cache cannot be written"), "{text}");
    for outcome in ["sm_80: 2 compiled", "sm_80: 0 compiled"] {
        let (succeeded, text) = warmup("cache", &["--arch", "80"]);
        assert!(succeeded && text.contains(outcome), "{text}");
        assert_eq!(fs::read_dir(folder.path("cache")).unwrap().count(), 2);
    }
}
