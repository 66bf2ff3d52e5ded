//! How a kernel's fault ends a launch.

/// An error describes a fault of the kernel, and ends the launch.
pub type Outcome<T = ()> = Result<T, String>;

/// Ends the launch with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}
pub(super) use ensure;
