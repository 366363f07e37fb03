//! What `killcord node` does. Each pod is a process, and the first of a node stands for its agent too.

use std::time::Duration;

use killcord_proto::base::ids::Digest;
use killcord_proto::base::time::BootTime;
use killcord_proto::tree::pod::{Goal, PodControl, Standing};
use killcord_proto::wire::ToWorker;
use killcord_proto::worker::bundle::{Bundle, Output};
use killcord_proto::worker::{Setup, Worker};

use super::World;
use crate::event::Event;
use crate::oracle::Judged;
use crate::process::{Pod, Process, Role};

fn parts(process: &mut Process) -> (&mut Pod, &mut Worker) {
    (process.pod.as_mut().expect("it is a pod"), &mut process.machine)
}

impl World {
    pub fn agent_of(&self, index: usize) -> Option<usize> {
        if let Role::Pod(agent) = self.processes[index].role { Some(agent) } else { None }
    }

    pub fn is_pod(&self, index: usize) -> bool {
        self.agent_of(index).is_some()
    }

    /// Those that the agent has not finished with.
    pub fn pods_of(&self, agent: usize) -> Vec<usize> {
        let is_kept = |process: &Process| process.role == Role::Pod(agent) && process.alive;
        (agent..self.processes.len()).filter(|&index| is_kept(&self.processes[index])).collect()
    }

    /// The process that a message on this one's connection is for.
    pub(super) fn recipient(&self, index: usize, message: &ToWorker) -> usize {
        let has_it = |pod: &usize| Some(self.processes[*pod].machine.entry()) == message.entry();
        let former = message.entry().and_then(|entry| self.oracle.owner(entry));
        let owner = former.or_else(|| self.pods_of(index).into_iter().find(has_it));
        owner.filter(|_| self.is_pod(index)).unwrap_or(index)
    }

    pub(super) fn gate_pod(&mut self, index: usize, agent: usize) {
        let (clock, secret) = (self.processes[agent].clock, self.processes[agent].secret);
        let process = &mut self.processes[index];
        (process.clock, process.secret) = (clock, secret);
        let machine = &mut process.machine;
        process.pod = Some(Pod {
            control: PodControl::new(Standing::GATED, machine),
            saved: (Standing::GATED, machine.place()),
            is_thawed: false,
            work: None,
            is_gone: false,
            is_unlabelled: false,
            restarts: 0,
            bundle: (index == agent).then(|| Bundle::new(machine.spec().lease(), index as u8)),
        });
    }

    /// Its processes have ended, and the kubelet has removed its cgroup.
    pub fn end_pod(&mut self, index: usize) {
        let (pod, _) = parts(&mut self.processes[index]);
        (pod.is_gone, pod.work) = (true, None);
        self.sent.push(Event::CgroupChanged(index));
    }

    pub fn unlabel_pod(&mut self, index: usize) {
        parts(&mut self.processes[index]).0.is_unlabelled = true;
    }

    /// The agent dies, and another starts from what it saved. The pods go on meanwhile.
    pub fn restart_agent(&mut self, agent: usize) {
        self.hang_up(agent);
        let process = &mut self.processes[agent];
        let (now, lease) = (process.clock.read(self.now), process.machine.spec().lease());
        process.unread.clear();
        parts(process).0.bundle = Some(Bundle::new(lease, agent as u8));
        for index in self.pods_of(agent) {
            let (pod, machine) = parts(&mut self.processes[index]);
            pod.restarts += 1;
            let (spec, seed) =
                (machine.spec().clone(), Digest::of(format!("{index} {}", pod.restarts)).0);
            *machine = Worker::new(Setup { spec, has_external_work: false, inherited: None, seed });
            machine.take_over(pod.saved.1, now);
            pod.control = PodControl::new(pod.saved.0, machine);
            self.sent.push(Event::CgroupChanged(index));
        }
    }

    pub(super) fn change_agents_secret(&mut self, agent: usize, secret: Digest) -> Judged {
        if self.processes[agent].secret != secret {
            for index in self.pods_of(agent).into_iter().chain([agent]) {
                self.processes[index].secret = secret;
            }
            self.hang_up(agent);
            self.with_bundle(agent, Bundle::on_disconnected);
        }
        self.run_agent(agent)
    }

    fn with_bundle<T>(
        &mut self,
        agent: usize,
        act: impl FnOnce(&mut Bundle, &mut [&mut Worker], BootTime) -> T,
    ) -> T {
        let now = self.processes[agent].clock.read(self.now);
        let mut bundle =
            parts(&mut self.processes[agent]).0.bundle.take().expect("it is the first");
        let pods = self.processes.iter_mut().filter(|it| it.role == Role::Pod(agent) && it.alive);
        let result = act(&mut bundle, &mut Vec::from_iter(pods.map(|it| &mut it.machine)), now);
        parts(&mut self.processes[agent]).0.bundle = Some(bundle);
        result
    }

    pub(super) fn agent_wakes_at(&self, agent: usize) -> Option<Duration> {
        let first = &self.processes[agent];
        let bundle = first.pod.as_ref()?.bundle.as_ref()?;
        let times = self.pods_of(agent).into_iter().filter_map(|index| {
            let (machine, pod) =
                (&self.processes[index].machine, self.processes[index].pod.as_ref()?);
            Some(machine.wake_at().min(pod.control.standing().freeze_at(machine.spec().lease())))
        });
        let next = times.fold(bundle.wake_at(), BootTime::min);
        if first.unread.is_empty() { first.clock.when(next) } else { Some(self.now) }
    }

    pub(super) fn run_agent(&mut self, agent: usize) -> Judged {
        for event in std::mem::take(&mut self.processes[agent].unread) {
            self.agent_reads(agent, event);
        }
        for index in self.pods_of(agent) {
            self.steer(index)?;
        }
        while let Some(output) = self.with_bundle(agent, Bundle::poll) {
            match output {
                Output::Dial => self.dial(agent),
                Output::HangUp => self.hang_up(agent),
                Output::Send(messages) => {
                    let link =
                        self.processes[agent].link.ok_or("an agent sent with no connection")?;
                    for message in &messages {
                        let sends =
                            |it: &usize| self.processes[*it].machine.entry() == message.entry();
                        let index =
                            self.pods_of(agent).into_iter().find(sends).ok_or("no pod sent it")?;
                        let process = &self.processes[index];
                        let at = process.clock.read(self.now);
                        self.oracle.worker_sent(index, process, message, &self.store, at);
                    }
                    self.sent.push(Event::Bundle(link, messages));
                }
            }
        }
        Ok(())
    }

    fn agent_reads(&mut self, agent: usize, event: Event) {
        let (current, now) =
            (self.processes[agent].link, self.processes[agent].clock.read(self.now));
        match event {
            Event::Accepted(link) if current == Some(link) => {
                self.with_bundle(agent, Bundle::on_connected)
            }
            Event::ControllerHungUp(link) if current == Some(link) => {
                self.processes[agent].link = None;
                self.with_bundle(agent, Bundle::on_disconnected);
            }
            Event::ToWorker(link, message) if current == Some(link) => {
                self.with_bundle(agent, |bundle, _, _| bundle.on_message(&message));
                let index = self.recipient(agent, &message);
                self.oracle.worker_received(index, &message);
                let (pod, machine) = parts(&mut self.processes[index]);
                pod.control.on_message(machine, message, now);
            }
            Event::CgroupChanged(index) => match parts(&mut self.processes[index]) {
                (pod, machine) if pod.is_gone => pod.control.on_gone(machine),
                (pod, _) => pod.control.on_seen(!pod.is_thawed, pod.work.is_none()),
            },
            _ => {}
        }
    }

    fn steer(&mut self, index: usize) -> Judged {
        let (origin, now) = (self.own_origin(index), self.processes[index].clock.read(self.now));
        let (pod, machine) = parts(&mut self.processes[index]);
        if pod.control.is_over(machine) {
            // One that was released goes on, and is no longer Killcord's.
            pod.work = None;
            self.processes[index].alive = false;
            return Ok(());
        }
        pod.control.poll(machine, now);
        if pod.is_unlabelled {
            pod.control.ask_for_release(machine);
        }
        let standing = pod.control.standing();
        let was = std::mem::replace(&mut pod.saved, (standing, machine.place())).0.goal();
        pod.is_thawed = standing.goal() == Goal::Run;
        match standing.goal() {
            Goal::Run if !pod.is_gone => _ = pod.work.get_or_insert(origin),
            Goal::Freeze | Goal::Kill if standing.goal() != was => {
                self.sent.push(Event::CgroupChanged(index))
            }
            _ => {}
        }
        // It takes a while to die, and the agent has to look again.
        if standing.goal() == Goal::Kill && was == Goal::Kill && pod.work.take().is_some() {
            self.sent.push(Event::CgroupChanged(index));
        }
        self.oracle.inspect(index, &self.processes[index], self.now)
    }

    pub(super) fn pods_keeper_wakes_at(&self, index: usize) -> Option<Duration> {
        let process = Some(&self.processes[index]).filter(|process| process.alive)?;
        let pod = process.pod.as_ref().filter(|pod| pod.is_thawed)?;
        process.clock.when(pod.saved.0.overdue_at(process.machine.spec().lease()))
    }

    pub(super) fn run_pods_keeper(&mut self, index: usize) -> Judged {
        if self.pods_keeper_wakes_at(index).is_some_and(|due| due <= self.now) {
            parts(&mut self.processes[index]).0.is_thawed = false;
            self.restart_agent(self.agent_of(index).expect("it is a pod"));
        }
        Ok(())
    }
}
