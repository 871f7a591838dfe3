//! Lays a directed graph out in columns, so that its links run from left to right.
//!
//! This is a small form of Sugiyama's layered drawing. A link that closes a cycle runs back. A link
//! that spans several columns gets a waypoint in each, which takes up room like a thin node, so the
//! link crosses no node. "Item" means a node or a waypoint, and waypoints are numbered after nodes.

/// The centre of an item.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Position {
    pub(crate) column: usize,
    pub(crate) row: f64,
}

pub(crate) struct Layout {
    /// By node.
    pub(crate) nodes: Vec<Position>,
    /// By link: its positions from left to right, ends included. A link from a node to itself has
    /// only one.
    pub(crate) routes: Vec<Vec<Position>>,
    pub(crate) column_count: usize,
    pub(crate) row_count: f64,
}

/// The height of a waypoint, in rows. A node's is 1.
const WAYPOINT_ROWS: f64 = 0.5;
/// The gap between two connected components, in rows.
const COMPONENT_GAP_ROWS: f64 = 0.25;
/// Nodes without links fill rows of at least this many, so that they form no tall column.
const UNLINKED_PER_ROW: usize = 4;

/// `links` are pairs of indexes below `node_count`. In a cycle, the node with the lowest index is
/// drawn first.
pub(crate) fn arrange(node_count: usize, links: &[(usize, usize)]) -> Layout {
    let mut columns = assign_columns(node_count, links);
    let mut chains = Vec::new();
    for &(from, to) in links {
        chains.push(add_waypoints(&mut columns, from, to));
    }
    let mut grid = Grid::new(&columns, &chains, node_count);

    // Stack the connected components, one below the other.
    let (mut linked, unlinked): (Vec<_>, Vec<_>) =
        (0..node_count).partition(|&node| !grid.neighbours[node].is_empty());
    linked.sort_by_key(|&node| columns[node]);
    let mut is_seen = vec![false; columns.len()];
    let mut row_count = 0.0;
    for node in linked {
        let mut component = Vec::new();
        depth_first(node, &grid.neighbours, &mut is_seen, &mut component);
        if !component.is_empty() {
            row_count = grid.place_component(component, row_count);
        }
    }

    let used_columns = columns.iter().max().map_or(0, |last| last + 1);
    let column_count = used_columns.max(unlinked.len().min(UNLINKED_PER_ROW));
    for nodes in unlinked.chunks(column_count.max(1)) {
        let row = row_count + 0.5;
        for (column, &node) in nodes.iter().enumerate() {
            grid.positions[node] = Position { column, row };
        }
        row_count += 1.0;
    }

    let routes = chains
        .iter()
        .map(|chain| chain.iter().map(|&item| grid.positions[item]).collect())
        .collect();
    Layout {
        nodes: grid.positions[..node_count].into(),
        routes,
        column_count,
        row_count,
    }
}

/// Puts each node one column past the furthest node that leads to it. Links that close a cycle are
/// ignored.
fn assign_columns(node_count: usize, links: &[(usize, usize)]) -> Vec<usize> {
    let mut targets = vec![Vec::new(); node_count];
    for &(from, to) in links {
        targets[from].push(to);
    }
    let mut is_seen = vec![false; node_count];
    let mut postorder = Vec::new();
    for node in 0..node_count {
        depth_first(node, &targets, &mut is_seen, &mut postorder);
    }
    // A link closes a cycle unless its target comes before its source in the postorder.
    let mut columns = vec![0; node_count];
    for (index, &node) in postorder.iter().enumerate().rev() {
        for &target in &targets[node] {
            if postorder[..index].contains(&target) {
                columns[target] = columns[target].max(columns[node] + 1);
            }
        }
    }
    columns
}

/// Adds a waypoint to `columns` for each column between the ends of a link. Returns the link's
/// items from left to right.
fn add_waypoints(columns: &mut Vec<usize>, from: usize, to: usize) -> Vec<usize> {
    let (left, right) = if columns[from] <= columns[to] {
        (from, to)
    } else {
        (to, from)
    };
    let mut chain = vec![left];
    for column in columns[left] + 1..columns[right] {
        chain.push(columns.len());
        columns.push(column);
    }
    if right != left {
        chain.push(right);
    }
    chain
}

/// Appends the unseen items that `item` leads to, and then `item` itself, to `postorder`.
fn depth_first(item: usize, next: &[Vec<usize>], is_seen: &mut [bool], postorder: &mut Vec<usize>) {
    if is_seen[item] {
        return;
    }
    is_seen[item] = true;
    for &other in &next[item] {
        depth_first(other, next, is_seen, postorder);
    }
    postorder.push(item);
}

/// Assigns rows to items whose columns are known.
struct Grid {
    /// By item.
    positions: Vec<Position>,
    /// By item: those that it is linked with, in either direction.
    neighbours: Vec<Vec<usize>>,
    node_count: usize,
}

#[derive(Clone, Copy)]
enum Side {
    Left,
    Right,
}

impl Grid {
    fn new(columns: &[usize], chains: &[Vec<usize>], node_count: usize) -> Self {
        let mut neighbours = vec![Vec::new(); columns.len()];
        for pair in chains.iter().flat_map(|chain| chain.windows(2)) {
            neighbours[pair[0]].push(pair[1]);
            neighbours[pair[1]].push(pair[0]);
        }
        let positions = columns.iter().map(|&column| Position { column, row: 0.0 });
        Self {
            positions: positions.collect(),
            neighbours,
            node_count,
        }
    }

    /// Places one connected component so that it starts at the row `top`. Returns the row at which
    /// the next one may start.
    fn place_component(&mut self, mut items: Vec<usize>, top: f64) -> f64 {
        items.sort_unstable_by_key(|&item| (self.positions[item].column, item));
        let columns: Vec<&[usize]> = items
            .chunk_by(|&a, &b| self.positions[a].column == self.positions[b].column)
            .collect();
        // Three sweeps: to the right, back, and to the right again.
        for column in &columns {
            self.align_column(column, Side::Left);
        }
        for column in columns.iter().rev().skip(1) {
            self.align_column(column, Side::Right);
        }
        for column in columns.iter().skip(1) {
            self.align_column(column, Side::Left);
        }

        let mut upper_edge = f64::INFINITY;
        let mut lower_edge = f64::NEG_INFINITY;
        for &item in &items {
            let row = self.positions[item].row;
            upper_edge = upper_edge.min(row - self.height(item) / 2.0);
            lower_edge = lower_edge.max(row + self.height(item) / 2.0);
        }
        for &item in &items {
            self.positions[item].row += top - upper_edge;
        }
        top + lower_edge - upper_edge + COMPONENT_GAP_ROWS
    }

    /// Moves each item of a column as near as it can be to the mean row of its neighbours on one
    /// side, without overlapping another item.
    fn align_column(&mut self, column: &[usize], side: Side) {
        let mut wanted_rows: Vec<_> = column
            .iter()
            .map(|&item| (item, self.mean_row_beside(item, side)))
            .collect();
        wanted_rows.sort_by(|(_, a), (_, b)| a.total_cmp(b));

        // Push overlapping items down, and then move the whole column up by the mean push.
        let mut free_from = f64::MIN;
        let mut total_push = 0.0;
        for (item, wanted_row) in wanted_rows {
            let half_height = self.height(item) / 2.0;
            let row = wanted_row.max(free_from + half_height);
            self.positions[item].row = row;
            free_from = row + half_height;
            total_push = total_push + row - wanted_row;
        }
        for &item in column {
            self.positions[item].row -= total_push / column.len() as f64;
        }
    }

    /// An item without neighbours on that side keeps its own row.
    fn mean_row_beside(&self, item: usize, side: Side) -> f64 {
        let own = self.positions[item];
        let mut sum = 0.0;
        let mut count = 0.0;
        for &neighbour in &self.neighbours[item] {
            let other = self.positions[neighbour];
            let is_on_side = match side {
                Side::Left => other.column + 1 == own.column,
                Side::Right => other.column == own.column + 1,
            };
            if is_on_side {
                sum += other.row;
                count += 1.0;
            }
        }
        if count > 0.0 { sum / count } else { own.row }
    }

    fn height(&self, item: usize) -> f64 {
        if item < self.node_count {
            1.0
        } else {
            WAYPOINT_ROWS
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
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn nodes_never_overlap_and_links_join_their_ends(
            links in vec((0..12_usize, 0..12_usize), 0..30)
        ) {
            let layout = arrange(12, &links);
            for (index, a) in layout.nodes.iter().enumerate() {
                prop_assert!(a.column < layout.column_count);
                prop_assert!(a.row > 0.49 && a.row < layout.row_count);
                let is_clear = |b: &Position| a.column != b.column || (a.row - b.row).abs() > 0.99;
                prop_assert!(layout.nodes[..index].iter().all(is_clear));
            }
            for (&(from, to), route) in links.iter().zip(&layout.routes) {
                prop_assert!(route.contains(&layout.nodes[from]));
                prop_assert!(route.contains(&layout.nodes[to]));
                prop_assert!(route.windows(2).all(|pair| pair[0].column + 1 == pair[1].column));
            }
        }
    }
}
