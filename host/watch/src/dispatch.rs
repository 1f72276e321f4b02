//! Sends a case's orders to its agent's shields and to the webhook, each once, and takes them back.

use anyhow::Result;

use crate::case::ControlOrder::{self, *};
use crate::case::{CaseState, CaseSummary, GuardConfig, Receiver, WatchCase};
use crate::context::WatchContext;
use crate::orders::{ShieldClient, post_to_webhook, shield_run_id};

impl WatchContext {
    pub fn shields(&self, case: &WatchCase) -> Vec<&ShieldClient> {
        self.options.shields.iter().filter(|shield| shield.agent == case.heading.agent).collect()
    }

    /// Calls `send` unless the receiver has carried out the order, and saves that it has.
    fn send_once(
        &self,
        case: &mut WatchCase,
        receiver: Receiver,
        order: ControlOrder,
        send: impl FnOnce(&CaseSummary) -> Result<()>,
    ) -> Result<()> {
        if case.done.contains(&order.receipt(receiver)) {
            return Ok(());
        }
        send(&case.heading)?;
        case.heading.paused = order == Pause || (case.heading.paused && order != Resume);
        case.done.insert(order.receipt(receiver));
        self.database.save_case(case, 0)
    }

    /// Sends the order to the shields and the webhook, unless it was sent. If one fails, the rest are tried.
    pub fn send_order(&self, case: &mut WatchCase, order: ControlOrder) -> Result<()> {
        let lacks_a_run =
            matches!(order, Quarantine | Unquarantine) && shield_run_id(&case.heading).is_none();
        let (shields, mut at_shields) = (self.shields(case), Ok(()));
        if !shields.is_empty() && !lacks_a_run {
            at_shields = self.send_once(case, Receiver::Shield, order, |case| {
                shields
                    .iter()
                    .map(|shield| shield.send_order(order, case))
                    .reduce(Result::and)
                    .unwrap_or(Ok(()))
            });
        }
        let Some(webhook) = self.options.webhook.as_deref() else { return at_shields };
        // Shield counts pauses itself. A webhook is told to resume only when no other case pauses the agent.
        let (id, others) = (case.heading.id, self.database.unreleased_cases(&case.heading.agent)?);
        if order == Resume && others.iter().any(|(other, _)| other.id != id && other.keeps_agent_paused()) {
            return at_shields;
        }
        let post = |case: &CaseSummary| post_to_webhook(webhook, order, case);
        at_shields.and(self.send_once(case, Receiver::Webhook, order, post))
    }

    /// Lists the orders that lift a case's guards, quarantine and pause, except what another case needs.
    pub fn lifting_orders<'a>(&self, case: &'a WatchCase) -> Result<Vec<ControlOrder<'a>>> {
        let CaseSummary { id, agent, trace, run, .. } = &case.heading;
        let others = self.database.unreleased_cases(agent)?;
        let installed = others.into_iter().filter(|(other, _)| other.id != *id && other.installed);
        let needed: Vec<_> =
            installed.filter_map(|(_, patch)| patch).flat_map(|patch| patch.guards).collect();
        let is_lifted = |guard: &&GuardConfig| case.has_sent(Guard(guard)) && !needed.contains(guard);
        let mut orders: Vec<_> = case.guards().iter().filter(is_lifted).map(Unguard).collect();
        let of_its_run = self.database.cases_of(agent, trace, run.as_deref())?;
        let mut open = of_its_run.iter().filter(|other| other.heading.id != *id && !other.heading.released);
        if case.has_sent(Quarantine) && !open.any(|other| other.has_been_in(CaseState::Quarantined)) {
            orders.push(Unquarantine);
        }
        orders.push(Resume);
        Ok(orders)
    }

    /// Sends a shield that has restarted all the pauses, quarantines and guards that are in force.
    pub fn restore_shield(&self, shield: &ShieldClient) -> Result<()> {
        let _held = self.shared.orders_lock.lock();
        for (heading, _) in self.database.unreleased_cases(&shield.agent)? {
            let Some(case) = self.database.case(heading.id)? else { continue };
            let was_paused = case.done.contains(&Pause.receipt(Receiver::Shield));
            if heading.keeps_agent_paused() || (was_paused && !heading.installed) {
                shield.send_order(Pause, &heading)?;
            }
            if case.has_been_in(CaseState::Quarantined) {
                shield.send_order(Quarantine, &heading)?;
            }
            if heading.installed {
                case.guards().iter().try_for_each(|guard| shield.send_order(Guard(guard), &heading))?;
            }
        }
        Ok(())
    }
}
