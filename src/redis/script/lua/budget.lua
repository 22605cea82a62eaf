-- A key's value: one lane for each quota that has used it, the current one first, and then its blocks.
-- `SHADOWED` is kept as a block is, and only marks debt or lockouts that piled up in shadow mode.
-- `GATE` is how much the current quota lets go at once, if it is a queue and the limit has a lockout.
-- An unlimited quota has no lane, so a key that comes under one while locked out gets its gate too.
-- A quota decides by its own lane and charges them all, so none can undo another.
--
-- Servers of the first release read every record as a lane, rewrite its last two numbers, and charge
-- it up to its fourth. So what is new is in the second to fourth, and a block has no room to charge.

local RECORD = '>Bddddd' -- kind, count, period, burst, at, spent
-- The current one, and as many as a local key sets aside.
local MAX_LANES = 5

local function new_lane(kind, count, period, burst, at, spent)
  -- Tables here name their later fields too, since one that grows is copied.
  local lane = { kind = kind, count = count, period = period, burst = burst, at = at, spent = spent,
    bounds = nil, key = nil, newest = nil, last_at = nil, total = nil, unsaved = nil, is_redated = nil }
  if kind == SLIDING then
    lane.burst, lane.previous = count, burst - count
  elseif kind == CALENDAR then
    -- Its lengths are whole seconds, which leaves their last six digits for two more numbers.
    lane.burst, lane.zone, lane.usual, lane.period = count, burst % SECOND, burst - burst % SECOND, period - period % SECOND
    lane.next_end = at + lane.period + lane.usual + (period % SECOND - SECOND / 2) * SECOND
  end
  if not kinds[kind] then definitions[kind]() end
  return setmetatable(lane, kinds[kind])
end

-- The numbers that `new_lane` takes after the count.
local function numbers_of(lane)
  if lane.kind ~= CALENDAR then return lane.period, lane.burst + (lane.previous or 0), lane.at, lane.spent end
  local longer_by = floor((lane.next_end - lane:end_of(1) - lane.usual) / SECOND)
  return lane.period + (longer_by + SECOND / 2) % SECOND, lane.usual + lane.zone, lane.at, lane.spent
end

local function load(request, nth)
  local value = not written[KEYS[nth]] and values[nth] or try('GET', KEYS[nth]) or ''
  if type(value) == 'table' then error(value) end
  local budget = { name = KEYS[nth], lanes = {}, blocks = {}, gate = nil, is_changed = false }
  for offset = 1, #value, LANE_BYTES do
    local kind, count, period, burst, at, spent
    if #value % LANE_BYTES == 0 then kind, count, period, burst, at, spent = read(RECORD, value, offset) end
    if not (kind and (kind <= SHADOWED or kind == GATE) and count >= 1 and period >= 1 and burst >= 0
      and (kind ~= CALENDAR or min(period, burst) >= SECOND)
      and count + period + burst + math.abs(at) + math.abs(spent) < 8 * EXACT) then
      error({ err = 'it holds a value of another program' })
    elseif kind < BLOCK then
      local lane = new_lane(kind, count, period, burst, at, spent)
      lane.bounds = lane.usual == request.period and lane.zone == request.zone and request.bounds
      lane:advance()
      budget.lanes[#budget.lanes + 1] = lane
      budget.is_changed = budget.is_changed or lane.is_redated
      -- The next request may be another quota's, and bring no bounds for these windows.
      if lane.bounds and request.moves and lane.at ~= at then budget.is_changed = true end
    elseif kind == GATE then
      budget.gate = count
    elseif count > now then
      -- A block has its end and its length, by which a clock that has stepped back is seen.
      budget.blocks[kind] = min(count - now, period)
      budget.is_changed = budget.is_changed or count - now > period
    end
  end
  if budget.blocks[SHADOWED] and not request.is_shadow then
    -- Nobody really waited for those reservations, so one burst of debt and one lockout are all that stands.
    for _, lane in ipairs(budget.lanes) do
      lane.spent = lane.spent - max(0, lane:owed() - 2 * lane.burst)
    end
    if request.lockout > 0 and (budget.blocks[LOCKOUT] or 0) > request.lockout then
      budget.blocks[LOCKOUT] = request.lockout
    end
    budget.blocks[SHADOWED], budget.is_changed, budget.has_left_shadow = nil, true, true
  end
  return budget
end

local function blocked_for(budget) return max(budget.blocks[BLOCK] or 0, budget.blocks[LOCKOUT] or 0) end

local function block(budget, kind, span)
  if span > (budget.blocks[kind] or 0) then budget.blocks[kind], budget.is_changed = span, true end
end

local function save(budget)
  local records, life = {}, blocked_for(budget)
  for nth, lane in ipairs(budget.lanes) do
    if lane.key then lane:save() end
    local its_life = lane:wait(0)
    if #records < MAX_LANES and (nth == 1 or its_life > 0) then
      records[#records + 1] = pack(RECORD, lane.kind, lane.count, numbers_of(lane))
      life = max(life, its_life)
    end
  end
  for kind = BLOCK, SHADOWED do
    local span = budget.blocks[kind]
    if span then records[#records + 1] = pack(RECORD, kind, now + span, span, 0, 0, 0) end
  end
  if budget.gate then records[#records + 1] = pack(RECORD, GATE, budget.gate, 1, 0, 0, 0) end
  if life > 0 then call('SET', budget.name, table.concat(records), 'PX', expiry(life)) else call('DEL', budget.name) end
  written[budget.name], budget.is_changed = true, false
end

-- Lets a lane of a log or of permits read its set, if the request has named that key.
local function open(budget, lane, request)
  if not (lane.open and request.set_key) or lane.key then return end
  local written_at = math.huge
  for _, other in ipairs(budget.lanes) do
    if other.kind == LOG then written_at = min(written_at, other.at) end
  end
  lane:open(request.set_key, written_at)
  if budget.has_left_shadow and lane.kind == LOG and lane:wait(lane.count) > lane.period then lane:redate(lane.count) end
  budget.is_changed = budget.is_changed or lane.is_redated
end

-- What a lane's spending comes to under another quota. Debt keeps its time or its tokens, whichever is less.
local function carried(from, to)
  local owed, back = from:owed()
  local time = from:wait(from.burst)
  -- A sliding window is out of debt when the last window that it has filled opens.
  if from.kind == SLIDING then time = max(0, from.at + from:split() * from.period - now) end
  local has_windows = to.kind ~= CONTINUOUS and to.kind ~= LOG
  local debt = has_windows and ceil(time / (to.usual or to.period)) * to.count or time * to.count / to.period
  return min(owed - back, to.burst + debt)
end

-- A continuous rate is stored in lowest terms, so only a divisor of its period is known.
local function may_have_period(lane, period)
  if lane.kind == CONTINUOUS then return period % lane.period == 0 end
  return period == (lane.usual or lane.period)
end

local function is_for(lane, request)
  return lane.kind == request.kind and lane.count == request.count and lane.burst == request.burst
    and (lane.usual or lane.period) == request.period and lane.zone == request.zone
end

-- Makes the request's quota the current one, and returns its lane.
local function move(budget, request)
  local lanes, own = budget.lanes, nil
  for nth, lane in ipairs(lanes) do
    if is_for(lane, request) then own = nth end
  end
  local lane = lanes[own]
  if not lane then
    local bounds = request.bounds
    lane = new_lane(request.kind, request.count, request.period, bounds and request.period + request.zone or request.burst, 0, 0)
    if bounds then lane.bounds, lane.at, lane.period, lane.next_end = bounds, bounds[2], bounds[3] - bounds[2], bounds[4] end
    lane:advance()
  end
  open(budget, lane, request)
  if lane.kind == UNCOUNTED and request.gate > 0 and budget.blocks[LOCKOUT] and budget.gate ~= request.gate then
    budget.gate, budget.is_changed = request.gate, true
  end
  if lane.kind > CALENDAR then return lane end
  local gate = request.lockout > 0 and request.gate < request.burst and request.gate or nil
  if own and gate ~= budget.gate then budget.is_changed = true end
  budget.gate = gate
  if own == 1 then return lane end

  if own then table.remove(lanes, own) end
  for nth, other in ipairs(lanes) do
    if nth == 1 and lane.kind ~= LOG then open(budget, other, request) end
    if nth == 1 or may_have_period(other, request.whole_period) then lane:carry(carried(other, lane), other) end
    budget.is_changed = true
  end
  table.insert(lanes, 1, lane)
  return lane
end

