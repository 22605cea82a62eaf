-- A lane is one quota's account of a key. Each kind has these methods:
--
--   advance()            brings it up to now
--   owed()               what has not come back, rounded up; and the fraction of that which has
--   wait(level)          how long until at most `level` is owed
--   take(cost, due)      spends for a request that goes at `due`
--   charge(cost)         spends now, into debt if need be
--   refund(cost, paid)   gives back; `paid` describes the charge, if the refund is a late one
--   carry(tokens, from)  raises what is owed to `tokens`, which were spent in the lane `from`
--
-- A bucket has `spent` whole tokens since `at`. `at` moves by whole periods, or when the bucket is
-- full, so no rate drifts.

local floor, min, max = math.floor, math.min, math.max
local SLIDING, CALENDAR, BLOCK, LOCKOUT, SHADOWED, PERMITS, UNCOUNTED, GATE = 3, 4, 5, 6, 7, 8, 9, 10
local SECOND = 1e6
-- Sixteen years.
local HORIZON = 16 * 366 * 86400e6
-- Less than this much of a token is the doubles' own error.
local NOISE = 1e-9

-- The kinds in `definitions` are defined when a batch first needs them.
local kinds, definitions = {}, {}
local function new_kind(number)
  local kind = {}
  kind.__index, kinds[number] = kind, kind
  return kind
end

-- In milliseconds, rounded up, and at least one.
local function expiry(micros) return format('%d', grace + max(1, ceil(min(micros, HORIZON) / 1000))) end

local function add(lane, cost) lane.spent = min(lane.spent + cost, EXACT) end

local continuous = new_kind(CONTINUOUS)
continuous.charge = add

function continuous:advance()
  -- The clock has stepped back.
  if self.at > now then self.at, self.is_redated = now, true end
  local periods = floor((now - self.at) / self.period)
  self.at, self.spent = self.at + periods * self.period, self.spent - periods * self.count
  if self:owed() <= 0 then self.at, self.spent = now, 0 end
end

function continuous:owed()
  local refilled = (now - self.at) * self.count / self.period
  return self.spent - floor(refilled), refilled % 1
end

function continuous:wait(level)
  if self:owed() <= level then return 0 end
  local product = (self.spent - level) * self.period
  -- A product this large is rounded, and one more microsecond keeps the wait from being short.
  return self.at - now + ceil(product / self.count) + (product < EXACT and 0 or 1)
end

function continuous:carry(tokens)
  local owed, back = self:owed()
  if tokens > owed - back + NOISE then
    self.spent = ceil(tokens - NOISE)
    self.at = now - floor(max(0, self.spent - tokens) * self.period / self.count + 0.001)
  end
end

function continuous:take(cost, due)
  -- A block can put `due` after the bucket has refilled. It is then full at just that time.
  if due - now > self:wait(0) then
    local periods = ceil((due - now) / self.period)
    self.at, self.spent = due - periods * self.period, periods * self.count
  end
  add(self, cost)
end

function continuous:refund(cost, paid)
  if paid and (paid.full_at - now) * self.count / self.period < cost then
    self.at = self.at - max(0, paid.full_at - now)
  else
    self.spent = self.spent - cost
  end
  self:advance()
end

local stepped = new_kind(STEPPED)
stepped.charge = add

-- When the nth window from now ends, and how many have ended by a time.
function stepped:end_of(nth) return self.at + nth * self.period end
function stepped:ended_by(time) return floor((time - self.at) / self.period) end

function stepped:advance()
  local start = now - (now - self.at) % self.period
  if self.at - now > self.period then
    -- The clock has stepped back. After a smaller step, waiting for the window costs less.
    self.is_redated = true
  elseif self.at <= now then
    self.spent = max(0, self.spent - self:ended_by(start) * self.count)
  elseif self.spent > 0 then
    return
  end
  self.at = start
end

function stepped:owed() return self.spent, 0 end

function stepped:wait(level)
  if self.spent <= level then return 0 end
  return self:end_of(ceil((self.spent - level) / self.count)) - now
end

function stepped:carry(tokens) self.spent = max(self.spent, ceil(tokens - NOISE)) end

function stepped:take(cost, due)
  -- What is left of the windows before `due` goes unused.
  self.spent = max(self.spent, self:ended_by(due) * self.count)
  add(self, cost)
end

function stepped:refund(cost, paid)
  if paid and self.count >= self.burst then
    if paid.due < self.at then return end
  elseif paid then
    local steps = max(0, ceil((self.at - paid.at) / self.period))
    -- Once the quota that was charged has refilled, a slower one can still owe only the charge itself.
    local owed = paid.is_refilled and cost or paid.owed
    cost = max(0, min(cost, owed - steps * self.count))
  end
  self.spent = max(0, self.spent - cost)
end

-- For a quota of zero, or an unlimited one.
local uncounted = new_kind(UNCOUNTED)
local function nothing() return 0, 0 end
uncounted.advance, uncounted.owed, uncounted.wait = nothing, nothing, nothing
uncounted.take, uncounted.charge, uncounted.refund = nothing, nothing, nothing

