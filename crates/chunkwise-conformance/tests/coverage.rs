//! Keeps every kernel within reach of the emulated cases.

use std::collections::BTreeSet;
use std::path::PathBuf;

use chunkwise_cuda::{Arch, catalogue};

#[test]
#[ignore = "scripts/test-kernels runs it after the emulated cases"]
fn every_entry_point_has_been_launched() {
    let folder = std::env::var_os("CHUNKWISE_EMULATOR_LAUNCHED").map(PathBuf::from);
    let folder = folder.expect("CHUNKWISE_EMULATOR_LAUNCHED must be set as it was for the cases");
    let kernels = [Arch::HOPPER, Arch::AMPERE].into_iter().flat_map(catalogue);
    let missing: BTreeSet<_> =
        kernels.map(|x| x.name).filter(|x| !folder.join(x).exists()).collect();
    assert!(missing.is_empty(), "no emulated case launches {missing:?}");
}
