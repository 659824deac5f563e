//! A pattern search over whole numbers, for a cost that is slow to evaluate and slightly noisy.

use std::collections::BTreeSet;

/// The first step, as a fraction of each starting value.
const FIRST_STEP: f64 = 0.2;

/// Returns the result of the cheapest point that at most `budget` calls of `evaluate` find, or `None` if each
/// returned `None`. `evaluate` gives a point's cost and its result.
///
/// The search changes all values together, and then each by itself. It keeps going in a direction while that
/// helps, and halves its steps after each round. It tries both ways at the same time, on two threads.
pub(super) fn minimise<T: Send>(
    start: &[u32],
    budget: usize,
    evaluate: impl Fn(&[u32]) -> Option<(f64, T)> + Sync,
) -> Option<T> {
    let mut tried = BTreeSet::from([start.to_vec()]);
    let mut point = start.to_vec();
    let mut best = evaluate(start);
    let mut steps: Vec<_> =
        start.iter().map(|value| (f64::from(*value) * FIRST_STEP).ceil().max(1.0) as i32).collect();
    loop {
        let tried_before = tried.len();
        for only in [None].into_iter().chain((0..start.len()).map(Some)) {
            loop {
                let moved = |sign: i32| {
                    let values = point.iter().zip(&steps).enumerate();
                    let change = |index, step: &i32| {
                        if only.is_none_or(|only| only == index) { sign * step } else { 0 }
                    };
                    values
                        .map(|(index, (value, step))| value.saturating_add_signed(change(index, step)))
                        .collect::<Vec<_>>()
                };
                let mut candidates = [-1, 1].map(moved).to_vec();
                candidates.retain(|candidate| tried.len() < budget && tried.insert(candidate.clone()));
                let is_better =
                    |(cost, ..): &(f64, T, Vec<u32>)| best.as_ref().is_none_or(|(lowest, _)| cost < lowest);
                let Some((cost, result, next)) = cheapest(candidates, &evaluate).filter(is_better) else {
                    break;
                };
                (best, point) = (Some((cost, result)), next);
            }
        }
        if tried.len() >= budget || (tried.len() == tried_before && steps.iter().all(|step| *step == 1)) {
            return best.map(|(_, result)| result);
        }
        steps.iter_mut().for_each(|step| *step = (*step + 1) / 2);
    }
}

fn cheapest<T: Send>(
    points: Vec<Vec<u32>>,
    evaluate: &(impl Fn(&[u32]) -> Option<(f64, T)> + Sync),
) -> Option<(f64, T, Vec<u32>)> {
    std::thread::scope(|scope| {
        let spawn = |point: Vec<u32>| {
            scope.spawn(move || evaluate(&point).map(|(cost, result)| (cost, result, point)))
        };
        let threads: Vec<_> = points.into_iter().map(spawn).collect();
        let results = threads.into_iter().filter_map(|thread| thread.join().expect("no evaluation panics"));
        results.min_by(|(a, ..), (b, ..)| a.total_cmp(b))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    fn distance(point: &[u32]) -> Option<(f64, Vec<u32>)> {
        let cost = point.iter().zip([31, 0, 12]).map(|(value, best)| f64::from(value.abs_diff(best))).sum();
        Some((cost, point.to_vec()))
    }

    #[test]
    fn the_search_finds_the_lowest_point_of_a_bowl() {
        assert_eq!(minimise(&[50, 3, 10], 200, distance), Some(vec![31, 0, 12]));
    }

    #[test]
    fn the_search_keeps_to_its_budget_and_passes_over_points_that_are_not_allowed() {
        let calls = AtomicUsize::new(0);
        let found = minimise(&[50, 3, 10], 9, |point| {
            calls.fetch_add(1, Ordering::Relaxed);
            distance(point).filter(|_| point[0] >= 40)
        });

        assert_eq!((calls.into_inner(), found.map(|point| point[0])), (9, Some(40)));
    }
}
