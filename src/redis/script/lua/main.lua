-- Decides the requests in turn. Nearly all are plain checks that fit, on a key with one lane. Those
-- are decided here: a bucket by the arithmetic of `bucket.lua` with no table made, and a log by
-- `entries.lua`. If one of a group is anything else, `verbs.lua` decides the whole group.

local PLAIN, PLAIN_WITH_MORE = 1, 2
-- A key that has spent this many checks' worth is busy, and is kept a quarter longer than it must be.
-- Most of its checks then leave its expiry alone, and such a write takes Redis half the time.
local BUSY, SPARE = 4, 1.25

local read_log, append
-- Whether to use that quicker write: nil until the ACL has allowed it. For one check alone, its two
-- commands cost more than they save.
local may_patch = #KEYS > 3 and nil

-- `state` is the last two numbers of the key's one lane. The arguments from `set` on are a log's.
local function write(name, quota, state, life, is_busy, set, newest, total, cost)
  if set then append(set, life, newest, now, total, cost) end
  written[name] = true
  if is_busy and may_patch ~= false then
    local left = try('PTTL', name)
    may_patch = may_patch or type(left) == 'number'
    if may_patch and left > grace + life / 1000 and try('SETRANGE', name, '25', state) == LANE_BYTES then return end
  end
  call('SET', name, quota .. state, 'PX', format('%d', grace + 1 + life * (is_busy and SPARE or 1) / 1000))
end

local decide
local arg, key, answered = 2, 2, 1
-- The writes of the group so far, which wait until all of it has fitted, and its first key.
local waiting, first_key
while ARGV[arg] do
  local times, form, quota, cost = read('>BBc25d', ARGV[arg])
  local kind, count, period, burst = read('>Bddd', quota)
  for _ = 1, times do
    local name = KEYS[key]
    local value = form >= PLAIN and (not written[name] and values[key] or try('GET', name) or '')
    local its_quota, at, spent
    if value == '' then
      its_quota, at, spent = quota, 0, 0
    elseif value and #value == LANE_BYTES then
      its_quota, at, spent = read('>c25dd', value)
    end

    local life, answer, set, newest, total
    if its_quota ~= quota or at > now then
      -- It is not for this path.
    elseif kind == LOG then
      if not read_log then read_log, append = define_entries(now, grace) end
      local is_read, last_at, held, oldest_at
      is_read, newest, last_at, total, held, oldest_at = pcall(read_log, KEYS[key + 1], period, now)
      if is_read and last_at <= now and held + cost <= count then
        set, total, at, spent, life = KEYS[key + 1], (total + cost) % EXACT, now, held + cost, period
        answer = pack('>dd', oldest_at or now, spent)
      end
    else
      local elapsed = (now - at) % period
      spent, at = spent - (now - elapsed - at) / period * count, now - elapsed
      if kind == CONTINUOUS then
        local refilled = elapsed * count / period
        if refilled >= spent then at, spent, refilled = now, 0, 0 end
        spent = spent + cost
        if spent - burst <= refilled then life = at - now + spent * period / count end
      else
        if spent <= 0 then at, spent = now - now % period, 0 end
        spent = spent + cost
        if spent <= burst then life = at - now + ceil(spent / count) * period end
      end
    end

    if life then
      local state = pack('>dd', at, spent)
      local is_busy = value ~= '' and spent > BUSY * cost
      if form == PLAIN_WITH_MORE then
        if not waiting then waiting, first_key = {}, key end
        waiting[#waiting + 1] = { name, quota, state, life, is_busy, set, newest, total, cost }
      else
        for nth = 1, waiting and #waiting or 0 do write(unpack(waiting[nth], 1, 9)) end
        write(name, quota, state, life, is_busy, set, newest, total, cost)
        waiting = nil
      end
      key, answered = key + (set and 2 or 1), answered + 1
      answers[answered] = answer or state
    else
      decide = decide or define_verbs(now, grace, values, written, answers, define_entries)
      local fitted = waiting and #waiting or 0
      arg, key, answered = decide(arg - fitted, waiting and first_key or key, answered - fitted)
      waiting = nil
    end
  end
  arg = arg + 1
end

local reply = table.concat(answers)
if next(written) or is_retry == 1 then call('SET', KEYS[1], reply, 'PX', REPLY_KEPT_MS) end
return reply
