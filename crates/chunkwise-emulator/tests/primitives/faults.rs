//! Wrong kernels, which the emulation must catch.
