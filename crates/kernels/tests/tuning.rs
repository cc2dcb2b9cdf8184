//! Tunings as text, tuning on a device, and a workspace on the wrong device.

use cubecl::client::Client;
use wavetile::{
    Arch, EpilogueSpec, Format, Output, Schedule, TensorView, Tiling,
    half::bf16,
    quant::{QuantizedTensor, Scheme},
};
use wavetile_emu::Emulator;
use wavetile_kernels::{Gemm, Tuning, quantize, reorder_weights};

const SHORTEST: &str = "tile=64x32,waves=4x1,depth=16,stages=3";
const K: usize = 256;

/// A GEMM whose result is K everywhere, and an output that holds -1.
fn ones(client: &Client) -> (Gemm, TensorView) {
    let a = TensorView::from_slice(client, &[bf16::ONE; 8 * K], &[8, K]).unwrap();
    let d = TensorView::from_slice(client, &[-1.0_f32; 64], &[8, 8]).unwrap();
    (Gemm::new(&a, &a.transpose().unwrap()), d)
}

#[test]
fn a_tuning_reads_back_from_its_text() {
    let tiling = Tiling {
        tile: [64, 32],
        waves: [4, 1],
        depth: 16,
        stages: 3,
    };
    let loose = " stages = 3, depth=16,\r\n waves=4x1, tile=64x32\r\n";
    for text in [SHORTEST, loose] {
        assert_eq!(text.parse::<Tuning>().unwrap(), tiling.into());
    }
    for (name, repacks) in [
        ("a", [true, false]),
        ("b", [false, true]),
        ("both", [true; 2]),
    ] {
        let text = format!("{SHORTEST},parts=5,resident=2,cluster=1x2,repack={name}");
        let tuning = Tuning {
            tiling,
            schedule: Schedule {
                parts: 5,
                resident: Some(2),
                cluster: [1, 2],
            },
            repacks,
        };
        assert_eq!(
            (text.parse().ok(), tuning.to_string()),
            (Some(tuning), text)
        );
    }
}

#[test]
fn bad_text_is_refused_with_the_field_at_fault() {
    let with = |more: &str| format!("{SHORTEST},{more}");
    for (text, cause) in [
        (String::new(), "tile"),
        ("tile=64x32,waves=4x1,depth=16".into(), "has no `stages`"),
        (
            SHORTEST.replace("64x32", "64"),
            "two numbers, as in `2x1`, for `tile`",
        ),
        (SHORTEST.replace("4x1", "4x1x1"), "for `waves`"),
        (with("parts=-1"), "a whole number for `parts`"),
        (with("parts=99999999999999999999"), "for `parts`"),
        (with("resident"), "for `resident`"),
        (with("repack=yes"), "`none`, `a`, `b` or `both`"),
        (with("split=2"), "split"),
        (with("depth=32"), "has `depth` twice"),
    ] {
        let message = text.parse::<Tuning>().unwrap_err().to_string();
        assert!(message.contains(cause), "`{text}`: {message}");
    }
}

#[test]
fn tuning_gives_a_candidate_and_leaves_the_product() {
    for arch in [Arch::Gfx942, Arch::Gfx1201, Arch::Sm90] {
        let client = Emulator::new(arch).client();
        let (gemm, d) = ones(&client);
        let gemm = gemm.with_workspace(&TensorView::empty(&client, Format::U8, &[4096]).unwrap());
        let spec = EpilogueSpec::new(Output::new(&d));
        let tuning = gemm.tune(&client, &spec).unwrap();
        assert!(gemm.candidates(&client, &spec).unwrap().contains(&tuning));
        assert_eq!(d.to_vec::<f32>(&client).unwrap(), [K as f32; 64]);
    }
}

#[test]
fn tuning_refuses_an_epilogue_that_reads_its_output() {
    let client = Emulator::new(Arch::Sm90).client();
    let (gemm, d) = ones(&client);
    let amax = TensorView::from_slice(&client, &[0.0_f32], &[1]).unwrap();
    let spec = EpilogueSpec::new(Output::new(&d));
    for spec in [spec.clone().beta(1.0, &d), spec.accumulated_amax(&amax)] {
        let message = gemm.tune(&client, &spec).unwrap_err().to_string();
        assert!(message.contains("an output of its own"), "{message}");
    }
    assert_eq!(d.to_vec::<f32>(&client).unwrap(), [-1.0; 64]);
}

#[test]
fn a_workspace_of_another_device_is_refused() {
    let [own, other] = [Arch::Sm90, Arch::Gfx942].map(|arch| Emulator::new(arch).client());
    let workspace = TensorView::from_slice(&other, &[7_u8; 1 << 14], &[1 << 14]).unwrap();
    let (gemm, d) = ones(&own);
    for more in ["parts=2", "repack=both"] {
        let tuning = format!("{SHORTEST},{more}").parse().unwrap();
        let gemm = gemm.clone().with_workspace(&workspace).tuned(tuning);
        let launched = gemm.launch(&own, &EpilogueSpec::new(Output::new(&d)));
        assert!(launched.unwrap_err().to_string().contains("another device"));
    }
    assert_eq!(d.to_vec::<f32>(&own).unwrap(), [-1.0; 64]);
    assert_eq!(workspace.to_vec::<u8>(&other).unwrap(), [7; 1 << 14]);
}

#[test]
fn amd_repacks_only_the_operand_whose_rows_are_off_alignment() {
    const SIDE: usize = 4096;
    for arch in [Arch::Gfx942, Arch::Gfx1201] {
        let client = Emulator::new(arch).recording().client();
        let rows = |pitch| {
            let whole = TensorView::empty(&client, Format::Bf16, &[SIDE, pitch]).unwrap();
            whole.slice(1, 0..SIDE - 1).unwrap()
        };
        let workspace = TensorView::empty(&client, Format::F32, &[SIDE, SIDE]).unwrap();
        let d = TensorView::empty(&client, Format::Bf16, &[SIDE, SIDE]).unwrap();
        for (pitch, expected) in [(SIDE, [false; 2]), (SIDE - 1, [true, false])] {
            let gemm = Gemm::new(&rows(pitch), &rows(SIDE).transpose().unwrap());
            let spec = EpilogueSpec::new(Output::new(&d));
            let candidates = gemm.with_workspace(&workspace).candidates(&client, &spec);
            assert_eq!(candidates.unwrap()[0].repacks, expected, "{arch}");
        }
    }
}

/// Each row of A, and each row of the weights, repeats one value that its format holds exactly.
#[test]
fn each_of_hoppers_tilings_multiplies_four_bit_weights() -> Result<(), wavetile::Error> {
    let (client, [m, n]) = (Emulator::new(Arch::Sm90).client(), [230, 72]);
    let of_a = Vec::from_iter((0..m).map(|row| row as f32));
    let of_b = Vec::from_iter((0..n).map(|row| [0.5, -3.0, 16.0, 0.75, -1.0][row % 5]));
    let rows = |values: &[f32]| {
        let elements = values.iter().flat_map(|&it| [bf16::from_f32(it); K]);
        TensorView::from_slice(&client, &Vec::from_iter(elements), &[values.len(), K])
    };
    let expected = of_a
        .iter()
        .flat_map(|a| of_b.iter().map(move |b| a * b * K as f32));
    let expected = Vec::from_iter(expected);

    let weights = QuantizedTensor::empty(&client, Scheme::MXFP4, &[n, K])?;
    quantize(&client, &rows(&of_b)?, &weights)?;
    let gemm = Gemm::quantized_weights(
        &rows(&of_a)?,
        &reorder_weights(&client, &weights)?.transpose()?,
    );
    let output = || TensorView::from_slice(&client, &vec![-1.0_f32; m * n], &[m, n]);
    let mut tunings = gemm.candidates(&client, &EpilogueSpec::new(Output::new(&output()?)))?;
    tunings.retain(|it| it.schedule.cluster == [1, 1]);
    assert!(tunings.len() >= 10, "{tunings:?}");
    for tuning in tunings {
        let d = output()?;
        gemm.clone()
            .tuned(tuning)
            .launch(&client, &EpilogueSpec::new(Output::new(&d)))?;
        assert!(d.to_vec::<f32>(&client)? == expected, "{tuning}");
    }
    Ok(())
}
