//! Lays a directed graph out in columns, so that links run from left to right. A link that closes a cycle runs back,
//! and one that spans columns gets a lane of its own in each, so that it crosses no node.

/// A column, and a height in rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Place {
    pub(crate) column: usize,
    pub(crate) row: f64,
}

pub(crate) struct Layout {
    /// By node.
    pub(crate) nodes: Vec<Place>,
    /// By link: its places from left to right, ends included. A link from a node to itself has one.
    pub(crate) routes: Vec<Vec<Place>>,
    pub(crate) column_count: usize,
    pub(crate) row_count: f64,
}

/// A lane is this much of a row.
const LANE_ROWS: f64 = 0.5;

/// `links` are pairs of indexes below `node_count`. In a cycle, the node that comes first is drawn first.
pub(crate) fn arrange(node_count: usize, links: &[(usize, usize)]) -> Layout {
    let mut columns = columns(node_count, links);
    // Lanes are numbered after the nodes.
    let chain = |&(from, to): &(usize, usize)| {
        let (left, right) = if columns[from] <= columns[to] {
            (from, to)
        } else {
            (to, from)
        };
        let first_lane = columns.len();
        columns.extend(columns[left] + 1..columns[right]);
        [left]
            .into_iter()
            .chain(first_lane..columns.len())
            .chain((left != right).then_some(right))
            .collect()
    };
    let chains: Vec<Vec<usize>> = links.iter().map(chain).collect();
    let mut neighbours = vec![Vec::new(); columns.len()];
    for pair in chains.iter().flat_map(|chain| chain.windows(2)) {
        neighbours[pair[0]].push(pair[1]);
        neighbours[pair[1]].push(pair[0]);
    }

    let mut grid = Grid {
        places: columns
            .iter()
            .map(|&column| Place { column, row: 0.0 })
            .collect(),
        neighbours,
        node_count,
    };
    let (mut is_seen, mut row_count) = (vec![false; columns.len()], 0.0);
    let (mut linked, lone): (Vec<_>, Vec<_>) =
        (0..node_count).partition(|&node| !grid.neighbours[node].is_empty());
    linked.sort_by_key(|&node| columns[node]);
    for node in linked {
        let mut part = Vec::new();
        visit(
            node,
            &|node| grid.neighbours[node].clone(),
            &mut is_seen,
            &mut part,
        );
        row_count = grid.stack(&part, row_count);
    }
    let column_count = columns
        .iter()
        .map(|column| column + 1)
        .fold(lone.len().min(4), usize::max);
    for nodes in lone.chunks(column_count.max(1)) {
        nodes.iter().enumerate().for_each(|(column, &node)| {
            grid.places[node] = Place {
                column,
                row: row_count + 0.5,
            }
        });
        row_count += 1.0;
    }
    let routes = chains
        .iter()
        .map(|chain| chain.iter().map(|&item| grid.places[item]).collect())
        .collect();
    Layout {
        nodes: grid.places[..node_count].into(),
        routes,
        column_count,
        row_count,
    }
}

/// Each node is one column past the furthest that leads to it, leaving out the links that close cycles.
fn columns(node_count: usize, links: &[(usize, usize)]) -> Vec<usize> {
    let targets = |node| {
        links
            .iter()
            .filter(|link| link.0 == node)
            .map(|link| link.1)
            .collect::<Vec<_>>()
    };
    let (mut is_seen, mut finished) = (vec![false; node_count], Vec::new());
    (0..node_count).for_each(|node| visit(node, &targets, &mut is_seen, &mut finished));
    let mut columns = vec![0; node_count];
    for (index, &node) in finished.iter().enumerate().rev() {
        for target in targets(node)
            .into_iter()
            .filter(|target| finished[..index].contains(target))
        {
            columns[target] = columns[target].max(columns[node] + 1);
        }
    }
    columns
}

/// Depth first. A node is added to `finished` after all that it leads to.
fn visit(
    node: usize,
    next: &impl Fn(usize) -> Vec<usize>,
    is_seen: &mut [bool],
    finished: &mut Vec<usize>,
) {
    if !std::mem::replace(&mut is_seen[node], true) {
        next(node)
            .into_iter()
            .for_each(|other| visit(other, next, is_seen, finished));
        finished.push(node);
    }
}

struct Grid {
    places: Vec<Place>,
    neighbours: Vec<Vec<usize>>,
    node_count: usize,
}

impl Grid {
    /// Gives rows from `top` on to one connected part, each item as near as it can be to the mean of its neighbours in
    /// the column before. Returns where the part ends.
    fn stack(&mut self, part: &[usize], top: f64) -> f64 {
        let mut part = part.to_vec();
        part.sort_unstable_by_key(|&item| (self.places[item].column, item));
        let columns: Vec<Vec<_>> = part
            .chunk_by(|&a, &b| self.places[a].column == self.places[b].column)
            .map(Vec::from)
            .collect();
        columns.iter().for_each(|column| self.settle(column, -1));
        columns
            .iter()
            .rev()
            .skip(1)
            .for_each(|column| self.settle(column, 1));
        columns
            .iter()
            .skip(1)
            .for_each(|column| self.settle(column, -1));

        let edges = |sign: f64| {
            part.iter()
                .map(|&item| self.places[item].row + sign * self.height(item) / 2.0)
                .collect::<Vec<_>>()
        };
        let (first, last) = (
            edges(-1.0).into_iter().reduce(f64::min),
            edges(1.0).into_iter().reduce(f64::max),
        );
        let Some((first, last)) = first.zip(last) else {
            return top;
        };
        part.iter()
            .for_each(|&item| self.places[item].row += top - first);
        top + last - first + LANE_ROWS / 2.0
    }

    /// Places a column by the one to its left (-1) or right (1).
    fn settle(&mut self, column: &[usize], side: isize) {
        let wish = |&item: &usize| {
            let beside = self.neighbours[item]
                .iter()
                .map(|&other| self.places[other]);
            let beside = beside.filter(|other| {
                Some(other.column) == self.places[item].column.checked_add_signed(side)
            });
            let (sum, count) = beside.fold((0.0, 0.0), |(sum, count), other| {
                (sum + other.row, count + 1.0)
            });
            (
                if count > 0.0 {
                    sum / count
                } else {
                    self.places[item].row
                },
                item,
            )
        };
        let mut wishes: Vec<_> = column.iter().map(wish).collect();
        wishes.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut floor, mut pushed) = (f64::MIN, 0.0);
        for &(wish, item) in &wishes {
            let row = wish.max(floor + self.height(item) / 2.0);
            (self.places[item].row, floor, pushed) =
                (row, row + self.height(item) / 2.0, pushed + row - wish);
        }
        column
            .iter()
            .for_each(|&item| self.places[item].row -= pushed / column.len() as f64);
    }

    fn height(&self, item: usize) -> f64 {
        if item < self.node_count {
            1.0
        } else {
            LANE_ROWS
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn nodes_never_overlap_and_links_join_their_ends(links in vec((0..12_usize, 0..12_usize), 0..30)) {
            let layout = arrange(12, &links);
            for (index, a) in layout.nodes.iter().enumerate() {
                prop_assert!(a.column < layout.column_count && a.row > 0.49 && a.row < layout.row_count);
                let is_clear = |b: &Place| a.column != b.column || (a.row - b.row).abs() > 0.99;
                prop_assert!(layout.nodes[..index].iter().all(is_clear));
            }
            for (&(from, to), route) in links.iter().zip(&layout.routes) {
                prop_assert!(route.contains(&layout.nodes[from]) && route.contains(&layout.nodes[to]));
                prop_assert!(route.windows(2).all(|pair| pair[0].column + 1 == pair[1].column));
            }
        }
    }
}
