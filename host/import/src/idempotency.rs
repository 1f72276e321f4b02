//! The idempotency headers of well-known APIs, by which they recognise a repeated write.
//!
//! An API is listed only for the calls that its documentation or SDK gives the header for. Listing a header
//! that the service ignores would let Bulwark prove a fix that does nothing.

use std::sync::LazyLock;

use bulwark_common::text::regex;
use regex::Regex;

const STANDARD_HEADER: &str = "Idempotency-Key";

/// Each API as (host regex, method and path regex, header name).
const APIS: [(&str, &str, &str); 14] = [
    (r"api\.stripe\.com", "POST .*", STANDARD_HEADER),
    (r"checkout-test\.adyen\.com|[\w-]+-checkout-live\.adyenpayments\.com", "POST .*", STANDARD_HEADER),
    (r"api(?:-sandbox)?\.gocardless\.com", r"POST /\w+", STANDARD_HEADER),
    (r"api\.mollie\.com", "POST .*", STANDARD_HEADER),
    (r"api\.xero\.com", "(?:POST|PUT) .*", STANDARD_HEADER),
    (r"[\w-]+\.chargebee\.com", "POST .*", "chargebee-idempotency-key"),
    (r"v3(?:\.eu)?\.recurly\.com", "(?:POST|PUT|DELETE) .*", STANDARD_HEADER),
    (r"api\.resend\.com", "POST /emails(?:/batch)?", STANDARD_HEADER),
    (r"app\.loops\.so", "POST /api/v1/(?:transactional|events/send)", STANDARD_HEADER),
    (r"api\.courier\.com", "POST /send", STANDARD_HEADER),
    (
        r"api(?:-m)?(?:\.sandbox)?\.paypal\.com",
        "POST (?:/v2/checkout/orders|/v1/payments/payouts|/v2/.+/(?:authorize|reauthorize|capture|refund|void))",
        "PayPal-Request-Id",
    ),
    (
        r"(?:\w+\.)?api(?:\.sandbox)?\.checkout\.com",
        "POST /payments(?:/[^/]+/(?:authorizations|captures|refunds|voids))?",
        "Cko-Idempotency-Key",
    ),
    (r"api\.razorpay\.com", "POST /v1/payouts", "X-Payout-Idempotency"),
    (r"api\.mercadopago\.com", "POST /v1/(?:orders|payments(?:/[^/]+/refunds)?)", "X-Idempotency-Key"),
];

static PATTERNS: LazyLock<[Regex; APIS.len()]> =
    LazyLock::new(|| APIS.map(|(host, call, _)| regex(&format!("^(?:{host}) {call}/?$"))));

/// Returns the idempotency header that a well-known API honours for this call. `url` may be a route's.
pub fn known_header(method: &str, url: &str) -> Option<String> {
    let url = url::Url::parse(url).ok()?;
    let call = format!("{} {method} {}", url.host_str()?, url.path());
    PATTERNS.iter().position(|pattern| pattern.is_match(&call)).map(|index| APIS[index].2.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_calls_that_honour_a_header_get_one() {
        for (method, url, expected) in [
            ("POST", "https://api.stripe.com/v1/refunds", Some(STANDARD_HEADER)),
            ("DELETE", "https://api.stripe.com/v1/customers/{id}", None),
            ("POST", "https://api.stripe.com.shop.example/v1/refunds", None),
            ("POST", "https://api-m.paypal.com/v2/payments/captures/{id}/refund", Some("PayPal-Request-Id")),
            ("POST", "https://api.resend.com/emails", Some(STANDARD_HEADER)),
            ("POST", "https://api.resend.com/domains", None),
        ] {
            assert_eq!(known_header(method, url).as_deref(), expected, "{method} {url}");
        }
    }
}
