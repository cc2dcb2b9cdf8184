//! `wavetile compile`: writes the source or the code object of a ready kernel, with no GPU.

use std::{
    fs,
    io::Write,
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use cubecl::client::Client;
use wavetile::{
    Arch, EpilogueSpec, Format, Output,
    quant::{Block, QuantizedTensor, Scheme, TensorDivisor},
};
use wavetile_inspect::{
    Error,
    compile::{Compiler, Launch, Source, placeholder, record},
    main_loop::Report,
};
use wavetile_kernels::{Attention, Gemm};

use super::convert::Conversion;
use crate::BadUsage;

/// The shape that `compile convert` uses. Any large, aligned, dense matrix gets the same kernel.
const LENGTHS: [usize; 2] = [4096, 4096];

/// Compile a kernel for a target, with no GPU, and report its main loop
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    kernel: Kernel,
}

#[derive(clap::Subcommand)]
enum Kernel {
    /// The kernel that converts a large, aligned, dense matrix
    Convert {
        /// The type to read
        #[arg(long, value_name = "TYPE")]
        from: Format,
        #[command(flatten)]
        conversion: Conversion,
        #[command(flatten)]
        product: Product,
    },
    /// The GEMM of a linear layer: A is stored M x K, and B is stored N x K
    Gemm {
        #[command(flatten)]
        layer: Layer,
        #[command(flatten)]
        product: Product,
    },
    /// Causal attention on dense sequences, with 32 query heads and 8 key heads
    Attention {
        #[command(flatten)]
        heads: Heads,
        #[command(flatten)]
        product: Product,
    },
}

#[derive(clap::Args)]
struct Layer {
    /// The type of both operands, or of A alone with `--weights`
    #[arg(long, value_name = "TYPE")]
    from: Format,
    /// The type of B [default: that of A]
    #[arg(long, value_name = "TYPE")]
    weights: Option<Format>,
    /// The blocks of B that share a scale: mx, nv, row, 1x128 or 128x128 [default: B has no scales]
    #[arg(long, value_name = "SCALE")]
    scale: Option<Block>,
    /// B's four-bit codes are in the order that `reorder_weights` writes
    #[arg(long, requires = "scale")]
    reordered: bool,
    /// The type of the result
    #[arg(long, value_name = "TYPE", default_value = "bf16")]
    to: Format,
    /// The problem size to choose the kernel for
    #[arg(long, value_name = "MxNxK", default_value = "8192x8192x8192", value_parser = shape)]
    shape: [usize; 3],
}

impl Layer {
    fn launch(&self, client: &Client) -> Result<(), wavetile::Error> {
        let [m, n, k] = self.shape;
        let a = placeholder(client, self.from, &[m, k])?;
        let b = placeholder(client, self.weights.unwrap_or(self.from), &[n, k])?;
        let gemm = match self.scale {
            None => Gemm::new(&a, &b.transpose()?),
            Some(block) => {
                let codes = if self.reordered { b.reordered()? } else { b };
                let scheme = Scheme::usual(codes.format(), block)?;
                let scales =
                    placeholder(client, scheme.scale_format(), &block.scale_lengths(&[n, k]))?;
                let divisor = TensorDivisor(placeholder(client, Format::F32, &[1])?).into();
                let divisor = scheme.has_tensor_scale().then_some(&divisor);
                let weights = QuantizedTensor::from_parts(&codes, &scales, None, divisor, scheme)?;
                Gemm::quantized_weights(&a, &weights.transpose()?)
            }
        };
        let result = placeholder(client, self.to, &[m, n])?;
        gemm.launch(client, &EpilogueSpec::new(Output::new(&result)))
    }
}

#[derive(clap::Args)]
struct Heads {
    /// The type of the queries and the result: f16 or bf16
    #[arg(long, value_name = "TYPE")]
    from: Format,
    /// The type of the keys and the values [default: that of the queries]
    #[arg(long, value_name = "TYPE")]
    cache: Option<Format>,
    /// The number of queries, the number of keys and the head dimension to choose the kernel for
    #[arg(long, value_name = "QxKxD", default_value = "8192x8192x128", value_parser = shape)]
    shape: [usize; 3],
}

impl Heads {
    fn launch(&self, client: &Client) -> Result<(), wavetile::Error> {
        let [queries, keys, depth] = self.shape;
        let [q, result] =
            [(); 2].map(|()| placeholder(client, self.from, &[1, 32, queries, depth]));
        let cache = placeholder(
            client,
            self.cache.unwrap_or(self.from),
            &[1, 8, keys, depth],
        )?;
        (Attention::new(&q?, &cache, &cache).causal()).launch(client, &result?)
    }
}

fn shape(text: &str) -> Result<[usize; 3], &'static str> {
    let length = |text: &str| text.parse().ok().map(NonZeroUsize::get);
    let lengths: Option<Vec<_>> = text.split(['x', 'X']).map(length).collect();
    (lengths.and_then(|lengths| lengths.try_into().ok()))
        .ok_or("expected three positive numbers, such as 16x4096x14336")
}

#[derive(clap::Args)]
struct Product {
    #[arg(long, value_name = "ARCH", help = format!("One of {}", Arch::ALL.map(|it| it.info().name).join(", ")))]
    target: Arch,
    /// What to write
    #[arg(long, value_enum)]
    emit: Emit,
    /// The compiler for `object` and `asm` [default: the first that is installed and knows ARCH]
    #[arg(long, value_parser = compiler_names())]
    compiler: Option<Compiler>,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Emit {
    /// HIP C++
    Hip,
    /// CUDA C++, for NVIDIA's targets
    Cuda,
    /// An AMD code object
    Object,
    /// The disassembly of that code object
    Asm,
}

fn compiler_names() -> impl TypedValueParser<Value = Compiler> {
    PossibleValuesParser::new(Compiler::ALL.map(Compiler::name)).try_map(|name| {
        let named = Compiler::ALL
            .into_iter()
            .find(|compiler| compiler.name() == name);
        named.ok_or("no such compiler")
    })
}

pub fn run(arguments: Arguments, out: &mut dyn Write) -> Result<()> {
    let (Kernel::Convert { product, .. }
    | Kernel::Gemm { product, .. }
    | Kernel::Attention { product, .. }) = &arguments.kernel;
    if product.target.is_amd() == matches!(product.emit, Emit::Cuda) {
        let cause =
            anyhow!("--emit cuda is for NVIDIA's targets, and hip, object and asm are for AMD's");
        return Err(cause.context(BadUsage));
    }
    let launches = record(product.target, |client| match &arguments.kernel {
        Kernel::Convert {
            from, conversion, ..
        } => {
            let source = placeholder(client, *from, &LENGTHS)?;
            conversion
                .launch(client, &source, conversion.transposes(LENGTHS.len()))
                .map(drop)
        }
        Kernel::Gemm { layer, .. } => Ok(layer.launch(client)?),
        Kernel::Attention { heads, .. } => Ok(heads.launch(client)?),
    })?;
    let [launch] = &launches[..] else {
        bail!("this job takes {} launches, not one", launches.len());
    };
    emit(launch, product, out)
}

fn emit(launch: &Launch, product: &Product, out: &mut dyn Write) -> Result<()> {
    let &Product {
        target,
        emit,
        compiler,
        ..
    } = product;
    if let Emit::Hip | Emit::Cuda = emit {
        let source = Source::new(launch)?;
        write(&product.output, source.text.as_bytes())?;
        return Ok(writeln!(out, "{}", source.needs)?);
    }
    let compiler = compiler.map_or_else(|| Compiler::for_target(target), Ok)?;
    let object = compiler.compile(launch).context(compiler)?;
    match emit {
        Emit::Asm => write(
            &product.output,
            object.disassemble()?.to_string().as_bytes(),
        )?,
        _ => write(&product.output, &object.bytes)?,
    }
    let (needs, kernel) = (&object.needs, &object.kernel);
    writeln!(
        out,
        "{needs}\ncompiled by {compiler}: {} VGPRs, {} SGPRs, {} bytes of scratch\n",
        kernel.vgprs, kernel.sgprs, kernel.scratch
    )?;
    match Report::of_launch(launch, &object) {
        // Only the report needs a disassembler, so a missing one does not fail the command.
        Err(lack @ Error::MissingTool(_)) => writeln!(out, "the main loop's report {lack}")?,
        report => write!(out, "{}", report?)?,
    }
    Ok(())
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    fs::write(path, bytes).with_context(|| path.display().to_string())
}
