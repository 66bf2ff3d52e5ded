//! Small tests of the PTX wrappers and built-ins, against values computed here. Each runs as
//! `emulated::NAME` and as `gpu::NAME`, which keeps the emulation honest. `emulated::faults` runs
//! wrong kernels.

#![cfg(target_os = "linux")]

mod copies;
mod products;
mod rig;
mod threads;
mod values;

/// Makes a test of each case, on the rigs that `Rig::$kind` gives.
macro_rules! cases {
    ($kind:ident) => {
        cases! { $kind:
            values::conversions_round_to_nearest_even,
            values::pairs_are_multiplied_and_added_with_one_rounding,
            values::the_larger_magnitudes_of_pairs_ignore_nan,
            values::special_functions_are_close_and_flush_subnormals,
            values::built_ins_treat_edge_values_as_cuda_does,
            threads::lanes_shuffle_vote_and_reduce,
            threads::barriers_do_not_wait_for_warps_that_ended,
            threads::an_mbarrier_serves_round_after_round,
            threads::a_pipeline_of_roles_hands_over_every_stage,
            threads::blocks_hand_off_through_flags,
            threads::a_cluster_sends_arrives_and_multicasts,
            threads::a_dependent_launch_sees_the_earlier_kernel,
            copies::wide_stores_are_made_only_where_wanted,
            copies::wide_loads_keep_their_words_in_order,
            copies::cp_async_copies_and_fills_with_zeros,
            copies::runs_of_bytes_are_loaded_sent_and_stored,
            copies::tma_loads_swizzle_and_fill_with_zeros,
            copies::tma_stores_undo_the_swizzle_and_clip,
            copies::bad_tensor_maps_are_refused,
            products::mma_multiplies_loaded_matrices,
            products::mma_multiplies_operands_rounded_to_tf32,
            products::matrices_are_stored_and_transposed,
            products::wgmma_multiplies_swizzled_tiles_in_every_form,
            products::wgmma_follows_descriptors_of_every_swizzle,
        }
    };
    ($kind:ident: $($module:ident::$case:ident,)*) => {$(
        #[test]
        fn $case() {
            crate::rig::Rig::$kind().iter().for_each(crate::$module::$case);
        }
    )*};
}

mod emulated {
    mod faults;

    cases!(emulated);
}

mod gpu {
    cases!(gpu);
}
