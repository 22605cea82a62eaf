-- The sliding log, whose entries are in `entries.lua`. Its lane only sums them up, for quotas that do
-- not read them: `spent` as of `at`.

-- A refund rewrites every later entry, and must not hold the server up.
local MAX_REWRITES = 1000

local read_log, append, whole = define_entries(now, grace)
local log = new_kind(LOG)

function log:advance()
  if self.at + self.period <= now then self.spent = 0 end
  self.last_at, self.unsaved = min(self.at, now), 0
end

-- Reads the set. `written_at` is the time of the latest write to it, if that is known.
function log:open(key, written_at)
  self.key, self.edge, self.unsaved = key, whole(now - self.period), 0
  self.newest, self.last_at, self.total, self.spent, self.oldest_at, self.oldest_total = read_log(key, self.period, now)
  -- Entries that are over a period ahead, and were not reserved for then, show that the clock stepped back.
  self.is_redated = min(written_at, self.last_at) - now > self.period
  if self.is_redated then self:redate((select(4, read_log(key, self.period, self.last_at)))) end
end

-- Replaces all the entries with one of `cost`, dated now.
function log:redate(cost)
  self.is_redated, self.newest, self.last_at, self.spent, self.unsaved = true, nil, now, cost, cost
end

function log:owed() return self.spent, 0 end

function log:wait(level)
  if self.spent <= level then return 0 end
  level = level - self.unsaved
  if level < 0 or not self.key or level + self.unsaved == 0 then return self.last_at + self.period - now end
  -- The oldest entry is nearly always enough.
  if self.oldest_at and (self.total - self.oldest_total) % EXACT <= level then
    return self.oldest_at + self.period - now
  end
  local low, high, found = -call('ZCOUNT', self.key, '(' .. self.edge, '+inf'), -1, now
  while low <= high do
    local rank = floor((low + high) / 2)
    local at, through = read(ENTRY, call('ZRANGE', self.key, whole(rank), whole(rank))[1])
    if (self.total - through) % EXACT <= level then high, found = rank - 1, at else low = rank + 1 end
  end
  return found + self.period - now
end

-- Spends in the entry that `save` will write.
local function note(self, cost, due)
  cost = min(cost, EXACT - 1 - self.spent)
  self.spent, self.unsaved, self.last_at = self.spent + cost, self.unsaved + cost, max(self.last_at, due)
end

function log:take(cost, due)
  -- What was just carried from another quota keeps its own date.
  if due > self.last_at and self.unsaved > 0 then self:save() end
  note(self, cost, due)
end

function log:charge(cost) self:take(cost, now) end

function log:carry(tokens, from)
  -- Logs share the set.
  if from.kind == LOG or tokens - NOISE <= self.spent then return end
  -- Debt is the whole limit, dated when the debt would have been paid.
  local paid_at = now + ceil(max(0, tokens - self.count) * self.period / self.count)
  note(self, max(1, min(ceil(tokens - NOISE), self.count) - self.spent), paid_at)
end

-- Writes what was taken as one entry.
function log:save()
  local key, at, cost = self.key, self.last_at, self.unsaved
  self.at = min(at, now)
  if cost == 0 then return end
  if self.is_redated then call('DEL', key) end
  self.total = (self.total + cost) % EXACT
  local entry = append(key, self.period, self.newest, at, self.total, cost)
  if self.is_redated or (self.oldest_at or at) == at then self.oldest_at, self.oldest_total = at, self.total end
  self.newest, self.unsaved, self.is_redated = entry, 0, false
end

-- Takes `cost` out of the entry that was charged. A plain refund starts at the newest. It goes on to
-- earlier entries, as does the rest of a lease, which several may have paid for.
function log:refund(cost, paid)
  local key = self.key
  if not key then return end
  self:save()
  local later = paid and call('ZCOUNT', key, '(' .. whole(paid.due), '+inf') or 0
  if later > MAX_REWRITES then return end
  local entries = call('ZREVRANGEBYSCORE', key, '+inf', '(' .. self.edge,
    'LIMIT', '0', whole(later + min(cost, MAX_REWRITES)))
  local cuts, oldest = {}, 0
  for nth = later + 1, #entries do
    local at, _, its_cost = read(ENTRY, entries[nth])
    if cost == 0 or (paid and not paid.is_lease and at < paid.due) then break end
    cuts[nth] = min(cost, its_cost)
    cost, oldest = cost - cuts[nth], nth
  end
  local removed = 0
  for nth = oldest, 1, -1 do
    local at, total, its_cost, kept_at, kept_for = read(ENTRY, entries[nth])
    local cut = cuts[nth] or 0
    removed = removed + cut
    -- Added before the old one goes, or the set could empty and lose its expiry.
    if cut < its_cost then
      total = (total - removed) % EXACT
      call('ZADD', key, whole(at), pack(ENTRY, at, total, its_cost - cut, kept_at, kept_for))
    end
    call('ZREM', key, entries[nth])
  end
  self:open(key, now)
end

