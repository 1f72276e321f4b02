//! `self-chaos`.

use bulwark_testkit::Scratch;

use crate::{bulwark, items, model};

#[test]
fn every_failure_is_injected_and_recovered_from() {
    for (folder, is_own) in [(model::reader(""), true), (Scratch::empty(), false)] {
        let result = bulwark(&folder, "self-chaos --json").expect(0).json();
        assert_eq!((result["injected"].as_u64(), result["recovered"].as_u64()), (Some(19), Some(19)));
        assert_eq!(result["target"] == "puppet", is_own);
        assert!(
            items(&result["scenarios"])
                .all(|each| each["events"][0].is_string() && each["equals_control"] == true)
        );
        assert!(!folder.path().join(".bulwark").exists());
    }
}
