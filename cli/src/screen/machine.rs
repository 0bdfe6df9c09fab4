//! Output for programs: the protos' canonical JSON, with default values written out.

use std::sync::LazyLock;

use anyhow::Context;
use decant_runtime::text;
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde_json::Value;

static POOL: LazyLock<Option<DescriptorPool>> =
    LazyLock::new(|| DescriptorPool::decode(decant_proto::DESCRIPTOR).ok());

pub fn canonical(name: &str, message: &impl prost::Message) -> anyhow::Result<Value> {
    let descriptor = POOL
        .as_ref()
        .and_then(|pool| pool.get_message_by_name(&format!("decant.v1.{name}")));
    let mut dynamic =
        DynamicMessage::new(descriptor.with_context(|| format!("no message {name}"))?);
    dynamic.transcode_from(message)?;
    let options = SerializeOptions::new().skip_default_fields(false);
    Ok(dynamic.serialize_with_options(serde_json::value::Serializer, &options)?)
}

/// Escapes all that is not printable ASCII: JSON itself lets C1 controls and bidi marks through.
pub fn json(value: &Value) -> String {
    let mut out = String::new();
    for unit in format!("{value:#}\n").encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => out.push(byte.into()),
            _ => out += &format!("\\u{unit:04x}"),
        }
    }
    out
}

/// One document of a stream. It is read by people too, so controls in its strings are replaced.
pub fn yaml(mut value: Value) -> anyhow::Result<String> {
    clean(&mut value);
    Ok(format!("---\n{}", serde_saphyr::to_string(&value)?))
}

fn clean(value: &mut Value) {
    match value {
        Value::String(string) => *string = text::clean(string, usize::MAX),
        Value::Array(items) => items.iter_mut().for_each(clean),
        Value::Object(fields) => fields.values_mut().for_each(clean),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use decant_proto::v1::Phase;

    use super::*;
    use crate::samples::{HOSTILE, evacuation, is_harmless};

    #[test]
    fn json_is_canonical_and_keeps_a_tenants_text_whole_but_inert() {
        let mut sample = evacuation("team-a/web-1", &[(0, Phase::Draining)]);
        sample.message = HOSTILE.into();
        let value = canonical("Evacuation", &sample).unwrap();
        assert_eq!(value["phase"], "PHASE_DRAINING");
        assert_eq!(value["startTime"], "2026-01-01T03:00:00Z");
        assert_eq!(value["alert"], false);
        assert_eq!(
            serde_json::from_str::<Value>(&json(&value)).unwrap()["message"],
            HOSTILE
        );
        assert!(is_harmless(&json(&value)) && is_harmless(&yaml(value).unwrap()));
    }
}
