//! Reads a model's config.json, and changes its quantisation without reformatting the rest of the
//! text.

use std::{collections::VecDeque, fs, iter, ops::Range, path::Path};

use anyhow::{Context, Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Deserializer, Value};

/// Loaders look for a quantisation under these keys, at the top and in the configs of the models
/// within, such as `text_config` or `llm_config`.
const QUANTIZATION: [&str; 2] = ["quantization_config", "compression_config"];
const TEXT_MODEL: &str = "text_config";
/// The values of `quant_method` whose weights are in the layouts that wavetile reads.
const METHODS: [&str; 7] = [
    "fp8",
    "compressed-tensors",
    "fbgemm_fp8",
    "modelopt",
    "mxfp4",
    "mxfp8",
    "quark",
];
/// The values of compressed-tensors' `format` whose layouts wavetile reads.
const FORMATS: [&str; 9] = [
    "float-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
];

#[derive(Clone, Debug)]
pub struct Config {
    text: String,
    /// The text as strict JSON, with every byte in the same place.
    strict: String,
    value: Value,
}

/// The text of a JSON file, with no byte order mark.
pub fn read_json(path: &Path) -> Result<String> {
    ensure!(path.metadata()?.is_file(), "not a regular file");
    Ok(fs::read_to_string(path)?
        .trim_start_matches('\u{feff}')
        .to_owned())
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        (read_json(path).and_then(Self::parse)).with_context(|| path.display().to_string())
    }

    fn parse(text: String) -> Result<Self> {
        // Python writes `Infinity`, `-Infinity` and `NaN`, which are not valid JSON. Replacing them
        // inside a string does no harm, because the output is made from `text`.
        let strict = (text.replace("Infinity", "10000000")).replace("NaN", "100");
        let value: Value = serde_json::from_str(&strict).context("not JSON")?;
        ensure!(value.is_object(), "not a JSON object");
        Ok(Config {
            text,
            strict,
            value,
        })
    }

    /// The value of `key` at the top, or else in the config of the text model.
    pub fn get(&self, key: &str) -> Option<&Value> {
        let places = [&self.value[key], &self.value[TEXT_MODEL][key]];
        places.into_iter().find(|value| !value.is_null())
    }

    pub fn model_type(&self) -> &str {
        self.value["model_type"].as_str().unwrap_or_default()
    }

    /// The model's type, and the types of the models within it, such as a decoder.
    pub fn all_model_types(&self) -> impl Iterator<Item = &str> {
        self.objects().filter_map(|it| it["model_type"].as_str())
    }

    /// The model's own quantisation first, and then those of the models within it.
    pub fn quantizations(&self) -> impl Iterator<Item = &Value> {
        let found = self
            .objects()
            .flat_map(|it| QUANTIZATION.map(|key| &it[key]));
        found.filter(|it| !it.is_null())
    }

    /// The config, and the objects within it at any depth.
    fn objects(&self) -> impl Iterator<Item = &Value> {
        let mut pending = VecDeque::from([&self.value]);
        iter::from_fn(move || {
            let object = pending.pop_front()?;
            pending.extend(object.as_object()?.values().filter(|it| it.is_object()));
            Some(object)
        })
    }

    /// Refuses a quantisation whose weights cannot be restored from their codes and scales alone.
    pub fn check_readable(&self) -> Result<()> {
        for quantization in self.quantizations() {
            if let Some(method) = quantization["quant_method"].as_str() {
                ensure!(
                    METHODS.contains(&method),
                    "its quant_method {method:?} is unsupported; wavetile reads {}",
                    METHODS.join(", ")
                );
            }
            let groups = quantization["config_groups"].as_object().into_iter();
            let groups = groups.flat_map(|it| it.values()).chain([quantization]);
            for format in groups.filter_map(|it| it["format"].as_str()) {
                ensure!(
                    quantization["quant_method"] != "compressed-tensors"
                        || FORMATS.contains(&format),
                    "its format {format:?} is unsupported; wavetile reads {}",
                    FORMATS.join(", ")
                );
            }
            let transforms = quantization["transform_config"].as_object();
            let sparsity = quantization["sparsity_config"]["format"].as_str();
            ensure!(
                transforms.is_none_or(|it| it.is_empty())
                    && sparsity.is_none_or(|it| it == "dense"),
                "its weights are rotated or sparse as well as quantised, which is an unsupported \
                 layout"
            );
        }
        Ok(())
    }

    /// The file's text with another quantisation, or with none.
    pub fn with_quantization(&self, quantization: Option<&Value>) -> Result<String> {
        let mut members = self.members(self.text.find('{').unwrap_or(0))?;
        if let Some(quantization) = quantization {
            let text = serde_json::to_string_pretty(quantization)?.replace('\n', "\n  ");
            members.push(format!("\n  \"{}\": {text}", QUANTIZATION[0]));
        }
        Ok(format!("{{{}\n}}\n", members.join(",")))
    }

    /// The text of each member of the object whose brace is at `start`, except its quantisation.
    fn members(&self, mut start: usize) -> Result<Vec<String>> {
        let next_sign = |from: usize| self.text.len() - self.text[from..].trim_start().len();
        let mut members = Vec::new();
        while ![start, next_sign(start + 1)]
            .iter()
            .any(|&at| self.text[at..].starts_with('}'))
        {
            let (key, name) = self.token::<String>(start + 1)?;
            let (IgnoredAny, value) = self.token(next_sign(name.end) + 1)?;
            let brace = next_sign(value.start);
            let member = &self.text[name.start..value.end];
            if !QUANTIZATION.contains(&&*key) {
                let holds_one = self.text[brace..].starts_with('{')
                    && QUANTIZATION.iter().any(|key| member.contains(key));
                members.push(match holds_one {
                    true => {
                        let inner = self.members(brace)?.join(",");
                        let end = self.text[..value.end - 1].trim_end().len();
                        let (head, tail) =
                            (&self.text[name.start..=brace], &self.text[end..value.end]);
                        format!("{head}{inner}{tail}")
                    }
                    false => member.to_owned(),
                });
            }
            start = next_sign(value.end);
        }
        Ok(members)
    }

    /// The JSON value that follows `start`, and its bytes with the white space before it.
    fn token<T: DeserializeOwned>(&self, start: usize) -> Result<(T, Range<usize>)> {
        let mut values = Deserializer::from_str(&self.strict[start..]).into_iter();
        let value = values.next().context("the config ends early")??;
        Ok((value, start..start + values.byte_offset()))
    }
}

#[cfg(test)]
mod tests {
    use super::Config;

    #[test]
    fn only_the_quantisation_changes() {
        let rest = "{\n  \"z\": [0.1234567890123456789, -Infinity, NaN],\n  \"é\": \"} NaN,\"";
        let nested = r#", "b": {"c": {"quantization_config": {}, "a": 1 }}, "text_config": {}"#;
        let config = Config::parse(format!(r#"{rest}{nested}, "compression_config": 1 }}"#));
        assert_eq!(
            config.unwrap().with_quantization(None).unwrap(),
            rest.to_owned() + ", \"b\": {\"c\": { \"a\": 1 }}, \"text_config\": {}\n}\n"
        );
        let empty = Config::parse(" { } ".into()).unwrap();
        assert_eq!(
            empty.with_quantization(Some(&7.into())).unwrap(),
            "{\n  \"quantization_config\": 7\n}\n"
        );
    }
}
