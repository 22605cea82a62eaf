-- The verbs. Requests that are charged all or not at all form a group. Each of a group is first read
-- and judged, which writes nothing, and only then are they applied.

local TAKE, CHARGE, CATCH_UP, REFUND, GIVE_BACK, UNDO, RESET, BLOCK_FOR, SET_PERMIT, PROBE, LOCK_OUT, END_LEASE =
  0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
local DONE, RESERVED, EXCEEDED, TOO_LARGE, QUEUE_FULL, BLOCKED, FAILED = 16, 17, 18, 19, 20, 21, 22
local REQUEST = '>BBBddddBBBBBBddd'
-- Status, tokens, owed, until full, wait, until more remains, `block_for` left, lockout left, date.
local ANSWER = '>Bdddddddd'

local function parse(text, key)
  local _, _, kind, count, period, burst, cost, verb, more, has_set, moves, is_shadow, is_queue, gate,
    whole_period, lockout, offset = read(REQUEST, text)
  local bounds = kind == CALENDAR and { read('>ddddd', text, offset) }
  local zone
  if bounds then
    offset = table.remove(bounds)
    zone = table.remove(bounds)
  end
  return {
    kind = kind, count = count, period = period, burst = burst, gate = gate, whole_period = whole_period,
    is_queue = is_queue == 1, bounds = bounds, zone = zone, lockout = lockout,
    set_key = has_set == 1 and KEYS[key + 1],
    verb = verb, cost = cost, more = more == 1, moves = moves == 1, is_shadow = is_shadow == 1,
    args = { read(string.sub('>dddddddddddddddd', 1, 1 + (#text + 1 - offset) / 8), text, offset) },
    status = DONE, wait = 0, budget = nil, lane = nil, failure = nil, undo = nil,
  }
end

-- The status of a `TAKE`, and the wait until it fits.
local function judge(request, lane, budget)
  local cost, max_wait = request.cost, request.args[2]
  if cost == 0 then return DONE, 0 end
  if cost > request.burst then return TOO_LARGE, 0 end
  -- A cost that is wider than a queue's gate goes when nothing is ahead of it.
  local wait = max(lane:wait(max(0, request.gate - cost)), blocked_for(budget))
  local has_room = not request.is_queue or lane:wait(request.burst - cost) <= blocked_for(budget)
  if wait == 0 then return DONE, 0 end
  if wait <= max_wait and has_room then return RESERVED, wait end
  if blocked_for(budget) > 0 then return BLOCKED, wait end
  return (has_room or max_wait == 0) and EXCEEDED or QUEUE_FULL, wait
end

local function prepare(request, key)
  local budget = load(request, key)
  request.budget = budget
  if request.moves or not budget.lanes[1] then
    request.lane = move(budget, request)
  else
    open(budget, budget.lanes[1], request)
  end
  if request.verb == TAKE and request.lane then
    request.status, request.wait = judge(request, request.lane, budget)
  end
end

-- The lane that a request reaches, and the most that passes there with no wait. It is that of the
-- key's own quota, if the request does not move the key.
local function reached(request)
  if request.lane then return request.lane, request.gate end
  local lane = request.budget.lanes[1]
  return lane, min(request.budget.gate or lane.burst, lane.burst)
end

-- Follows spending in the current lane: the other quotas are charged too, and the key may be locked out.
local function spread(request, tokens)
  local budget, lane, gate = request.budget, reached(request)
  if tokens <= 0 or lane.kind == UNCOUNTED then return 0 end
  for _, other in ipairs(budget.lanes) do
    local room = other.burst - other:owed()
    if other ~= lane and other.kind ~= LOG and room > 0 and other:wait(0) > 0 then
      other:charge(min(tokens, room))
    end
  end
  if request.lockout > 0 and lane:wait(gate - 1) > request.wait then
    block(budget, LOCKOUT, request.wait + request.lockout)
    if request.is_shadow and request.wait > 0 then block(budget, SHADOWED, request.wait + request.lockout) end
  end
  if request.is_shadow and lane:owed() > 2 * lane.burst then block(budget, SHADOWED, min(lane:wait(0), HORIZON)) end
  budget.is_changed = true
  return tokens
end

-- What tells one state of a lane from another.
local function snapshot(lane)
  if lane.kind == LOG then return 0, 0, 0, (lane.total + lane.unsaved) % EXACT end
  return numbers_of(lane)
end

local function restored(lane, ...)
  local earlier = new_lane(lane.kind, lane.count, ...)
  earlier.bounds = lane.bounds
  earlier:advance()
  return earlier
end

-- Takes back a reservation, if the lane is as the reservation left it.
local function undo(lane, cost, paid, args)
  -- Another quota's lane can have the same numbers by chance.
  if lane.kind ~= args[15] then return end
  if lane.kind == LOG then
    if lane.key and lane.total == args[13] then lane:refund(cost, paid) end
  elseif lane.count == args[16]
    and pack('>dddd', numbers_of(restored(lane, unpack(args, 10, 13)))) == pack('>dddd', numbers_of(lane)) then
    local before = restored(lane, unpack(args, 6, 9))
    lane.at, lane.spent, lane.previous = before.at, before.spent, before.previous
  end
end

local function give_back(request)
  local budget, args, cost = request.budget, request.args, request.cost
  local lane, gate = reached(request)
  local paid = request.verb ~= REFUND
    and { due = args[1], full_at = args[2], owed = args[3], at = args[4], locked_for = args[5],
      is_refilled = args[2] <= now, is_lease = request.verb == END_LEASE }
  -- A sliding window's previous count can fall with no change to what is owed now.
  local previous, owed, back = lane.previous or 0, lane:owed()
  if request.verb == UNDO then undo(lane, cost, paid, args) else lane:refund(cost, paid) end
  local still_owed, now_back = lane:owed()
  local is_its_own = paid and budget.blocks[LOCKOUT] == paid.at + paid.locked_for - now
  local lifts_lockout = still_owed < gate
  -- Under an unlimited quota something always remains, but only the request that started the lockout ends it.
  if not request.lane and (budget.gate or 0) > lane.burst then lifts_lockout = is_its_own end
  if still_owed - now_back >= owed - back and (lane.previous or 0) >= previous then
    -- Time got there first, but the request that started the lockout still did not count.
    if is_its_own and request.verb ~= UNDO and lifts_lockout then budget.blocks[LOCKOUT], budget.is_changed = nil, true end
    return 0
  end

  -- A lane that may have been full then was not charged, and has nothing to get back.
  local full_at = paid and paid.full_at
  for _, other in ipairs(budget.lanes) do
    -- A slower quota still owes the charge when a faster one has refilled.
    if paid then paid.full_at = max(full_at, floor(paid.at + cost * other.period / other.count)) end
    local was_full = paid and other:owed() + (now - paid.at) * other.count / other.period >= other.burst
    if other ~= lane and other.kind ~= LOG and not was_full then other:refund(cost, paid) end
  end
  if request.verb == UNDO then
    -- Only the lockout that the reservation started goes with it.
    if is_its_own then budget.blocks[LOCKOUT] = args[14] > now and args[14] - now or nil end
  elseif lifts_lockout then
    budget.blocks[LOCKOUT] = nil
  end
  budget.is_changed = true
  return cost
end

-- Each returns the tokens that it moved.
local verbs = { [REFUND] = give_back, [GIVE_BACK] = give_back, [END_LEASE] = give_back, [UNDO] = give_back }

verbs[TAKE] = function(request, goes)
  local lane, args, tokens = request.lane, request.args, request.cost
  if tokens == 0 or not goes or request.status > RESERVED then return 0 end
  if lane.kind == PERMITS then
    lane:set(args[3], args[4], tokens, args[5])
    return tokens
  end
  -- A lease asks for more than it needs.
  tokens = max(tokens, min(args[1], request.gate - lane:owed()))
  local before = request.status == RESERVED and pack('>dddd', snapshot(lane))
  lane:take(tokens, now + request.wait)
  request.undo = before and before .. pack('>dddd', snapshot(lane))
    .. pack('>ddd', now + (request.budget.blocks[LOCKOUT] or 0), lane.kind, lane.count)
  return spread(request, tokens)
end

verbs[CHARGE] = function(request)
  reached(request):charge(request.cost)
  return spread(request, request.cost)
end

-- What several servers admitted by themselves can add up to more than the limit, and makes no debt.
verbs[CATCH_UP] = function(request)
  request.cost = max(0, min(request.cost, request.burst - request.lane:owed()))
  return verbs[CHARGE](request)
end

verbs[RESET] = function(request)
  if request.set_key and request.kind ~= PERMITS then call('DEL', request.set_key) end
  request.budget.lanes, request.budget.blocks, request.budget.is_changed = {}, {}, true
  request.lane = nil
  return 0
end

verbs[BLOCK_FOR] = function(request)
  block(request.budget, request.verb == LOCK_OUT and LOCKOUT or BLOCK, request.args[1])
  return 0
end
verbs[LOCK_OUT] = verbs[BLOCK_FOR]

verbs[SET_PERMIT] = function(request)
  request.lane:set(request.args[1], request.args[2], request.cost, request.args[3])
  return 0
end

-- Has the reply stored, which fails wherever a check would.
verbs[PROBE] = function()
  written[KEYS[1]] = true
  return 0
end

local function apply(request, goes)
  local budget = request.budget
  local tokens = verbs[request.verb](request, goes)
  if budget.is_changed then save(budget) end
  -- A request that does not move the key is told what it would find, and that is not saved.
  local lane = request.lane or move(budget, request)
  local owed = lane:owed()
  local until_more = owed > 0 and lane:wait(min(owed, request.gate) - 1) or 0
  local date = lane.kind == LOG and lane.last_at or now + request.wait
  local status = request.status == RESERVED and not request.undo and DONE or request.status
  return pack(ANSWER, status, tokens, owed, lane:wait(0), request.wait, until_more,
    budget.blocks[BLOCK] or 0, budget.blocks[LOCKOUT] or 0, date) .. (request.undo or '')
end

-- Decides the group that starts at this argument and key, after so many answers. Returns its last
-- argument, the next key, and the new number of answers.
return function(arg, key, answered)
  local group, goes = {}, true
  while true do
    local request = parse(ARGV[arg], key)
    local is_read, failure = pcall(prepare, request, key)
    request.failure = not is_read and tostring(type(failure) == 'table' and failure.err or failure)
    goes = goes and (not is_read or request.is_shadow or request.status <= RESERVED)
    group[#group + 1], key = request, key + (request.set_key and 2 or 1)
    if not request.more then break end
    arg = arg + 1
  end
  for _, request in ipairs(group) do
    local failure = request.failure
    answered = answered + 1
    answers[answered] = failure and pack('>BH', FAILED, #failure) .. failure or apply(request, goes)
  end
  return arg, key, answered
end
