//! A kernel with the size of its blocks, and the kernels that do not work on tiles.

use chunkwise_core::{DType, Result};

use super::params::{CHUNK_LEN, FinishParams, KeysParams, Params};
use crate::attention::tf32;
use crate::{Arch, Cuda, Kernel, Launch};

pub(super) const TF32_NAME: &str = "attention_backward_tf32";
/// The channels of one block of `tf32/gradients.cu`.
pub(super) const TF32_CHANNELS: usize = 64;
/// The heads of a block of `finish.cu`.
pub(super) const FINISHED_HEADS: usize = 8;

pub(super) struct Step {
    pub kernel: Kernel,
    pub threads: usize,
    pub shared_bytes: usize,
    /// Whether the kernel starts with `follow_earlier_kernels`.
    pub follows: bool,
}

impl Step {
    pub fn new(kernel: Kernel, threads: usize, shared_bytes: usize) -> Self {
        let kernel = kernel.int("kThreads", threads).int("kChunkLen", CHUNK_LEN);
        Self { kernel, threads, shared_bytes, follows: true }
    }

    /// Queues it on that many `blocks`, in clusters of `cluster`.
    ///
    /// # Safety
    /// As for [`Cuda::launch`].
    pub unsafe fn launch<P>(
        &self,
        cuda: &Cuda<'_>,
        blocks: usize,
        cluster: usize,
        params: &P,
    ) -> Result<()> {
        let launch = Launch {
            cluster: cluster as u32,
            programmatic: self.follows && cuda.gpu.facts().arch >= Arch::HOPPER,
            ..Launch::new(blocks, self.threads as u32, self.shared_bytes as u32)
        };
        // SAFETY: the caller's contract.
        unsafe { cuda.launch(&self.kernel, &launch, params) }
    }

    pub fn tf32_scan(variant: &tf32::Variant) -> Self {
        let name = "attention_backward_tf32_scan";
        let kernel = Kernel::new::<Params>(name, "attention/backward/tf32/scan.cu");
        Self {
            follows: false,
            ..Self::new(variant.configure(kernel), tf32::THREADS, variant.shared_bytes())
        }
    }

    pub fn tf32_gradients(variant: &tf32::Variant, arch: Arch) -> Self {
        const SHARED_BYTES: usize = 94 << 10;
        let kernel = Kernel::new::<Params>(TF32_NAME, "attention/backward/tf32/gradients.cu")
            .int("kResidentBlocks", if arch == Arch::HOPPER { 2 } else { 1 })
            .int("kSharedBytes", SHARED_BYTES);
        Self { follows: false, ..Self::new(variant.with_types(kernel), 256, SHARED_BYTES) }
    }

    /// For keys that are padded to `key_dim`, and value heads' shares of type `share`.
    pub fn keys(key_dim: usize, share: DType, aligned: bool) -> Self {
        let name = "attention_backward_keys";
        let kernel = Kernel::new::<KeysParams>(name, "attention/backward/finish/keys.cu")
            .int("kKeyDim", key_dim)
            .alias("Share", share)
            .flag("kAligned", aligned);
        Self::new(kernel, 256, 0)
    }

    pub fn finish() -> Self {
        const SHARED_BYTES: usize = 5 << 10;
        let name = "attention_backward_finish";
        let kernel = Kernel::new::<FinishParams>(name, "attention/backward/finish/finish.cu");
        Self::new(kernel.int("kSharedBytes", SHARED_BYTES), 32 * FINISHED_HEADS, SHARED_BYTES)
    }
}

pub(super) fn samples(arch: Arch) -> [Step; 5] {
    let [_, usual, _] = tf32::Variant::samples(arch);
    [
        Step::tf32_scan(&usual),
        Step::tf32_gradients(&usual, arch),
        Step::keys(256, DType::BF16, true),
        Step::keys(64, DType::F32, false),
        Step::finish(),
    ]
}
