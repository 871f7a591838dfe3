//! How far several measurements of one figure differ.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub count: usize,
    pub lowest: f64,
    pub median: f64,
    pub highest: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let count = values.len();
        Some(Self {
            count,
            lowest: *values.first()?,
            median: values[count / 2].midpoint(values[(count - 1) / 2]),
            highest: values[count - 1],
        })
    }

    /// `41k to 47k`. One measurement says nothing about the spread.
    pub fn range(self, format: fn(f64) -> String) -> String {
        if self.count == 1 {
            return "-".into();
        }
        format!("{} to {}", format(self.lowest), format(self.highest))
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Spread::of(values).map(|spread| spread.median)
}

#[cfg(test)]
mod tests {
    use super::median;

    #[test]
    fn median_is_the_middle_value_or_the_mean_of_two() {
        assert_eq!(
            [vec![], vec![9.0, 1.0, 2.0], vec![4.0, 1.0]].map(median),
            [None, Some(2.0), Some(2.5)]
        );
    }
}
