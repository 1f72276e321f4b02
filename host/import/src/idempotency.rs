//! The idempotency headers of well-known APIs, by which they recognise a repeated write.
//!
//! An API is listed only for the calls that its documentation or SDK gives the header for. Listing a header
//! that the service ignores would let Bulwark prove a fix that does nothing.

use std::sync::LazyLock;

use regex::Regex;

const USUAL: &str = "Idempotency-Key";

/// Each API as (host regex, method and path regex, header name).
const APIS: [(&str, &str, &str); 14] = [
    (r"api\.stripe\.com", "POST .*", USUAL),
    (r"checkout-test\.adyen\.com|[\w-]+-checkout-live\.adyenpayments\.com", "POST .*", USUAL),
    (r"api(?:-sandbox)?\.gocardless\.com", r"POST /\w+", USUAL),
    (r"api\.mollie\.com", "POST .*", USUAL),
    (r"api\.xero\.com", "(?:POST|PUT) .*", USUAL),
    (r"[\w-]+\.chargebee\.com", "POST .*", "chargebee-idempotency-key"),
    (r"v3(?:\.eu)?\.recurly\.com", "(?:POST|PUT|DELETE) .*", USUAL),
    (r"api\.resend\.com", "POST /emails(?:/batch)?", USUAL),
    (r"app\.loops\.so", "POST /api/v1/(?:transactional|events/send)", USUAL),
    (r"api\.courier\.com", "POST /send", USUAL),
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

static PATTERNS: LazyLock<[Regex; APIS.len()]> = LazyLock::new(|| {
    APIS.map(|(host, call, _)| Regex::new(&format!("^(?:{host}) {call}/?$")).expect("a valid pattern"))
});

/// Returns the idempotency header that a well-known API honours for this call. `url` may be a route's.
pub fn header(method: &str, url: &str) -> Option<String> {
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
            ("POST", "https://api.stripe.com/v1/refunds", Some(USUAL)),
            ("DELETE", "https://api.stripe.com/v1/customers/{id}", None),
            ("POST", "https://api.stripe.com.shop.example/v1/refunds", None),
            ("POST", "https://api-m.paypal.com/v2/payments/captures/{id}/refund", Some("PayPal-Request-Id")),
            ("POST", "https://api.resend.com/emails", Some(USUAL)),
            ("POST", "https://api.resend.com/domains", None),
        ] {
            assert_eq!(header(method, url).as_deref(), expected, "{method} {url}");
        }
    }
}
