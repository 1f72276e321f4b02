mod english;
mod expressions;
mod scrub;
mod scrub_properties;
mod stats;
