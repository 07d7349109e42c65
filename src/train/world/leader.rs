//! Work that rank 0 does alone, while the others wait and hand it what it asks for.

use std::fmt::Display;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use candle_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::World;
use crate::backend::lock;

#[derive(Deserialize, Serialize)]
enum Order {
    /// It keeps long work from looking like a dead rank.
    Wait,
    Request(usize),
    Done(Value),
    Failed(String),
}

pub(crate) struct Leader<'a> {
    world: &'a World,
    topic: &'a str,
    /// It is held from a request to its last transfer.
    turn: Mutex<()>,
}

impl Leader<'_> {
    fn send(&self, order: Order) -> Result<()> {
        self.world.all_gather(self.topic, Some(order)).map(drop)
    }

    /// Runs `own_part` while the others answer this request. What it has read from the GPU is then known to
    /// come from transfers that were whole.
    pub fn request<T>(&self, number: usize, own_part: impl FnOnce() -> Result<T>) -> Result<T> {
        let _turn = lock(&self.turn);
        self.send(Order::Request(number))?;
        let answer = self.world.or_abort(own_part)?;
        self.send(Order::Wait).map(|()| answer)
    }
}

impl World {
    /// Rank 0 runs `job`, and every rank returns its outcome. The others `answer` its requests meanwhile.
    pub(crate) fn lead<T: Serialize + DeserializeOwned, E: Display + From<Error>>(
        &self,
        topic: &str,
        job: impl FnOnce(&Leader) -> std::result::Result<T, E>,
        answer: impl Fn(usize) -> Result<()>,
    ) -> std::result::Result<T, E> {
        if self.rank > 0 {
            return Ok(self.follow(topic, answer)?);
        }
        let leader = &Leader {
            world: self,
            topic,
            turn: Mutex::default(),
        };
        let Some(link) = &self.link else {
            return job(leader);
        };
        let outcome = thread::scope(|scope| {
            let (_is_working, end) = mpsc::channel::<()>();
            scope.spawn(move || {
                while end.recv_timeout(link.timeout / 4) == Err(RecvTimeoutError::Timeout) {
                    let _turn = lock(&leader.turn);
                    // The next message fails too.
                    _ = leader.send(Order::Wait);
                }
            });
            job(leader)
        });
        let sent = leader.send(match outcome.as_ref().map(serde_json::to_value) {
            Ok(Ok(value)) => Order::Done(value),
            Ok(Err(error)) => Order::Failed(error.to_string()),
            Err(error) => Order::Failed(format!("{error:#}")),
        });
        outcome.and_then(|value| Ok(sent.map(|()| value)?))
    }

    fn follow<T: DeserializeOwned>(
        &self,
        topic: &str,
        answer: impl Fn(usize) -> Result<()>,
    ) -> Result<T> {
        loop {
            match self.all_gather(topic, None)?.swap_remove(0) {
                None | Some(Order::Wait) => {}
                Some(Order::Request(number)) => self.or_abort(|| answer(number))?,
                Some(Order::Done(value)) => {
                    return serde_json::from_value(value).map_err(Error::wrap);
                }
                Some(Order::Failed(cause)) => {
                    return Err(Error::msg(format!("rank 0 has failed: {cause}")));
                }
            }
        }
    }
}
