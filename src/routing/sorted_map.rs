//! A persistent map for entries that are mostly visited in full. Their order depends only on the
//! keys, and a short map is a plain slice.

use std::slice;
use std::sync::Arc;

use imbl::OrdMap;
use imbl::shared_ptr::DefaultSharedPtr;

/// Up to this many entries are kept in a slice, which each insertion or removal copies.
const FEW: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct SortedMap<K: Ord, V>(Entries<K, V>);

#[derive(Clone, Debug)]
enum Entries<K: Ord, V> {
    Few(Arc<[(K, V)]>),
    Many(OrdMap<K, V>),
}

impl<K: Ord, V> Default for SortedMap<K, V> {
    fn default() -> Self {
        Self(Entries::Few(Arc::default()))
    }
}

impl<K: Clone + Ord, V: Clone> SortedMap<K, V> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        match &self.0 {
            Entries::Few(few) => few.len(),
            Entries::Many(many) => many.len(),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The entries, if they are so few that visiting them all needs no pause.
    #[inline(always)]
    pub(super) fn as_few(&self) -> Option<&[(K, V)]> {
        match &self.0 {
            Entries::Few(few) => Some(few),
            Entries::Many(_) => None,
        }
    }

    pub(super) fn get(&self, key: &K) -> Option<&V> {
        match &self.0 {
            Entries::Few(few) => position(few, key).ok().map(|index| &few[index].1),
            Entries::Many(many) => many.get(key),
        }
    }

    pub(super) fn get_or_insert(&mut self, key: K, new: impl FnOnce() -> V) -> &mut V {
        if let Entries::Few(few) = &self.0
            && few.len() == FEW
            && position(few, &key).is_err()
        {
            self.0 = Entries::Many(few.iter().cloned().collect());
        }
        match &mut self.0 {
            Entries::Few(few) => {
                let index = position(few, &key).unwrap_or_else(|index| {
                    let mut entries = few.to_vec();
                    entries.insert(index, (key, new()));
                    *few = entries.into();
                    index
                });
                &mut Arc::make_mut(few)[index].1
            }
            Entries::Many(many) => many.entry(key).or_insert_with(new),
        }
    }

    /// Lets `keep` change the value of `key`, if there is one, and removes the entry if it returns
    /// false.
    pub(super) fn update_or_remove(&mut self, key: &K, keep: impl FnOnce(&mut V) -> bool) {
        match &mut self.0 {
            Entries::Few(few) => {
                if let Ok(index) = position(few, key)
                    && !keep(&mut Arc::make_mut(few)[index].1)
                {
                    let mut entries = few.to_vec();
                    entries.remove(index);
                    *few = entries.into();
                }
            }
            Entries::Many(many) => {
                if many.get_mut(key).is_some_and(|value| !keep(value)) {
                    many.remove(key);
                }
                if many.len() < FEW {
                    self.0 = Entries::Few(many.clone().into_iter().collect());
                }
            }
        }
    }

    /// In the order of the keys.
    #[inline]
    pub(super) fn iter(&self) -> Iter<'_, K, V> {
        match &self.0 {
            Entries::Few(few) => Iter::Few(few.iter()),
            Entries::Many(many) => Iter::Many(Box::new(many.iter())),
        }
    }
}

pub(super) enum Iter<'a, K, V> {
    Few(slice::Iter<'a, (K, V)>),
    Many(Box<imbl::ordmap::Iter<'a, K, V, DefaultSharedPtr>>),
}

impl<'a, K: Ord, V> Iterator for Iter<'a, K, V> {
    type Item = (&'a K, &'a V);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        match self {
            Self::Few(few) => few.next().map(|(key, value)| (key, value)),
            Self::Many(many) => many.next(),
        }
    }
}

#[inline]
fn position<K: Ord, V>(entries: &[(K, V)], key: &K) -> Result<usize, usize> {
    entries.binary_search_by(|(known, _)| known.cmp(key))
}
