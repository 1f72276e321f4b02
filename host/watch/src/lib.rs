//! The watchdog: reads agents' traces, and takes an incident to a proven fix.
