//! Vector clocks, and the record of an access that they order.

use crate::program::Site;

/// A thread at a place in the code. Warps are numbered through the cluster.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub warp: usize,
    pub lane: usize,
    pub site: Site,
}

/// The time of an asynchronous access that has not completed. No clock reaches it.
pub const IN_FLIGHT: u32 = u32::MAX;

pub const WHOLE_WARP: u8 = u8::MAX;

/// A warp, a warp's tensor-core products, or the copies that complete on an mbarrier.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Agent(pub u16);

impl Agent {
    pub fn warp(warp: usize) -> Self {
        Self(3 * warp as u16)
    }

    pub fn products(warp: usize) -> Self {
        Self(3 * warp as u16 + 1)
    }

    pub fn mbarrier(index: usize) -> Self {
        Self(3 * index as u16 + 2)
    }
}

/// For each agent, the last of its times that has happened before some point.
#[derive(Clone, Default)]
pub struct Clock(Vec<u32>);

impl Clock {
    pub fn get(&self, agent: Agent) -> u32 {
        self.0.get(usize::from(agent.0)).copied().unwrap_or(0)
    }

    pub fn set(&mut self, agent: Agent, time: u32) {
        let index = usize::from(agent.0);
        self.0.resize(self.0.len().max(index + 1), 0);
        self.0[index] = time;
    }

    pub fn tick(&mut self, agent: Agent) {
        self.set(agent, self.get(agent) + 1);
    }

    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }
}

/// What an access does.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Read,
    WgmmaRead,
    TmaRead,
    CopyRead,
    Write,
    Atomic,
    CpAsyncWrite,
    TmaStoreWrite,
    TmaWrite,
    Send,
}

impl Kind {
    pub fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::WgmmaRead | Self::TmaRead | Self::CopyRead)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::WgmmaRead => "read by wgmma",
            Self::TmaRead => "read by a TMA store",
            Self::CopyRead => "read by a copy",
            Self::TmaStoreWrite => "write by a TMA store",
            Self::Write => "write",
            Self::Atomic => "atomic update",
            Self::CpAsyncWrite => "write by cp.async",
            Self::TmaWrite => "write by a TMA load",
            Self::Send => "write by st.async",
        }
    }
}

/// An access.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    pub time: u32,
    pub site: Site,
    pub agent: Agent,
    /// Which of a granule's bytes it touched.
    pub bytes: u16,
    pub warp: u16,
    pub lane: u8,
    pub kind: Kind,
}

impl Stamp {
    /// The same access, made by all lanes together.
    pub fn by_whole_warp(self) -> Self {
        Self { lane: WHOLE_WARP, ..self }
    }

    pub fn in_flight(self) -> Self {
        Self { time: IN_FLIGHT, ..self }
    }

    pub fn caller(&self) -> Caller {
        Caller { warp: self.warp.into(), lane: usize::from(self.lane) % 32, site: self.site }
    }
}

/// The history of 16 bytes.
#[derive(Clone, Copy, Default)]
pub struct Granule {
    pub writes: [Stamp; 4],
    pub reads: [Stamp; 4],
}

/// The granules that a range of bytes touches, each with the mask of its bytes.
pub fn granules(offset: usize, bytes: usize) -> impl Iterator<Item = (usize, u16)> {
    let end = offset + bytes;
    (offset / 16..end.div_ceil(16)).map(move |index| {
        let (from, to) = (offset.saturating_sub(16 * index), (end - 16 * index).min(16));
        (index, ((1u32 << to) - (1 << from)) as u16)
    })
}
