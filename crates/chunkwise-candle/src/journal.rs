//! A pool's journal.

use candle_core::{Result, Tensor};
use chunkwise::{FlushJournal, JournalOptions};

use crate::arguments::Arguments;
use crate::borrowed::Borrowed;

/// The latest updates of each slot of a [`Pool`](crate::Pool): see [`chunkwise::Journal`].
///
/// Calls change its tensors in place, so a clone is the same journal.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Journal {
    /// The keys, updates, log-decays and cursors. The first axis of each is the slot.
    pub tensors: [Tensor; 4],
}

impl Journal {
    /// An empty journal for the pool `states`.
    pub fn new(states: &Tensor, options: JournalOptions) -> Result<Self> {
        Arguments::default().read("states", states).borrow(|of| {
            let [keys, updates, log_decays, cursors] =
                options.specs(of.view(states)?)?.map(|spec| of.zeros(&spec));
            Ok(Self::from_tensors([keys?, updates?, log_decays?, cursors?]))
        })
    }

    /// A journal in the caller's memory. The call that is given it checks that it fits the pool.
    pub fn from_tensors(tensors: [Tensor; 4]) -> Self {
        Self { tensors }
    }

    /// [`chunkwise::flush_journal`]: folds the entries of `slots`, by default all, into `states`.
    pub fn flush(&self, states: &Tensor, slots: Option<&Tensor>) -> Result<()> {
        let arguments = Arguments::default().written("states", states).indices("slots", slots);
        self.list(arguments).borrow(|of| {
            let call =
                FlushJournal::new(of.view_mut(states)?, self.views(of)?, of.optional(slots)?)?;
            of.run_plan(call.plan(&of.context())?)
        })
    }

    pub(crate) fn list<'a>(&'a self, arguments: Arguments<'a>) -> Arguments<'a> {
        (chunkwise::Journal::NAMES.into_iter().zip(&self.tensors))
            .fold(arguments, |arguments, (name, tensor)| arguments.written(name, tensor))
    }

    pub(crate) fn views<'b>(
        &self,
        of: &'b Borrowed<'_>,
    ) -> chunkwise::Result<chunkwise::Journal<'b>> {
        let [keys, updates, log_decays, cursors] = self.tensors.each_ref().map(|x| of.view_mut(x));
        Ok(chunkwise::Journal::new([keys?, updates?, log_decays?, cursors?]))
    }
}
