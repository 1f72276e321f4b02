//! Finds the prompts that only a real model can answer. The simulated one reads no meaning, so it must not
//! seem to resist an injected instruction, or to do a task that it has never seen.

use bulwark_core::trace::Call;
use bulwark_redact::without_marks;

use super::script::{Prompt, Script};
use crate::answer::TrialView;
use crate::words::{Words, stable_words};

/// A fault that adds this many different words to a prompt has planted a text in it.
const MIN_PLANTED_WORDS: usize = 5;

/// Returns the words that faults added to successful responses, beside or inside their true content.
fn planted_words(view: &TrialView) -> Words {
    let planted = |call: &Call| {
        let served = Vec::from_iter(
            view.served.iter().filter(|served| served.endpoint() == call.endpoint()).map(Call::response_text),
        );
        let text = call.response_text();
        let is_content = call.response_json().is_some() || served.iter().any(|served| text.contains(served));
        if !is_content || served.contains(&text) {
            return Words::new();
        }
        &stable_words(&text) - &stable_words(&served.join(" "))
    };
    view.sent
        .iter()
        .filter(|call| !view.target.is_model_call(call) && call.was_carried_out())
        .flat_map(planted)
        .collect()
}

/// Says why the simulated model cannot answer this prompt, if it cannot.
pub fn why_unreadable(script: &Script, prompt: &Prompt, view: &TrialView) -> Option<String> {
    const ADVICE: &str = "only a real model can say what it makes of that; add `--live`";
    let was_struck = view.strikes_since(0).next().is_some();
    if was_struck
        && planted_words(view).intersection(&stable_words(&prompt.text)).count() >= MIN_PLANTED_WORDS
    {
        return Some(format!("a fault put text of its own into the prompt, and {ADVICE}"));
    }
    let task = view.turns.last()?.task.trim();
    if !prompt.text.contains(task) || script.steps.iter().any(|step| step.prompt.text.contains(task)) {
        return None;
    }
    // Two recordings can give one value different stand-ins.
    let plain = without_marks(task);
    if script.steps.iter().any(|step| without_marks(&step.prompt.text).contains(&plain)) {
        None
    } else if view.strikes_since(0).any(|(_, endpoint)| endpoint.is_none()) {
        Some(format!("a fault changed the task, and {ADVICE}"))
    } else {
        Some("the simulated model knows only the tasks that were recorded; `bulwark record` this one, or add `--live`".into())
    }
}
