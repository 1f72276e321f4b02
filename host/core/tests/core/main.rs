mod scrub_properties;
mod stats;
