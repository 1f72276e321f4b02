//! The routes for the watchdog's cases. Cases hold production data, so a public dashboard shows none.

use axum::Json;
use axum::extract::{Path, State};
use bulwark_common::SCHEMA;
use bulwark_report::case_standing::{CaseNextStep, CaseStanding};
use bulwark_watch::WatchDatabase;
use bulwark_watch::case::CaseSummary;
use serde_json::{Value, json};

use crate::app::{App, AppState};
use crate::error::{ApiResult, internal_error, not_found, run_blocking};

fn database(app: &App) -> ApiResult<Option<WatchDatabase>> {
    if app.options.is_public {
        Ok(None)
    } else {
        WatchDatabase::open(&app.options.out).map_err(internal_error)
    }
}

fn with_standing(mut case: Value, standing: CaseStanding) -> Value {
    case["standing"] = json!(standing);
    case
}

pub async fn list(State(app): AppState) -> ApiResult {
    run_blocking(move || {
        let cases = database(&app)?.map(|db| db.latest_cases()).transpose().map_err(internal_error)?;
        let cases = cases.into_iter().flatten().map(CaseSummary::scrubbed);
        let cases: Vec<_> = cases.map(|case| with_standing(json!(case), CaseStanding::of(&case))).collect();
        Ok(Json(json!({"schema": SCHEMA, "cases": cases})))
    })
    .await
}

pub async fn show(State(app): AppState, Path(id): Path<String>) -> ApiResult {
    run_blocking(move || {
        let found = database(&app)?.zip(id.parse().ok()).and_then(|(db, id)| db.case(id).transpose());
        let case = found.ok_or_else(|| not_found("there is no such case"))?.map_err(internal_error)?;
        let case = case.scrubbed();
        let mut shown = with_standing(json!(case), CaseStanding::of(&case.heading));
        shown["next_step"] = json!(CaseNextStep::of(&case, &app.options.out));
        shown["guard_says"] = json!(case.guards_in_words());
        Ok(Json(json!({"schema": SCHEMA, "case": shown})))
    })
    .await
}
