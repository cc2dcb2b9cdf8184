//! Runs the device suite on every device.
