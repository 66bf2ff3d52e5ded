//! `cp.async`. A copy lands when its thread waits for it.

use super::clock::Kind;
use super::memory::global;
use super::outcome::{Outcome, ensure};
use super::spaces::POISON;
use super::state::Cluster;
use super::units::ThreadCopy;

const BYTES: usize = 16;

impl Cluster {
    pub fn cp_async(&mut self, target: usize, source: usize, read: u32) -> Outcome {
        let read = read as usize;
        ensure!(read <= BYTES, "a cp.async of {BYTES} bytes cannot read {read}");
        let target = self.check_shared(target, BYTES, BYTES)?;
        let mut data = [0; BYTES];
        if read > 0 {
            self.check_alignment(source, BYTES)?;
            self.touch_global(source, read, self.stamp(Kind::CopyRead))?;
            // SAFETY: just checked.
            data[..read].copy_from_slice(unsafe { global(source, read) });
        }
        let write = self.stamp(Kind::CpAsyncWrite).in_flight();
        self.touch(target, BYTES, write)?;
        self.shared(target, BYTES).fill(POISON);
        self.thread().copies.push(ThreadCopy { target, data, write });
        Ok(())
    }

    pub fn cp_async_commit(&mut self) -> Outcome {
        self.thread().copies.commit();
        Ok(())
    }

    pub fn cp_async_wait(&mut self, pending: u32) -> Outcome {
        while let Some(copy) = self.thread().copies.pop(pending) {
            let ThreadCopy { target, data, mut write } = copy;
            self.shared(target, BYTES).copy_from_slice(&data);
            write.time = self.stamp(Kind::Write).time;
            self.record(target, BYTES, write);
        }
        Ok(())
    }
}
