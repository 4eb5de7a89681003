//! Explains times as sums of costs for amounts of work, by least squares.

use std::array;

use super::rank::median;

/// This fit holds the seconds that each of four amounts of work costs. None is negative.
#[derive(Clone, Copy, Debug)]
pub struct LinearFit(pub [f64; COSTS]);

impl LinearFit {
    /// Each row has its amounts of work, of which the first is 1, and the seconds that they took.
    ///
    /// It fits twice more without the rows that are far off, such as those that an outage held up.
    pub fn new(rows: impl Iterator<Item = ([f64; COSTS], f64)> + Clone) -> Self {
        let mut fit = Self::least_squares(rows.clone());
        for _ in 0..2 {
            let error = move |&(work, seconds): &(_, f64)| (seconds / fit.predict(work)).ln().abs();
            let scatter = median(rows.clone().map(|row| error(&row))).unwrap_or_default();
            let limit = (5.0 * scatter).max(0.05);
            fit = Self::least_squares(rows.clone().filter(|row| error(row) <= limit));
        }
        fit
    }

    pub fn predict(&self, work: [f64; COSTS]) -> f64 {
        self.0.iter().zip(work).map(|(cost, amount)| cost * amount).sum()
    }

    /// Minimises the sum of the squared relative errors.
    fn least_squares(rows: impl Iterator<Item = ([f64; COSTS], f64)>) -> Self {
        let mut equations = NormalEquations::default();
        for (work, seconds) in rows {
            equations.add(work.map(|amount| amount / seconds));
        }
        let mut costs = equations.solve();
        costs[0] = costs[0].max(MIN_BASE);
        Self(costs)
    }
}

/// These equations give the `x` for which `row · x` is closest to 1, over all the rows.
#[derive(Default)]
struct NormalEquations {
    products: [[f64; COSTS]; COSTS],
    sums: [f64; COSTS],
}

impl NormalEquations {
    fn add(&mut self, row: [f64; COSTS]) {
        for i in 0..COSTS {
            self.sums[i] += row[i];
            for j in 0..COSTS {
                self.products[i][j] += row[i] * row[j];
            }
        }
    }

    /// Finds the best solution that has no negative part. There are so few unknowns that it can try
    /// every choice of which are zero.
    fn solve(&self) -> [f64; COSTS] {
        // A solution's squared error is the number of rows minus this, so more is better.
        let explained = |x: &[f64; COSTS]| (0..COSTS).map(|i| x[i] * self.sums[i]).sum::<f64>();
        (1..1 << COSTS)
            .map(|bits| self.solve_for(array::from_fn(|i| bits >> i & 1 == 1)))
            .filter(|x| x.iter().all(|part| part.is_finite() && *part >= 0.0))
            .max_by(|a, b| explained(a).total_cmp(&explained(b)))
            .unwrap_or_default()
    }

    /// Solves for the free unknowns by Gauss-Jordan elimination, and leaves the others at zero. The
    /// matrix is positive definite, so it needs no pivoting.
    fn solve_for(&self, is_free: [bool; COSTS]) -> [f64; COSTS] {
        let free = || (0..COSTS).filter(|&i| is_free[i]);
        let (mut matrix, mut right) = (self.products, self.sums);
        for i in free() {
            // This keeps it solvable when all requests have one length, so that two columns agree.
            matrix[i][i] *= 1.0 + 1e-9;
        }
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

const COSTS: usize = 4;
/// A step must take some time, or a replay would not advance.
const MIN_BASE: f64 = 10e-6;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_relative_errors_are_least_once_the_far_off_rows_are_left_out() {
        let seconds = [1.0, 2.0, 1.0, 2.0, 1.0, 2.0, 100.0];
        let fit = LinearFit::new(seconds.into_iter().map(|it| ([1.0, 0.0, 0.0, 0.0], it)));
        // That is (1 + ½) ÷ (1 + ¼).
        assert_eq!(fit.0.map(|cost| cost as f32), [1.2, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn amounts_that_always_agree_share_their_cost() {
        let fit = LinearFit::new([([1.0, 1.0, 0.0, 0.0], 2.0)].into_iter());
        assert_eq!(fit.0.map(|cost| (1000.0 * cost).round()), [1000.0, 1000.0, 0.0, 0.0]);
    }

    #[test]
    fn the_first_cost_is_never_zero() {
        let fit = LinearFit::new([1.0, 2.0].into_iter().map(|it| ([1.0, it, 0.0, 0.0], 3.0 * it)));
        assert_eq!(fit.0.map(|cost| cost as f32), [10e-6, 3.0, 0.0, 0.0]);
    }
}
