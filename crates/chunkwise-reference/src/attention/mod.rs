//! Linear attention. For each token of each value head, with `S` of shape `[K, V]`:
//!
//! ```text
//! S <- diag(exp(log_decay)) S
//! S <- S + k v^T                    without beta
//! S <- S + beta k (v - S^T k)^T     with beta
//! o  = scale S^T q + skip * v
//! ```
//!
//! Where k, v and beta have an axis of updates, the update is made for each of them in turn.

mod backward;
mod forward;

pub use backward::{AttentionGradients, TermSizes};
pub use forward::{Attention, Gate};
