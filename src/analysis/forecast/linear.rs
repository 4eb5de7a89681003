//! Explains times as sums of costs for amounts of work, by non-negative least squares.

use std::array;

use crate::analysis::statistics::median;

/// The seconds that each of `N` amounts of work costs. None is negative.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinearFit<const N: usize = 4>(pub [f64; N]);

impl<const N: usize> LinearFit<N> {
    /// Each row has its amounts of work and the seconds that they took. An amount that is always 0
    /// gets the cost 0.
    ///
    /// It fits twice more without the rows that are far off, such as those that an outage held up.
    pub fn new(rows: impl Iterator<Item = ([f64; N], f64)> + Clone) -> Self {
        // Errors are relative, so one answer that came in one piece would outweigh all the others.
        let shortest = median(rows.clone().map(|(_, seconds)| seconds)).unwrap_or_default() / 10.0;
        let first = NormalEquations::new(rows.clone().filter(|&(_, seconds)| seconds >= shortest));
        first.solve().near(rows.clone()).solve().near(rows).solve()
    }

    /// Gives the priors as much weight as the rows allow: they may raise the error only a little.
    pub(super) fn with_priors(
        rows: impl Iterator<Item = ([f64; N], f64)> + Clone,
        priors: &[Prior<N>],
    ) -> Self {
        let free = Self::new(rows.clone());
        let (equations, scatter) = (free.near(rows.clone()), free.scatter(rows.clone()));
        let fit = |trust: f64| {
            let mut equations = equations.clone();
            for Prior { weights, expected, spread } in priors {
                let scale = trust * scatter / spread;
                equations.add(weights.map(|weight| weight * scale), expected * scale);
            }
            equations.solve()
        };
        let mut fits = [1.0, 0.3, 0.1, 0.03, 0.01].into_iter().map(fit);
        fits.find(|fit| fit.scatter(rows.clone()) <= PRICE_OF_PRIORS * scatter).unwrap_or(free)
    }

    /// The equations for the rows that this fit roughly explains.
    fn near(&self, rows: impl Iterator<Item = ([f64; N], f64)> + Clone) -> NormalEquations<N> {
        let limit = (5.0 * self.scatter(rows.clone())).max(0.05);
        NormalEquations::new(rows.filter(|&row| self.error(row) <= limit))
    }

    /// The median error, where 0.1 is about 10%.
    pub(super) fn scatter(&self, rows: impl Iterator<Item = ([f64; N], f64)>) -> f64 {
        median(rows.map(|row| self.error(row))).unwrap_or_default()
    }

    fn error(&self, (work, seconds): ([f64; N], f64)) -> f64 {
        (seconds / self.predict(work)).ln().abs()
    }

    pub fn predict(&self, work: [f64; N]) -> f64 {
        self.0.iter().zip(work).map(|(cost, amount)| cost * amount).sum()
    }
}

/// A belief about a weighted sum of the costs. To be `spread` off it is as bad as one row's usual
/// error.
pub(super) struct Prior<const N: usize> {
    pub weights: [f64; N],
    pub expected: f64,
    pub spread: f64,
}

#[derive(Clone)]
struct NormalEquations<const N: usize> {
    products: [[f64; N]; N],
    sums: [f64; N],
}

impl<const N: usize> NormalEquations<N> {
    /// The equations for the least sum of the squared relative errors.
    fn new(rows: impl Iterator<Item = ([f64; N], f64)>) -> Self {
        let mut equations = Self { products: [[0.0; N]; N], sums: [0.0; N] };
        for (work, seconds) in rows {
            equations.add(work.map(|amount| amount / seconds), 1.0);
        }
        equations
    }

    /// Asks that `row · x` be close to `target`.
    fn add(&mut self, row: [f64; N], target: f64) {
        for i in 0..N {
            self.sums[i] += row[i] * target;
            for j in 0..N {
                self.products[i][j] += row[i] * row[j];
            }
        }
    }

    /// Lawson and Hanson's method: free the unknown that helps most, then move towards the best
    /// solution for the free ones, and bind again each that reaches 0 on the way.
    fn solve(mut self) -> LinearFit<N> {
        for i in 0..N {
            // This keeps it solvable when all requests have one length, so that two columns agree.
            self.products[i][i] *= 1.0 + 1e-9;
        }
        let (mut x, mut is_free) = ([0.0; N], [false; N]);
        // Rounding could make it cycle, so the turns are counted.
        for _ in 0..4 * N {
            let gain = |i: usize| {
                (self.sums[i] - LinearFit(x).predict(self.products[i])) / self.products[i][i].sqrt()
            };
            let bound = (0..N).filter(|&i| !is_free[i] && gain(i) > 1e-11);
            let Some(best) = bound.max_by(|&a, &b| gain(a).total_cmp(&gain(b))) else { break };
            is_free[best] = true;
            loop {
                let aim = self.solve_for(is_free);
                let reach = |i: usize| x[i] / (x[i] - aim[i]);
                let negative = (0..N).filter(|&i| aim[i] < 0.0);
                let Some(first) = negative.min_by(|&a, &b| reach(a).total_cmp(&reach(b))) else {
                    x = aim;
                    break;
                };
                let share = reach(first);
                x = array::from_fn(|i| (x[i] + share * (aim[i] - x[i])).max(0.0));
                (x[first], is_free[first]) = (0.0, false);
            }
        }
        LinearFit(x.map(|cost| if cost.is_finite() { cost } else { 0.0 }))
    }

    /// Solves for the free unknowns by Gauss-Jordan elimination, and leaves the others at zero. The
    /// matrix is positive definite, so it needs no pivoting.
    fn solve_for(&self, is_free: [bool; N]) -> [f64; N] {
        let free = || (0..N).filter(|&i| is_free[i]);
        let (mut matrix, mut right) = (self.products, self.sums);
        for pivot in free() {
            for row in free().filter(|&row| row != pivot) {
                let factor = matrix[row][pivot] / matrix[pivot][pivot];
                matrix[row] = array::from_fn(|j| matrix[row][j] - factor * matrix[pivot][j]);
                right[row] -= factor * right[pivot];
            }
        }
        array::from_fn(|i| if is_free[i] { right[i] / matrix[i][i] } else { 0.0 })
    }
}

const PRICE_OF_PRIORS: f64 = 1.15;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_relative_errors_are_least_once_the_far_off_rows_are_left_out() {
        let seconds = [1.0, 2.0, 1.0, 2.0, 1.0, 2.0, 100.0, 1e-4];
        let fit = LinearFit::new(seconds.into_iter().map(|it| ([1.0, 0.0], it)));
        // That is (1 + ½) ÷ (1 + ¼).
        assert_eq!(fit.0.map(|cost| cost as f32), [1.2, 0.0]);
    }

    #[test]
    fn amounts_that_always_agree_share_their_cost() {
        let fit = LinearFit::new([([1.0, 1.0, 0.0], 2.0)].into_iter());
        assert_eq!(fit.0.map(|cost| (1000.0 * cost).round()), [1000.0, 1000.0, 0.0]);
    }

    #[test]
    fn a_prior_decides_only_what_the_rows_leave_open() {
        let rows = [0.99, 1.01].repeat(50).into_iter().map(|error| ([1.0, 1.0], 4.0 * error));
        let prior = Prior { weights: [1.0, 0.0], expected: 1.0, spread: 1.0 };
        let fit = LinearFit::with_priors(rows, &[prior]);
        assert_eq!(fit.0.map(|cost| (100.0 * cost).round()), [100.0, 300.0]);

        let rows = [0.99, 1.01].repeat(50).into_iter().map(|error| ([1.0], 4.0 * error));
        let wrong = Prior { weights: [1.0], expected: 1.0, spread: 0.001 };
        assert!(LinearFit::with_priors(rows, &[wrong]).0[0] > 3.9);
    }

    #[test]
    fn no_choice_of_costs_at_zero_fits_better_than_the_one_found() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let rows: [_; 8] = array::from_fn(|_| (array::from_fn(|_| rng.f64()), 0.5 + rng.f64()));
            let equations = || NormalEquations::<5>::new(rows.into_iter());
            let error = |x| {
                let errors = rows.map(|(work, seconds)| LinearFit(x).predict(work) / seconds - 1.0);
                errors.iter().map(|error| error * error).sum::<f64>()
            };
            let found = equations().solve().0;
            assert!(found.iter().all(|&cost| cost >= 0.0), "{found:?}");
            for bits in 0..32 {
                let other = equations().solve_for(array::from_fn(|i| bits >> i & 1 == 1));
                assert!(other.iter().any(|&cost| cost < 0.0) || error(found) < error(other) + 1e-6);
            }
        }
    }
}
