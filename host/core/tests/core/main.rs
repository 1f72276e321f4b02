mod english;
mod expressions;
mod scrub;
mod stats;
