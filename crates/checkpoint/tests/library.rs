//! What a Rust program does with the crate: it loads weights into a GEMM, and writes plans.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use cubecl::client::Client;
use safetensors::{Dtype, tensor::TensorView as Stored};
use wavetile::{
    Arch, Axis, EpilogueSpec, Format, Output, TensorView,
    float8::F8E4M3,
    quant::{Block, QuantizedTensor, Recipe, Scheme},
};
use wavetile_checkpoint::{Checkpoint, Convert, Destination, Plan, Quantize, Weight, Weights};
use wavetile_emu::Emulator;
use wavetile_kernels::Gemm;

fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|it| it.to_le_bytes()).collect()
}

fn save(path: &Path, name: &str, shape: &[usize], values: &[f32]) {
    let data = bytes(values);
    let tensor = Stored::new(Dtype::F32, shape.to_vec(), &data).unwrap();
    fs::write(
        path,
        safetensors::serialize([(name, tensor)], None).unwrap(),
    )
    .unwrap();
}

fn client() -> Client {
    Emulator::new(Arch::Gfx942).client()
}

const NAME: &str = "layers.0.up_proj.weight";

/// Returns the path of a model folder that has one weight.
fn save_model(scratch: &Path, shape: &[usize], weight: &[f32]) -> anyhow::Result<PathBuf> {
    let model = scratch.join("model");
    fs::create_dir(&model)?;
    fs::write(model.join("config.json"), "{}")?;
    save(&model.join("model.safetensors"), NAME, shape, weight);
    Ok(model)
}

fn plan(model: &Path, block: Block) -> anyhow::Result<Plan> {
    let scheme = Scheme::new(Format::E4m3, block, Recipe::DEFAULT.with_power_of_two())?;
    Quantize::new(scheme).plan(&Checkpoint::open(model)?)
}

#[test]
fn a_quantised_folder_loads_straight_into_a_gemm_on_both_wave_sizes() -> anyhow::Result<()> {
    for (block, n, k) in [
        (Block::SQUARE_128, 256, 384),
        (Block::SQUARE_128, 128, 128),
        (Block::Row, 256, 384),
    ] {
        // Each block has its own power of two, and fp8 holds every value exactly.
        let mut random = fastrand::Rng::with_seed(0);
        let value = |at: usize| {
            f32::from(random.i8(-8..=8)) * (1 << (at / k / 128 * 3 + at % k / 128)) as f32
        };
        let weight: Vec<_> = (0..n * k).map(value).collect();
        let scratch = tempfile::tempdir()?;
        let (model, fp8) = (
            save_model(scratch.path(), &[n, k], &weight)?,
            scratch.path().join("fp8"),
        );
        plan(&model, block)?.write(&client(), &Destination::new(&fp8), |_, _| {})?;

        for arch in [Arch::Gfx942, Arch::Gfx1201] {
            let client = Emulator::new(arch).client();
            let Weight::Quantized(loaded) = Weights::open(&fp8)?.load(&client, NAME)? else {
                anyhow::bail!("the weight has no scales");
            };
            assert_eq!(loaded.scheme().block(), block);
            let ones = TensorView::from_slice(&client, &vec![F8E4M3::ONE; k], &[1, k])?;
            let unit = TensorView::from_slice(&client, &vec![1_f32; k / 128], &[1, k / 128])?;
            let a =
                QuantizedTensor::new(&ones, &unit, loaded.scheme().with_block(Block::ROW_128)?)?;
            let (b, result) = (
                loaded.transpose()?,
                TensorView::empty(&client, Format::F32, &[1, n])?,
            );
            let spec = EpilogueSpec::new(Output::new(&result));
            match block {
                Block::Row => Gemm::new(&ones, b.codes())
                    .launch(&client, &spec.scales(Axis::Columns, b.scales()))?,
                _ => Gemm::quantized(&a, &b).launch(&client, &spec)?,
            }
            let sums: Vec<f32> = weight.chunks(k).map(|row| row.iter().sum()).collect();
            assert_eq!(result.to_vec::<f32>(&client)?, sums);
        }

        let rotated = r#"{"quantization_config": {"transform_config": {"config_groups": 1}}}"#;
        fs::write(fp8.join("config.json"), rotated)?;
        let refusal = Weights::open(&fp8)?.load(&client(), NAME).unwrap_err();
        assert!(format!("{refusal:#}").contains("rotated"));
    }
    Ok(())
}

#[test]
fn a_tokenizer_that_is_replaced_during_the_run_is_an_error() -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let (model, fp8) = (
        save_model(scratch.path(), &[1, 1], &[1.])?,
        scratch.path().join("fp8"),
    );
    fs::write(model.join("tokenizer.json"), "old")?;
    let before = plan(&model, Block::Row)?;
    fs::write(model.join("tokenizer.json"), "newer")?;
    let refusal = before.write(&client(), &Destination::new(&fp8), |_, _| {});
    assert!(format!("{:#}", refusal.unwrap_err()).contains("was changed"));
    assert_eq!(scratch.path().read_dir()?.count(), 1);
    Ok(())
}

#[test]
fn an_input_is_read_as_it_was_opened_or_not_at_all() -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let [input, other, output] = ["in", "other", "out"].map(|name| scratch.path().join(name));
    let plan = || Convert::new(Format::F32).plan(&Checkpoint::open(&input)?);
    save(&input, "x", &[1], &[1.]);
    let before = plan()?;
    save(&other, "x", &[1], &[2.]);
    fs::rename(&other, &input)?;
    before.write(&client(), &Destination::new(&output), |_, _| {})?;
    assert!(fs::read(&output)?.ends_with(&bytes(&[1.])));

    let before = plan()?;
    save(&input, "x", &[2], &[3., 4.]);
    let refusal = before.write(&client(), &Destination::new(&other), |_, _| {});
    assert!(format!("{:#}", refusal.unwrap_err()).contains("was changed"));
    assert!(!other.exists());
    Ok(())
}

#[test]
fn a_header_that_would_pass_the_limit_is_not_written() -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let [input, output] = ["in", "out"].map(|name| scratch.path().join(name));
    // The name of the scales takes it over 100 MB.
    let text = HashMap::from([("text".to_owned(), "x".repeat(100_000_000 - 200))]);
    let tensor = Stored::new(Dtype::F32, vec![1, 1], &[0; 4])?;
    fs::write(
        &input,
        safetensors::serialize([("w".repeat(80), tensor)], Some(text))?,
    )?;
    let quantize = Quantize::new(Scheme::new(Format::E4m3, Block::Row, Recipe::DEFAULT)?);
    let plan = quantize.plan(&Checkpoint::open(&input)?)?;
    let refusal = plan.write(&client(), &Destination::new(&output), |_, _| {});
    assert!(format!("{:#}", refusal.unwrap_err()).contains("its header would take"));
    assert!(!output.exists());
    Ok(())
}
