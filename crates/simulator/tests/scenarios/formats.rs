//! Compatibility with the messages and records that earlier builds wrote. The fixtures have one of each shape
//! that the fault simulation produced. `SUNWARD_KEEP_FORMATS=FOLDER` writes a new set, and a released set
//! never changes.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sunward_protocol::agent::Message;
use sunward_scheduler::region::Record;
use sunward_simulator::TraceEvent;

/// Adds each field and enum variant of `value` to `shape`, qualified by the name of the field that contains
/// it.
fn add_shape(value: &Value, parent: &str, shape: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields.iter().filter(|(_, field)| !field.is_null()) {
                let is_tag = ["kind", "state", "outcome", "exit", "stop"].contains(&name.as_str());
                let variant = if is_tag { field.as_str() } else { None };
                shape.insert(format!("{parent}.{name}={variant:?}"));
                add_shape(field, name, shape);
            }
        }
        Value::Array(items) => items.iter().for_each(|item| add_shape(item, parent, shape)),
        _ => {}
    }
}

fn write_fixtures(folder: &Path) {
    let kept = Rc::new(RefCell::new((BTreeSet::new(), [String::new(), String::new()])));
    for seed in 0..60 {
        let kept = kept.clone();
        crate::chaos::run(seed, move |event| {
            let (file, value) = match event {
                TraceEvent::Delivered { message, .. } => (0, serde_json::json!(message)),
                TraceEvent::Synced(_, record) => (1, serde_json::json!(record)),
                _ => return,
            };
            let (shapes, files) = &mut *kept.borrow_mut();
            let known = shapes.len();
            add_shape(&value, &file.to_string(), shapes);
            if shapes.len() > known {
                files[file] += &format!("{value}\n");
            }
        });
    }
    for (name, lines) in ["messages.jsonl", "records.jsonl"].iter().zip(&kept.borrow().1) {
        fs::write(folder.join(name), lines).unwrap();
    }
}

/// Whether `new` has every value of `old`. It may have further fields.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(name, old)| includes(new.get(name).unwrap_or(&Value::Null), old))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
        }
        (Value::Number(new), Value::Number(old)) if old.is_f64() => {
            new.as_f64().map(|new| new as f32) == old.as_f64().map(|old| old as f32)
        }
        _ => new == old,
    }
}

fn check<T: Serialize + DeserializeOwned>(file: &Path) -> usize {
    let lines = fs::read_to_string(file).unwrap();
    for (line, number) in lines.lines().zip(1..) {
        let read: T =
            serde_json::from_str(line).unwrap_or_else(|error| panic!("{}:{number}: {error}", file.display()));
        assert!(
            includes(&serde_json::json!(read), &serde_json::from_str(line).unwrap()),
            "{}:{number}",
            file.display()
        );
    }
    lines.lines().count()
}

#[test]
fn what_earlier_builds_sent_and_stored_is_read_and_written_the_same() {
    let kept = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/formats");
    std::env::var_os("SUNWARD_KEEP_FORMATS").iter().for_each(|folder| write_fixtures(&kept.join(folder)));

    let versions =
        fs::read_dir(kept).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let counts = versions.map(|version| {
        check::<Message>(&version.join("messages.jsonl")).min(check::<Record>(&version.join("records.jsonl")))
    });

    assert!(counts.min() > Some(20));
}
