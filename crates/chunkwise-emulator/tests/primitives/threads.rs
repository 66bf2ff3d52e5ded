//! How lanes, warps and blocks work together.

use chunkwise_cuda::{Launch, Swizzle};

use crate::rig::{Params, Rig, assert_same, kernel};

pub fn lanes_shuffle_vote_and_reduce(rig: &Rig) {
    let mut random = fastrand::Rng::with_seed(2);
    let x: [u32; 32] = std::array::from_fn(|_| random.u32(..));
    let (input, out) = (rig.buffer(&x), rig.output(32));
    let params = Params::new(&[input.data, out.data], &[]);
    rig.launch(&kernel!("threads", "lanes"), Launch::new(1, 32, 0), params);
    let ballot = |vote: &dyn Fn(u32) -> bool| (0..32).map(|i| u32::from(vote(x[i])) << i).sum();
    let sum = |values: &[u32]| values.iter().fold(0u32, |sum, &x| sum.wrapping_add(x));
    let expected = |lane: usize| {
        [
            x[(3 * lane + 1) % 32],
            x[lane / 8 * 8 + 3],
            x[lane ^ 5],
            x[if lane % 16 < 3 { lane } else { lane - 3 }],
            x[if lane % 16 > 12 { lane } else { lane + 3 }],
            ballot(&|x| x % 2 == 1),
            1,
            sum(&x),
            *x.iter().max().unwrap(),
            sum(&x[lane / 16 * 16..][..16]),
            1,
            if lane < 20 { 0xfffff } else { u32::MAX },
        ]
    };
    assert_same("lanes", &out.read(), &(0..32).map(expected).collect::<Vec<_>>());
}

pub fn barriers_do_not_wait_for_warps_that_ended(rig: &Rig) {
    let out = rig.output::<[u32; 4]>(96);
    let params = Params::new(&[out.data], &[]);
    rig.launch(&kernel!("threads", "barriers"), Launch::new(1, 150, 4 * 97), params);
    let expected: Vec<_> = (0..96).map(|thread| [95 - thread, 48, 150, 1]).collect();
    assert_same("threads", &out.read(), &expected);
}

pub fn an_mbarrier_serves_round_after_round(rig: &Rig) {
    let out = rig.output::<u32>(96);
    let params = Params::new(&[out.data], &[]);
    rig.launch(&kernel!("threads", "rounds"), Launch::new(1, 96, 776), params);
    let expected: Vec<_> = (0..96).map(|thread| (thread + 5 * 33) % 96).collect();
    assert_same("numbers", &out.read(), &expected);
}

pub fn a_pipeline_of_roles_hands_over_every_stage(rig: &Rig) {
    const ROWS: usize = 7;
    let values: Vec<u16> = (0..128 * ROWS as u16).map(|i| i.wrapping_mul(7919)).collect();
    let (input, out) = (rig.buffer(&values), rig.output::<u32>(128));
    let map = rig.map(input.data, &[[128, 1, 128], [ROWS, 128, 1]], Swizzle::None).unwrap();
    let params = Params { map, ..Params::new(&[out.data], &[ROWS as i32]) };
    rig.launch(&kernel!("threads", "pipeline"), Launch::new(1, 384, 1152), params);
    let weighted = |row: usize, i: usize| (ROWS - row) as u32 * u32::from(values[128 * row + i]);
    let expected: Vec<u32> =
        (0..128).map(|i| (0..ROWS).map(|row| weighted(row, i)).sum()).collect();
    assert_same("sums", &out.read(), &expected);
}

pub fn blocks_hand_off_through_flags(rig: &Rig) {
    let (rows, flags) = (rig.output::<u32>(4 * 64), rig.output::<u32>(5));
    // SAFETY: those are the flags' bytes.
    unsafe { rig.device().zero(Default::default(), flags.data, 20) }.unwrap();
    let params = Params::new(&[rows.data, flags.data], &[]);
    rig.launch(&kernel!("threads", "hand_off"), Launch::new(4, 64, 0), params);
    let row = |block: u32| {
        (0..64).map(move |i| 3u32.pow(4 - block) * if block % 2 == 1 { i } else { 63 - i })
    };
    assert_same("rows", &rows.read(), &(0..4).flat_map(row).collect::<Vec<_>>());
    assert_eq!(flags.read(), [1, 1, 1, 1, 256]);
}

pub fn a_cluster_sends_arrives_and_multicasts(rig: &Rig) {
    let input = rig.buffer(&(0..3 * 64).collect::<Vec<u16>>());
    let map = rig.map(input.data, &[[64, 1, 64], [3, 64, 1], [1, 192, 1]], Swizzle::None).unwrap();
    for size in [2, 3, 16] {
        let out = rig.output::<u64>(3 * size * 64);
        let launch = Launch { cluster: size as u32, ..Launch::new(3 * size, 64, 384) };
        let params = Params { map, ..Params::new(&[out.data], &[size as i32]) };
        rig.launch(&kernel!("threads", "clustered"), launch, params);
        let expected = |index: usize| {
            let (cluster, rank, thread) = (index / 64 / size, index / 64 % size, index % 64);
            (((cluster * size + thread % size) << 32) + (rank << 16) + 64 * cluster + thread) as u64
        };
        assert_same("values", &out.read(), &(0..3 * size * 64).map(expected).collect::<Vec<_>>());
    }
}

pub fn a_dependent_launch_sees_the_earlier_kernel(rig: &Rig) {
    let (values, bits) = (rig.buffer(&[0u32; 32]), rig.buffer(&[1u32, 0, 1, 1]));
    for step in 0..4 {
        let launch = Launch { programmatic: true, ..Launch::new(1, 32, 0) };
        rig.launch(
            &kernel!("threads", "dependent"),
            launch,
            Params::new(&[values.data, bits.data], &[step]),
        );
    }
    assert_eq!(values.read(), [0b1011; 32]);
}
