//! `cp.async`. A copy lands when its thread waits for it.

use super::memory::{POISON, Place, global};
use super::race::{Kind, Stamp};
use super::state::Cluster;
use super::{Outcome, ensure};

pub struct ThreadCopy {
    target: Place,
    bytes: usize,
    data: [u8; 16],
    write: Stamp,
}

impl Cluster {
    pub fn cp_async(&mut self, target: usize, source: usize, bytes: u32, read: u32) -> Outcome {
        let (bytes, read) = (bytes as usize, read as usize);
        ensure!(read <= bytes, "a cp.async of {bytes} bytes cannot read {read}");
        let target = self.check_shared(target, bytes, bytes)?;
        let mut data = [0; 16];
        if read > 0 {
            self.check_alignment(source, bytes)?;
            self.touch_global(source, read, self.stamp(Kind::CopyRead))?;
            // SAFETY: just checked.
            data[..read].copy_from_slice(unsafe { global(source, read) });
        }
        let write = self.stamp(Kind::CpAsyncWrite).in_flight();
        self.touch(target, bytes, write)?;
        self.shared(target, bytes).fill(POISON);
        self.thread().copies.push(ThreadCopy { target, bytes, data, write });
        Ok(())
    }

    pub fn cp_async_commit(&mut self) -> Outcome {
        self.thread().copies.commit();
        Ok(())
    }

    pub fn cp_async_wait(&mut self, pending: u32) -> Outcome {
        while let Some(copy) = self.thread().copies.pop(pending) {
            let ThreadCopy { target, bytes, data, mut write } = copy;
            self.shared(target, bytes).copy_from_slice(&data[..bytes]);
            write.time = self.stamp(Kind::Write).time;
            self.record(target, bytes, write);
        }
        Ok(())
    }
}
