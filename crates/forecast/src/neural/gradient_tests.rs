//! Compares each network's gradients with finite differences. Some Candle operations give wrong gradients or
//! none, and the training loss still falls, so other tests would not notice.

use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use sunward_domain::Timestamp;
use sunward_domain::demand::{Step, Tz};

use super::examples::Examples;
use super::network::{Architecture, Design, Network};
use super::parameters::Parameters;
use crate::{Calendar, Kind, Series};

const BATCH: usize = 3;
const NUDGE: f64 = 1e-6;

/// Checks the derivative along a random direction for each parameter tensor, which tests all of the tensor's
/// entries together.
fn check(kind: Kind, step: Step) {
    let mut random = ChaCha8Rng::seed_from_u64(7);
    let values = (0..400).map(|step| (step % 24) as f32 + random.random_range(0.0..20.0)).collect();
    let series = Series::new(Timestamp::default(), step, values, &Calendar::new(Tz::UTC, None));
    let design = if step == Step::Hour { Design::Mixing } else { Design::Window };
    let examples = Examples::of(design, series.past(), 200..=300, BATCH, &mut random);
    let batch = examples.on(DType::F64, &Device::Cpu).unwrap();
    let parameters = Parameters::seeded(1);
    let network =
        Network::new(Architecture { kind, step, design }, parameters.builder(DType::F64, &Device::Cpu))
            .unwrap();
    let number = |tensor: Tensor| tensor.sum_all().unwrap().to_scalar::<f64>().unwrap();

    let gradients = batch.loss(&network).unwrap().backward().unwrap();

    for (name, var) in parameters.vars() {
        let gradient = gradients.get(&var).unwrap_or_else(|| panic!("{name} has no gradient"));
        let direction = (0..var.elem_count()).map(|_| random.random_range(-1.0..1.0));
        let direction =
            Tensor::from_iter::<f64>(direction, &Device::Cpu).unwrap().reshape(var.shape()).unwrap();
        let start = var.as_tensor().copy().unwrap().detach();
        let loss_at = |nudge: f64| {
            var.set(&(&start + &direction * nudge).unwrap()).unwrap();
            number(batch.loss(&network).unwrap())
        };
        let measured = (loss_at(NUDGE) - loss_at(-NUDGE)) / (2.0 * NUDGE);
        var.set(&start).unwrap();
        let claimed = number((gradient * &direction).unwrap());
        assert!(measured.abs() > 1e-7, "{name} has no effect on the loss");
        assert!(
            (claimed - measured).abs() < 1e-4 * measured.abs() + 1e-9,
            "{name}: {claimed} against {measured}"
        );
    }
}

macro_rules! gradients_are_right {
    ($($test:ident: $kind:ident $step:ident,)+) => {$(
        #[test]
        fn $test() {
            check(Kind::$kind, Step::$step);
        }
    )+};
}

gradients_are_right! {
    pretrained: Pretrained Hour,
    tcn: Tcn Hour,
    informer_lite: InformerLite Hour,
    tft_lite: TftLite Hour,
    lstm: Lstm Hour,
    lstm_in_five_minute_steps: Lstm FiveMinutes,
    gru: Gru Hour,
    gru_in_five_minute_steps: Gru FiveMinutes,
    transgru: Transgru Hour,
    prism: Prism Hour,
}
