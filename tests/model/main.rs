//! One plain model of what every limit answers, and seeded random runs of each place against it.
//!
//! - `verbs` says what can be asked, and `cases` makes sequences of that from a seed.
//! - `reference` gives the right answers. It shares no code with the library.
//! - `places` put the same verbs to the library, through its public API.
//! - `run` compares the two, and shrinks a sequence on which they differ.
//!
//! `MODEL_SECONDS=600` runs each place for that long on fresh seeds, and `MODEL_SEED=7` runs one case.
//!
//! A new verb is a variant of `Verb`, and an arm in `cases`, in `Model::apply` and in each place that
//! has it. A new place is a `Place` and a test below.

mod cases;
mod places;
mod reference;
mod run;
mod seams;
mod verbs;

use places::{Layer, Library, RulesFile};
use run::agrees;

#[test]
fn direct() {
    agrees(Library::direct);
}

#[test]
fn keyed_by_integer() {
    agrees(Library::by_integer);
}

#[test]
fn keyed_by_address() {
    agrees(Library::by_address);
}

#[test]
fn keyed_by_text() {
    agrees(Library::by_text);
}

#[test]
fn tower_layer() {
    agrees(Layer::new);
}

#[test]
fn rules_file() {
    agrees(RulesFile::new);
}
