//! The store on a real disk, and under a seeded simulation of a bad one.

mod client;
mod real_disk;
