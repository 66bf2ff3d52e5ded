//! A GPU that runs nothing, but holds each launch to the driver's limits.

use chunkwise_core::Result;
use chunkwise_cuda::{Facts, Gpu, Kernel, Launch, Stream, TensorMap, TensorMapSpec};

pub struct Idle(pub Facts);

impl Gpu for Idle {
    fn facts(&self) -> Facts {
        self.0
    }

    fn tensor_map(&self, _: &TensorMapSpec) -> Result<TensorMap> {
        Ok(TensorMap([0; 16]))
    }

    unsafe fn launch(
        &self,
        _: Stream,
        kernel: &Kernel,
        launch: &Launch,
        _: *const u8,
    ) -> Result<()> {
        let fits = (1..=1024).contains(&launch.threads)
            && launch.shared_bytes <= self.0.shared_bytes
            && launch.blocks <= i32::MAX as u32
            && launch.blocks.is_multiple_of(launch.cluster);
        assert!(fits, "{kernel}: {launch:?}");
        Ok(())
    }

    unsafe fn zero(&self, _: Stream, _: *mut u8, _: usize) -> Result<()> {
        Ok(())
    }
}
