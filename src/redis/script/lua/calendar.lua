-- A calendar window is a stepped bucket whose periods differ. `period` is the length of the current
-- one and `usual` that of the quota. Redis knows no time zones, so a request brings `bounds`: the
-- starts of its own quota's windows around the sender's time. For other quotas' requests, the lane
-- keeps `next_end`, and reckons later windows as if its zone's clocks were never changed.

local DAY = 86400 * SECOND
local MONTH, YEAR = 2630016 * SECOND, 31557600 * SECOND
-- No zone changes its clocks by more.
local CLOCK_CHANGE = 7200 * SECOND

local calendar = new_kind(CALENDAR)
calendar.charge, calendar.owed, calendar.wait = add, stepped.owed, stepped.wait
calendar.carry, calendar.take, calendar.refund = stepped.carry, stepped.take, stepped.refund

-- When a month starts in UTC, and the month that starts nearest to a time. March of the year 0 is 0.
local function start_of(month)
  local year = floor(month / 12)
  local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
  return (365 * year + leap_days + floor((153 * (month % 12) + 2) / 5) - 719468) * DAY
end
local function month_near(time) return floor((time / DAY + 719468) / 30.436875 + 0.5) end

function calendar:end_of(nth)
  if nth == 0 or nth == 1 then return self.at + nth * self.period end
  local usual, from = self.usual, self.next_end
  local months = usual % MONTH == 0 and usual / MONTH or usual % YEAR == 0 and usual / YEAR * 12
  if not months then return from + (nth - 2) * usual end
  local month = month_near(from)
  return from + (start_of(month + (nth - 2) * months) - start_of(month))
end

function calendar:ended_by(time)
  local nearest = floor((time - self.at) / self.usual + 0.5)
  return self:end_of(nearest) > time and nearest - 1 or nearest
end

function calendar:advance()
  local ended, bounds = self:ended_by(now), self.bounds or {}
  local start, finish, next_end = self:end_of(ended), self:end_of(ended + 1), self:end_of(ended + 2)
  for nth = 2, #bounds do
    if bounds[nth - 1] <= now and now < bounds[nth] then
      start, finish = bounds[nth - 1], bounds[nth]
      next_end = bounds[nth + 1] or finish + self.usual
      -- Windows that were reckoned can be off by a change of clocks, and each must still end just once.
      ended = self:ended_by(start + CLOCK_CHANGE)
    end
  end
  if self.at - now > self.period then
    -- The clock has stepped back. After a smaller step, waiting for the window costs less.
    self.is_redated = true
  elseif self.at > min(now, finish - CLOCK_CHANGE) and self.spent > 0 then
    return
  end
  self.spent = max(0, self.spent - max(0, ended) * self.count)
  self.at, self.period, self.next_end = start, finish - start, next_end
end
