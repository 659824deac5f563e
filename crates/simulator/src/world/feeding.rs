//! Gives an input to a machine, and carries out its effects in the order that the contract asks for.

use std::fmt::Debug;

use sunward_domain::Timestamp;
use sunward_protocol::agent::{Address, Message};
use sunward_scheduler::{Effects, Input, Machine, cluster, node, region};

use super::{Actor, Delivery, Sighting, World};

fn input<E>(message: Option<(Address, Message)>) -> Input<E> {
    message.map_or(Input::Tick, |(from, message)| Input::Message(from, message))
}

impl World {
    pub(super) fn feed(&mut self, to: Address, message: Option<(Address, Message)>) {
        match to {
            Address::Global => self.feed_globals(message),
            Address::Region(_) => self.feed_region(to, input(message)),
            Address::Cluster(..) => self.feed_cluster(to, input(message)),
            Address::Node(..) => self.feed_node(to, input(message)),
        }
    }

    /// With the time by its own clock.
    fn living(&mut self, actor: &Address) -> Option<(&mut Actor, Timestamp)> {
        let host = self.hosts.get_mut(actor).filter(|_| !self.mishaps.is_down(actor))?;
        Some((&mut host.actor, self.now + self.mishaps.skew(actor)))
    }

    fn feed_globals(&mut self, message: Option<(Address, Message)>) {
        let is_missed = self.network.loses_a_copy();
        let Some((Actor::Global(globals), now)) = self.living(&Address::Global) else { return };
        let (first, others) = globals.split_first_mut().expect("there is one");
        let others: Vec<_> = others
            .iter_mut()
            .map(|other| other.handle(now, input(message.clone().filter(|_| !is_missed))))
            .collect();
        let mut effects = first.handle(now, input(message));
        for other in others {
            effects.messages.extend(other.messages);
            effects.wake_at = effects.wake_at.into_iter().chain(other.wake_at).min();
        }
        self.carry_out(&Address::Global, effects);
    }

    pub(super) fn feed_region(&mut self, to: Address, input: Input<region::Event>) {
        let (Some((Actor::Region(machine, _), now)), Address::Region(name)) = (self.living(&to), &to) else {
            return;
        };
        let mut effects = machine.handle(now, input);
        if let Some(hash) = &mut self.effects_hash {
            hash.add_json(&effects.records);
        }
        let crash = self.mishaps.cut_short(&to, self.now, &mut effects);
        if let Some(Actor::Region(_, stored)) =
            effects.records.first().and_then(|_| self.hosts.get_mut(&to)).map(|host| &mut host.actor)
        {
            for record in effects.records.drain(..) {
                self.onlooker.see(self.now, Sighting::Synced(name, &record));
                stored.apply(record);
            }
        }
        for task in self.carry_out(&to, effects) {
            match task {
                region::Task::Reply { response, .. } => self.reply = Some(response),
                region::Task::CommitFiles(seal) => self.seal(name, seal),
                region::Task::Copy(copy) => self.copy(name, copy),
                region::Task::Fetch(fetch) => self.fetch(name, fetch),
                region::Task::DropCopies(job) => self.drop_copies(name, &job),
                region::Task::Announce(_) => {}
                region::Task::Notify(notification, webhooks) => {
                    self.onlooker.see(self.now, Sighting::Notified(&notification, &webhooks))
                }
                region::Task::Forecast(request) => {
                    let forecast = (self.forecaster)(name, &request).map(region::Event::Forecast);
                    self.inbox.extend(forecast.map(|event| Delivery::Region(name.clone(), event)));
                }
            }
        }
        crash.into_iter().for_each(|down_for| self.kill_process(&to, down_for));
    }

    pub(super) fn feed_cluster(&mut self, to: Address, input: Input<cluster::Event>) {
        let (Some((Actor::Cluster(machine), now)), Address::Cluster(_, name)) = (self.living(&to), &to)
        else {
            return;
        };
        let effects = machine.handle(now, input);
        for task in self.carry_out(&to, effects) {
            self.call_provider(name, task);
        }
    }

    pub(super) fn feed_node(&mut self, to: Address, input: Input<node::Event>) {
        let Some((Actor::Node(machine, _, cluster), now)) = self.living(&to) else { return };
        let (mut effects, cluster) = (machine.handle(now, input), cluster.clone());
        if let Some(hash) = &mut self.effects_hash {
            hash.add_values(&effects.records);
        }
        let crash = self.mishaps.cut_short(&to, self.now, &mut effects);
        if let Some(Actor::Node(_, stored, _)) =
            effects.records.first().and_then(|_| self.hosts.get_mut(&to)).map(|host| &mut host.actor)
        {
            effects.records.drain(..).for_each(|record| stored.apply(record));
        }
        for (attempt, work) in self.carry_out(&to, effects) {
            self.do_work(&to, &cluster, attempt, work);
        }
        crash.into_iter().for_each(|down_for| self.kill_process(&to, down_for));
    }

    /// Sends the messages, notes the wake-up, and returns the tasks.
    fn carry_out<R, T: Debug>(&mut self, from: &Address, effects: Effects<R, T>) -> Vec<T> {
        if let Some(hash) = &mut self.effects_hash {
            hash.add_effects(self.now, from, &effects);
        }
        let wake_at = effects.wake_at.map(|time| time - self.mishaps.skew(from));
        let host = self.hosts.get_mut(from).expect("it has just handled an input");
        if std::mem::replace(&mut host.wants_wake, wake_at) != wake_at || host.scheduled_wake.is_none() {
            self.stirred.push(from.clone());
        }
        effects.messages.into_iter().for_each(|envelope| self.send(from, envelope));
        effects.tasks
    }
}
