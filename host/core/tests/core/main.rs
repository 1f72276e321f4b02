mod expressions;
mod stats;
