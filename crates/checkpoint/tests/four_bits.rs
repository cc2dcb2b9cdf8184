//! Four-bit weights load into a GEMM, and tensors of several jobs are cut and joined rightly.

use std::{fs, path::Path};

use anyhow::{Result, bail};
use half::bf16;
use safetensors::{
    Dtype::{self, BF16, F8_E4M3, F32, I32, I64, U8},
    SafeTensors,
    tensor::TensorView as Stored,
};
use wavetile::{Arch, EpilogueSpec, Format, Output, TensorView, quant::Scheme};
use wavetile_checkpoint::{Checkpoint, Dequantize, Destination, Quantize, Weight, Weights};
use wavetile_emu::Emulator;
use wavetile_kernels::{Gemm, dequantize};

/// The value of an e2m1 code, as the OCP specification lists them.
fn e2m1(code: u8) -> f32 {
    [0., 0.5, 1., 1.5, 2., 3., 4., 6.][usize::from(code & 7)] * [1., -1.][usize::from(code >> 3)]
}

fn nibble(bytes: &[u8], at: usize) -> u8 {
    bytes[at / 2] >> (at % 2 * 4) & 0xF
}

fn random(count: usize, least: u8, most: u8) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| random.u8(least..=most)).collect()
}

fn halves(values: impl Iterator<Item = f32>) -> Vec<u8> {
    values
        .flat_map(|it| bf16::from_f32(it).to_le_bytes())
        .collect()
}

/// The tensors that hold the weight `l.weight`, and its values as N x K, which bf16 holds exactly.
struct Sample {
    tensors: Vec<(&'static str, Dtype, Vec<usize>, Vec<u8>)>,
    values: Vec<f32>,
}

impl Sample {
    fn gpt_oss(experts: &[usize], n: usize, k: usize) -> Sample {
        let count = experts.iter().product::<usize>() * n * k;
        let (codes, scales) = (random(count / 2, 0, 255), random(count / 32, 125, 129));
        let scale = |at: usize| 2_f32.powi(i32::from(scales[at / 32]) - 127);
        Sample {
            values: (0..count)
                .map(|at| e2m1(nibble(&codes, at)) * scale(at))
                .collect(),
            tensors: vec![
                (
                    "l.weight_blocks",
                    U8,
                    [experts, &[n, k / 32, 16]].concat(),
                    codes,
                ),
                (
                    "l.weight_scales",
                    U8,
                    [experts, &[n, k / 32]].concat(),
                    scales,
                ),
            ],
        }
    }

    /// With a multiplier of 2, 4 and so on for each expert.
    fn modelopt(experts: &[usize], n: usize, k: usize) -> Sample {
        let matrices = experts.iter().product::<usize>();
        let count = matrices * n * k;
        // These e4m3 codes are 1 to 1.875, in steps of an eighth.
        let (codes, scales) = (random(count / 2, 0, 255), random(count / 16, 0x38, 0x3F));
        let multiplier = |matrix: usize| (2 << matrix) as f32;
        let scale = |at: usize| f32::from(scales[at / 16] - 0x30) / 8. * multiplier(at / n / k);
        let multipliers = (0..matrices).flat_map(|it| multiplier(it).to_le_bytes());
        Sample {
            values: (0..count)
                .map(|at| e2m1(nibble(&codes, at)) * scale(at))
                .collect(),
            tensors: vec![
                ("l.weight", U8, [experts, &[n, k / 2]].concat(), codes),
                (
                    "l.weight_scale",
                    F8_E4M3,
                    [experts, &[n, k / 16]].concat(),
                    scales,
                ),
                (
                    "l.weight_scale_2",
                    F32,
                    experts.to_vec(),
                    multipliers.collect(),
                ),
            ],
        }
    }

    /// Asymmetric, in groups of 32.
    fn int4(n: usize, k: usize) -> Sample {
        let groups = k / 32;
        let (codes, scales) = (random(n * k / 2, 0, 255), random(n * groups, 1, 8));
        let zeros = random(n.div_ceil(8) * groups * 4, 0, 255);
        let value = |at: usize| {
            let (row, group) = (at / k, at % k / 32);
            let zero = nibble(&zeros, (row / 8 * groups + group) * 8 + row % 8);
            (f32::from(nibble(&codes, at)) - f32::from(zero)) * f32::from(scales[at / 32])
        };
        Sample {
            values: (0..n * k).map(value).collect(),
            tensors: vec![
                ("l.weight_packed", I32, vec![n, k / 8], codes),
                (
                    "l.weight_scale",
                    BF16,
                    vec![n, groups],
                    halves(scales.into_iter().map(f32::from)),
                ),
                (
                    "l.weight_zero_point",
                    I32,
                    vec![n.div_ceil(8), groups],
                    zeros,
                ),
                (
                    "l.weight_shape",
                    I64,
                    vec![2],
                    [n, k].map(|it| (it as i64).to_le_bytes()).concat(),
                ),
            ],
        }
    }

    fn save(&self, path: &Path) -> Result<()> {
        let views = (self.tensors.iter()).map(|(name, dtype, shape, bytes)| {
            (name, Stored::new(*dtype, shape.clone(), bytes).unwrap())
        });
        Ok(fs::write(path, safetensors::serialize(views, None)?)?)
    }
}

/// The bytes of `l.weight` once the file at `path` is dequantised to bf16.
fn dequantised(path: &Path) -> Result<Vec<u8>> {
    let (client, output) = (
        Emulator::new(Arch::Gfx942).client(),
        path.with_extension("back"),
    );
    let plan = Dequantize::new(Format::Bf16)?.plan(&Checkpoint::open(path)?)?;
    plan.write(&client, &Destination::new(&output), |_, _| {})?;
    let file = fs::read(output)?;
    Ok(SafeTensors::deserialize(&file)?
        .tensor("l.weight")?
        .data()
        .to_vec())
}

#[test]
fn each_layout_loads_straight_into_a_gemm() -> Result<()> {
    let (n, k, client) = (19, 96, Emulator::new(Arch::Gfx942).client());
    let input: Vec<_> = random(k, 0, 7).into_iter().map(bf16::from).collect();
    let a = TensorView::from_slice(&client, &input, &[1, k])?;
    for sample in [
        Sample::gpt_oss(&[], n, k),
        Sample::modelopt(&[], n, k),
        Sample::int4(n, k),
    ] {
        let file = tempfile::NamedTempFile::new()?;
        sample.save(file.path())?;
        let Weight::Quantized(weight) = Weights::open(file.path())?.load(&client, "l.weight")?
        else {
            bail!("the weight has no scales");
        };
        let result = TensorView::empty(&client, Format::F32, &[1, n])?;
        Gemm::quantized_weights(&a, &weight.transpose()?)
            .launch(&client, &EpilogueSpec::new(Output::new(&result)))?;
        let dot = |row: &[f32]| row.iter().zip(&input).map(|(w, x)| w * x.to_f32()).sum();
        let expected: Vec<f32> = sample.values.chunks(k).map(dot).collect();
        assert_eq!(result.to_vec::<f32>(&client)?, expected);
    }
    Ok(())
}

#[test]
fn experts_load_as_n_by_k_and_block_scales_load_as_plain_tensors() -> Result<()> {
    let (lengths, client) = ([2, 3, 64], Emulator::new(Arch::Gfx1201).client());
    let file = tempfile::NamedTempFile::new()?;
    for sample in [Sample::gpt_oss(&[2], 3, 64), Sample::modelopt(&[2], 3, 64)] {
        sample.save(file.path())?;
        let Weight::Quantized(weight) = Weights::open(file.path())?.load(&client, "l.weight")?
        else {
            bail!("the weight has no scales");
        };
        let result = TensorView::empty(&client, Format::F32, &lengths)?;
        dequantize(&client, &weight, &result)?;
        assert_eq!(result.to_vec::<f32>(&client)?, sample.values);
    }
    let scales = Weights::open(file.path())?.load(&client, "l.weight_scale")?;
    assert!(matches!(scales, Weight::Plain(view) if view.format() == Format::E4m3));
    Ok(())
}

/// A job holds 2^21 elements, or twice that if it transposes.
#[test]
fn weights_of_several_jobs_are_dequantised_with_their_own_scales() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    // The second job of the integers starts at row 2114, inside a word of zero points.
    let samples = [Sample::int4(2125, 992), Sample::modelopt(&[3], 720, 1024)];
    for (number, sample) in samples.iter().enumerate() {
        let path = scratch.path().join(number.to_string());
        sample.save(&path)?;
        assert!(dequantised(&path)? == halves(sample.values.iter().copied()));
    }
    let (n, k, path) = (4100, 1056, scratch.path().join("gpt-oss"));
    let sample = Sample::gpt_oss(&[1], n, k);
    sample.save(&path)?;
    assert!(dequantised(&path)? == halves((0..n * k).map(|at| sample.values[at % n * k + at / n])));
    Ok(())
}

#[test]
fn the_tensor_scale_comes_from_every_job_of_a_tensor() -> Result<()> {
    let (n, k, scratch) = (2050, 1024, tempfile::tempdir()?);
    // Each block has a 6, and the last row has the largest block scale, so nothing is rounded.
    let codes = random(n * k, 0, 7);
    let value = |at: usize| {
        let scale = if at / k == n - 1 {
            448
        } else {
            1 + at / 16 % 7
        };
        e2m1(if at % 16 == 3 { 7 } else { codes[at] }) * scale as f32
    };
    let (bytes, [input, output]) = (
        halves((0..n * k).map(value)),
        ["in", "q"].map(|it| scratch.path().join(it)),
    );
    let tensor = Stored::new(BF16, vec![n, k], &bytes)?;
    fs::write(
        &input,
        safetensors::serialize([("l.weight", tensor)], None)?,
    )?;
    let plan = Quantize::new(Scheme::NVFP4).plan(&Checkpoint::open(&input)?)?;
    let client = Emulator::new(Arch::Gfx942).client();
    let report = plan.write(&client, &Destination::new(&output), |_, _| {})?;
    assert_eq!(report.changes[0].loss.error(), Some(0.));
    assert!(dequantised(&output)? == bytes);
    Ok(())
}
