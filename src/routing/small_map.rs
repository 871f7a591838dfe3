//! A persistent map for the many places that nearly always hold one or two entries, and now and
//! then 100,000. A node of a persistent hash map has room for dozens of entries, which would be
//! most of a binding's memory. So a few entries are kept in a plain slice.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;

use super::HashMap;

/// Up to this many entries, comparing each key is quicker than hashing one.
const FEW: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct SmallMap<K: Hash + Eq, V>(Entries<K, V>);

#[derive(Clone, Debug)]
enum Entries<K: Hash + Eq, V> {
    Few(Arc<[(K, V)]>),
    Many(HashMap<K, V>),
}

impl<K: Hash + Eq, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self(Entries::Few(Arc::default()))
    }
}

impl<K: Clone + Hash + Eq, V: Clone> SmallMap<K, V> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        match &self.0 {
            Entries::Few(few) => few.is_empty(),
            Entries::Many(many) => many.is_empty(),
        }
    }

    #[inline]
    pub(crate) fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        match &self.0 {
            Entries::Few(few) => few
                .iter()
                .find(|(known, _)| known.borrow() == key)
                .map(|(_, value)| value),
            Entries::Many(many) => many.get(key),
        }
    }

    pub(crate) fn get_or_insert(&mut self, key: K, new: impl FnOnce() -> V) -> &mut V {
        if let Entries::Few(few) = &self.0
            && few.len() == FEW
            && self.get(&key).is_none()
        {
            self.0 = Entries::Many(few.iter().cloned().collect());
        }
        match &mut self.0 {
            Entries::Few(few) => {
                let index = few
                    .iter()
                    .position(|(known, _)| *known == key)
                    .unwrap_or_else(|| {
                        *few = few.iter().cloned().chain([(key, new())]).collect();
                        few.len() - 1
                    });
                &mut Arc::make_mut(few)[index].1
            }
            Entries::Many(many) => many.entry(key).or_insert_with(new),
        }
    }

    /// Lets `keep` change the value of `key`, if there is one, and removes the entry if it returns
    /// false.
    pub(crate) fn update_or_remove<Q: Hash + Eq + ?Sized>(
        &mut self,
        key: &Q,
        keep: impl FnOnce(&mut V) -> bool,
    ) where
        K: Borrow<Q>,
    {
        match &mut self.0 {
            Entries::Few(few) => {
                if let Some(index) = few.iter().position(|(known, _)| known.borrow() == key)
                    && !keep(&mut Arc::make_mut(few)[index].1)
                {
                    *few = few[..index]
                        .iter()
                        .chain(&few[index + 1..])
                        .cloned()
                        .collect();
                }
            }
            Entries::Many(many) => {
                if many.get_mut(key).is_some_and(|value| !keep(value)) {
                    many.remove(key);
                }
                if many.len() < FEW {
                    self.0 = Entries::Few(
                        many.iter()
                            .map(|(key, value)| (key.clone(), value.clone()))
                            .collect(),
                    );
                }
            }
        }
    }

    pub(crate) fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q)
    where
        K: Borrow<Q>,
    {
        self.update_or_remove(key, |_| false);
    }

    /// Visits the entries in no particular order.
    #[inline]
    pub(crate) fn for_each<'a>(&'a self, mut visit: impl FnMut(&'a K, &'a V)) {
        match &self.0 {
            Entries::Few(few) => few.iter().for_each(|(key, value)| visit(key, value)),
            Entries::Many(many) => many.iter().for_each(|(key, value)| visit(key, value)),
        }
    }
}
