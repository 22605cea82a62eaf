-- Permits: a sorted set under a second key, scored by when each expires. They expire in real time,
-- since they are renewed in it. The member `held` has the total, negated so that it sorts apart.

local PERMIT = '>ddd' -- the holder, the permit's number there, its count

local _, _, whole = define_entries(now, grace)
local permits = new_kind(PERMITS)
permits.advance = nothing

function permits:open(key)
  self.key, self.now = key, now
  if grace > 0 then
    local time = call('TIME')
    self.now = time[1] * 1000000 + time[2]
  end
  self.spent = 0 - tonumber(call('ZSCORE', key, 'held') or 0)
  local expired = call('ZRANGEBYSCORE', key, '(0', whole(self.now))
  for _, permit in ipairs(expired) do self.spent = self.spent - select(3, read(PERMIT, permit)) end
  self.has_expired = #expired > 0
end

function permits:owed() return self.spent, 0 end

-- No time can be named at which a permit will be released.
function permits:wait(level) return self.spent <= level and 0 or math.huge end

-- Adds or renews a permit for `timeout`, or releases it if that is zero.
function permits:set(holder, number, count, timeout)
  local key, permit = self.key, pack(PERMIT, holder, number, count)
  local expires_at = tonumber(call('ZSCORE', key, permit) or 0)
  self.spent = self.spent - (expires_at > self.now and count or 0) + (timeout > 0 and count or 0)
  written[key] = true
  if self.spent <= 0 then return call('DEL', key) end
  if timeout > 0 then call('ZADD', key, whole(self.now + timeout), permit) else call('ZREM', key, permit) end
  call('ZADD', key, whole(-self.spent), 'held')
  if self.has_expired then call('ZREMRANGEBYSCORE', key, '(0', whole(self.now)) end
  local last = call('ZRANGE', key, '-1', '-1', 'WITHSCORES')[2]
  call('PEXPIRE', key, expiry(last - self.now))
end

