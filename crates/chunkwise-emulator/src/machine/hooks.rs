//! The functions that the headers under `include/` declare with `CW_HOOK`. Pointers come as
//! addresses.

use super::fiber::serve;
use crate::program::Hooks;

macro_rules! hooks {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        /// Each hook's name and address. It calls the cluster's method of that name.
        pub fn hooks() -> Hooks {
            vec![$({
                unsafe extern "C" fn hook(site: usize, $($argument: $type),*) $(-> $result)? {
                    // SAFETY: only kernels get this function's address.
                    unsafe { serve(site, |cluster| cluster.$name($($argument),*)) }
                }
                (stringify!($name), hook as *const ())
            }),*]
        }
    };
}

hooks! {
    access(address: usize, bytes: usize, write: bool);
    before_atomic(address: usize);
    atomic(address: usize, bytes: usize);
    misaligned(address: usize, alignment: u32);
    trap(reason: usize);
    shared_memory() -> usize;
    shared_address(address: usize) -> u32;
    flag_release(flag: usize, value: u32);
    flag_acquire(flag: usize, least: u32);
    wait_for_earlier_kernels();
    async_proxy_fence();

    coordinate(which: u32) -> u32;
    exchange(lanes: u32, operands: usize);
    sync_warp(lanes: u32);
    set_registers(registers: u32, grow: bool);

    sync_block();
    named_barrier(id: u32, threads: u32, wait: bool);
    cluster_arrive();
    cluster_wait();

    mbarrier_init(barrier: usize, arrivals: u32);
    mbarrier_arrive(barrier: usize, expected_bytes: u32);
    mbarrier_try_wait(barrier: usize, parity: u32) -> bool;
    mbarrier_parity(barrier: usize) -> u32;
    cluster_mbarrier_arrive(barrier: usize, expected_bytes: u32, rank: u32);
    cluster_copy(target: usize, source: usize, bytes: u32, barrier: usize, rank: u32);
    cluster_send(place: usize, value: usize, bytes: u32, barrier: usize, rank: u32);

    cp_async(target: usize, source: usize, source_bytes: u32);
    cp_async_commit();
    cp_async_wait(pending: u32);

    tma_load(target: usize, map: usize, at: usize, rank: u32, barrier: usize, blocks: u32);
    tma_store(map: usize, at: usize, rank: u32, source: usize);
    bulk_load(target: usize, source: usize, bytes: u32, barrier: usize);
    bulk_store(target: usize, source: usize, bytes: u32);
    tma_store_commit();
    tma_store_wait(pending: u32);

    mma(operands: usize);
    mma_tf32(operands: usize);
    load_matrices(operands: usize);
    store_matrices(operands: usize);
    transpose_matrix(operands: usize);

    wgmma(operands: usize);
    wgmma_commit();
    wgmma_wait(pending: u32);
}
