//! Tests of what a topology file may and may not contain.

use sunward_domain::topology::Transfer;
use sunward_domain::{Duration, Topology, Usd};

use crate::document::from_toml;

const REGION: &str = "[[region]]\nname = 'tokyo'\ntimezone = 'Asia/Tokyo'\n";
const SPOT: &str =
    "[[region.cluster]]\nname = 's'\npurchase = 'Spot'\ngpu_model = 'H100'\ngpus_per_node = 8\nnodes = 2\n";

fn error(text: &str) -> String {
    from_toml::<Topology>(text).unwrap_err().to_string()
}

#[test]
fn a_rented_cluster_needs_a_price() {
    assert!(error(&format!("{REGION}{SPOT}")).contains("`cluster s: usd_per_gpu_hour`"));
}

#[test]
fn a_link_to_a_mistyped_region_names_the_nearest() {
    let link = "[[link]]\nfrom = 'tokyo'\nto = 'tokio'\nusd_per_gb = 0.1\ngbit_per_s = 1\n";
    assert!(error(&format!("{REGION}{link}")).ends_with("no region tokio; the nearest name is tokyo"));
}

#[test]
fn off_peak_hours_may_span_midnight() {
    let night = "usd_per_gpu_hour = 2\noff_peak = { from = 22, until = 6, discount = 0.25 }";
    let topology: Topology = from_toml(&format!("{REGION}{SPOT}{night}")).unwrap();
    let tariffs = [21, 22, 5, 6].map(|hour| topology.regions[0].clusters[0].tariff(hour));
    assert_eq!(tariffs, [1.0, 0.75, 0.75, 1.0]);
}

#[test]
fn a_dataset_is_checked_against_the_regions() {
    let dataset = |fields: &str| error(&format!("{REGION}[[dataset]]\nname = 'web'\nsize = '1T'\n{fields}"));
    assert!(dataset("replicas = { tokio = '/web' }").ends_with("the nearest name is tokyo"));
    assert!(dataset("replicas = {}").contains("must name at least one region"));
}

#[test]
fn a_latency_without_a_unit_is_not_taken_for_minutes() {
    let link = "[[link]]\nfrom = 'tokyo'\nto = 'tokyo'\nusd_per_gb = 0\ngbit_per_s = 1\nlatency = 80";
    assert!(error(&format!("{REGION}{link}")).ends_with("as in 80ms"));
}

#[test]
fn settings_that_a_deployment_cannot_use_are_refused() {
    let owned = SPOT.replace("Spot", "owned");
    for (fields, expected) in [
        ("host = 'nats.example.net:4222'".into(), "with no port"),
        ("store = 's3://key:secret@bucket'".into(), "with no login"),
        (format!("{owned}direct_store = true"), "a `store`, or remove it"),
        ("accounts = { Research = 'svc' }".into(), "in lower case"),
        ("[hub]\nhosts = ['a', 'b']".into(), "one server, or three"),
        ("[[secret]]\nname = 'k'\nteams = ['a']\nregions = ['tokio']".into(), "the nearest name is tokyo"),
        (format!("{owned}node_names = ['a']"), "has 1 names, and `nodes` is 2"),
        (format!("{owned}node_names = ['a', 'A']"), "has a twice"),
        (format!("{owned}provider = {{ kind = 'local' }}"), "spot or on-demand"),
        (format!("{owned}mounts.data = {{ path = 'data' }}"), "absolute path"),
        (format!("{SPOT}provider = {{ kind = 'kubernetes', imag = 'x' }}"), "nearest known one is `image`"),
    ] {
        let message = error(&format!("{REGION}{fields}"));
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_missing_link_is_never_free() {
    let topology: Topology = from_toml(REGION).unwrap();
    let transfer = topology.transfer(&"a".parse().unwrap(), &"b".parse().unwrap(), 1_000_000_000);
    assert_eq!(transfer, Transfer { time: Duration::seconds(8), cost: Usd(0.09) });
}
