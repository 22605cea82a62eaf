-- Decides the requests in turn. Nearly all are plain checks that fit, on a key with one lane. Those
-- are decided here, by the arithmetic of `bucket.lua` with no table made, and their answer is the lane.
-- If one of a group is anything else, `verbs.lua` decides the whole group.

local PLAIN, PLAIN_WITH_MORE = 1, 2
local decide, lives
local arg, key, answered = 2, 2, 1
-- How many of the group so far have fitted, and wait to be written.
local waiting = 0
while ARGV[arg] do
  local times, form, quota, cost = read('>BBc25d', ARGV[arg])
  local kind, count, period, burst = read('>Bddd', quota)
  for _ = 1, times do
    local name = KEYS[key]
    local value = form >= PLAIN and (written[name] or values[key] or try('GET', name) or '')
    local its_quota, at, spent
    if value == '' then
      its_quota, at, spent = quota, 0, 0
    elseif value and #value == LANE_BYTES then
      its_quota, at, spent = read('>c25dd', value)
    end

    local life
    if its_quota == quota and at <= now then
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
      value, life = pack('>c25dd', quota, at, spent), format('%d', grace + 1 + life / 1000)
      key, answered = key + 1, answered + 1
      answers[answered] = value
      if form == PLAIN_WITH_MORE then
        lives, waiting = lives or {}, waiting + 1
        lives[waiting] = life
      else
        for nth = 1, waiting do
          local name, value = KEYS[key - 2 - waiting + nth], answers[answered - 1 - waiting + nth]
          call('SET', name, value, 'PX', lives[nth])
          written[name] = value
        end
        call('SET', name, value, 'PX', life)
        written[name], waiting = value, 0
      end
    else
      decide = decide or define_verbs(now, grace, values, written, answers)
      arg, key, answered = decide(arg - waiting, key - waiting, answered - waiting)
      waiting = 0
    end
  end
  arg = arg + 1
end

local reply = table.concat(answers)
if next(written) or is_retry == 1 then call('SET', KEYS[1], reply, 'PX', REPLY_KEPT_MS) end
return reply
