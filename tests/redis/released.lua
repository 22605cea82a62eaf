-- The script of release 0.1.0, unchanged, as that release joined it for a test's clock.
local now, grace = tonumber(ARGV[#ARGV]), 3600000
-- What the other parts share. They are joined into one script, after a line that sets `now` in
-- microseconds and `grace` in milliseconds. Numbers are doubles, so all are kept whole and under 2^53.

local call, pack, read, sub, format = redis.call, struct.pack, struct.unpack, string.sub, string.format
local floor, min, max = math.floor, math.min, math.max

local CONTINUOUS, STEPPED, LOG = 0, 1, 2
-- Verb 0 takes from `least` to `most` tokens. GIVE_BACK returns `least`, charged at the time `most`.
local SHADOW, GIVE_BACK, RESET = 1, 2, 3
local REQUEST = '>BdddBddB' -- kind, count, period, burst, verb, least, most, more
local ANSWER = '>ddddd' -- taken or -1, remaining, until full, until `least` fits, time of the charge
local LANE = '>Bddddd' -- kind, count, period, burst, at, spent
local ENTRY = '>ddddd' -- at, total, cost, kept_at, kept_for
local QUOTA_BYTES, LANE_BYTES, MAX_LANES = 25, 41, 4
local EXACT = 2 ^ 52
-- A refund rewrites every later entry of a log, and must not hold the server up.
local MAX_REWRITES = 1000

-- Lua's own conversion keeps only 14 digits.
local function whole(number) return format('%.0f', number) end

-- In milliseconds, rounded up, and at least one.
local function expiry(micros) return whole(grace + (micros > 0 and -floor(-micros / 1000) or 1)) end

local answers, decide = {}, nil
-- Token buckets and fixed windows. The value is one lane for each quota that has used the key, the
-- latest first. A quota decides by its own lane and charges them all, so none can undo another.
--
-- A lane has `spent` whole tokens since `at`. `at` moves only by whole periods, or when the bucket is
-- full, so nothing is ever rounded into the state.

-- Brings a lane up to now, and also returns what has not yet come back.
local function settle(kind, count, period, at, spent)
  local elapsed = now - at
  if elapsed >= period then
    local periods = floor(elapsed / period)
    at, spent, elapsed = at + periods * period, spent - periods * count, elapsed - periods * period
  end
  local owed = spent
  if kind == CONTINUOUS and elapsed > 0 then owed = spent - floor(elapsed * count / period) end
  if owed > 0 then return at, spent, owed end
  return kind == CONTINUOUS and now or now - now % period, 0, 0
end

-- How long until `tokens` have come back, counting from `at`.
local function time_for(kind, count, period, at, tokens)
  if tokens <= 0 then return 0 end
  if kind == STEPPED then return at - now - floor(-tokens / count) * period end
  local product = tokens * period
  -- A product this large is rounded, and one more microsecond keeps the wait from being short.
  return at - now - floor(-product / count) + (product < EXACT and 0 or 1)
end

-- Takes or gives back tokens. What was spent in an earlier window is not given to this one.
local function move(kind, count, period, burst, at, spent, tokens, charged_at)
  if tokens < 0 and kind == STEPPED and count >= burst and charged_at < at then tokens = 0 end
  return settle(kind, count, period, at, spent + tokens)
end

local function bucket(nth, go, kind, count, period, burst, verb, least, most, more)
  if verb == RESET then call('DEL', KEYS[nth]) end
  local lanes = call('GET', KEYS[nth]) or ''
  local quota = sub(ARGV[nth], 1, QUOTA_BYTES)
  local own = 1
  while own <= #lanes and sub(lanes, own, own + QUOTA_BYTES - 1) ~= quota do
    own = own + LANE_BYTES
  end

  local at, spent, owed = 0, 0, 0
  if own <= #lanes then at, spent = read('>dd', lanes, own + QUOTA_BYTES) end
  at, spent, owed = settle(kind, count, period, at, spent)
  -- A new quota starts from what the latest one had spent.
  local is_new = own > #lanes and own > 1
  if is_new then
    local kind, count, period, _, at, before = read(LANE, lanes)
    owed = min(burst, (select(3, settle(kind, count, period, at, before))))
    spent = owed
  end

  local fits = least == 0 or owed + least <= burst
  go = go and (fits or verb == SHADOW)
  if more then go = decide(nth + 1, go) end
  local tokens = 0
  if verb == GIVE_BACK then
    tokens = -least
    at, spent, owed = move(kind, count, period, burst, at, spent, tokens, most)
  elseif go and fits and owed < burst then
    tokens = owed + most <= burst and most or burst - owed
    spent, owed = spent + tokens, owed + tokens
  end
  local reset = time_for(kind, count, period, at, spent)

  if tokens ~= 0 or is_new then
    local value, life = quota .. pack('>dd', at, spent), reset
    for other = 1, #lanes, LANE_BYTES do
      if other ~= own and #value < MAX_LANES * LANE_BYTES then
        local kind, count, period, burst, at, spent = read(LANE, lanes, other)
        local at, spent, owed = settle(kind, count, period, at, spent)
        at, spent = move(kind, count, period, burst, at, spent, min(tokens, burst - owed), most)
        value = value .. pack(LANE, kind, count, period, burst, at, spent)
        life = max(life, time_for(kind, count, period, at, spent))
      end
    end
    call('SET', KEYS[nth], value, 'PX', expiry(life))
  end

  local wait = owed + least > burst and time_for(kind, count, period, at, spent + least - burst) or 0
  answers[nth] = pack(ANSWER, fits and tokens or -1, burst - owed, reset, wait, now)
  return go
end
-- The sliding log: a sorted set with one entry for each microsecond that admitted something.
--
-- Entries hold running totals, which wrap, so what a window holds is one subtraction. Each also names
-- the latest entry of the longest period in use, and a shorter period removes nothing up to that.

-- When the oldest entries have made room for `cost`.
local function room_at(key, period, limit, total, cost)
  local low, high = -call('ZCOUNT', key, '(' .. whole(now - period), '+inf'), -1
  -- The oldest is tried first, since it is nearly always enough.
  local rank, found = low, nil
  while low <= high do
    local at, through = read(ENTRY, call('ZRANGE', key, whole(rank), whole(rank))[1])
    if (total - through) % EXACT + cost <= limit then
      high, found = rank - 1, at
    else
      low = rank + 1
    end
    rank = floor((low + high) / 2)
  end
  return found + period
end

-- Takes `tokens` out of the entry made at `charged_at`, and then out of those before it.
local function unlog(key, period, tokens, charged_at)
  local later = call('ZCOUNT', key, '(' .. whole(charged_at), '+inf')
  if later > MAX_REWRITES then return end
  local entries = call('ZREVRANGEBYSCORE', key, '+inf', '(' .. whole(now - period),
    'LIMIT', '0', whole(later + min(tokens, MAX_REWRITES)))
  local cuts, oldest = {}, 0
  for nth = later + 1, #entries do
    if tokens == 0 then break end
    cuts[nth] = min(tokens, (select(3, read(ENTRY, entries[nth]))))
    tokens, oldest = tokens - cuts[nth], nth
  end
  local removed = 0
  for nth = oldest, 1, -1 do
    local at, total, cost, kept_at, kept_for = read(ENTRY, entries[nth])
    local cut = cuts[nth] or 0
    removed = removed + cut
    -- Added before the old one goes, or the set could empty and lose its expiry.
    if cut < cost then
      total = (total - removed) % EXACT
      call('ZADD', key, whole(at), pack(ENTRY, at, total, cost - cut, kept_at, kept_for))
    end
    call('ZREM', key, entries[nth])
  end
end

local function log(nth, go, _, limit, period, _, verb, least, most, more)
  local key = KEYS[nth]
  if verb == RESET then
    call('DEL', key)
  elseif verb == GIVE_BACK then
    unlog(key, period, least, most)
    least, most = 0, 0
  end
  local edge = whole(now - period)
  local newest = call('ZRANGE', key, '-1', '-1')[1]
  local at, total, cost, kept_at, kept_for, spent = -period, 0, 0, 0, 0, 0
  if newest then at, total, cost, kept_at, kept_for = read(ENTRY, newest) end
  if at + period > now then
    local oldest = call('ZRANGEBYSCORE', key, '(' .. edge, '+inf', 'LIMIT', '0', '1')[1]
    local _, through, its_cost = read(ENTRY, oldest)
    spent = (total - through + its_cost) % EXACT
  end

  local fits = least == 0 or spent + least <= limit
  go = go and (fits or verb == SHADOW)
  if more then go = decide(nth + 1, go) end
  local tokens = go and fits and spent < limit and min(most, limit - spent) or 0
  if tokens > 0 then
    local joins_newest = at >= now
    at, cost = max(at, now), tokens + (joins_newest and cost or 0)
    total, spent = (total + tokens) % EXACT, spent + tokens
    local is_kept = kept_for > period and kept_at + kept_for > now
    if not is_kept then kept_at, kept_for = at, period end
    call('ZADD', key, whole(at), pack(ENTRY, at, total, cost, kept_at, kept_for))
    call('PEXPIRE', key, expiry(max(at + period, kept_at + kept_for) - now))
    if joins_newest then call('ZREM', key, newest) end
    call('ZREMRANGEBYSCORE', key, is_kept and '(' .. whole(kept_at) or '-inf', edge)
  end

  local is_short = least > 0 and spent + least > limit
  local wait = is_short and room_at(key, period, limit, total, least) - now or 0
  answers[nth] = pack(ANSWER, fits and tokens or -1, limit - spent, at + period - now, wait, at)
  return go
end
-- A check is a run of requests, each but the last with `more` set. Each reads its key, lets the rest
-- decide, and only then writes, so all are charged or none. Returns whether all of them fit.
function decide(nth, go)
  local kind, count, period, burst, verb, least, most, more = read(REQUEST, ARGV[nth])
  return (kind == LOG and log or bucket)(nth, go, kind, count, period, burst, verb, least, most, more == 1)
end

for nth = 1, #KEYS do
  if not answers[nth] then decide(nth, true) end
end
return table.concat(answers)
