//! The routes for the watchdog's cases. Cases hold production data, so a public dashboard shows none.

use axum::Json;
use axum::extract::{Path, State};
use bulwark_common::SCHEMA;
use bulwark_watch::Casebook;
use bulwark_watch::case::Heading;
use serde_json::json;

use crate::refusal::{Code, Reply, blocking, failed};
use crate::{App, Shared};

fn casebook(app: &App) -> Reply<Option<Casebook>> {
    if app.settings.is_public { Ok(None) } else { Casebook::open(&app.settings.out).map_err(failed) }
}

pub async fn list(State(app): Shared) -> Reply {
    blocking(move || {
        let cases = casebook(&app)?.map(|book| book.latest()).transpose().map_err(failed)?;
        Ok(Json(
            json!({"schema": SCHEMA, "cases": cases.into_iter().flatten().map(Heading::scrubbed).collect::<Vec<_>>()}),
        ))
    })
    .await
}

pub async fn show(State(app): Shared, Path(id): Path<String>) -> Reply {
    blocking(move || {
        let found = casebook(&app)?
            .zip(id.parse().ok())
            .map(|(book, id)| book.case(id))
            .transpose()
            .map_err(failed)?;
        let case = found.flatten().ok_or_else(|| Code::NOT_FOUND.because("there is no such case"))?;
        Ok(Json(json!({"schema": SCHEMA, "case": case.scrubbed()})))
    })
    .await
}
