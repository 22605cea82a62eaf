//! One plain model of what every limit answers, and seeded random runs of each place against it.
//!
//! - `verbs` says what can be asked, and `cases` makes sequences of that from a seed.
//! - `reference` gives the right answers. It shares no code with the library.
//! - `places` put the same verbs to the library, through its public API.
//! - `run` compares the two, and shrinks a sequence on which they differ. `found` keeps some.
//! - `adaptive` and `leased` are smaller models, for limits whose answers can only be bounded.
//!
//! `MODEL_SECONDS=600` runs each place for that long on fresh seeds, and `MODEL_SEED=7` runs one case.
//!
//! A new verb is a variant of `Verb`, and an arm in `cases`, in `Model::apply` and in each place that
//! has it. A new place is a `Place` and a test below.

mod adaptive;
mod cases;
mod found;
#[cfg(feature = "redis")]
mod leased;
mod places;
mod reference;
mod run;
mod seams;
#[cfg(feature = "redis")]
#[path = "../redis/server.rs"]
mod server;
mod verbs;

use places::{Layer, Library, Main, RulesFile};
use run::agrees;
use verbs::Store;

#[test]
fn direct() {
    agrees(Store::Memory, |setup, clock| Library::new(Main::direct, setup, clock));
}

#[test]
fn striped() {
    agrees(Store::Memory, |setup, clock| Library::new(Main::striped, setup, clock));
}

#[test]
fn keyed_by_integer() {
    agrees(Store::Memory, |setup, clock| Library::new(Main::by_integer, setup, clock));
}

#[test]
fn keyed_by_address() {
    agrees(Store::Memory, |setup, clock| Library::new(Main::by_address, setup, clock));
}

#[test]
fn keyed_by_text() {
    agrees(Store::Memory, |setup, clock| Library::new(Main::by_text, setup, clock));
}

#[test]
fn tower_layer() {
    agrees(Store::Memory, Layer::new);
}

#[test]
fn rules_file() {
    agrees(Store::Memory, RulesFile::local);
}

#[cfg(feature = "redis")]
#[test]
fn redis() {
    let server = server::Server::start();
    agrees(Store::Redis, |setup, clock| places::Shared::new(&server.url(), setup, clock));
}

#[cfg(feature = "redis")]
#[test]
fn rules_file_in_redis() {
    let server = server::Server::start();
    agrees(Store::Redis, |setup, clock| RulesFile::shared(&server.url(), setup, clock));
}
