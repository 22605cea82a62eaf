-- A sliding log's entries: a sorted set under a second key, with one for each microsecond that admitted
-- something. They hold running totals, which wrap, so what a window holds is one subtraction. Each
-- also names the latest entry of the longest period in use, and a shorter period removes nothing up
-- to that.

-- Expired entries are removed at most this many times in a period, which spares most checks a command.
local TRIMS = 16

-- Lua's own conversion keeps only 14 digits. This one is slow, and a batch needs few different numbers.
local texts = {}
local function whole(number)
  local text = texts[number] or format('%.0f', number)
  texts[number] = text
  return text
end

-- The newest entry with its time and total. Then what is dated within a period before
-- `finish` or later, and the time and total of the oldest such entry.
local function read_log(key, period, finish)
  local newest = call('ZRANGE', key, '-1', '-1')[1]
  if not newest then return nil, -period, 0, 0 end
  local last_at, total = read(ENTRY, newest)
  if last_at + period <= finish then return newest, last_at, total, 0 end
  local oldest = call('ZRANGEBYSCORE', key, whole(finish - period + 1), '+inf', 'LIMIT', '0', '1')[1]
  local at, through, cost = read(ENTRY, oldest)
  return newest, last_at, total, (total - through + cost) % EXACT, at, through
end

-- Adds `cost` after `newest`, which brings the total to `total`. Returns the entry.
local function append(key, period, newest, at, total, cost)
  local newest_at, _, newest_cost, kept_at, kept_for = nil, 0, 0, 0, 0
  if newest then newest_at, _, newest_cost, kept_at, kept_for = read(ENTRY, newest) end
  local is_kept = kept_for > period and kept_at + kept_for > now
  if not is_kept then kept_at, kept_for = at, period end
  local entry = pack(ENTRY, at, total, newest_at == at and cost + newest_cost or cost, kept_at, kept_for)
  local life = (kept_at + kept_for > at + period and kept_at + kept_for or at + period) - now

  call('ZADD', key, whole(at), entry)
  call('PEXPIRE', key, whole(grace + ceil(life / 1000)))
  if newest_at == at then
    call('ZREM', key, newest)
  elseif newest and newest_at < at - at % (period / TRIMS) then
    call('ZREMRANGEBYSCORE', key, is_kept and '(' .. whole(kept_at) or '-inf', whole(now - period))
  end
  return entry
end

return read_log, append, whole
