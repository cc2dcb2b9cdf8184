//! Reads, converts and quantises safetensors files and model folders.
//!
//! [`Weights`] loads tensors onto a device, each with its scales. To write a new checkpoint, open a
//! [`Checkpoint`], make a [`Plan`] with [`Convert`], [`Quantize`] or [`Dequantize`], and write it.
//! Tensors stream through the device in blocks, so memory does not grow with the checkpoint.
//!
//! ```no_run
//! use wavetile::{Format, quant::{Block, Recipe, Scheme}};
//! use wavetile_checkpoint::{Checkpoint, Destination, Quantize};
//!
//! # let client = wavetile_emu::Emulator::new(wavetile::Arch::Gfx942).client();
//! let scheme = Scheme::new(Format::E4m3, Block::Row, Recipe::DEFAULT)?;
//! let plan = Quantize::new(scheme).plan(&Checkpoint::open("model")?)?;
//! let report = plan.write(&client, &Destination::new("model-fp8"), |_, _| {})?;
//! for change in &report.changes {
//!     println!("{}: {:?}", change.name, change.loss.error());
//! }
//! # anyhow::Ok(())
//! ```

mod checkpoint;
mod file;
mod folder;
mod layers;
mod plan;
mod quantized;
mod run;
mod scales;
mod weights;

pub use checkpoint::Checkpoint;
pub use glob::Pattern;
pub use plan::{Convert, Dequantize, Plan, Quantize};
pub use run::{Change, Destination, Loss, Operation, Report};
pub use weights::{Weight, Weights};
