//! The wavetile command line.
