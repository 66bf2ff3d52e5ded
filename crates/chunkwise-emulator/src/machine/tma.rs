//! TMA. A load is a transfer on an mbarrier. A store leaves shared memory when its thread waits for
//! it, and reaches global memory when its cluster ends.

use std::ptr::with_exposed_provenance;
use std::slice;

use super::clock::Kind;
use super::memory::global;
use super::outcome::{Outcome, ensure};
use super::spaces::Place;
use super::state::{Cluster, lanes_of};
use super::units::Store;
use crate::tensor_map::{Map, swizzled};

/// Swizzles a box that starts at `offset` in shared memory, or undoes that.
fn permute(data: &[u8], offset: usize, map: &Map) -> Vec<u8> {
    let vector = |start| &data[swizzled(offset + start, map.swizzle) - offset..][..16];
    (0..data.len()).step_by(16).map(vector).collect::<Vec<_>>().concat()
}

impl Cluster {
    /// Checks a copy's operands, and gives its map, its coordinates and its place.
    fn check_box(
        &self,
        map: usize,
        at: usize,
        rank: u32,
        shared: usize,
    ) -> Outcome<(Map, [i64; 5], Place)> {
        let params = &self.grid.params;
        let in_params = params.start <= map && map + size_of::<Map>() <= params.end;
        ensure!(in_params, "a tensor map must stay in the kernel's parameters");
        // SAFETY: the map is in the parameters, and the stand-in passes an array of `rank` coordinates.
        let (map, given) = unsafe {
            let map = slice::from_raw_parts(with_exposed_provenance(map), size_of::<Map>());
            (map, slice::from_raw_parts(with_exposed_provenance::<i32>(at), rank as usize))
        };
        let map = Map::decode(map).ok_or("the tensor map was never encoded")?;
        ensure!(map.rank == rank, "a map of {} axes is given {rank} coordinates", map.rank);
        let at = std::array::from_fn(|axis| given.get(axis).map_or(0, |&x| i64::from(x)));
        let is_aligned = at[0] * map.element_bytes() as i64 % 16 == 0;
        ensure!(is_aligned, "the box at {given:?} does not start on 16 bytes");
        Ok((map, at, self.check_shared(shared, map.box_bytes(), 128)?))
    }

    pub fn tma_load(
        &mut self,
        target: usize,
        map: usize,
        at: usize,
        rank: u32,
        barrier: usize,
        blocks: u32,
    ) -> Outcome {
        let (map, at, target) = self.check_box(map, at, rank, target)?;
        let mut data = vec![0; map.box_bytes()];
        for run in map.runs(at) {
            let bytes = run.bytes.len();
            self.touch_global(run.address, bytes, self.stamp(Kind::CopyRead))?;
            // SAFETY: just checked.
            data[run.bytes].copy_from_slice(unsafe { global(run.address, bytes) });
        }
        let data = permute(&data, target.offset, &map);
        for rank in lanes_of(if blocks == 0 { 1 << target.rank } else { blocks }) {
            let barrier = self.find_mbarrier(barrier, rank)?;
            self.start_transfer(Place { rank, ..target }, data.clone(), barrier, Kind::TmaWrite)?;
        }
        Ok(())
    }

    pub fn tma_store(&mut self, map: usize, at: usize, rank: u32, source: usize) -> Outcome {
        let (map, at, source) = self.check_box(map, at, rank, source)?;
        ensure!(at.iter().all(|&x| x >= 0), "a TMA store cannot start at {at:?}");
        let (bytes, read) = (map.box_bytes(), self.stamp(Kind::TmaRead).in_flight());
        self.touch(source, bytes, read)?;
        let data = permute(self.shared(source, bytes), source.offset, &map);
        let write = self.stamp(Kind::TmaStoreWrite).in_flight();
        for run in map.with_whole_vectors().runs(at) {
            self.touch_global(run.address, run.bytes.len(), write)?;
            self.writes.push((run.address, data[run.bytes].into()));
        }
        self.thread().stores.push(Store { source, bytes, read });
        Ok(())
    }

    /// Checks the operands of a copy of a run of bytes, and gives its place.
    fn check_run(&self, shared: usize, global: usize, bytes: usize) -> Outcome<Place> {
        ensure!(bytes.is_multiple_of(16), "a bulk copy cannot have {bytes} bytes");
        self.check_alignment(global, 16)?;
        self.check_shared(shared, bytes, 16)
    }

    pub fn bulk_load(
        &mut self,
        target: usize,
        source: usize,
        bytes: u32,
        barrier: usize,
    ) -> Outcome {
        let bytes = bytes as usize;
        let target = self.check_run(target, source, bytes)?;
        self.touch_global(source, bytes, self.stamp(Kind::CopyRead))?;
        // SAFETY: just checked.
        let data = unsafe { global(source, bytes) }.into();
        let barrier = self.find_mbarrier(barrier, target.rank)?;
        self.start_transfer(target, data, barrier, Kind::TmaWrite)
    }

    pub fn bulk_store(&mut self, target: usize, source: usize, bytes: u32) -> Outcome {
        let (bytes, read) = (bytes as usize, self.stamp(Kind::TmaRead).in_flight());
        let source = self.check_run(source, target, bytes)?;
        self.touch(source, bytes, read)?;
        self.touch_global(target, bytes, self.stamp(Kind::TmaStoreWrite).in_flight())?;
        let data = self.shared(source, bytes).to_vec();
        self.writes.push((target, data));
        self.thread().stores.push(Store { source, bytes, read });
        Ok(())
    }

    pub fn tma_store_commit(&mut self) -> Outcome {
        self.thread().stores.commit();
        Ok(())
    }

    pub fn tma_store_wait(&mut self, pending: u32) -> Outcome {
        while let Some(Store { source, bytes, mut read }) = self.thread().stores.pop(pending) {
            read.time = self.stamp(Kind::Read).time;
            self.record(source, bytes, read);
        }
        Ok(())
    }

    /// Two stores to one address are unordered, so the older one is applied last, to expose a
    /// kernel that relies on their order.
    pub fn finish_stores(&mut self) {
        while let Some((address, data)) = self.writes.pop() {
            // SAFETY: the store's hook checked it.
            unsafe { global(address, data.len()) }.copy_from_slice(&data);
        }
    }
}
