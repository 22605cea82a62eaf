-- Decides the requests in turn. Nearly all are plain checks that fit, on a key with one lane. Those
-- are decided here, by the arithmetic of `bucket.lua` with no table made, and their answer is the lane.

local decide
local arg, key, answered = 2, 2, 1
while ARGV[arg] do
  local times, is_plain, quota, cost = read('>BBc25d', ARGV[arg])
  local kind, count, period, burst = read('>Bddd', quota)
  for _ = 1, times do
    local name = KEYS[key]
    local value = is_plain == 1 and (written[name] or values[key] or try('GET', name) or '')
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
      value = pack('>c25dd', quota, at, spent)
      call('SET', name, value, 'PX', format('%d', grace + 1 + life / 1000))
      key, answered = key + 1, answered + 1
      written[name], answers[answered] = value, value
    else
      decide = decide or define_verbs()
      arg, key = decide(arg, key)
      answered = #answers
    end
  end
  arg = arg + 1
end

local reply = table.concat(answers)
if next(written) or is_retry == 1 then call('SET', KEYS[1], reply, 'PX', REPLY_KEPT_MS) end
return reply
