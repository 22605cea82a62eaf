-- The sliding window. `at` starts the current window. Debt and reservations fill whole windows ahead
-- of it, so `spent` is those, and then the count of the last. `previous` is the window before that one.

local sliding = new_kind(SLIDING)

-- How many windows are filled ahead, and the count of the one after them.
function sliding:split()
  local ahead = max(0, ceil(self.spent / self.count) - 1)
  return ahead, self.spent - ahead * self.count
end

-- Makes the nth window from `at` the last, if it is later than the last so far.
function sliding:reach(nth)
  local ahead, last = self:split()
  if nth <= ahead then return end
  self.previous, self.spent = nth == ahead + 1 and last or 0, nth * self.count
end

function sliding:advance()
  local start = now - now % self.period
  if self.at - now > self.period then self.at, self.is_redated = start, true end
  local windows = (start - self.at) / self.period
  if windows > 0 then
    local ahead, last = self:split()
    if windows > ahead then
      self.previous, self.spent = windows == ahead + 1 and last or 0, 0
    else
      self.spent = self.spent - windows * self.count
    end
    self.at = start
  end
end

-- How much of the previous window a sliding one still covers.
function sliding:overlap() return min(self.period, self.at + self.period - now) end

function sliding:owed()
  if self.spent > self.count then return self.spent, 0 end
  return self.spent + floor(self.previous * self:overlap() / self.period), 0
end

function sliding:wait(level)
  if self:owed() <= level then return 0 end
  local ahead, current = self:split()
  local start, previous = self.at + ahead * self.period, self.previous
  while true do
    if current <= level then
      local overlap = previous > 0 and ceil((level - current + 1) * self.period / previous) - 1 or self.period
      if overlap > 0 then return max(1, start + max(0, self.period - overlap) - now) end
    end
    start, previous, current = start + self.period, current, 0
  end
end

function sliding:take(cost, due)
  self:reach(floor((due - self.at) / self.period))
  add(self, cost)
end

function sliding:charge(cost)
  local ahead = self:split()
  -- Debt overwrites the previous count, so what that still weighs joins the debt.
  if self.spent + cost > self.count then self.spent = self:owed() end
  add(self, cost)
  if self:split() > ahead then self.previous = self.count end
end

function sliding:refund(cost, paid)
  local ahead, last = self:split()
  local age = paid and max(0, ceil((self.at - paid.due) / self.period)) or 0
  if age > (ahead == 0 and 1 or 0) then return end
  if ahead > 0 and cost >= last then
    local left = max(0, self.spent - cost)
    self.spent, self.previous = 0, 0
    return self:charge(left)
  end
  local from_last = age == 0 and min(cost, last) or 0
  self.spent = self.spent - from_last
  if age == 1 or not paid then self.previous = max(0, self.previous - (cost - from_last)) end
end

function sliding:carry(tokens, from)
  tokens = ceil(tokens - NOISE)
  if tokens < self:owed() then return end
  if tokens > self.count then
    self.spent, self.previous = tokens, self.count
    return
  end
  -- As much as fits goes into the previous count, unless the windows are the same.
  local previous = floor((tokens - self.spent) * self.period / self:overlap())
  if from.kind == SLIDING and from.period == self.period and from:split() == 0 then
    previous = max(self.previous, from.previous)
  end
  self.previous = min(previous, self.count)
  self.spent = self.spent + max(0, tokens - self:owed())
end

