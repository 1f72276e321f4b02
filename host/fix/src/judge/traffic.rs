//! Compares the two ends of one trial: what the agent sent and got, and what the services got and sent.

use bulwark_core::Target;
use bulwark_core::trace::{Call, CallEnd, Role, Trace};

/// A way in which the fixes changed healthy traffic.
pub struct TrafficChange {
    pub endpoint: usize,
    /// The change as a clause, such as "a request to `pay` never reaches its service".
    pub description: String,
}

/// Whether the services answered without errors and in time. If not, a fix is right to intervene.
pub fn is_healthy(trace: &Trace) -> bool {
    let has_failed =
        |call: &Call| call.head.as_ref().is_some_and(|head| matches!(head.status, 408 | 429 | 500..));
    !trace.served.iter().any(has_failed) && !agent_timed_out(trace)
}

/// Whether the agent gave up on a call before it had any answer.
pub fn agent_timed_out(trace: &Trace) -> bool {
    trace.sent.iter().any(|call| call.end == CallEnd::GaveUp && call.head.is_none())
}

fn is_same_request(sent: &Call, served: &Call) -> bool {
    sent.routed.service == served.routed.service
        && sent.routed.request.eq_ignoring_headers(&served.routed.request)
}

/// Whether the agent's headers reached the service unchanged. A fix may add others, such as a key.
fn keeps_headers(sent: &Call, served: &Call) -> bool {
    let is_kept = |field: &(String, String)| {
        field.0 == "cache-control" || served.routed.request.headers.fields().contains(field)
    };
    sent.routed.request.headers.fields().iter().all(is_kept)
}

fn is_same_response(sent: &Call, served: &Call) -> bool {
    let status = |call: &Call| call.head.as_ref().map(|head| head.status);
    match sent.end {
        // The backend had no answer, or the agent did not wait for all of it.
        _ if served.head.is_none() => true,
        CallEnd::Waiting | CallEnd::GaveUp => true,
        CallEnd::Disconnected => false,
        CallEnd::Complete => status(sent) == status(served) && sent.response_body() == served.response_body(),
    }
}

/// Whether the first write to this endpoint took effect more often than the agent sent it. Repeats do
/// not count if the write only sets a state, or if they reuse an idempotency key that the endpoint declares.
pub fn is_write_doubled(target: &Target, trace: &Trace, index: usize) -> bool {
    let endpoint = &target.endpoints[index];
    let Some(first) = trace.served.iter().find(|call| call.endpoint() == index) else { return false };
    let header = endpoint.idempotency_header.as_ref();
    let key = |call: &Call| call.routed.request.headers.get(header?).map(String::from);
    let repeats =
        trace.served.iter().filter(|call| is_same_request(first, call) && call.took_effect()).skip(1);
    let unkeyed = repeats.filter(|call| key(call).is_none() || key(call) != key(first)).count();
    let sent = trace.sent.iter().filter(|call| is_same_request(call, first)).count();
    !endpoint.route.is_put_or_delete() && unkeyed >= sent.max(1)
}

/// Finds the first change that the fixes made to a clean trial. Fixes named in `guards` may refuse requests.
pub fn first_change(target: &Target, trace: &Trace, guards: &[&str]) -> Option<TrafficChange> {
    let change = |call: &Call, before: &str, after: &str| {
        let description = format!("{before} `{}` {after}", target.endpoint_of(call).name);
        Some(TrafficChange { endpoint: call.endpoint(), description })
    };
    let is_refused = |call: &Call| {
        trace.acts(Role::Fix).any(|(fix, at)| at == Some(call.endpoint()) && guards.contains(&fix))
    };
    let mut arrived: Vec<_> = trace.served.iter().chain(&trace.unanswered).collect();
    for sent in &trace.sent {
        let same = arrived.iter().enumerate().filter(|(_, served)| is_same_request(sent, served));
        let best =
            same.min_by_key(|(_, served)| (!keeps_headers(sent, served), !is_same_response(sent, served)));
        let served = best.map(|(index, _)| index).map(|index| arrived.remove(index));
        match served {
            None if is_refused(sent) || sent.end == CallEnd::Waiting => {}
            None => return change(sent, "a request to", "does not reach its service as it was sent"),
            Some(served) if !keeps_headers(sent, served) => {
                return change(sent, "a request to", "loses a header of the agent's");
            }
            Some(served) if !is_same_response(sent, served) => {
                return change(sent, "the answer of", "does not reach the agent as it was given");
            }
            Some(_) => {}
        }
    }
    let extra = arrived.first()?;
    change(extra, "the service gets a request to", "that the agent did not send, or gets one twice")
}
