//! One limit's part of a state file: its secrets, and a record for each account and block.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;
use std::sync::Arc;

use super::bytes::{Reader, Writer};
use super::setting;
use crate::algorithm::{Account, Algorithm, Params, SavedAt, SavedRule};
use crate::budget::{Block, Budgets, Former, Seen, TierId, Under};
use crate::error::ConfigError;
use crate::key::Seeds;
use crate::time::{HORIZON, Nanos};

/// The setting of the records that follow.
const SETTING: u8 = 1;
/// An account under the limiter's own quota.
const BASE: u8 = 2;
const TIER: u8 = 3;
const SET_ASIDE: u8 = 4;
const BLOCK: u8 = 5;
const OVERRIDE: u8 = 6;

/// The first keys that have not refilled tell how many a file has in all.
const SAMPLE: usize = 1_024;

/// A limit that is to be saved.
pub(crate) struct LiveLimit<'a> {
    pub(crate) name: &'a str,
    pub(crate) budgets: &'a Budgets,
    pub(crate) seeds: &'a Seeds,
    /// If so, it is saved as if shadow mode had just ended, since the next process may enforce it.
    pub(crate) is_shadow: bool,
}

pub(super) fn write(
    out: &mut Writer,
    LiveLimit { name, budgets, seeds, is_shadow }: LiveLimit<'_>,
) {
    let (wall_offset, now) = (budgets.clock().wall_offset(), budgets.now());
    let at = SavedAt { unix: now.saturating_add_signed(wall_offset), wall_offset };
    out.text(name);
    out.number(at.unix);
    out.block(|out| out.0.extend(seeds.to_bytes().filter(|_| budgets.is_keyed())));
    out.block(|out| {
        let mut current: Option<Params> = None;
        let mut begin = |out: &mut Writer, kind, key, account: Account<'_>| {
            if current.as_ref() != Some(account.params) {
                let Some(saved) = account.params.setting() else { return false };
                out.byte(SETTING);
                out.text(&setting::to_text(saved));
                current = Some(*account.params);
            }
            out.byte(kind);
            out.key(key);
            let forgiven = is_shadow.then(|| account.forgive_debt(now));
            let account = Account { state: forgiven.as_ref().unwrap_or(account.state), ..account };
            account.to_numbers(at, |number| out.number(number));
            true
        };
        budgets.for_each_former(|key, former| {
            if begin(out, SET_ASIDE, key, former.account()) {
                out.number(now.saturating_sub(former.since));
                out.byte(former.is_cut.into());
            }
        });
        let mut blocks = Vec::new();
        budgets.for_each_account(|Seen { key, account, block, under }| {
            let kind = match under {
                Under::Base => BASE,
                Under::Tier => TIER,
                Under::Override => OVERRIDE,
            };
            let is_blocked = block.until() > now;
            let is_spent = |key| !account.is_idle(now) || budgets.has_former(key, now);
            // An override's record also makes the room that its block needs.
            if key.is_none_or(is_spent) || (kind == OVERRIDE && is_blocked) {
                begin(out, kind, key, account);
            }
            if is_blocked {
                blocks.push((key, block));
            }
        });
        let latest_lockout = if is_shadow { budgets.one_lockout_after(now) } else { Nanos::MAX };
        for (key, block) in blocks {
            let ends =
                [(block.blocked_until, false), (block.locked_until.min(latest_lockout), true)];
            for (until, is_lockout) in ends.into_iter().filter(|&(until, _)| until > now) {
                out.byte(BLOCK);
                out.key(key);
                out.number(until - now);
                out.byte(is_lockout.into());
            }
        }
    });
}

/// A limit that has been found in a file, with its records yet to be read.
pub(crate) struct SavedLimit<'a> {
    #[cfg_attr(not(feature = "rules"), expect(dead_code))]
    pub(crate) name: &'a str,
    /// `None` if it has no keys.
    pub(crate) seeds: Option<Seeds>,
    unix: Nanos,
    records: &'a [u8],
    path: &'a Path,
}

/// A setting that records have named.
struct Known {
    setting: Algorithm,
    rule: SavedRule,
    tier: Option<TierId>,
}

impl<'a> SavedLimit<'a> {
    pub(super) fn read(reader: &mut Reader<'a>, path: &'a Path) -> Option<Self> {
        let (name, unix) = (reader.text()?, reader.number().filter(|&it| it >> 63 == 0)?);
        let seeds = match reader.block()? {
            [] => None,
            bytes => Some(Seeds::from_bytes(bytes.try_into().ok()?)),
        };
        Some(Self { name, seeds, unix, records: reader.block()?, path })
    }

    /// Puts the saved budgets into a limiter that has this one's seeds.
    pub(crate) fn restore(&self, budgets: &Budgets) -> Result<(), ConfigError> {
        let mut error =
            ConfigError::new("a record makes no sense; delete the file to start afresh");
        let max_keys = budgets.max_keys();
        let read = self.read_records(budgets, &mut error);
        budgets.set_max_keys(max_keys);
        read.ok_or_else(|| in_file(self.path, error))
    }

    /// On `None`, it has replaced `error` if it knows better.
    fn read_records(&self, budgets: &Budgets, error: &mut ConfigError) -> Option<()> {
        let (wall_offset, now) = (budgets.clock().wall_offset(), budgets.now());
        // If the wall clock has gone back since the save, no time has passed.
        let wall_offset = wall_offset.max(self.unix.wrapping_sub(now).cast_signed());
        let at = SavedAt { unix: self.unix, wall_offset };
        let after_save = |time: i64| at.reading().saturating_add(time).max(0).cast_unsigned();
        let (mut reader, mut settings) = (Reader(self.records), HashMap::new());
        let (mut current, mut is_sized): (Option<&mut Known>, _) = (None, false);
        while let Some(kind) = reader.byte() {
            if kind == SETTING {
                current = Some(match settings.entry(reader.text()?) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(place) => {
                        let known = setting::from_text(place.key())?.and_then(|setting| {
                            Ok(Known { setting, rule: SavedRule::new(setting, at)?, tier: None })
                        });
                        place.insert(known.map_err(|cause| *error = cause).ok()?)
                    }
                });
                continue;
            }
            let key = reader.key().filter(|key| key.is_none() || budgets.is_keyed())?;
            if kind == BLOCK {
                let until = after_save(reader.number()?.min(HORIZON).cast_signed());
                let is_lockout = reader.byte()? != 0;
                // A limit that now gives permits has no lockouts.
                let fits = !(is_lockout && budgets.gives_permits());
                if fits && until > now && key.is_some() == budgets.is_keyed() {
                    let (blocked_until, locked_until) =
                        if is_lockout { (0, until) } else { (until, 0) };
                    budgets.add_block(key, Block { blocked_until, locked_until });
                }
                continue;
            }
            let Known { setting, rule, tier } = current.as_deref_mut()?;
            let (params, state) = (&rule.params, rule.state(|| reader.number())?);
            match kind {
                BASE => {
                    budgets.restore(TierId::default(), key, (params, state), now);
                    if let Some(key) = key.filter(|_| !is_sized && budgets.len() == SAMPLE) {
                        let bytes_a_key = (self.records.len() - reader.0.len()) / SAMPLE;
                        budgets.expect_keys(key, self.records.len() / bytes_a_key.max(1));
                        is_sized = true;
                    }
                }
                TIER | OVERRIDE => {
                    // An override is outside `max_keys`, but waits in a tier until it is set again.
                    if kind == OVERRIDE {
                        budgets.set_max_keys(budgets.max_keys().saturating_add(1));
                    }
                    *tier = tier.or_else(|| budgets.tier_for(*setting).ok());
                    budgets.restore((*tier)?, key, (params, state), now);
                }
                SET_ASIDE => {
                    let since = after_save(-reader.number()?.min(HORIZON).cast_signed());
                    let (params, is_cut) = (Arc::clone(params), reader.byte()? != 0);
                    budgets.restore_former(key, Former { params, state, since, is_cut, number: 0 });
                }
                _ => return None,
            }
        }
        Some(())
    }
}

pub(super) fn in_file(path: &Path, cause: impl std::fmt::Display) -> ConfigError {
    ConfigError::new(format!("state file {}: {cause}", path.display()))
}
