//! The routes for the watchdog's cases. Cases hold production data, so a public dashboard shows none.

use axum::Json;
use axum::extract::{Path, State};
use bulwark_common::SCHEMA;
use bulwark_watch::WatchDatabase;
use bulwark_watch::case::CaseSummary;
use serde_json::json;

use crate::error::{ApiErrorCode, ApiResult, internal_error, run_blocking};
use crate::{App, AppState};

fn casebook(app: &App) -> ApiResult<Option<WatchDatabase>> {
    if app.settings.is_public {
        Ok(None)
    } else {
        WatchDatabase::open(&app.settings.out).map_err(internal_error)
    }
}

pub async fn list(State(app): AppState) -> ApiResult {
    run_blocking(move || {
        let cases = casebook(&app)?.map(|book| book.latest_cases()).transpose().map_err(internal_error)?;
        Ok(Json(
            json!({"schema": SCHEMA, "cases": cases.into_iter().flatten().map(CaseSummary::scrubbed).collect::<Vec<_>>()}),
        ))
    })
    .await
}

pub async fn show(State(app): AppState, Path(id): Path<String>) -> ApiResult {
    run_blocking(move || {
        let found = casebook(&app)?
            .zip(id.parse().ok())
            .map(|(book, id)| book.case(id))
            .transpose()
            .map_err(internal_error)?;
        let case =
            found.flatten().ok_or_else(|| ApiErrorCode::NOT_FOUND.with_message("there is no such case"))?;
        Ok(Json(json!({"schema": SCHEMA, "case": case.scrubbed()})))
    })
    .await
}
