//! Tests of model files.

use std::path::Path;

use sunward_forecast::{Device, Fitted, Kind, Model};

use crate::fixtures::*;

fn load(path: &str) -> Fitted {
    Fitted::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join(path), &Device::CPU).unwrap()
}

#[test]
fn a_damaged_or_newer_file_is_refused() {
    let (_folder, path) = file("model.safetensors", "");
    train(Kind::Auto, &hourly(vec![8.0; 50])).save(&path).unwrap();
    let whole = std::fs::read(&path).unwrap();
    let refusal = |change: &dyn Fn(&mut Vec<u8>)| {
        let mut bytes = whole.clone();
        change(&mut bytes);
        std::fs::write(&path, bytes).unwrap();
        Fitted::load(&path, &Device::CPU).err().unwrap().to_string()
    };
    let after = |text: &str| {
        whole.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
    };

    assert!(refusal(&|bytes| bytes.truncate(5000)).contains("is damaged"));
    assert!(refusal(&|bytes| bytes[whole.len() - 9] ^= 1).contains("its checksum is wrong"));
    assert!(refusal(&|bytes| bytes[after(r#"widening\":"#)] = b'7').contains("its checksum is wrong"));
    assert!(refusal(&|bytes| bytes[after(r#"version\":"#)] = b'3').contains("versions 1 and 2, not 3"));
}

#[test]
fn the_built_in_weights_are_valid_files() {
    for kind in Kind::NETWORKS {
        assert_eq!(load(&format!("../../models/{kind}.safetensors")).kind(), kind);
    }
}

/// The expected values are what the build that wrote the files forecast for the twelfth hour.
#[test]
fn a_file_of_version_1_forecasts_as_it_did_even_after_it_is_saved_again() {
    let series = hourly((0..2 * WEEK).map(|hour| (100 + hour % 24 * 5 + hour * hour % 37) as f32).collect());
    for (name, expected) in [("auto", [161.13, 178.48, 196.59]), ("tcn", [161.81, 178.60, 193.68])] {
        let (_folder, path) = file("again.safetensors", "");
        load(&format!("tests/version-1/{name}.safetensors")).save(&path).unwrap();

        let found = Fitted::load(&path, &Device::CPU).unwrap().forecast(series.past()).unwrap()[11].levels();

        assert!(found.iter().zip(expected).all(|(found, it)| (found - it).abs() < 0.02), "{name}: {found:?}");
    }
}
