//! The instructions of a code object, as `llvm-objdump` reads them.

use std::{collections::HashSet, fmt, io::Write, ops::RangeInclusive, process::Command};

use super::rocm;
use crate::Error;

/// A code object's instructions, in address order. Counts are of the text, not of a run.
#[derive(Clone, Debug)]
pub struct Disassembly {
    lines: Vec<String>,
}

impl Disassembly {
    /// Disassembles a code object. It fails if there is no instruction, or a word that is none:
    /// LLVM writes such words for some intrinsics that the target lacks.
    pub fn new(code_object: &[u8]) -> Result<Self, Error> {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(code_object)?;
        let mut objdump = Command::new(rocm::program("llvm-objdump")?);
        let text = rocm::run(objdump.arg("--disassemble").arg(file.path()))?;
        let lines: Vec<_> = (text.lines())
            .filter_map(|line| line.strip_prefix('\t')?.split_once("//"))
            .map(|(instruction, _)| instruction.trim().to_owned())
            .collect();
        match lines.iter().find(|line| line.starts_with(['.', '<'])) {
            Some(line) => Err(Error::Undecodable(line.clone())),
            None if lines.is_empty() => Err(Error::NoKernels("llvm-objdump found no instruction")),
            None => Ok(Disassembly { lines }),
        }
    }

    /// The name of each instruction, such as `global_load_dwordx4`.
    pub fn mnemonics(&self) -> impl Iterator<Item = &str> {
        (self.lines.iter()).filter_map(|line| line.split_whitespace().next())
    }

    /// How many instructions have a name that starts with `prefix`.
    pub fn count(&self, prefix: &str) -> usize {
        self.mnemonics()
            .filter(|name| name.starts_with(prefix))
            .count()
    }

    /// How many are vector ALU instructions. RDNA's dual-issue pair is one.
    pub fn vector_alu(&self) -> usize {
        self.count("v_")
    }

    /// How many vector ALU instructions lead to the address of a load or a store whose name
    /// starts with one of `prefixes`, such as `ds_`. It follows registers back through the text,
    /// and so misses a step that a loop takes after its last access.
    pub fn addressing(&self, prefixes: &[&str]) -> usize {
        let mut wanted = HashSet::new();
        let mut count = 0;
        for line in self.lines.iter().rev() {
            let mut read = Vec::new();
            let mut leads_there = false;
            for instruction in line.split(" :: ") {
                let (name, operands) = instruction.split_once(' ').unwrap_or((instruction, ""));
                let mut operands = operands.split(", ").map(vector_registers);
                let stores = name.contains("_store") || name.contains("_write");
                let written = if stores {
                    None
                } else {
                    operands.next().flatten()
                };
                let before = wanted.len();
                wanted.retain(|register| !written.as_ref().is_some_and(|it| it.contains(register)));
                if prefixes.iter().any(|prefix| name.starts_with(prefix)) {
                    read.extend(operands.next().flatten());
                } else if name.starts_with("v_") && wanted.len() < before {
                    leads_there = true;
                    read.extend(operands.flatten());
                }
            }
            wanted.extend(read.into_iter().flatten());
            count += usize::from(leads_there);
        }
        count
    }

    /// The bytes per lane of each load from global memory.
    pub fn global_loads(&self) -> Vec<usize> {
        self.widths(&["global_load_", "buffer_load_", "flat_load_"])
    }

    /// The bytes per lane of each store to global memory.
    pub fn global_stores(&self) -> Vec<usize> {
        self.widths(&["global_store_", "buffer_store_", "flat_store_"])
    }

    fn widths(&self, prefixes: &[&str]) -> Vec<usize> {
        let kinds = (self.mnemonics())
            .filter_map(|name| prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)));
        // CDNA and RDNA spell the sizes differently.
        let bytes = |kind: &str| match kind {
            "dwordx4" | "b128" => 16,
            "dwordx3" | "b96" => 12,
            "dwordx2" | "b64" => 8,
            "dword" | "b32" => 4,
            _ if kind.contains("byte") || kind.ends_with('8') => 1,
            _ => 2,
        };
        kinds.map(bytes).collect()
    }
}

/// The registers of an operand such as `v3`, `v[4:7]` or `v2 offset:16`.
fn vector_registers(operand: &str) -> Option<RangeInclusive<usize>> {
    let numbers = operand
        .split(' ')
        .next()?
        .strip_prefix('v')?
        .trim_matches(['[', ']']);
    let (first, last) = numbers.split_once(':').unwrap_or((numbers, numbers));
    Some(first.parse().ok()?..=last.parse().ok()?)
}

impl fmt::Display for Disassembly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::Disassembly;

    #[test]
    fn only_what_leads_to_an_address_counts_as_addressing() {
        let lines = [
            "v_dual_lshrrev_b32 v1, 5, v0 :: v_dual_and_b32 v0, 31, v0", // both
            "v_mov_b32_e32 v2, 7",                                       // overwritten
            "v_lshl_add_u64 v[2:3], v[0:1], 4, s[4:5]",                  // global
            "global_load_b128 v[4:7], v[2:3], off",
            "v_add_f32_e32 v4, 1.0, v4",       // data
            "v_mul_u32_u24_e32 v2, 0x210, v1", // LDS
            "ds_store_b128 v2, v[4:7] offset:16",
            "v_add_nc_u32_e32 v8, 4, v2", // LDS
            "ds_load_b32 v8, v8 offset:528",
            "s_endpgm",
        ];
        let code = Disassembly {
            lines: lines.map(String::from).into(),
        };
        let counts =
            [&["ds_"][..], &["global_"], &["ds_", "global_"]].map(|it| code.addressing(it));
        assert_eq!((counts, code.vector_alu()), ([3, 2, 4], 6));
    }
}
