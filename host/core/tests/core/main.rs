mod english;
mod expressions;
mod stats;
