//! The vector of resources that nodes have and jobs take. A new schedulable resource gets a field here.

use std::ops::{Add, AddAssign, Mul, Sub};

use serde::{Deserialize, Serialize};

/// An amount of each resource. In messages and records it is an array, in the order of the fields.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "[T; 3]", into = "[T; 3]")]
pub struct Resources<T: Copy> {
    /// Thousandths of a GPU.
    pub gpus: T,
    /// Thousandths of a CPU.
    pub cpus: T,
    /// Bytes.
    pub memory: T,
}

impl<T: Copy> Resources<T> {
    pub fn map<U: Copy>(self, apply: impl Fn(T) -> U) -> Resources<U> {
        Resources { gpus: apply(self.gpus), cpus: apply(self.cpus), memory: apply(self.memory) }
    }

    /// Applies a function to the two amounts of each resource.
    pub fn combine<U: Copy>(self, other: Self, apply: impl Fn(T, T) -> U) -> Resources<U> {
        Resources {
            gpus: apply(self.gpus, other.gpus),
            cpus: apply(self.cpus, other.cpus),
            memory: apply(self.memory, other.memory),
        }
    }

    pub fn values(self) -> impl Iterator<Item = T> {
        <[T; 3]>::from(self).into_iter()
    }
}

impl Resources<i64> {
    pub fn as_f64(self) -> Resources<f64> {
        self.map(|amount| amount as f64)
    }

    pub fn fits_in(self, capacity: Self) -> bool {
        self.combine(capacity, |amount, most| amount <= most).values().all(|fits| fits)
    }
}

impl<T: Copy> From<[T; 3]> for Resources<T> {
    fn from([gpus, cpus, memory]: [T; 3]) -> Self {
        Self { gpus, cpus, memory }
    }
}

impl<T: Copy> From<Resources<T>> for [T; 3] {
    fn from(Resources { gpus, cpus, memory }: Resources<T>) -> Self {
        [gpus, cpus, memory]
    }
}

impl<T: Copy + Add<Output = T>> Add for Resources<T> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, T::add)
    }
}

impl<T: Copy + Add<Output = T>> AddAssign for Resources<T> {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl<T: Copy + Sub<Output = T>> Sub for Resources<T> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, T::sub)
    }
}

impl<T: Copy + Mul<Output = T>> Mul<T> for Resources<T> {
    type Output = Self;

    fn mul(self, factor: T) -> Self {
        self.map(|amount| amount * factor)
    }
}
