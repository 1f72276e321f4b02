//! Gives the change the base's services, endpoints and backend, and keeps its own where the base has none.

use bulwark_common::http::Effect;
use bulwark_core::Target;
use bulwark_core::fault::{Fault, FaultPart};
use bulwark_core::target::{Endpoint, Layer, Pack, Service};
use bulwark_rules::coverage::check_known_fields;
use itertools::Itertools;

/// The warnings and doubts about services and endpoints that the change adds.
#[derive(Default)]
pub struct Additions {
    /// Additions that were accepted without a check. Any one of them prevents approval.
    pub warnings: Vec<String>,
    /// Additions that keep the gate from judging the change.
    pub doubts: Vec<String>,
}

pub fn adopt_base(base: &Target, change: &mut Target) -> Additions {
    let mut added = Additions::default();
    let service_indexes = adopt_services(base, change, &mut added);
    let own = change.endpoints.clone();
    let names = adopt_endpoints(base, change, &service_indexes, &mut added);
    rebind_fixes(change, &own, &names, &mut added);
    // The loader looks for a component among the packs first, so add the base's backends as packs.
    let backends = base.services.iter().filter_map(|service| service.backend.as_ref()).chain(&base.backend);
    for backend in backends.filter(|backend| !backend.is_built_in) {
        let pack = |bytes| Pack { file: backend.component.clone(), external_path: None, bytes };
        change.packs.extend(base.component(&backend.component).map(pack));
    }
    if base.backend.is_some() {
        change.backend.clone_from(&base.backend);
    }
    change.limits = base.limits;
    let endpoints = change.endpoints.clone();
    let still_binds = |fault: &Fault| {
        let mut layers = fault.parts.iter().filter_map(FaultPart::layer);
        layers.all(|layer| layer.on_task() || endpoints.iter().any(|endpoint| layer.is_bound_to(endpoint)))
    };
    change.faults.retain(still_binds);
    (change.candidates, change.hand_off) = (Vec::new(), None);
    added
}

/// Gives the change the base's services. Returns the index of each among the change's services.
fn adopt_services(base: &Target, change: &mut Target, added: &mut Additions) -> Vec<usize> {
    change.services.iter_mut().for_each(|service| service.ignored.clear());
    let mut service_indexes = Vec::new();
    for theirs in &base.services {
        let is_renamed = |ours: &Service| {
            ours.url == theirs.url && base.services.iter().all(|known| known.name != ours.name)
        };
        let named = change.services.iter().position(|ours| ours.name == theirs.name);
        let Some(index) = named.or_else(|| change.services.iter().position(is_renamed)) else {
            service_indexes.push(change.services.len());
            change.services.push(theirs.clone());
            continue;
        };
        let ours = change.services[index].clone();
        let mut cassette = theirs.cassette.clone().or(ours.cassette.clone());
        if let Some((cassette, own)) = cassette.as_mut().zip(ours.cassette.as_ref())
            && cassette.add_missing_from(own)
        {
            let name = &theirs.name;
            added
                .warnings
                .push(format!("The change's own recordings answer what the base's of `{name}` do not."));
        }
        change.services[index] = Service {
            url: ours.url,
            env: ours.env,
            live: ours.live,
            live_on_request: ours.live_on_request,
            cassette,
            ..theirs.clone()
        };
        service_indexes.push(index);
    }
    service_indexes
}

fn is_same_route(target: &Target, one: &Endpoint, other: &Endpoint) -> bool {
    let shape = |endpoint: &Endpoint| target.full_route(endpoint).shape();
    one.service == other.service && one.body == other.body && shape(one) == shape(other)
}

/// Gives the change the base's endpoints. Returns the new name of each of the change's own endpoints.
fn adopt_endpoints(
    base: &Target,
    change: &mut Target,
    service_indexes: &[usize],
    added: &mut Additions,
) -> Vec<String> {
    let moved =
        |endpoint: &Endpoint| Endpoint { service: service_indexes[endpoint.service], ..endpoint.clone() };
    let theirs: Vec<_> = base.endpoints.iter().map(moved).collect();
    let (mut endpoints, mut names) = (theirs.clone(), Vec::new());
    for ours in &change.endpoints {
        let same = theirs.iter().find(|known| is_same_route(change, known, ours));
        // A more specific route would hide requests from the rules and faults on the base's endpoint.
        let overlapping = theirs.iter().find(|known| {
            known.name != ours.name
                && change.endpoints_overlap(known, ours)
                && (known.effect, ours.effect) != (Effect::Read, Effect::Read)
        });
        if let Some(known) = same.or(overlapping) {
            names.push(known.name.clone());
            continue;
        }
        names.push(ours.name.clone());
        let name = &ours.name;
        let route = format!("{} {}", ours.route.method, ours.route.path);
        if let Some(known) = endpoints.iter_mut().find(|known| known.name == ours.name) {
            (known.service, known.route, known.body) = (ours.service, ours.route.clone(), ours.body.clone());
            let warning =
                format!("The change moves `{name}` to {route}, and the base's rules follow it there.");
            added.warnings.push(warning);
            continue;
        }
        let warning =
            format!("The change adds the endpoint `{name}`, {route}, which the base's rules do not know.");
        added.warnings.push(warning);
        let may_write = !["GET", "HEAD"].contains(&ours.route.method.as_str())
            && (ours.effect != Effect::Model || ours.api.is_none());
        if (may_write || ours.effect == Effect::Write) && !is_named_by_a_rule(change, ours) {
            let doubt = format!("No rule judges the new endpoint `{name}`, {route}. Add one that names it.");
            added.doubts.push(doubt);
        }
        endpoints.push(ours.clone());
    }
    change.endpoints = endpoints;
    names
}

fn is_named_by_a_rule(change: &Target, endpoint: &Endpoint) -> bool {
    let others = change.endpoints.iter().filter(|other| other.name != endpoint.name).cloned().collect_vec();
    change.rules.iter().any(|rule| check_known_fields(&rule.check.source, &others).is_err())
}

/// Binds the change's fixes to the routes that they would cover in production, with its `own` endpoints.
fn rebind_fixes(change: &mut Target, own: &[Endpoint], names: &[String], added: &mut Additions) {
    let adopted = |name: &String| change.endpoints.iter().find(|endpoint| endpoint.name == *name);
    let pairs: Vec<_> = own.iter().zip(names.iter().filter_map(adopted)).collect();
    if own.len() == change.endpoints.len()
        && pairs.iter().all(|(ours, now)| (&ours.name, ours.effect) == (&now.name, now.effect))
    {
        return;
    }
    for (ours, now) in pairs.iter().filter(|(ours, now)| ours.effect != now.effect) {
        // A fix treats a read and a write differently, and here it would be told the base's effect.
        if let Some(fix) = change.fixes.iter().find(|fix| fix.is_bound_to(ours)) {
            added.doubts.push(format!(
                "The change gives `{}` another effect, so what the fix `{}` would do there cannot be tried.",
                now.name,
                fix.label()
            ));
        }
    }
    let rebound = |fix: &Layer| {
        let bound = pairs.iter().filter(|(ours, _)| fix.is_bound_to(ours)).map(|(_, now)| now.name.clone());
        let on: Vec<_> = bound.chain(fix.on.iter().filter(|on| *on == "task").cloned()).collect();
        (!on.is_empty()).then(|| Layer { on, ..fix.clone() })
    };
    change.fixes = change.fixes.iter().filter_map(rebound).collect();
}
