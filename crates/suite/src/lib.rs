//! The wavetile device suite: cases that run unchanged on every device.
